//! A scan removes neither too much, nor what is not the sink's own, until an operator says so.

use bson::doc;
use opgate_tests::{Opgate, eventually, eventually_eq, until};
use serde_json::{Value, json};

use super::{Shop, apply, numbered, status};

/// Waits until the first sink of the route at this place holds a sweep of so many documents.
pub(super) async fn held(opgate: &Opgate, route: usize, count: u64) -> Value {
    let shown = async || status(opgate).await["routes"][route]["sinks"][0]["publisher"]["held_sweep"].take();
    eventually("a held sweep", async || Some(shown().await).filter(|held| held["count"] == count)).await
}

pub(super) async fn healthy(opgate: &Opgate) {
    until("a healthy status", async || status(opgate).await["healthy"] == true).await;
}

/// The version that another program would give a document that it wrote this many seconds ago.
pub(super) fn cluster_time(seconds_ago: i64) -> i64 {
    (bson::DateTime::now().timestamp_millis() / 1000 - seconds_ago) << 32
}

#[tokio::test]
async fn a_typo_removes_nothing_until_it_is_confirmed() {
    let shop = Shop::new().await;
    let config = |query: &str| {
        let route = |name: &str, options: &str| {
            let sink = format!("{{elastic: {{url: URL, index: DB.{name}, {options}}}}}");
            format!("{{name: {name}, backfill: true, match: {{namespace: DB.items, query: {query}}}, sinks: [{sink}]}}")
        };
        shop.config("", &[&route("plain", ""), &route("routed", "routing: '{document.n}', max_sweep: 25%")])
    };
    shop.insert("items", (0..500).map(|id| doc! {"_id": id, "n": id, "status": "on"})).await;
    let opgate = Opgate::run(&config("{status: on}")).await;
    let both_mirror = async |filter: bson::Document| {
        shop.mirrors("plain", "items", filter.clone()).await;
        shop.mirrors("routed", "items", filter).await;
    };
    both_mirror(doc! {}).await;

    apply(&opgate, &config("{stauts: on}")).await;
    let sweep = held(&opgate, 0, 500).await;
    assert!(sweep["total"] == 500 && sweep["sample"].as_array().unwrap().len() == 5, "{sweep}");
    held(&opgate, 1, 500).await;
    until("the cause in status", async || {
        let shown = opgate.cli(&["status", "--check"]).await;
        shown.code == 1 && shown.stdout.contains("500 of 500") && shown.stdout.contains("opgate sweep plain")
    })
    .await;
    eventually_eq("the metric", 1000.0, async || opgate.metric("opgate_held_sweep_documents", &[]).await).await;
    both_mirror(doc! {}).await;

    apply(&opgate, &config("{status: on}")).await;
    healthy(&opgate).await;
    let nothing = opgate.cli(&["sweep", "plain", "--confirm"]).await;
    assert!(nothing.code == 1 && nothing.stderr.contains("no held sweep"), "{nothing:?}");
    both_mirror(doc! {}).await;

    // Live changes go on, and win over the sweep, which outlives a crash.
    apply(&opgate, &config("{kept: true}")).await;
    tokio::join!(held(&opgate, 0, 500), held(&opgate, 1, 500));
    opgate.restart().await;
    shop.set("items", 7, doc! {"kept": true}).await;
    shop.delete("items", 8).await;
    both_mirror(doc! {}).await;
    for route in ["plain", "routed"] {
        // A scan that the crash repeats replaces the held sweep.
        until("the confirmed removals", async || {
            opgate.cli(&["sweep", route, "--confirm"]).await;
            shop.copies(route).await.len() == 1
        })
        .await;
    }
    both_mirror(doc! {"kept": true}).await;
    // The record of where the spared copy is has been spared too.
    shop.set("items", 7, doc! {"kept": false}).await;
    both_mirror(doc! {"kept": true}).await;
    healthy(&opgate).await;
}

