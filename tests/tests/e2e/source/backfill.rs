//! Scans: each new sink gets the existing documents once, whatever their ids and wherever a crash falls.

use bson::{Bson, doc, oid::ObjectId};
use opgate_tests::{Mongo, Opgate, Process, Webhook, eventually, opgate, until};
use serde_json::json;

use super::{Shop, summary, tailer};

const BACKFILL: &str = "{name: orders, backfill: true, match: {namespace: DB.orders}, sinks: [{HOOK}]}";

fn mixed_ids() -> [Bson; 6] {
    [Bson::MinKey, 3.into(), "k".into(), doc! {"z": 1}.into(), ObjectId::new().into(), Bson::MaxKey]
}

#[tokio::test]
async fn pages_of_one_cross_id_types_from_a_stored_cursor() {
    let shop = Shop::on(&Mongo::shared().await).await;
    let ids = mixed_ids();
    shop.collection("orders").insert_many(ids.iter().rev().map(|id| doc! {"_id": id})).await.unwrap();
    let mongo = opgate_mongo::connect(&shop.uri).await.unwrap();
    let now = mongo.deployment().await.unwrap().time;
    let (mut after, mut read) = (None, Vec::new());
    loop {
        let page = mongo.collection(shop.db.name(), "orders").after(now).page(after.as_deref(), 1).await.unwrap();
        read.extend(page.documents.iter().map(|found| Bson::try_from(found.get("_id").unwrap().unwrap()).unwrap()));
        after = page.last;
        if after.is_none() {
            break;
        }
    }
    assert_eq!(read, ids);
}

/// MongoDB cannot read an order whose `open` is 0, so a scan stands still at the chunk that holds it.
fn gated(shop: &Shop) -> String {
    let routes = BACKFILL.replace("DB.orders", "DB.orders, ops: [read, insert]");
    shop.config("pipeline: {read: [{$set: {open: {$divide: [1, $open]}}}]}", &routes)
}

async fn open(shop: &Shop, id: impl Into<Bson>) {
    shop.collection("orders").update_one(doc! {"_id": id.into()}, doc! {"$set": {"open": 1}}).await.unwrap();
}

#[tokio::test]
async fn mixed_ids_all_arrive_with_a_crash_after_each() {
    let shop = Shop::on(&Mongo::shared().await).await;
    let ids = mixed_ids();
    // Documents this large are read one to a chunk.
    let orders = ids.iter().zip(0..).map(|(id, n)| doc! {"_id": id, "n": n, "open": 0, "text": "a".repeat(350 << 10)});
    shop.collection("orders").insert_many(orders).await.unwrap();
    let opgate = Opgate::run(&gated(&shop)).await;
    for (place, id) in ids.iter().enumerate() {
        opgate.kill();
        open(&shop, id).await;
        opgate.restart().await;
        until("one more document", async || shop.events().len() > place).await;
    }
    let events = shop.events();
    assert_eq!(events.iter().map(|event| &event["document"]["n"]).collect::<Vec<_>>(), [0, 1, 2, 3, 4, 5]);
    assert!(events.iter().all(|event| event["op"] == "read"));
}

#[tokio::test]
async fn a_crash_repeats_only_the_chunks_in_flight_and_a_restart_nothing() {
    const COUNT: usize = 5300;
    let shop = Shop::on(&Mongo::shared().await).await;
    let orders = (0..COUNT as i32).map(|id| doc! {"_id": id, "open": i32::from(id != 5000)});
    shop.collection("orders").insert_many(orders).await.unwrap();
    let opgate = Opgate::run(&gated(&shop)).await;
    let stuck = eventually("the scan's failure in status", async || {
        Some(tailer(&opgate).await).filter(|tailer| tailer["last_error"].to_string().contains("cannot be read again"))
    })
    .await;
    let scan = &stuck["scans"][0];
    assert_eq!((&scan["total"], &scan["sinks"]), (&json!(COUNT), &json!(["orders/rest"])));
    assert!(scan["done"].as_u64() > Some(4000), "{scan}");
    // Chunks that pass in memory are in no queue. The held insert is stored, and so confirms all that came before it.
    shop.hook.hold();
    shop.insert("orders", doc! {"_id": -1}).await;
    until("a stored batch", async || {
        let status = opgate.cli(&["status", "--json"]).await.json();
        status["routes"][0]["sinks"][0]["publisher"]["queue_batches"].as_u64() > Some(0)
    })
    .await;
    shop.hook.release();
    shop.until("insert -1").await;
    // A sink can be several chunks ahead of its saved cursor, and the crash would repeat those too.
    until("empty queues", async || {
        let status = opgate.cli(&["status", "--json"]).await.json();
        let readers = [&status["sources"][0]["router"], &status["routes"][0]["sinks"][0]["publisher"]];
        readers.iter().all(|reader| reader["queue_batches"] == 0)
    })
    .await;

    opgate.kill();
    open(&shop, 5000).await;
    opgate.restart().await;
    assert_eq!(shop.until(&format!("read {}", COUNT - 1)).await.len(), COUNT + 1);
    opgate.wait_for_log("scan finished").await;
    let repeats = shop.hook.events().len() - (COUNT + 1);
    assert!(repeats <= 2001, "{repeats} events came twice");

    opgate.stop().await;
    shop.hook.take();
    opgate.restart().await;
    shop.insert("orders", doc! {"_id": -2}).await;
    assert_eq!(shop.until("insert -2").await, ["insert -2"]);
    assert_eq!(opgate.logs().matches("scan started").count(), 1);
}

