//! Judging an update whose document has been deleted or changed again since.

use bson::{Document, doc};
use futures::future::join_all;
use opgate_tests::{Mongo, opgate, output};

use super::backlog::{Backlog, READERS, ids};

const PAID: (&str, &str) = ("paid", "query: {status: paid}, changed: [status]");

fn orders(count: i32) -> impl Iterator<Item = Document> {
    (0..count).map(|id| doc! {"_id": id, "status": "new", "region": "eu"})
}

fn set(fields: Document) -> Document {
    doc! {"$set": fields}
}

#[tokio::test]
async fn payments_arrive_though_their_orders_are_gone() {
    let check = async |source| {
        let shop = Backlog::open(source, &[PAID], orders(51)).await;
        shop.behind(async |orders| {
            orders.update_one(doc! {"_id": 50}, set(doc! {"status": "cancelled"})).await.unwrap();
            orders.update_many(doc! {"status": "new"}, set(doc! {"status": "paid"})).await.unwrap();
            orders.delete_many(doc! {}).await.unwrap();
        })
        .await;
        let events = shop.events_until("paid", 49).await;
        assert_eq!(ids(&events), Vec::from_iter(0..50), "{source}");
        assert!(events.iter().all(|event| event["document"].is_null()), "{source}");
    };
    join_all([READERS[0], READERS[1], "documents: none"].map(check)).await;
}

#[tokio::test]
async fn validate_warns_of_each_route_that_can_miss_an_update() {
    let mongo = Mongo::shared().await;
    let db = mongo.database();
    db.run_command(doc! {"create": "kept", "changeStreamPreAndPostImages": {"enabled": true}}).await.unwrap();
    for collection in ["orders", "kept"] {
        db.collection(collection).insert_many(orders(1)).await.unwrap();
    }
    let both = "query: {status: paid, region: eu}";
    let routes = [
        ("exposed", "stream", "orders", both),
        ("wildcard", "stream", "*", both),
        ("with-images", "stream", "kept", both),
        ("own-changes", "stream", "orders", PAID.1),
        ("no-query", "stream", "orders", "changed: [status]"),
        ("from-oplog", "oplog", "kept", both),
    ];
    let uri = mongo.uri();
    let mut config = format!("sources: {{stream: {{uri: '{uri}'}}, oplog: {{uri: '{uri}', read: oplog}}}}\nroutes:\n");
    for (name, source, collection, conditions) in routes {
        let matcher = format!("{{namespace: '{}.{collection}', ops: [update], {conditions}}}", db.name());
        config += &format!("  - {{name: {name}, source: {source}, match: {matcher}, sinks: [{{log: {{}}}}]}}\n");
    }
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("opgate.yaml"), config).unwrap();
    let mut validate = opgate(&["validate", "--connect"]);
    validate.current_dir(&directory);
    let stderr = output(validate).await.success().stderr;

    let warnings: Vec<_> =
        stderr.lines().filter(|line| line.starts_with("warning:") && line.contains("can miss")).collect();
    let warned: Vec<_> = warnings.iter().map(|line| line.split('`').nth(1).unwrap()).collect();
    assert_eq!(warned, ["exposed", "wildcard", "from-oplog"], "{stderr}");
    assert!(warnings[2].contains("`read: oplog` has no post-images"), "{stderr}");
    let cure =
        format!(r#"db.getSiblingDB("{}").runCommand({{collMod: "orders", changeStreamPreAndPostImages"#, db.name());
    assert_eq!((stderr.matches(&cure).count(), stderr.matches("collMod").count()), (2, 2), "{stderr}");
}
