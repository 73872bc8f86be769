//! What an event holds of its document.

use bson::doc;
use futures::future::join_all;
use opgate_mongo::{Changes, Position, Watch};
use opgate_tests::{Mongo, Opgate};
use serde_json::{Value, json};

use super::{READERS, Shop};

async fn keep_images(shop: &Shop) {
    shop.db.run_command(doc! {"create": "orders", "changeStreamPreAndPostImages": {"enabled": true}}).await.unwrap();
}

/// The events of an order that was paid and then noted, and of one that was paid and deleted, all while stopped.
async fn events_with(source: &str, images: bool) -> Vec<Value> {
    let shop = Shop::on(&Mongo::shared().await).await;
    if images {
        keep_images(&shop).await;
    }
    let orders = shop.collection("orders");
    orders.insert_many([1, 2].map(|id| doc! {"_id": id, "status": "new"})).await.unwrap();
    let opgate = Opgate::run(&shop.orders(source)).await;
    opgate.stop().await;
    orders.update_one(doc! {"_id": 1}, doc! {"$set": {"status": "paid"}}).await.unwrap();
    orders.update_one(doc! {"_id": 1}, doc! {"$set": {"status": "sent", "note": "x"}}).await.unwrap();
    orders.update_one(doc! {"_id": 2}, doc! {"$set": {"status": "paid"}}).await.unwrap();
    orders.delete_one(doc! {"_id": 2}).await.unwrap();
    opgate.restart().await;
    assert_eq!(shop.until("delete 2").await, ["update 1", "update 1", "update 2", "delete 2"]);
    let events = shop.events();
    assert_eq!(events[0]["changes"], json!({"updated": {"status": "paid"}, "removed": [], "truncated": []}));
    events
}

#[tokio::test]
async fn a_looked_up_document_shows_the_update_or_is_null_once_gone() {
    for events in join_all(READERS.map(|reader| events_with(reader, false))).await {
        assert_eq!(events[0]["document"], json!({"_id": 1, "status": "paid", "note": "x"}));
        assert_eq!(events[2]["document"], Value::Null);
    }
}

#[tokio::test]
async fn images_are_exact_and_none_is_none() {
    let (exact, none) =
        tokio::join!(events_with("documents: exact, before: true", true), events_with("documents: none", true));
    assert_eq!(exact[0]["document"], json!({"_id": 1, "status": "paid"}));
    assert_eq!(exact[0]["before"], json!({"_id": 1, "status": "new"}));
    assert_eq!(exact[3]["before"], json!({"_id": 2, "status": "paid"}));
    assert!(none.iter().all(|event| event["document"].is_null() && event["before"].is_null()));
}

#[tokio::test]
async fn a_change_over_16_mb_arrives_whole_through_a_crash() {
    let shop = Shop::on(&Mongo::shared().await).await;
    keep_images(&shop).await;
    let [old, new] = ["a", "b"].map(|letter| letter.repeat(9 << 20));
    shop.insert("orders", doc! {"_id": 1, "text": &old}).await;
    let opgate = Opgate::run(&shop.orders("documents: exact, before: true")).await;
    shop.collection("orders").update_one(doc! {"_id": 1}, doc! {"$set": {"text": &new}}).await.unwrap();
    opgate.restart().await;
    let event = &shop.hook.wait_events(1).await[0];
    let texts = [&event["before"]["text"], &event["document"]["text"], &event["changes"]["updated"]["text"]];
    assert!(texts == [&old, &new, &new]);
}

