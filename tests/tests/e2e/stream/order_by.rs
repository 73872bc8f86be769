//! `order_by` on a webhook, where requests run side by side.

use bson::doc;
use opgate_tests::{Mongo, Opgate, Reply, Webhook, eventually_eq};

use super::config;

#[tokio::test]
async fn a_failing_event_holds_back_its_value_and_its_document_and_nothing_else() {
    let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
    let db = mongo.database();
    let refuse = |step: &'static str| {
        hook.reply_with(move |request| {
            Reply::status(if request.json()["document"]["step"] == step { 500 } else { 200 })
        });
    };
    let with = |option: &str| {
        config(&mongo, &db, &[("orders", format!("rest: {{url: '{}', retry: {{for: 1h}}, {option}}}", hook.url()))])
    };
    let opgate = Opgate::run(&with("")).await;
    let orders = db.collection("orders");
    let put = async |id: i32, customer: &str, step: &str| {
        orders.replace_one(doc! {"_id": id}, doc! {"customer": customer, "step": step}).upsert(true).await.unwrap();
    };
    let steps = || {
        Vec::from_iter(hook.events().iter().map(|it| it["document"]["step"].as_str().unwrap_or("delete").to_owned()))
    };

    let parked = async || {
        opgate.cli(&["status", "--json"]).await.json()["routes"][0]["sinks"][0]["publisher"]["parked_events"].as_u64()
    };

    // It is added while an event is parked, and holds once that one is delivered.
    refuse("parked");
    put(8, "zoe", "parked").await;
    put(9, "zoe", "accepted").await;
    eventually_eq("the parked event", Some(1), parked).await;
    opgate.write("next.yaml", &with("order_by: '{document.customer}'"));
    opgate.cli(&["apply", "-c", "next.yaml"]).await.success();
    put(9, "zoe", "under the new config").await;
    hook.wait_events(2).await;
    refuse("first");
    hook.wait_events(3).await;
    eventually_eq("the end of parking", Some(0), parked).await;
    hook.take();

    put(1, "ann", "first").await;
    put(2, "ann", "same customer").await;
    put(2, "bob", "moved").await;
    orders.delete_one(doc! {"_id": 2}).await.unwrap();
    put(3, "bob", "behind the move").await;
    put(4, "eve", "other").await;

    hook.wait_events(1).await;
    assert_eq!(steps(), ["other"]);
    refuse("nothing");
    hook.wait_events(6).await;
    assert_eq!(steps(), ["other", "first", "same customer", "moved", "delete", "behind the move"]);
}
