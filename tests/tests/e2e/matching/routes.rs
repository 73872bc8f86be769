//! Routes deciding on real changes.

use bson::{Document, doc};
use mongodb::Collection;
use opgate_tests::{Mongo, Opgate, Webhook, eventually_eq, until};
use serde_json::{Value, json};

struct Shop {
    orders: Collection<Document>,
    hook: Webhook,
    opgate: Opgate,
}

impl Shop {
    /// Each route is a name and the conditions beside its namespace, and posts to `/<name>`.
    async fn open(routes: &[(&str, &str)]) -> Self {
        let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
        let (db, state) = (mongo.database(), mongo.database());
        let mut config =
            format!("sources: {{shop: {{uri: '{}'}}}}\nstate: {{database: {}}}\n", mongo.uri(), state.name());
        config += "routes:\n";
        for (name, conditions) in routes {
            let sink = format!("{{rest: {{url: '{}/{name}', concurrency: 1}}}}", hook.url());
            let matcher = format!("{{namespace: {}.orders, {conditions}}}", db.name());
            config += &format!("  - {{name: {name}, match: {matcher}, sinks: [{sink}]}}\n");
        }
        Self { orders: db.collection("orders"), opgate: Opgate::run(&config).await, hook }
    }

    async fn insert(&self, document: Document) {
        self.orders.insert_one(document).await.unwrap();
    }

    async fn set(&self, id: i32, fields: Document) {
        self.orders.update_one(doc! {"_id": id}, doc! {"$set": fields}).await.unwrap();
    }

    async fn replace(&self, id: i32, document: Document) {
        self.orders.replace_one(doc! {"_id": id}, document).await.unwrap();
    }

    async fn delete(&self, id: i32) {
        self.orders.delete_one(doc! {"_id": id}).await.unwrap();
    }

    /// A route's events, without repeats, once one about the document `last` has come.
    async fn events_until(&self, route: &str, last: i32) -> Vec<Value> {
        let events = || {
            let requests = self.hook.accepted().into_iter().filter(|request| request.path == format!("/{route}"));
            requests.map(|request| request.json()).fold(Vec::<Value>::new(), |mut events, event| {
                events.extend(events.iter().all(|seen| seen["id"] != event["id"]).then_some(event));
                events
            })
        };
        until("the last event", async || events().iter().any(|event| event["key"]["_id"] == last)).await;
        events()
    }
}

fn summary(events: &[Value]) -> Vec<String> {
    events.iter().map(|event| format!("{} {}", event["op"].as_str().unwrap(), event["key"]["_id"])).collect()
}

#[tokio::test]
async fn changed_fires_for_the_path_its_parent_and_a_replace() {
    let shop = Shop::open(&[("opened", "ops: [update, replace], changed: [box.open]")]).await;
    shop.insert(doc! {"_id": 1, "box": {"open": false, "size": 1}}).await;
    shop.set(1, doc! {"box.open": true}).await;
    shop.set(1, doc! {"box.size": 2, "boxes": 1}).await;
    shop.set(1, doc! {"box": {"open": false}}).await;
    shop.replace(1, doc! {"box": {"open": true}}).await;
    shop.insert(doc! {"_id": 2}).await;
    shop.set(2, doc! {"box.open": true}).await;

    let events = shop.events_until("opened", 2).await;
    assert_eq!(summary(&events), ["update 1", "update 1", "replace 1", "update 2"]);
    assert_eq!(events[1]["changes"]["updated"], json!({"box": {"open": false}}));
}

