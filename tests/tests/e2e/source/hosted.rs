//! Atlas's shared tiers and Amazon DocumentDB, as stand-ins that refuse what those are known to refuse, and more.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex};

use bson::{Bson, Document, doc};
use opgate_tests::{Mongo, Opgate, ServerRules, opgate, output, until};

use super::{
    Shop,
    access::{check, findings},
    problem,
};

fn refusal(code: i32, message: &str) -> Option<Document> {
    Some(doc! {"ok": 0, "code": code, "errmsg": message})
}

fn opens_stream(command: &Document) -> bool {
    command.get("pipeline").is_some_and(|stages| stages.to_string().contains("$changeStream"))
}

/// Refuses every optional command, and any command or collection that is in `denied`.
#[derive(Clone, Default)]
struct Atlas {
    denied: Arc<Mutex<Vec<&'static str>>>,
}

impl ServerRules for Atlas {
    fn answer(&mut self, command: &Document) -> Option<Document> {
        let (name, target) = command.iter().next().unwrap();
        let is_denied = |denied: &&str| *denied == name.as_str() || Some(*denied) == target.as_str();
        if self.denied.lock().unwrap().iter().any(is_denied) {
            return refusal(8000, &format!("user is not allowed to do action [{name}] on [{target}]"));
        }
        let is_optional = ["replSetGetConfig", "listIndexes", "count", "ping", "killSessions"].contains(&name.as_str());
        if is_optional || command.get_str("$db").unwrap() == "local" || command.to_string().contains("$currentOp") {
            return refusal(8000, &format!("{name} is not allowed in this atlas tier"));
        }
        if command.get_i32("maxTimeMS").is_ok_and(|millis| millis > 300_000) {
            return refusal(8000, "maxTimeMS cannot exceed 300000");
        }
        None
    }
}

#[tokio::test]
async fn what_atlas_refuses_costs_only_its_feature() {
    let (mongo, atlas) = (Mongo::shared().await, Atlas::default());
    let (mut shop, server) = (Shop::on(&mongo).await, mongo.stand_in(atlas.clone()).await);
    shop.uri = server.uri.clone();
    shop.insert("customers", doc! {"_id": 1, "code": "a"}).await;
    shop.insert("orders", doc! {"_id": 1, "customer": "a"}).await;
    let step = "lookup: {from: customers, local_field: customer, foreign_field: code, as: buyer}";
    let route =
        format!("{{name: r, backfill: true, match: {{namespace: DB.orders}}, steps: [{step}], sinks: [{{HOOK}}]}}");
    let config = shop.config("", &route);
    assert_eq!(findings(&config).await, "");
    check(&shop.orders("read: oplog"), &["error: Atlas refused", "dedicated tier"]).await;
    let found = output(opgate(&["discover", "--uri", &shop.uri, shop.db.name()])).await;
    assert!(found.code == 0 && found.stdout.contains("customer"), "{}", found.stderr);

    let running = Opgate::run(&config).await;
    shop.until("read 1").await;
    // Atlas gives a missing privilege the same code. It is an outage, so the event waits and is no dead letter.
    atlas.denied.lock().unwrap().push("customers");
    shop.insert("orders", doc! {"_id": 2, "customer": "a"}).await;
    until("the denial", async || running.cli(&["status"]).await.stdout.contains("MongoDB denied access")).await;
    *atlas.denied.lock().unwrap() = vec!["listCollections"];
    assert_eq!(shop.until("insert 2").await, ["read 1", "insert 2"]);
    assert_eq!(shop.events()[1]["document"]["buyer"]["code"], "a");

    let found = findings(&shop.orders("")).await;
    assert!(found.starts_with("warning: the server does not list") && !found.contains("error:"), "{found}");
}

