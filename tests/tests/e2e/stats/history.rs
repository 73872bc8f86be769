//! Counts stay exact when history is read again, or read in another way.

use std::collections::BTreeMap;

use bson::{DateTime, Document, doc};
use futures::TryStreamExt;
use mongodb::{Collection, Database};
use opgate_tests::{Mongo, Opgate, Webhook, eventually, eventually_eq};
use serde_json::{Value, json};

use super::{config, post};

const ROUTES: &str = "
  - name: events
    match: {namespace: $DB.orders}
    sinks: [{stats: {dimensions: {status: status}, sizes: [1d]}}]
  - name: documents
    match: {namespace: $DB.orders}
    backfill: true
    sinks: [{stats: {count: documents, time: at, dimensions: {status: status, city: to.city}, sizes: [1d]}}]";

const DAY: i64 = 86_400_000;

/// `options` are the source's.
fn config_with(mongo: &Mongo, database: &Database, options: &str, routes: &str) -> String {
    config(mongo, database.name(), routes).replacen("{uri:", &format!("{{{options}, uri:"), 1)
}

fn orders(ids: std::ops::Range<i32>) -> impl Iterator<Item = Document> {
    ids.map(|id| doc! {"_id": id, "at": DateTime::from_millis(DAY), "status": "new", "to": {"city": "Oslo"}})
}

async fn rows(opgate: &Opgate, route: &str) -> Vec<Value> {
    post(opgate, &format!("/statistics?route={route}"), "{}").await.1.as_array().cloned().unwrap_or_default()
}

/// Inserts one more order, which is counted after everything before it, and compares both routes with the truth.
/// `events` is how many inserts and updates there were before that order.
async fn check(opgate: &Opgate, collection: &Collection<Document>, events: &mut i64) {
    let last = format!("last of {events}");
    collection.insert_one(doc! {"at": DateTime::from_millis(0), "status": &last}).await.unwrap();
    *events += 1;
    let group = doc! {"$group": {"_id": [{"$toLong": "$at"}, "$status", "$to.city"], "count": {"$sum": 1_i64}}};
    let bucket = |row: Document| (json!(row.get("_id")).to_string(), row.get_i64("count").unwrap());
    let expected: BTreeMap<_, _> =
        collection.aggregate([group]).await.unwrap().map_ok(bucket).try_collect().await.unwrap();
    let bucket = |row: &Value| {
        (
            json!([row["slice"], row["group"]["status"], row["group"]["city"]]).to_string(),
            row["count"].as_i64().unwrap(),
        )
    };
    eventually_eq("the documents", expected, async || rows(opgate, "documents").await.iter().map(bucket).collect())
        .await;
    let has_last = |rows: &Vec<Value>| rows.iter().any(|row| row["group"]["status"] == last);
    let rows = eventually("the last event", async || Some(rows(opgate, "events").await).filter(has_last)).await;
    assert_eq!(rows.iter().map(|row| row["count"].as_i64().unwrap()).sum::<i64>(), *events);
}

#[tokio::test]
async fn a_wiped_data_directory_and_the_earliest_start_change_no_count() {
    let mongo = Mongo::private().start().await;
    let database = mongo.database();
    let collection = database.collection::<Document>("orders");
    // The first run sees none of this, and the second all of it.
    collection.insert_many(orders(0..10)).await.unwrap();
    collection.drop().await.unwrap();
    collection.insert_many(orders(0..10)).await.unwrap();
    let unread = 20;
    let first = Opgate::run(&config_with(&mongo, &database, "start: now", ROUTES)).await;
    first.wait_for_log("scan finished").await;
    collection.delete_one(doc! {"_id": 0}).await.unwrap();
    collection.insert_many(orders(10..4000)).await.unwrap();
    collection.update_many(doc! {"_id": {"$lt": 100}}, doc! {"$set": {"status": "paid"}}).await.unwrap();
    let mut events = 3990 + 99;
    check(&first, &collection, &mut events).await;
    first.stop().await;

    collection.delete_one(doc! {"_id": 1}).await.unwrap();
    collection.update_one(doc! {"_id": 2}, doc! {"$set": {"status": "sent"}}).await.unwrap();
    events += unread + 1;
    let second = Opgate::run(&config_with(&mongo, &database, "start: earliest", ROUTES)).await;
    second.wait_for_log("scan finished").await;
    check(&second, &collection, &mut events).await;
}

