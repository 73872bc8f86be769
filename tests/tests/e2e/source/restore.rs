//! A deployment that was restored from a snapshot, or rebuilt, has lost the source's history.

use bson::doc;
use futures::future::join_all;
use opgate_tests::{Mongo, Opgate, Search, eventually_eq, until};
use serde_json::{Value, json};

use super::{READERS, Shop, problem, tailer};

const RESTORED: &str = "restored or rebuilt";

pub async fn stops_for_lost_history(opgate: &Opgate) {
    assert!(problem(opgate, RESTORED).await.contains("opgate seek shop TIME"));
    assert_eq!(tailer(opgate).await["state"], "history_lost");
    assert!(!opgate.is_ready().await);
}

/// Inserts an order, and waits for it.
async fn flows(shop: &Shop, id: i32) {
    shop.insert("orders", doc! {"_id": id, "n": 0}).await;
    shop.until(&format!("insert {id}")).await;
}

async fn holds(shop: &Shop, expected: Value) {
    let copies = async || {
        let hits = Search::shared().hits(&format!("{}.orders", shop.db.name())).await;
        hits.iter().map(|hit| (hit["_id"].as_str().unwrap(), hit["_source"]["n"].clone())).collect::<Value>()
    };
    eventually_eq("the index", expected, copies).await;
}

/// One server serves every case, since each start of it is slow.
#[tokio::test]
async fn a_restore_or_a_rebuild_is_lost_history_and_a_crash_is_not() {
    let mut mongo = Mongo::private().auth().start().await;
    let start = async |options: &str, may_read_oplog: bool| {
        let mut shop = Shop::on(&mongo).await;
        if !may_read_oplog {
            shop.uri = mongo.user(shop.db.name(), &[("read", shop.db.name())]).await;
        }
        let index = format!("{{elastic: {{url: '{}'}}}}", Search::shared().url());
        let sinks = if options.contains("backfill") { format!("{{HOOK}}, {index}") } else { "{HOOK}".to_owned() };
        let route = format!("{{name: orders, match: {{namespace: DB.orders}}, sinks: [{sinks}]}}");
        let opgate = Opgate::run(&shop.config(options, &route)).await;
        (shop, opgate)
    };
    let stopping = join_all([start(READERS[0], true), start(READERS[1], true), start("", false)]).await;
    let mirrors = ["on_history_lost: backfill", "on_history_lost: backfill, read: oplog"];
    let mirrors = join_all(mirrors.map(|options| start(options, true))).await;
    // It never reads a change.
    let (quiet_shop, quiet) = start("", false).await;
    let all = || stopping.iter().chain(&mirrors);

    join_all(all().map(|(shop, _)| flows(shop, 1))).await;
    mongo.restart().await;
    join_all(all().map(|(shop, _)| flows(shop, 2))).await;
    for (_, opgate) in all() {
        assert!(!opgate.logs().contains("history lost"));
    }

    let snapshot = mongo.snapshot().await;
    for (shop, _) in all() {
        shop.collection("orders").update_one(doc! {"_id": 1}, doc! {"$set": {"n": 1}}).await.unwrap();
        shop.collection("orders").delete_one(doc! {"_id": 2}).await.unwrap();
    }
    join_all(all().map(|(shop, _)| flows(shop, 3))).await;
    join_all(mirrors.iter().map(|(shop, _)| holds(shop, json!({"1": 1, "3": 0})))).await;
    // These two come back to a server that has been written past their checkpoints. The others reconnect.
    let stopped = [&stopping[0].1, &mirrors[1].1];
    join_all(stopped.map(|opgate| opgate.stop())).await;
    mongo.restore(&snapshot).await;
    join_all(all().map(|(shop, _)| shop.insert("orders", doc! {"_id": 4, "n": 0}))).await;
    stopped.iter().for_each(|opgate| opgate.process().restart());

    join_all(mirrors.iter().map(async |(shop, opgate)| {
        holds(shop, json!({"1": 0, "2": 0, "4": 0})).await;
        until("the gap in status", async || tailer(opgate).await["gaps"].to_string().contains(RESTORED)).await;
    }))
    .await;
    join_all(stopping.iter().map(async |(shop, opgate)| {
        stops_for_lost_history(opgate).await;
        opgate.stop().await;
        opgate.process().restart();
        stops_for_lost_history(opgate).await;
        opgate.cli(&["seek", "shop", "now"]).await.success();
        flows(shop, 5).await;
        until("the seek's gap", async || tailer(opgate).await["gaps"].to_string().contains("missing for orders")).await;
    }))
    .await;
    quiet.ready().await;

    join_all(stopped.map(|opgate| opgate.stop())).await;
    mongo.rebuild().await;
    for shop in [&stopping[2].0, &quiet_shop] {
        mongo.user(shop.db.name(), &[("read", shop.db.name())]).await;
    }
    // This one scans before its collection is back.
    mirrors[0].1.wait_for_log("not sweeping the index").await;
    for (shop, _) in &mirrors {
        let orders = mongo.client().database(shop.db.name()).collection("orders");
        orders.insert_one(doc! {"_id": 6, "n": 0}).await.unwrap();
    }
    stopped.iter().for_each(|opgate| opgate.process().restart());
    join_all(stopping.iter().map(|(_, opgate)| opgate).chain([&quiet]).map(stops_for_lost_history)).await;
    for (shop, _) in &mirrors {
        holds(shop, json!({"6": 0})).await;
        Search::shared().request("DELETE", &format!("{}.orders", shop.db.name()), Value::Null).await;
    }
}

#[tokio::test]
async fn a_rollback_or_a_lagging_secondary_is_not_lost_history() {
    let mongo = Mongo::private().members(3).start().await;
    let start = async |options: &str| {
        let shop = Shop::on(&mongo).await;
        let opgate = Opgate::run(&shop.orders(options)).await;
        flows(&shop, 1).await;
        (shop, opgate)
    };
    let sources = join_all([READERS[1], READERS[0]].map(start)).await;
    let primary = mongo.primary().await;
    let secondaries = [(primary + 1) % 3, (primary + 2) % 3];
    let replication = async |member: usize, mode: &str| {
        let stop = doc! {"configureFailPoint": "stopReplProducer", "mode": mode};
        mongo.direct(member).await.database("admin").run_command(stop).await.unwrap();
    };

    // The checkpoint moves past a secondary, and the source is then pointed at that one.
    replication(secondaries[0], "alwaysOn").await;
    let (shop, opgate) = &sources[1];
    flows(shop, 2).await;
    opgate.stop().await;
    let lagging = format!("mongodb://{}/?directConnection=true", mongo.host(secondaries[0]));
    opgate.write("opgate.yaml", &shop.orders("").replace(&shop.uri, &lagging));
    opgate.process().restart();
    problem(opgate, "replication lag").await;

    // Only the primary gets this write, and it dies.
    replication(secondaries[1], "alwaysOn").await;
    let insert = doc! {"insert": "orders", "documents": [{"_id": "rolled back"}], "writeConcern": {"w": 1}};
    sources[0].0.db.run_command(insert).await.unwrap();
    mongo.member(primary).kill();
    join_all(secondaries.map(|member| replication(member, "off"))).await;
    until("another primary", async || mongo.primary().await != primary).await;
    for (shop, opgate) in &sources {
        flows(shop, 3).await;
        assert!(!opgate.logs().contains("history lost"));
    }
}
