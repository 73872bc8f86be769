//! What differs on two shards: they share cluster times and `_id`s, and mongos hides their oplogs.

use std::collections::HashSet;

use bson::{Document, doc};
use opgate_tests::{Mongo, Opgate, until};
use serde_json::{Value, json};

use super::{
    Shop, restore::stops_for_lost_history, resume::refuses_a_seek_before_the_oplog,
    shard_moves::a_late_delete_loses_nothing,
};

/// One cluster serves every case, since it is slow to start.
#[tokio::test]
async fn two_shards_lose_and_confuse_nothing() {
    let mongo = Mongo::private().sharded().tiny_oplog().arg("--oplogMinRetentionHours=1").start().await;
    let on_shards = async |command: Document| {
        for member in [1, 2] {
            mongo.direct(member).await.database("admin").run_command(command.clone()).await.unwrap();
        }
    };
    on_shards(doc! {"setParameter": 1, "minSnapshotHistoryWindowInSeconds": 300}).await;
    updates_that_share_a_drops_time_arrive(&mongo).await;
    documents_that_share_an_id_are_told_apart(&mongo).await;
    the_full_document_step_uses_the_whole_key(&mongo).await;
    a_move_loses_no_leave_and_no_timer(&mongo).await;
    a_late_delete_loses_nothing(&mongo).await;

    let shop = sharded_orders(&mongo).await;
    let route = "{name: orders, match: {namespace: DB.orders, ops: [insert, drop]}, sinks: [{HOOK}]}";
    let opgate = Opgate::run(&shop.config("", route)).await;
    shop.collection("orders").drop().await.unwrap();
    shop.insert("orders", doc! {"_id": 1}).await;
    assert_eq!(shop.until("insert 1").await, ["drop", "insert 1"]);
    assert_eq!(shop.hook.events().len(), 2, "the stream goes on after its collection is dropped, with no repeat");

    let snapshot = mongo.snapshot().await;
    shop.insert("orders", doc! {"_id": 2}).await;
    shop.until("insert 2").await;
    mongo.restore(&snapshot).await;
    stops_for_lost_history(&opgate).await;
    opgate.cli(&["seek", "shop", "now"]).await.success();

    on_shards(doc! {"replSetResizeOplog": 1, "minRetentionHours": 0}).await;
    mongo.roll_oplog().await;
    refuses_a_seek_before_the_oplog(&opgate).await;
}

/// Regions from `m` on are on `shard1`. The others, and all other collections, are on `config`.
pub(super) async fn sharded_orders(mongo: &Mongo) -> Shop {
    let shop = Shop::on(mongo).await;
    let name = format!("{}.orders", shop.db.name());
    mongo.admin(doc! {"enableSharding": shop.db.name(), "primaryShard": "config"}).await;
    mongo.admin(doc! {"shardCollection": &name, "key": {"to.region": 1}}).await;
    mongo.admin(doc! {"moveRange": &name, "min": {"to.region": "m"}, "toShard": "shard1"}).await;
    shop
}

async fn updates_that_share_a_drops_time_arrive(mongo: &Mongo) {
    const ORDERS: usize = 2000;
    let shop = sharded_orders(mongo).await;
    let orders = shop.collection("orders");
    orders.insert_many((0..ORDERS as i32).map(|id| doc! {"_id": id, "to": {"region": "z"}})).await.unwrap();
    let route = "{name: all, match: {namespace: 'DB.*', ops: [insert, update, drop]}, sinks: [{HOOK}]}";
    let _opgate = Opgate::run(&shop.config("documents: none", route)).await;
    let count = |op: &str| shop.hook.events().iter().filter(|event| event["op"] == op).count();
    // Events of one time are sorted by their collections' random ids, so it takes a few drops for one to come first.
    for round in 1..=20 {
        let others = (0..4).map(|other| format!("other{round}_{other}"));
        for other in others.clone() {
            shop.db.create_collection(other).await.unwrap();
        }
        let update = orders.update_many(doc! {"to.region": "z"}, doc! {"$inc": {"n": 1}}).into_future();
        let drops = futures::future::join_all(others.map(async |other| shop.collection(&other).drop().await.unwrap()));
        tokio::join!(update, drops).0.unwrap();
        shop.insert("marks", doc! {"_id": round as i32}).await;
        shop.until(&format!("insert {round}")).await;
        assert_eq!((count("update"), count("drop")), (round * ORDERS, round * 4));
        let is_tie = |pair: &[Value]| pair[0]["op"] == "drop" && pair[0]["version"] == pair[1]["version"];
        if shop.events().windows(2).any(is_tie) {
            return;
        }
    }
    panic!("no update had the cluster time of a drop");
}