#[tokio::test]
async fn no_other_job_gets_around_the_limit() {
    let shop = Shop::new().await;
    let config = |limit: &str| {
        let sink = format!("{{elastic: {{url: URL, max_sweep: {limit}}}}}");
        shop.config(
            "",
            &[&format!("{{name: r, match: {{namespace: DB.items, query: {{n: {{$lt: LIMIT}}}}}}, sinks: [{sink}]}}")],
        )
    };
    let opgate = Opgate::run(&config("25%").replace("LIMIT", "40")).await;
    shop.insert("items", numbered(0..40)).await;
    shop.mirrors("items", "items", doc! {}).await;
    apply(&opgate, &config("25%").replace("LIMIT", "20")).await;

    let reindex = opgate.cli(&["reindex", "r"]).await;
    assert!(reindex.code == 1 && reindex.stdout.contains("would lack 20 of its 40 documents"), "{reindex:?}");
    let repair = opgate.cli(&["verify", "r", "--repair"]).await;
    assert!(repair.code == 1 && repair.stdout.contains("a sweep is held"), "{repair:?}");
    assert!(opgate.cli(&["sweep", "r"]).await.success().stdout.contains("20 of 40"));
    assert!(opgate.cli(&["sweep", "r", "--cancel"]).await.success().stdout.contains("20 documents stay"));
    healthy(&opgate).await;
    shop.mirrors("items", "items", doc! {}).await;

    opgate.cli(&["backfill", "r"]).await.success();
    held(&opgate, 0, 20).await;
    apply(&opgate, &config("50%").replace("LIMIT", "20")).await;
    shop.mirrors("items", "items", doc! {"n": {"$lt": 20}}).await;
    healthy(&opgate).await;
}

#[tokio::test]
async fn another_writers_documents_stay() {
    let shop = Shop::new().await;
    shop.insert("items", numbered(0..4)).await;
    // The second has the id of a document that the query turns away.
    for path in ["items/_doc/theirs", "items/_doc/3", "invoices/_doc/2", "invoices/_doc/3"] {
        shop.request("PUT", &format!("DB.{path}?version_type=external&version={}", cluster_time(60)), json!({})).await;
    }
    let config = |limit: i32| {
        let matcher = format!("{{namespace: DB.items, query: {{n: {{$lt: {limit}}}}}}}");
        let sink = "{elastic: {url: URL, delete_index_pattern: 'DB.*'}}";
        shop.config("", &[&format!("{{name: r, backfill: true, match: {matcher}, sinks: [{sink}]}}")])
    };
    let opgate = Opgate::run(&config(3)).await;
    assert_eq!(held(&opgate, 0, 2).await["unproven"], 2);
    shop.holds("items", json!({"0": {"n": 0}, "1": {"n": 1}, "2": {"n": 2}, "3": {}, "theirs": {}})).await;
    opgate.cli(&["sweep", "r", "--cancel"]).await.success();
    healthy(&opgate).await;

    // The sink's own go, whether a scan or a change turns them away, and never from another index.
    shop.set("items", 2, doc! {"n": 9}).await;
    apply(&opgate, &config(1)).await;
    shop.holds("items", json!({"0": {"n": 0}, "3": {}, "theirs": {}})).await;
    held(&opgate, 0, 2).await;
    opgate.cli(&["sweep", "r", "--confirm"]).await.success();
    shop.holds("items", json!({"0": {"n": 0}})).await;
    shop.holds("invoices", json!({"2": {}, "3": {}})).await;
    healthy(&opgate).await;
}

#[tokio::test]
async fn the_limit_holds_for_many_small_indexes_together() {
    let shop = Shop::new().await;
    let config = |query: &str| {
        let matcher = format!("{{namespace: 'DB.*', query: {query}}}");
        shop.config(
            "",
            &[&format!("{{name: r, backfill: true, match: {matcher}, sinks: [{{elastic: {{url: URL}}}}]}}")],
        )
    };
    for collection in ["a", "b"] {
        shop.insert(collection, numbered(0..6)).await;
    }
    let opgate = Opgate::run(&config("{n: {$gte: 0}}")).await;
    until("the backfill", async || shop.copies("*").await.len() == 12).await;
    apply(&opgate, &config("{m: {$gte: 0}}")).await;
    held(&opgate, 0, 12).await;
    assert_eq!(shop.copies("*").await.len(), 12);
}

