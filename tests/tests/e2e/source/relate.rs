//! `relate`: a change to one collection reads the documents of another again.

use std::collections::HashSet;

use bson::doc;
use opgate_tests::{Mongo, Opgate, until};
use serde_json::json;

use super::{Shop, tailer};

const CUSTOMERS: &str = "{from: DB.customers, from_field: _id, to: DB.orders, to_field: customer}";

/// `OPGATE_TEST_FAN_OUT` sets how many orders the customer has.
#[tokio::test]
async fn a_large_fan_out_survives_a_crash_and_lets_other_changes_by() {
    let count = std::env::var("OPGATE_TEST_FAN_OUT").map_or(20_000, |count| count.parse().unwrap());
    let shop = Shop::on(&Mongo::shared().await).await;
    shop.collection("orders").insert_many((0..count).map(|id| doc! {"_id": id, "customer": 7})).await.unwrap();
    shop.insert("orders", doc! {"_id": "another's", "customer": 8}).await;
    let steps = "steps: [{transform: {script: 'e => e.key._id'}}]";
    let routes = format!("{{name: orders, match: {{namespace: DB.orders}}, {steps}, sinks: [{{HOOK}}]}}");
    let opgate = Opgate::run(&shop.config(&format!("relate: [{CUSTOMERS}]"), &routes)).await;
    shop.hook.hold();
    shop.insert("customers", doc! {"_id": 7}).await;
    until("the first related order", async || !shop.hook.requests().is_empty()).await;
    shop.insert("orders", doc! {"_id": "live"}).await;
    opgate.kill();
    shop.hook.release();
    opgate.restart().await;
    let distinct = || shop.hook.events().iter().map(ToString::to_string).collect::<HashSet<_>>().len();
    until("every order", async || distinct() > count as usize).await;
    let ids = shop.hook.events();
    let place = ids.iter().position(|id| id == "live").unwrap();
    assert!(place < ids.len() / 2, "the live change came after {place} of {} reads", ids.len());
    assert!(!ids.contains(&json!("another's")));
}

#[tokio::test]
async fn relations_chain_and_follow_deletes_and_old_values() {
    let shop = Shop::on(&Mongo::shared().await).await;
    shop.db.run_command(doc! {"create": "customers", "changeStreamPreAndPostImages": {"enabled": true}}).await.unwrap();
    shop.insert("customers", doc! {"_id": 1, "code": "a"}).await;
    let orders = [doc! {"_id": 10, "code": "a"}, doc! {"_id": 20, "code": "b"}];
    shop.collection("orders").insert_many(orders).await.unwrap();
    shop.collection("lines").insert_many([doc! {"_id": 11, "order": 10}, doc! {"_id": 21, "order": 20}]).await.unwrap();
    let relate = "before: true, relate: [{from: DB.customers, from_field: code, to: DB.orders, to_field: code}, \
                  {from: DB.orders, from_field: _id, to: DB.lines, to_field: order}]";
    let _opgate = Opgate::run(&shop.config(relate, "{name: r, match: {namespace: DB.lines}, sinks: [{HOOK}]}")).await;
    shop.collection("customers").update_one(doc! {"_id": 1}, doc! {"$set": {"code": "b"}}).await.unwrap();
    assert_eq!(shop.until("read 21").await, ["read 11", "read 21"]);
    shop.hook.take();
    shop.collection("customers").delete_one(doc! {"_id": 1}).await.unwrap();
    assert_eq!(shop.until("read 21").await, ["read 21"]);
}

#[tokio::test]
async fn a_view_is_backfilled_and_kept_current_through_its_collection() {
    let shop = Shop::on(&Mongo::shared().await).await;
    shop.insert("orders", doc! {"_id": 1, "net": 10}).await;
    let pipeline = [doc! {"$project": {"gross": {"$multiply": ["$net", 2]}}}];
    shop.db.run_command(doc! {"create": "totals", "viewOn": "orders", "pipeline": pipeline.to_vec()}).await.unwrap();
    let relate = "relate: [{from: DB.orders, from_field: _id, to: DB.totals, to_field: _id}]";
    let routes = "{name: r, backfill: true, match: {namespace: DB.totals}, sinks: [{HOOK}]}";
    let _opgate = Opgate::run(&shop.config(relate, routes)).await;
    shop.until("read 1").await;
    shop.collection("orders").update_one(doc! {"_id": 1}, doc! {"$set": {"net": 20}}).await.unwrap();
    shop.hook.wait_events(2).await;
    shop.collection("orders").delete_one(doc! {"_id": 1}).await.unwrap();
    assert_eq!(shop.until("delete 1").await, ["read 1", "read 1", "delete 1"]);
    assert_eq!(
        shop.events().iter().map(|event| event["document"]["gross"].as_i64()).collect::<Vec<_>>(),
        [Some(20), Some(40), None]
    );
}

#[tokio::test]
async fn a_value_that_a_delete_does_not_tell_is_a_recorded_gap() {
    let shop = Shop::on(&Mongo::shared().await).await;
    shop.insert("orders", doc! {"_id": 1}).await;
    let relate = "documents: none, relate: [{from: DB.lines, from_field: order, to: DB.orders, to_field: _id}]";
    let opgate = Opgate::run(&shop.orders(relate)).await;
    shop.insert("lines", doc! {"_id": 5, "order": 1}).await;
    shop.until("read 1").await;
    shop.collection("lines").update_one(doc! {"_id": 5}, doc! {"$set": {"n": 2}}).await.unwrap();
    shop.hook.wait_events(2).await;
    shop.collection("lines").delete_one(doc! {"_id": 5}).await.unwrap();
    until("the gap in status", async || tailer(&opgate).await["gaps"].to_string().contains("before: true")).await;
}