/// Whenever a crash comes, the saved position is one of these.
#[tokio::test]
async fn no_position_lies_between_the_fragments_of_a_change() {
    let shop = Shop::on(&Mongo::shared().await).await;
    keep_images(&shop).await;
    shop.insert("orders", doc! {"_id": 1, "text": "a".repeat(9 << 20)}).await;
    let mongo = opgate_mongo::connect(&shop.uri).await.unwrap();
    let mut position = Position::after(mongo.deployment().await.unwrap().time);
    shop.collection("orders").update_one(doc! {"_id": 1}, doc! {"$set": {"text": "b".repeat(9 << 20)}}).await.unwrap();
    let namespaces = vec![format!("{}.orders", shop.db.name()).parse().unwrap()];
    let watch = Watch { before: true, documents: opgate_config::Documents::Exact, ..Watch::new("shop", namespaces) };
    for _ in 0..2 {
        let mut changes = Changes::open(&mongo, watch.clone(), Some(position.clone())).await.unwrap();
        let event = loop {
            let mut batch = changes.next().await.unwrap();
            match batch.changes.pop() {
                Some(change) => break change.event,
                None => position = batch.position,
            }
        };
        assert!(
            [event.before, event.document, event.changes].iter().flatten().all(|part| part.as_bytes().len() > 9 << 20)
        );
        assert!(position.time() <= event.version);
    }
}

#[tokio::test]
async fn many_updates_of_large_documents_come_in_bounded_batches() {
    let shop = Shop::on(&Mongo::shared().await).await;
    let orders = shop.collection("orders");
    orders.insert_many((0..24).map(|id| doc! {"_id": id, "text": "a".repeat(1 << 20)})).await.unwrap();
    let mongo = opgate_mongo::connect(&shop.uri).await.unwrap();
    let from = Position::after(mongo.deployment().await.unwrap().time);
    for _ in 0..2 {
        orders.update_many(doc! {}, doc! {"$inc": {"n": 1}}).await.unwrap();
    }
    let watch = Watch::new("shop", vec![shop.db.name().parse().unwrap()]);
    let mut changes = Changes::open(&mongo, watch, Some(from)).await.unwrap();
    let mut seen = Vec::new();
    while seen.len() < 48 {
        let batch = changes.next().await.unwrap();
        assert!(batch.changes.iter().map(|change| change.event.size()).sum::<usize>() < 6 << 20);
        let documents = batch.changes.into_iter().map(|change| change.event.document.unwrap());
        seen.extend(documents.map(|document| (document.get_i32("n").unwrap(), document.get_i32("_id").unwrap())));
    }
    assert_eq!(seen, (1..=2).flat_map(|n| (0..24).map(move |id| (n, id))).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_pipeline_shapes_changes_and_reads() {
    let stages = "pipeline: {stream: [{$match: {fullDocument.listed: true}}, {$unset: fullDocument.secret}], \
                  read: [{$match: {listed: true}}, {$unset: secret}]}";
    let script = "pipeline: {script: \"(ns, stream) => { const p = stream ? 'fullDocument.' : ''; \
                  return ns.endsWith('.orders') ? [{$match: {[p + 'listed']: true}}, {$unset: p + 'secret'}] : [] }\"}";
    let check = async |pipeline| {
        let shop = Shop::on(&Mongo::shared().await).await;
        let order = |id| doc! {"_id": id, "listed": id % 2 == 0, "secret": 1};
        shop.collection("orders").insert_many((1..=4).map(order)).await.unwrap();
        let routes = "{name: orders, backfill: true, match: {namespace: DB.orders}, sinks: [{HOOK}]}";
        let _opgate = Opgate::run(&shop.config(pipeline, routes)).await;
        shop.until("read 4").await;
        shop.collection("orders").update_one(doc! {"_id": 2}, doc! {"$set": {"secret": 2}}).await.unwrap();
        shop.until("update 2").await;
        shop.collection("orders").drop().await.unwrap();
        shop.collection("orders").insert_many((5..=6).map(order)).await.unwrap();
        assert_eq!(shop.until("insert 6").await, ["read 2", "read 4", "update 2", "insert 6"]);
        for event in shop.events() {
            assert_eq!(event["document"], json!({"_id": event["key"]["_id"], "listed": true}));
        }
    };
    join_all([stages, script].map(check)).await;
}