async fn documents_that_share_an_id_are_told_apart(mongo: &Mongo) {
    let shop = sharded_orders(mongo).await;
    let orders = shop.collection("orders");
    let key = |id: i32, region: &str| doc! {"_id": id, "to.region": region};
    let order = |(id, region): (i32, &str)| doc! {"_id": id, "to": {"region": region}, "first": region};
    orders.insert_many([(1, "a"), (1, "z"), (2, "a"), (2, "z"), (3, "a")].map(order)).await.unwrap();
    let route = "{name: orders, backfill: true, match: {namespace: DB.orders, ops: [read, update]}, sinks: [{HOOK}]}";
    let opgate = Opgate::run(&shop.config("", route)).await;
    shop.until("read 3").await;
    let reads: HashSet<String> = shop.events().iter().map(|event| event["document"].to_string()).collect();
    assert_eq!(reads.len(), 5, "a scan reads each document, under an event id of its own");

    opgate.stop().await;
    for (id, region) in [(1, "a"), (1, "z"), (2, "a"), (3, "a")] {
        orders.update_one(key(id, region), doc! {"$set": {"n": 1}}).await.unwrap();
    }
    orders.delete_one(key(2, "a")).await.unwrap();
    orders.update_one(key(3, "a"), doc! {"$set": {"to.region": "b"}}).await.unwrap();
    opgate.restart().await;
    let updates = || shop.events().into_iter().filter(|event| event["op"] == "update");
    until("five updates", async || updates().count() == 5).await;
    let found =
        |event: Value| json!([event["key"]["_id"], event["document"]["first"], event["document"]["to"]["region"]]);
    assert_eq!(
        updates().map(found).collect::<Value>(),
        json!([[1, "a", "a"], [1, "z", "z"], [2, "a", "a"], [3, "a", "a"], [3, "a", "b"]])
    );
}

async fn the_full_document_step_uses_the_whole_key(mongo: &Mongo) {
    let shop = sharded_orders(mongo).await;
    let orders = shop.collection("orders");
    let key = |id: i32, region: &str| doc! {"_id": id, "to.region": region};
    let order = |(id, region): (i32, &str)| doc! {"_id": id, "to": {"region": region}};
    orders.insert_many([(1, "a"), (1, "z"), (2, "a"), (2, "z")].map(order)).await.unwrap();
    let route = "{name: orders, match: {namespace: DB.orders, ops: [update]}, steps: [{full_document: {}}], \
                 sinks: [{HOOK}]}";
    let opgate = Opgate::run(&shop.config("documents: none", route)).await;
    opgate.stop().await;
    for (id, region) in [(1, "a"), (1, "z"), (2, "a")] {
        orders.update_one(key(id, region), doc! {"$set": {"n": 1}}).await.unwrap();
    }
    orders.delete_one(key(2, "a")).await.unwrap();
    opgate.restart().await;
    until("three updates", async || shop.events().len() == 3).await;
    let regions: Value = shop.events().iter().map(|event| event["document"]["to"]["region"].clone()).collect();
    assert_eq!(regions, json!(["a", "z", null]));
}

async fn a_move_loses_no_leave_and_no_timer(mongo: &Mongo) {
    let shop = sharded_orders(mongo).await;
    let orders = shop.collection("orders");
    let routes = "{name: timed, match: {namespace: DB.orders}, steps: [timer: {at: at}], sinks: [{HOOK}]}, \
                  {name: near, match: {namespace: DB.orders, query: {to.region: a}, when: [enter, leave]}, sinks: [{HOOK}]}";
    let opgate = Opgate::run(&shop.config("", routes)).await;
    let now = bson::DateTime::now();
    let later = now.saturating_add_millis(3_600_000);
    orders.insert_many([1, 2].map(|id| doc! {"_id": id, "to": {"region": "a"}, "at": later})).await.unwrap();
    shop.until("insert 2").await;

    // The write before it on the first shard makes the move's delete come after its insert.
    let mut session = mongo.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    for (id, fields) in [(1, doc! {"n": 1}), (2, doc! {"to.region": "z"})] {
        orders
            .update_one(doc! {"_id": id, "to.region": "a"}, doc! {"$set": fields})
            .session(&mut session)
            .await
            .unwrap();
    }
    session.commit_transaction().await.unwrap();
    orders.insert_one(doc! {"_id": 3, "to": {"region": "z"}, "at": now}).await.unwrap();
    shop.until("read 3").await;
    let waiting =
        async || opgate.cli(&["status", "--json"]).await.json()["routes"][0]["steps"]["waiting_documents"].take();
    opgate_tests::eventually_eq("the timers", json!(2), waiting).await;
    let has_left = |event: &Value| event["transition"] == "leave" && event["key"]["_id"] == 2;
    until("the leave", async || shop.events().iter().any(has_left)).await;
}
