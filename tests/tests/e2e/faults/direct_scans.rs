//! Backfills in one process, whose stages pass the reads in memory while they keep up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use bson::{Document, doc};
use futures::TryStreamExt;
use mongodb::Collection;
use opgate_tests::{Mongo, Nats, Opgate, Reply, Webhook, until};

use super::direct::stored;

/// Fills a new collection, and gives it with a config that backfills it to the webhook with these options.
async fn prepare(hook: &Webhook, count: i32, text_bytes: usize, options: &str) -> (Collection<Document>, String) {
    let mongo = Mongo::shared().await;
    let database = mongo.database();
    let (orders, text) = (database.collection::<Document>("orders"), "a".repeat(text_bytes));
    orders.insert_many((0..count).map(|id| doc! {"_id": id, "n": 0, "text": text.as_str()})).await.unwrap();
    let config = format!(
        "sources: {{shop: {{uri: '{}'}}}}
routes: [{{name: orders, backfill: true, match: {{namespace: {}.orders}}, sinks: [rest: {{url: '{}', {options}}}]}}]",
        mongo.uri(),
        database.name(),
        hook.url()
    );
    (orders, config)
}

/// Backfills documents of 100 KB to a sink that answers after `delay`. If all were stored, the two queues together would
/// get a message for each.
async fn expect_few_messages(documents: i32, delay: Duration, fewer_than: u64) {
    let (nats, hook) = (Nats::start().await, Webhook::start().await);
    hook.reply_with(move |_| Reply::ok().after(delay));
    let (_, config) = prepare(&hook, documents, 100 << 10, "concurrency: 128").await;
    let opgate = Opgate::new(&config).nats(&nats).start().await;

    // On a busy machine the sink can fall behind, and storing is then correct. So one backfill of many is enough.
    let mut before = 0;
    for round in 1..=20 {
        hook.wait_accepted(documents as usize).await;
        opgate.until("the scan's end", async || opgate.logs().matches("scan finished").count() >= round).await;
        hook.take();
        let after = stored(&nats).await;
        if after - before < fewer_than {
            return;
        }
        before = after;
        opgate.cli(&["backfill", "orders"]).await.success();
    }
    panic!("20 backfills stored {before} messages");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_backfill_to_a_quick_sink_stores_almost_nothing() {
    expect_few_messages(100, Duration::ZERO, 20).await;
}

/// The end of a scan waits for what came before it, so the last 90 or so documents may be stored.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_backfill_to_a_slow_sink_stores_only_its_end() {
    expect_few_messages(300, Duration::from_millis(1600), 150).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_kill_in_a_backfill_under_updates_loses_no_document() {
    const COUNT: i32 = 4000;
    let hook = Webhook::start().await;
    let (orders, config) = prepare(&hook, COUNT, 200, "batch: {max_events: 100}, concurrency: 4").await;
    // The sink is quick until it has had this many reads, and then answers nothing.
    let (reads, limit) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(1000)));
    let (counted, allowed) = (reads.clone(), limit.clone());
    hook.reply_with(move |request| {
        if counted.load(Ordering::SeqCst) >= allowed.load(Ordering::SeqCst) {
            return Reply::status(503).after(Duration::from_secs(3600));
        }
        counted.fetch_add(request.events().iter().filter(|event| event["op"] == "read").count(), Ordering::SeqCst);
        Reply::ok()
    });
    let opgate = Opgate::run(&config).await;

    let updates = async {
        // Most documents get no update, so only the backfill can deliver them.
        for id in (0..COUNT).step_by(97).cycle() {
            orders.update_one(doc! {"_id": id}, doc! {"$inc": {"n": 1}}).await.unwrap();
            if limit.load(Ordering::SeqCst) == usize::MAX {
                break;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let kills = async {
        for next_limit in [2500, usize::MAX] {
            until("more reads", async || reads.load(Ordering::SeqCst) >= limit.load(Ordering::SeqCst)).await;
            opgate.kill();
            limit.store(next_limit, Ordering::SeqCst);
            opgate.restart().await;
        }
    };
    tokio::join!(updates, kills);

    let documents: Vec<Document> = orders.find(doc! {}).await.unwrap().try_collect().await.unwrap();
    let number = |document: &Document, field: &str| i64::from(document.get_i32(field).unwrap());
    let expected: BTreeMap<i64, i64> =
        documents.iter().map(|found| (number(found, "_id"), number(found, "n"))).collect();
    let (mut last, mut seen) = (BTreeMap::new(), 0);
    until("the sink to end on the newest state of every document", async || {
        let accepted = hook.accepted();
        for event in accepted[seen..].iter().flat_map(|request| request.events()) {
            last.insert(event["key"]["_id"].as_i64().unwrap(), event["document"]["n"].as_i64().unwrap());
        }
        seen = accepted.len();
        last == expected
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_backfill_to_a_sink_that_hangs_stops_reading_until_the_sink_answers() {
    // The scan may be 24 chunks of 1,000 ahead in each of three places: in memory, and in each of the two queues.
    const COUNT: i32 = 90_000;
    // Longer than the writers wait, one after the other, before they store what they have in memory.
    const STILL_FOR: Duration = Duration::from_secs(6);
    let hook = Webhook::start().await;
    let (_, config) = prepare(&hook, COUNT, 0, "batch: {max_events: 1000}, concurrency: 1").await;
    hook.hold();
    let opgate = Opgate::run(&config).await;
    // None before the scan, and after it.
    let done = async || {
        let status = opgate.cli(&["status", "--json"]).await.success().json();
        status["sources"][0]["tailer"]["scans"][0]["done"].as_u64()
    };
    until("the first request", async || !hook.requests().is_empty()).await;

    let (mut read, mut since) = (None, Instant::now());
    until("the scan to stand still", async || {
        assert!(!opgate.logs().contains("scan finished"), "the queues took the whole collection");
        let now = done().await;
        if now != read {
            (read, since) = (now, Instant::now());
        }
        read > Some(0) && since.elapsed() > STILL_FOR
    })
    .await;
    assert!(read < Some(80_000), "the scan read {read:?} documents");

    hook.release();
    until("the scan to go on", async || done().await > read || opgate.logs().contains("scan finished")).await;
}