#[tokio::test]
async fn a_status_that_has_already_passed_fires_once() {
    let shop = Shop::open(&[("paid", "query: {status: paid}")]).await;
    // Frozen, so that the look-up is sure to find the last status.
    shop.opgate.freeze();
    shop.insert(doc! {"_id": 1, "status": "pending"}).await;
    shop.set(1, doc! {"status": "paid"}).await;
    shop.set(1, doc! {"status": "shipped"}).await;
    shop.insert(doc! {"_id": 2, "status": "paid"}).await;
    shop.opgate.thaw();

    let events = shop.events_until("paid", 2).await;
    assert_eq!(summary(&events), ["update 1", "insert 2"]);
    assert_eq!(events[0]["document"], json!({"_id": 1, "status": "paid"}));
}

#[tokio::test]
async fn a_document_stays_followed_through_kill_9() {
    let shop = Shop::open(&[("urgent", "query: {urgent: true}, follow: true")]).await;
    shop.insert(doc! {"_id": 2, "urgent": false}).await;
    shop.insert(doc! {"_id": 1, "urgent": true}).await;
    shop.events_until("urgent", 1).await;
    shop.opgate.kill();

    for id in [1, 2] {
        shop.set(id, doc! {"urgent": false, "n": 1}).await;
        shop.delete(id).await;
    }
    shop.insert(doc! {"_id": 1, "urgent": false}).await;
    shop.set(1, doc! {"n": 2}).await;
    shop.insert(doc! {"_id": 3, "urgent": true}).await;
    shop.opgate.restart().await;
    assert_eq!(summary(&shop.events_until("urgent", 3).await), ["insert 1", "update 1", "delete 1", "insert 3"]);
}

#[tokio::test]
async fn following_is_the_same_on_a_replay_and_ends_with_its_collection() {
    let shop = Shop::open(&[("urgent", "query: {urgent: true}, follow: true")]).await;
    shop.insert(doc! {"_id": 0, "urgent": true}).await;
    shop.insert(doc! {"_id": 1}).await;
    for urgent in [false, true, false] {
        shop.replace(1, doc! {"urgent": urgent}).await;
    }
    shop.delete(1).await;
    shop.insert(doc! {"_id": 2, "urgent": true}).await;
    let first = shop.events_until("urgent", 2).await;
    assert_eq!(summary(&first), ["insert 0", "replace 1", "replace 1", "delete 1", "insert 2"]);

    shop.hook.take();
    shop.opgate.cli(&["seek", "shop", first[0]["time"].as_str().unwrap()]).await.success();
    assert_eq!(shop.events_until("urgent", 2).await, first);

    // Documents that arrive by a rename have no insert, so only the rename can tell them from the followed ones.
    shop.hook.take();
    let (client, orders) = (shop.orders.client(), shop.orders.namespace());
    client.database(&orders.db).collection("staging").insert_one(doc! {"_id": 2}).await.unwrap();
    let rename =
        doc! {"renameCollection": format!("{}.staging", orders.db), "to": orders.to_string(), "dropTarget": true};
    client.database("admin").run_command(rename).await.unwrap();
    shop.replace(2, doc! {"n": 1}).await;
    shop.insert(doc! {"_id": 3, "urgent": true}).await;
    assert_eq!(summary(&shop.events_until("urgent", 3).await), ["insert 3"]);
}

#[tokio::test]
async fn a_throwing_script_is_a_dead_letter_for_its_route_alone() {
    let shop = Shop::open(&[("big", "script: 'e => e.document.sum.net > 100'"), ("all", "")]).await;
    shop.insert(doc! {"_id": 1}).await;
    shop.insert(doc! {"_id": 2, "sum": {"net": 5}}).await;
    shop.insert(doc! {"_id": 3, "sum": {"net": 500}}).await;

    assert_eq!(summary(&shop.events_until("big", 3).await), ["insert 3"]);
    assert_eq!(summary(&shop.events_until("all", 3).await), ["insert 1", "insert 2", "insert 3"]);
    let letters = async || shop.opgate.cli(&["dead-letters", "list", "--json"]).await.success().json_lines();
    let routes = async || letters().await.iter().map(|letter| letter["route"].clone()).collect();
    eventually_eq("the dead letter", vec![json!("big")], routes).await;
}
