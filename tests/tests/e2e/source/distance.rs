//! A distant MongoDB is read in large replies and several queries at once, with the same events in the same order.

use std::{collections::HashMap, time::Duration};

use bson::doc;
use futures::future::join_all;
use opgate_config::Read;
use opgate_event::Op;
use opgate_mongo::{Changes, Position, Watch};
use opgate_tests::{Mongo, Opgate, until};

use super::{Shop, tailer};

const FAR: Duration = Duration::from_millis(60);
const BACKFILL: &str = "{name: orders, backfill: true, match: {namespace: DB.orders}, sinks: [{HOOK}]}";

async fn fill(shop: &Shop, count: i32, text_bytes: usize) {
    let orders = (0..count).map(|id| doc! {"_id": id, "n": 0, "text": "a".repeat(text_bytes)});
    shop.collection("orders").insert_many(orders).await.unwrap();
}

#[tokio::test]
async fn a_backlog_comes_in_large_replies_and_resumes_from_any_batch() {
    const COUNT: i32 = 6000;
    let server = Mongo::shared().await;
    let shop = Shop::on(&server).await;
    let from = Position::after(opgate_mongo::connect(&shop.uri).await.unwrap().deployment().await.unwrap().time);
    fill(&shop, COUNT, 1000).await;
    shop.collection("orders").update_many(doc! {}, doc! {"$set": {"n": 1}}).await.unwrap();
    shop.insert("other", doc! {"_id": 0, "n": 0}).await;
    shop.collection("other").drop().await.unwrap();
    shop.insert("orders", doc! {"_id": -1, "n": 0}).await;
    let mut expected: Vec<_> = (0..COUNT).map(|id| (Op::Insert, Some((id, 0)))).collect();
    expected.extend((0..COUNT).map(|id| (Op::Update, Some((id, 1)))));
    expected.extend([(Op::Insert, Some((0, 0))), (Op::Drop, None), (Op::Insert, Some((-1, 0)))]);

    let check = async |read| {
        let proxy = server.proxy(FAR).await;
        let mongo = opgate_mongo::connect(&proxy.uri).await.unwrap();
        let all = Watch::new("shop", vec![shop.db.name().parse().unwrap()]);
        let watch = Watch { read, ops: vec![Op::Insert, Op::Update, Op::Drop], ..all };
        let mut changes = Changes::open(&mongo, watch.clone(), Some(from.clone())).await.unwrap();
        // Once among the inserts and once among the updates, while later batches are on their way.
        let (mut seen, mut resumptions) = (Vec::new(), vec![COUNT + 2000, COUNT - 1500]);
        while seen.len() < expected.len() {
            let batch = changes.next().await.unwrap();
            assert!(batch.changes.len() == 1 || batch.changes.iter().all(|change| change.event.op.is_document()));
            for event in batch.changes.into_iter().map(|change| change.event) {
                let document = event.document.map(|found| (found.get_i32("_id").unwrap(), found.get_i32("n").unwrap()));
                seen.push((event.op, document));
            }
            if resumptions.pop_if(|at| seen.len() >= *at as usize).is_some() {
                changes = Changes::resume(&mongo, watch.clone(), batch.position, batch.history).await.unwrap();
            }
        }
        assert!(seen == expected, "{read:?}: {:?}", seen.iter().zip(&expected).find(|(seen, own)| seen != own));
        let (replies, queries) = (proxy.traffic("getMore"), proxy.traffic("aggregate"));
        assert!(replies.largest_reply > 4 << 20, "{read:?}: {replies:?}");
        assert!(queries.most_at_once > 1, "{read:?}: {queries:?}");
    };
    join_all([Read::ChangeStream, Read::Oplog].map(check)).await;
}

#[tokio::test]
async fn a_backfill_that_reads_ahead_is_never_older_than_a_change_before_it() {
    const COUNT: usize = 12_000;
    let server = Mongo::shared().await;
    let (mut shop, proxy) = (Shop::on(&server).await, server.proxy(FAR).await);
    shop.uri.clone_from(&proxy.uri);
    fill(&shop, COUNT as i32, 0).await;
    let opgate = Opgate::run(&shop.config("", BACKFILL)).await;
    let orders = shop.collection("orders");
    let (mut rounds, mut has_crashed) = (0, false);
    // Each round updates a document in every chunk, and deletes one near the end.
    let updated = doc! {"_id": {"$in": (0..COUNT as i32).step_by(500).collect::<Vec<_>>()}};
    until("the end of the scan", async || {
        rounds += 1;
        orders.update_many(updated.clone(), doc! {"$set": {"n": rounds}}).await.unwrap();
        orders.delete_one(doc! {"_id": COUNT as i32 - 1 - rounds % 400}).await.unwrap();
        if !has_crashed && shop.hook.events().len() > 2000 {
            opgate.kill();
            opgate.restart().await;
            has_crashed = true;
        }
        has_crashed && opgate.logs().contains("scan finished")
    })
    .await;
    shop.insert("orders", doc! {"_id": -1, "n": 0}).await;
    shop.until("insert -1").await;

    // Each document's newest state, which is None once it is deleted.
    let mut newest = HashMap::<i64, Option<i64>>::new();
    for event in shop.events() {
        let (id, n) = (event["key"]["_id"].as_i64().unwrap(), event["document"]["n"].as_i64());
        let before = newest.insert(id, n);
        let is_older = before.is_some_and(|before| before.is_none() || n < before);
        assert!(!(event["op"] == "read" && is_older), "{event} follows {before:?}");
    }
    assert_eq!(newest.len(), COUNT + 1);
    assert!((0..COUNT as i64).step_by(500).all(|id| newest[&id] == Some(rounds.into())));
}

#[tokio::test]
async fn a_backfill_that_reads_ahead_sends_nothing_from_before_a_drop() {
    let server = Mongo::shared().await;
    let (mut shop, proxy) = (Shop::on(&server).await, server.proxy(FAR).await);
    shop.uri.clone_from(&proxy.uri);
    fill(&shop, 30_000, 0).await;
    // The scan stops some twenty chunks ahead of its sink, with more of them read.
    shop.hook.hold();
    let config = shop.config("", &BACKFILL.replace("DB.orders", "DB.orders, ops: [read, insert, drop]"));
    let opgate = Opgate::run(&config).await;
    until("most of the scan", async || tailer(&opgate).await["scans"][0]["done"].as_u64() > Some(15_000)).await;
    shop.collection("orders").drop().await.unwrap();
    shop.hook.release();
    opgate.wait_for_log("scan finished").await;
    shop.insert("orders", doc! {"_id": -1}).await;
    let events = shop.until("insert -1").await;
    assert_eq!(events[events.len() - 2..], ["drop", "insert -1"]);
}