#[tokio::test]
async fn only_a_new_sink_is_backfilled_unless_the_operator_asks() {
    let shop = Shop::on(&Mongo::shared().await).await;
    shop.insert("a", doc! {"_id": 1}).await;
    shop.insert("b", doc! {"_id": 2}).await;
    shop.db.run_command(doc! {"create": "c", "viewOn": "a", "pipeline": []}).await.unwrap();
    let routes = BACKFILL.replace("DB.orders", "'DB.*'");
    let opgate = Opgate::run(&shop.config("", &routes)).await;
    shop.until("read 2").await;

    let second = Webhook::start().await;
    let both = format!("[{{HOOK}}, {{name: second, rest: {{url: '{}/', concurrency: 1}}}}]", second.url());
    opgate.write("opgate.yaml", &shop.config("", &routes.replace("[{HOOK}]", &both)));
    opgate.cli(&["apply", "-c", "opgate.yaml"]).await.success();
    assert_eq!(second.wait_events(2).await.iter().map(summary).collect::<Vec<_>>(), ["read 1", "read 2"]);
    shop.insert("a", doc! {"_id": 3}).await;
    assert_eq!(shop.until("insert 3").await, ["read 1", "read 2", "insert 3"]);

    opgate.cli(&["backfill", "orders"]).await.success();
    let events = shop.hook.wait_events(6).await;
    assert_eq!(events[3..].iter().map(summary).collect::<Vec<_>>(), ["read 1", "read 3", "read 2"]);
}

#[tokio::test]
async fn a_sharded_cluster_is_read_through_mongos() {
    let mongo = Mongo::private().sharded().start().await;
    let shop = Shop::on(&mongo).await;
    let name = format!("{}.orders", shop.db.name());
    mongo.admin(doc! {"enableSharding": shop.db.name(), "primaryShard": "config"}).await;
    mongo.admin(doc! {"shardCollection": &name, "key": {"to.region": 1}}).await;
    mongo.admin(doc! {"moveRange": &name, "min": {"to.region": "m"}, "toShard": "shard1"}).await;
    let order = |id: i32, region: &str| doc! {"_id": id, "to": {"region": region}};
    shop.collection("orders").insert_many([order(1, "z"), order(2, "a")]).await.unwrap();
    let _opgate = Opgate::run(&shop.config("", BACKFILL)).await;
    shop.until("read 2").await;
    let tail = Process::spawn("tail", opgate(&["tail", &name, "--uri", &shop.uri]));
    tail.wait_for_log("listening").await;
    shop.insert("orders", order(3, "a")).await;
    shop.collection("orders").update_one(doc! {"_id": 1}, doc! {"$set": {"n": 1}}).await.unwrap();
    assert_eq!(shop.until("update 1").await, ["read 1", "read 2", "insert 3", "update 1"]);
    let update = &shop.events()[3];
    assert_eq!((&update["key"]["to.region"], &update["document"]["n"]), (&json!("z"), &json!(1)));
    tail.until("a change from each shard", async || tail.stdout().matches('\n').count() == 2).await;
    assert!(tail.stdout().lines().last().unwrap().contains(update["version"].as_str().unwrap()));

    let plan =
        opgate_config::Plan::check(&opgate_config::ConfigSource::from_text("c", shop.orders("read: oplog"))).unwrap();
    assert!(opgate_mongo::check_source(&plan, &plan.sources[0]).await[0].cause.contains("through mongos"));
}