#[tokio::test]
async fn a_switch_of_readers_repeats_nothing_and_a_seek_after_it_counts_nothing_twice() {
    let (mongo, hook) = (Mongo::private().start().await, Webhook::start().await);
    let database = mongo.database();
    let (collection, unwatched) = (database.collection::<Document>("orders"), database.collection::<Document>("other"));
    let routes = format!(
        "{ROUTES}\n  - {{name: hook, match: {{namespace: $DB.orders, ops: [insert]}}, sinks: [{{rest: {{url: '{}'}}}}]}}",
        hook.url()
    );
    let config = |read: &str| config_with(&mongo, &database, &format!("read: {read}"), &routes);
    let opgate = Opgate::run(&config("change_stream")).await;
    let switch = async |read| {
        opgate.stop().await;
        opgate.write("opgate.yaml", &config(read));
        opgate.restart().await;
    };
    let started = DateTime::now().try_to_rfc3339_string().unwrap();
    for (first, read) in [(0, "oplog"), (100, "change_stream"), (200, "oplog")] {
        collection.insert_many(orders(first..first + 100)).await.unwrap();
        eventually_eq("the requests", first as usize + 100, async || hook.accepted().len()).await;
        switch(read).await;
    }
    let mut events = 300;
    check(&opgate, &collection, &mut events).await;
    eventually_eq("each insert once", 301, async || hook.accepted().len()).await;

    // One transaction that spans two oplog entries, changes one order three times, and has unwatched writes between.
    let mut session = mongo.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    for status in ["paid", "sent", "paid"] {
        unwatched.insert_one(doc! {"text": "x".repeat(6 << 20)}).session(&mut session).await.unwrap();
        collection.update_one(doc! {"_id": 0}, doc! {"$set": {"status": status}}).session(&mut session).await.unwrap();
    }
    session.commit_transaction().await.unwrap();
    collection.insert_many(orders(300..900)).await.unwrap();
    events += 603;
    check(&opgate, &collection, &mut events).await;
    for read in ["change_stream", "oplog"] {
        switch(read).await;
        opgate.cli(&["seek", "shop", &started]).await.success();
        check(&opgate, &collection, &mut events).await;
    }
}

#[tokio::test]
async fn an_update_without_a_document_moves_it_by_its_changes() {
    let mongo = Mongo::shared().await;
    let database = mongo.database();
    let collection = database.collection::<Document>("orders");
    let opgate = Opgate::run(&config_with(&mongo, &database, "documents: none", ROUTES)).await;
    opgate.wait_for_log("scan finished").await;
    let started = DateTime::now().try_to_rfc3339_string().unwrap();
    collection.insert_many(orders(0..7)).await.unwrap();
    for (id, update) in [
        (0, doc! {"$set": {"status": "paid"}}),
        (0, doc! {"$set": {"to.city": "Rome"}}),
        (1, doc! {"$set": {"to": {"city": "Bern"}}}),
        (2, doc! {"$unset": {"to": 1, "status": 1}}),
        (3, doc! {"$set": {"at": DateTime::from_millis(2 * DAY)}}),
        (4, doc! {"$set": {"to.street": "High Street"}}),
        (5, doc! {"$set": {"status": {"code": 1}}}),
    ] {
        collection.update_one(doc! {"_id": id}, update).await.unwrap();
    }
    let mut events = 14;
    check(&opgate, &collection, &mut events).await;
    opgate.cli(&["seek", "shop", &started]).await.success();
    check(&opgate, &collection, &mut events).await;

    collection.update_one(doc! {"_id": 5}, doc! {"$set": {"status.code": 2}}).await.unwrap();
    let letters = async || opgate.cli(&["dead-letters", "list", "--json"]).await.success().stdout;
    opgate.until("a dead letter", async || letters().await.contains("a part of `status`")).await;
}
