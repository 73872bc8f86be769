//! An index with `when_full: skip` and a queue that is much smaller than its collection.

use std::ops::Range;

use bson::{Document, doc};
use opgate_tests::{Opgate, Process, eventually_eq, until};

use super::{Shop, proxy::Proxy, status};

const QUEUE: &str = "max_queue_size: 1MiB, when_full: skip";

/// 10 KB each, which neither compression nor the analyzer makes much work of.
fn noise(ids: Range<i32>) -> Vec<Document> {
    let mut random = fastrand::Rng::with_seed(ids.start as u64);
    ids.map(|id| doc! {"_id": id, "text": String::from_iter((0..10_000).map(|_| random.alphanumeric()))}).collect()
}

async fn is_skipping(opgate: &Opgate) -> bool {
    status(opgate).await["routes"][0]["sinks"][0]["publisher"]["skipping"] == true
}

/// What each sweep has removed.
fn sweeps(opgate: &Opgate) -> Vec<String> {
    let logs = opgate.logs();
    let lines = logs.lines().filter(|line| line.contains("swept the index"));
    lines.map(|line| line.split_once("removed=").unwrap().1.split(' ').next().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn a_scan_that_is_partly_skipped_sweeps_nothing_and_one_rescan_follows() {
    let shop = Shop::new().await;
    let proxy = Proxy::before(&shop.search).await;
    shop.insert("items", noise(0..400)).await;
    // The second sink keeps the scan going while the first one is down.
    let sinks = format!("elastic: {{url: '{}', {QUEUE}}}, stats: {{count: documents}}", proxy.url());
    let opgate =
        shop.run(&[&format!("{{name: r, backfill: true, match: {{namespace: DB.items}}, sinks: [{sinks}]}}")]).await;
    shop.mirrors("items", "items", doc! {}).await;
    opgate.wait_for_log("scan finished").await;
    let sink = async || status(&opgate).await["routes"][0]["sinks"][0]["publisher"].take();
    assert_eq!(sink().await["gap_events"], 0, "a scan overflowed the queue of a sink that works");

    proxy.rules().forbidden = Some("_bulk");
    opgate.cli(&["backfill", "r"]).await.success();
    until("reads to be skipped", async || is_skipping(&opgate).await).await;
    shop.delete("items", 7).await;
    shop.set("items", 8, doc! {"text": "changed"}).await;
    until("the router", async || status(&opgate).await["sources"][0]["router"]["queue_batches"] == 0).await;
    proxy.rules().forbidden = None;
    until("a sweep", async || !sweeps(&opgate).is_empty()).await;
    shop.mirrors("items", "items", doc! {}).await;
    // The delete may have come after the gap.
    assert!(matches!(&sweeps(&opgate)[..], [removed] if removed == "1" || removed == "0"), "{:?}", sweeps(&opgate));
    assert_eq!(opgate.logs().matches("scan started").count(), 3);
    assert_eq!(sink().await["gaps"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn drops_and_renames_in_a_gap_are_made_up_for_and_a_reindex_through_it_is_abandoned() {
    let shop = Shop::new().await;
    let opgate = shop
        .run(&[&format!(
            "{{name: r, match: {{namespace: DB}}, sinks: [elastic: {{url: URL, on_drop: delete, {QUEUE}}}]}}"
        )])
        .await;
    for collection in ["dropped", "renamed"] {
        shop.insert(collection, [doc! {"_id": 1, "n": 1}]).await;
        shop.mirrors(collection, collection, doc! {}).await;
    }
    opgate.cli(&["pause", "r"]).await.success();
    shop.insert("items", noise(0..200)).await;
    until("a gap", async || is_skipping(&opgate).await).await;
    shop.collection("dropped").drop().await.unwrap();
    let rename = doc! {"renameCollection": shop.named("DB.renamed"), "to": shop.named("DB.target")};
    shop.db.client().database("admin").run_command(rename).await.unwrap();
    // The rename's own rescan comes after both.
    opgate.wait_for_log("scan started").await;
    opgate.restart().await;
    opgate.cli(&["resume", "r"]).await.success();

    shop.mirrors("items", "items", doc! {}).await;
    shop.mirrors("target", "target", doc! {}).await;
    let left = vec![shop.named("DB.items"), shop.named("DB.target")];
    eventually_eq("the indexes", left.clone(), async || shop.indexes("DB.*").await).await;
    until("the scans to end", async || status(&opgate).await["sources"][0]["tailer"]["scans"][0].is_null()).await;

    opgate.cli(&["pause", "r"]).await.success();
    let reindex = Process::spawn("reindex", opgate.cli_command(&["reindex", "r"]));
    opgate.wait_for_log("job=\"reindex-").await;
    shop.insert("items", noise(200..400)).await;
    until("a second gap", async || is_skipping(&opgate).await).await;
    opgate.cli(&["resume", "r"]).await.success();
    assert_eq!(reindex.exited().await.code(), Some(1));
    assert!(reindex.logs().contains("skipped events during the scan"), "{}", reindex.logs());
    shop.mirrors("items", "items", doc! {}).await;
}
