//! Scans: each new sink gets the existing documents once, whatever their ids and wherever a crash falls.

use std::collections::HashSet;

use bson::{Bson, doc, oid::ObjectId};
use opgate_tests::{Mongo, Opgate, Webhook, eventually, until};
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

#[tokio::test]
async fn mixed_ids_all_arrive_with_a_crash_after_each() {
    let shop = Shop::on(&Mongo::shared().await).await;
    // Documents this large are read one to a chunk.
    let orders =
        mixed_ids().into_iter().zip(0..).map(|(id, n)| doc! {"_id": id, "n": n, "text": "a".repeat(600 << 10)});
    shop.collection("orders").insert_many(orders).await.unwrap();
    let opgate = Opgate::run(&shop.config("", BACKFILL)).await;
    let arrived = || {
        shop.hook
            .requests()
            .iter()
            .flat_map(|request| request.events())
            .map(|event| event["document"]["n"].to_string())
            .collect::<HashSet<_>>()
            .len()
    };
    let mut seen = 0;
    while seen < 6 {
        opgate.restart().await;
        seen = eventually("one more document", async || Some(arrived()).filter(|&now| now > seen)).await;
    }
    assert!(shop.events().iter().all(|event| event["op"] == "read"));
}

#[tokio::test]
async fn a_crash_repeats_only_the_chunks_in_flight_and_a_restart_nothing() {
    const COUNT: usize = 12_000;
    let shop = Shop::on(&Mongo::shared().await).await;
    let mut random = fastrand::Rng::with_seed(17);
    let mut text = || (0..300).map(|_| random.alphanumeric()).collect::<String>();
    let orders: Vec<_> = (0..COUNT as i32).map(|id| doc! {"_id": id, "text": text()}).collect();
    shop.collection("orders").insert_many(orders).await.unwrap();
    // With small queues and a sink that does not answer, the scan must stand still part-way.
    let routes = BACKFILL.replace("sinks:", "steps: [{transform: {script: 'e => e.key._id'}}], sinks:");
    let config = shop.config("", &routes) + "\nbus: {max_queue_size: 1MiB}";
    shop.hook.hold();
    let opgate = Opgate::run(&config).await;
    let progress = eventually("a scan under way", async || {
        Some(tailer(&opgate).await["scans"][0].clone()).filter(|scan| scan["done"].as_u64() > Some(2000))
    })
    .await;
    assert_eq!((&progress["total"], &progress["sinks"]), (&json!(COUNT), &json!(["orders/rest"])));
    opgate.kill();
    shop.hook.release();
    opgate.restart().await;
    let distinct = || shop.hook.events().iter().filter_map(|id| id.as_i64()).collect::<HashSet<_>>().len();
    until("every document", async || distinct() == COUNT).await;
    opgate.wait_for_log("scan finished").await;
    assert_eq!(opgate.logs().matches("scan started").count(), 1);
    let repeats = shop.hook.events().len() - COUNT;
    assert!(repeats <= 4000, "{repeats} documents came twice");

    opgate.stop().await;
    shop.hook.take();
    opgate.restart().await;
    shop.insert("orders", doc! {"_id": -1}).await;
    assert_eq!(shop.hook.wait_events(1).await, [json!(-1)]);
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
    shop.insert("orders", order(3, "a")).await;
    shop.collection("orders").update_one(doc! {"_id": 1}, doc! {"$set": {"n": 1}}).await.unwrap();
    assert_eq!(shop.until("update 1").await, ["read 1", "read 2", "insert 3", "update 1"]);
    let update = &shop.events()[3];
    assert_eq!((&update["key"]["to.region"], &update["document"]["n"]), (&json!("z"), &json!(1)));

    let plan = opgate_config::Plan::check(&opgate_config::Bundle::from_text("c", shop.orders("read: oplog"))).unwrap();
    assert!(opgate_mongo::check_source(&plan, &plan.sources[0]).await[0].cause.contains("through mongos"));
}