#[derive(Clone, Default)]
struct DocumentDb {
    /// The answer to a request for a change stream, while there is one.
    no_streams: Arc<Mutex<Option<(i32, &'static str)>>>,
}

impl ServerRules for DocumentDb {
    fn answer(&mut self, command: &Document) -> Option<Document> {
        let (name, text) = (command.keys().next().unwrap(), command.to_string());
        let no_streams = *self.no_streams.lock().unwrap();
        if let Some(field) = ["comment", "allowDiskUse"].into_iter().find(|field| command.contains_key(field)) {
            refusal(303, &format!("Field '{field}' is currently not supported"))
        } else if text.contains("afterClusterTime") {
            refusal(303, "Feature not supported: 'causal consistency'")
        } else if text.contains("showExpandedEvents") {
            refusal(40415, "BSON field '$changeStream.showExpandedEvents' is an unknown field.")
        } else if name == "replSetGetConfig" || command.get_str("$db").unwrap() == "local" {
            refusal(303, &format!("Feature not supported: {name}"))
        } else {
            no_streams.filter(|_| opens_stream(command)).and_then(|(code, message)| refusal(code, message))
        }
    }

    /// Gives resume tokens DocumentDB's layout, and an order within one cluster time that means nothing.
    fn edit(&mut self, reply: &mut Document) {
        reply.remove("$clusterTime");
        for (name, value) in reply.iter_mut() {
            match value {
                Bson::String(token) if name == "_data" => {
                    let rest = BuildHasherDefault::<DefaultHasher>::default().hash_one(&*token);
                    *token = format!("01{}01{rest:016x}", token[2..18].to_lowercase());
                }
                Bson::Document(inner) => self.edit(inner),
                Bson::Array(items) => items.iter_mut().filter_map(Bson::as_document_mut).for_each(|it| self.edit(it)),
                _ => {}
            }
        }
    }
}

#[tokio::test]
async fn documentdb_is_told_to_turn_change_streams_on_and_then_misses_nothing() {
    let (mongo, documentdb) = (Mongo::shared().await, DocumentDb::default());
    let (mut shop, server) = (Shop::on(&mongo).await, mongo.stand_in(documentdb.clone()).await);
    shop.uri = format!("{}&retryWrites=false&readPreference=secondaryPreferred", server.uri);
    shop.insert("orders", doc! {"_id": 0}).await;
    let config = shop.config("", "{name: r, backfill: true, match: {namespace: DB.orders}, sinks: [{HOOK}]}");
    let refuse = |answer| *documentdb.no_streams.lock().unwrap() = answer;
    refuse(Some((40324, "Unrecognized pipeline stage name: '$changeStream'")));
    check(&config, &["error: the server has no change streams", "replica set"]).await;
    refuse(Some((136, "CappedPositionLost: CollectionScan died due to position in capped collection being deleted.")));
    check(&config, &["error: history lost"]).await;

    refuse(Some((136, "modifyChangeStreams has not been run for this collection/database/cluster")));
    let running = Opgate::new(&config).spawn();
    let told = problem(&running, "change streams are off").await.replace('\\', "");
    let command =
        format!(r#"modifyChangeStreams: 1, database: "{}", collection: "orders", enable: true"#, shop.db.name());
    assert!(told.contains(&command), "{told}");
    refuse(None);
    shop.until("read 0").await;

    let orders = shop.collection("orders");
    let mut session = mongo.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    orders.insert_many((1..=20).map(|id| doc! {"_id": id})).session(&mut session).await.unwrap();
    session.commit_transaction().await.unwrap();
    shop.until("insert 20").await;
    running.stop().await;
    orders.update_one(doc! {"_id": 1}, doc! {"$set": {"n": 1}}).await.unwrap();
    running.restart().await;
    let mut expected = vec!["read 0".to_owned()];
    expected.extend((1..=20).map(|id| format!("insert {id}")));
    expected.push("update 1".to_owned());
    assert_eq!(shop.until("update 1").await, expected);
    assert_eq!(shop.events()[21]["document"]["n"], 1);
}