#[tokio::test]
async fn neither_a_repair_nor_a_reindex_loses_another_writers_documents() {
    let shop = Shop::new().await;
    let path = format!("DB.items/_doc/theirs?version_type=external&version={}", cluster_time(60));
    shop.request("PUT", &path, json!({})).await;
    let opgate = shop.run(&["{name: r, match: {namespace: DB.items}, sinks: [{elastic: {url: URL}}]}"]).await;
    shop.insert("items", numbered(0..1)).await;
    let both = json!({"0": {"n": 0}, "theirs": {}});
    shop.holds("items", both.clone()).await;

    let repair = opgate.cli(&["verify", "r", "--repair"]).await;
    assert!(repair.code == 1 && repair.stdout.contains("cannot show that it wrote 1"), "{repair:?}");
    shop.holds("items", both.clone()).await;

    assert!(opgate.cli(&["reindex", "r"]).await.success().stdout.contains("is kept as"));
    shop.mirrors("items", "items", doc! {}).await;
    let kept = shop.indexes("DB.items--old*").await;
    shop.holds(kept[0].split_once('.').unwrap().1, both).await;
    healthy(&opgate).await;
    assert!(!opgate.cli(&["reindex", "r"]).await.success().stdout.contains("is kept as"));
}

#[tokio::test]
async fn all_that_a_scan_would_remove_counts_towards_the_limit() {
    let shop = Shop::new().await;
    for id in 0..10 {
        let path = format!("DB.items/_doc/theirs-{id}?version_type=external&version={}", cluster_time(60));
        shop.request("PUT", &path, json!({})).await;
    }
    let route = "{name: r, match: {namespace: DB.items}, sinks: [{elastic: {url: URL}}]}";
    let opgate = shop.run(&[route]).await;
    shop.insert("items", numbered(0..2)).await;
    until("the sink's own documents", async || shop.copies("items").await.len() == 12).await;
    apply(&opgate, &shop.config("", &[&route.replace("DB.items", "DB.items, query: {m: 1}")])).await;
    opgate.cli(&["backfill", "r"]).await.success();
    assert_eq!(held(&opgate, 0, 12).await["unproven"], 10);
    assert_eq!(shop.copies("items").await.len(), 12);
}

#[tokio::test]
async fn a_document_that_is_written_again_no_longer_counts_and_one_that_leaves_does() {
    let shop = Shop::new().await;
    let config = |query: &str| {
        let (matcher, sink) = (format!("{{namespace: DB.items, query: {query}}}"), "{url: URL, max_sweep: 50%}");
        shop.config("", &[&format!("{{name: r, match: {matcher}, sinks: [{{elastic: {sink}}}]}}")])
    };
    let set = async |below: i32, fields: bson::Document| {
        shop.collection("items").update_many(doc! {"_id": {"$lt": below}}, doc! {"$set": fields}).await.unwrap();
    };
    let opgate = Opgate::run(&config("{n: {$gte: 0}}")).await;
    shop.insert("items", numbered(0..40)).await;
    shop.mirrors("items", "items", doc! {}).await;
    apply(&opgate, &config("{kept: true}")).await;
    opgate.cli(&["backfill", "r"]).await.success();
    held(&opgate, 0, 40).await;

    set(30, doc! {"kept": false}).await;
    set(5, doc! {"kept": true}).await;
    held(&opgate, 0, 35).await;
    until("the live changes", async || shop.copies("items").await.len() == 15).await;
    set(25, doc! {"kept": true}).await;
    shop.mirrors("items", "items", doc! {"kept": true}).await;
    healthy(&opgate).await;
}
