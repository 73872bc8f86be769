//! Counts stay exact through crashes, replays and take-overs. MongoDB's own aggregation is the judge.

use std::{cell::Cell, collections::BTreeMap};

use bson::{DateTime, Document, doc};
use futures::TryStreamExt;
use mongodb::Database;
use opgate_tests::{Mongo, Nats, Opgate, eventually, eventually_eq, until};
use serde_json::{Value, json};

use super::{config, post};

const ROUTES: &str = "
  - name: events
    match: {namespace: $DB.history}
    sinks: [{stats: {time: at, dimensions: {shop: shop, status: status}, sizes: [5m, 1h]}}]
  - name: documents
    match: {namespace: $DB.orders}
    sinks: [{stats: {count: documents, time: at, dimensions: {shop: shop, status: status}, sizes: [5m, 1h]}}]";

/// By slice, shop and status.
type Buckets = BTreeMap<String, i64>;

#[tokio::test]
async fn every_bucket_equals_the_aggregation_after_kills_and_a_frozen_owner() {
    let (mongo, nats) = (Mongo::shared().await, Nats::start().await);
    let database = mongo.database();
    let control = Opgate::control(&config(&mongo, database.name(), ROUTES), &nats).spawn();
    let [tailer, router, first, second] =
        ["tailer", "router", "publisher-stats", "publisher-stats"].map(|stage| Opgate::stage(stage, &nats).spawn());
    control.ready().await;
    let total = async || counted(&control, "events", "1h").await.values().sum::<i64>();
    let progress = async || {
        let before = total().await;
        until("more to be counted", async || total().await > before).await;
    };
    let owner = async || {
        eventually("an owner", async || {
            let status = post(&control, "/api/Status", "").await.1;
            let name = status["routes"][0]["sinks"][0]["publisher"]["owner"].as_str()?;
            [&first, &second].into_iter().find(|replica| name.contains(&format!("-{}-", replica.id())))
        })
        .await
    };

    let finished = Cell::new(false);
    let faults = async {
        progress().await;
        // The stages before it repeat what they had not saved, so the same changes enter its queue again.
        for stage in [owner().await, &tailer, &router] {
            stage.process().restart();
        }
        progress().await;
        progress().await;
        let frozen = owner().await;
        frozen.freeze();
        until("another owner", async || owner().await.id() != frozen.id()).await;
        progress().await;
        frozen.thaw();
        progress().await;
        finished.set(true);
    };
    let started = DateTime::now().try_to_rfc3339_string().unwrap();
    tokio::join!(write(&database, &finished), faults);
    control.cli(&["seek", "shop", &started]).await.success();
    // Only a write that is counted after the replay shows that the replay added nothing.
    for collection in ["history", "orders"] {
        database.collection(collection).insert_one(doc! {"at": DateTime::now(), "shop": "last"}).await.unwrap();
    }

    for (route, collection) in [("events", "history"), ("documents", "orders")] {
        for (size, minutes) in [("5m", 5), ("1h", 60)] {
            let expected = aggregated(&database, collection, minutes).await;
            assert!(expected.len() > 20);
            eventually_eq(&format!("{route} by {size}"), expected, async || counted(&control, route, size).await).await;
        }
    }
}

/// Only adds to `history`, so that it holds one document for each event. `orders` are moved and deleted too.
async fn write(database: &Database, finished: &Cell<bool>) {
    let mut random = fastrand::Rng::with_seed(7);
    let mut ticks = tokio::time::interval(std::time::Duration::from_millis(50));
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let order = |random: &mut fastrand::Rng| {
        let at = DateTime::from_millis(1_772_323_200_000 + random.i64(0..30 * 3_600_000));
        doc! {"at": at, "shop": random.choice(["a", "b", "c"]), "status": random.choice([None, Some(1), Some(2)]).unwrap()}
    };
    while !finished.get() {
        ticks.tick().await;
        let history: Vec<_> = (0..10).map(|_| order(&mut random)).collect();
        database.collection::<Document>("history").insert_many(history).await.unwrap();
        let update = |_| doc! {"q": {"_id": random.i32(0..200)}, "u": order(&mut random), "upsert": true};
        let updates: Vec<_> = (0..5).map(update).collect();
        database.run_command(doc! {"update": "orders", "updates": updates}).await.unwrap();
        database.collection::<Document>("orders").delete_one(doc! {"_id": random.i32(0..200)}).await.unwrap();
    }
}

async fn counted(control: &Opgate, route: &str, size: &str) -> Buckets {
    let (_, rows) = post(control, &format!("/statistics?route={route}"), json!({"size": size})).await;
    let key = |row: &Value| json!([row["slice"], row["group"]["shop"], row["group"]["status"]]).to_string();
    rows.as_array().into_iter().flatten().map(|row| (key(row), row["count"].as_i64().unwrap())).collect()
}

async fn aggregated(database: &Database, collection: &str, minutes: i32) -> Buckets {
    let slice = doc! {"$toLong": {"$dateTrunc": {"date": "$at", "unit": "minute", "binSize": minutes}}};
    let group = doc! {"$group": {"_id": [slice, "$shop", "$status"], "count": {"$sum": 1_i64}}};
    let rows = database.collection::<Document>(collection).aggregate([group]).await.unwrap();
    let bucket = |row: Document| (json!(row.get("_id")).to_string(), row.get_i64("count").unwrap());
    rows.map_ok(bucket).try_collect().await.unwrap()
}
