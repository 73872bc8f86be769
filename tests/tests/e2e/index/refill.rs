//! An index comes back after it is deleted, and follows a collection that is dropped and loaded again.

use std::cell::Cell;

use bson::doc;
use opgate_tests::{Opgate, eventually_eq, until};
use serde_json::{Value, json};

use super::{Shop, apply, held::healthy, numbered, proxy::Proxy};

#[tokio::test]
async fn a_deleted_index_comes_back_whole_and_with_its_mappings() {
    let shop = Shop::new().await;
    shop.insert("items", numbered(0..30)).await;
    let sinks = "[{elastic: {url: URL, create: {mappings: {properties: {n: {type: short}}}}}}, \
                 {name: bare, elastic: {url: URL, index: DB.bare}}]";
    let opgate =
        shop.run(&[&format!("{{name: r, backfill: true, match: {{namespace: DB.items}}, sinks: {sinks}}}")]).await;
    let comes_back = async || {
        let kind = async || {
            let (_, found) = shop.search.request("GET", &shop.named("DB.items/_mapping"), Value::Null).await;
            found[shop.named("DB.items")]["mappings"]["properties"]["n"]["type"].clone()
        };
        eventually_eq("the mapping of `create`", json!("short"), kind).await;
        shop.mirrors("items", "items", doc! {}).await;
        shop.mirrors("bare", "items", doc! {}).await;
    };
    comes_back().await;
    // A document's second change is written only after the call that wrote its first has returned.
    for n in [1, 2] {
        shop.set("items", 0, doc! {"n": n}).await;
        comes_back().await;
    }

    shop.request("DELETE", "DB.items,DB.bare", Value::Null).await;
    shop.insert("items", numbered(30..31)).await;
    comes_back().await;

    opgate.stop().await;
    shop.search.request("DELETE", &shop.named("DB.items,DB.bare?ignore_unavailable=true"), Value::Null).await;
    opgate.restart().await;
    comes_back().await;
    healthy(&opgate).await;
}

#[tokio::test]
async fn an_index_that_a_write_brings_back_is_made_again_and_stays_the_sinks_own() {
    let shop = Shop::new().await;
    let proxy = Proxy::before(&shop.search).await;
    let config = |id: &str| {
        let create = "create: {mappings: {properties: {n: {type: short}}}}";
        let sink = format!("{{elastic: {{url: '{}', id: '{id}', {create}}}}}", proxy.url());
        shop.config("", &[&format!("{{name: r, backfill: true, match: {{namespace: DB.items}}, sinks: [{sink}]}}")])
    };
    shop.insert("items", numbered(0..2)).await;
    let opgate = Opgate::run(&config("{key._id}")).await;
    shop.mirrors("items", "items", doc! {}).await;

    proxy.rules().stop_at = Some(".items");
    shop.set("items", 0, doc! {"n": 5}).await;
    until("a write on its way", async || proxy.rules().stop_at.is_none()).await;
    shop.request("DELETE", "DB.items", Value::Null).await;
    proxy.allow(usize::MAX);
    opgate.wait_for_log("made the index again").await;
    shop.mirrors("items", "items", doc! {}).await;
    assert_eq!(shop.type_of("items", "n").await, "short");

    apply(&opgate, &config("a{key._id}")).await;
    shop.holds("items", json!({"a0": {"n": 5}, "a1": {"n": 1}})).await;
}

#[tokio::test]
async fn a_collection_that_is_dropped_and_loaded_again_is_resynced() {
    let shop = Shop::new().await;
    shop.insert("items", numbered(0..30)).await;
    let route =
        "{name: r, backfill: true, match: {namespace: DB.items}, sinks: [{elastic: {url: URL, on_drop: resync}}]}";
    let opgate = Opgate::run(&shop.config("", &[route])).await;
    shop.mirrors("items", "items", doc! {}).await;

    shop.collection("items").drop().await.unwrap();
    // Not even a scan takes the documents away while the collection is missing.
    opgate.cli(&["backfill", "r"]).await.success();
    opgate.wait_for_log("swept the index").await;
    assert_eq!(shop.copies("items").await.len(), 30);
    opgate.restart().await;
    shop.insert("items", (10..35).map(|id| doc! {"_id": id, "n": -id})).await;
    // Nor while it is being loaded.
    let sweeps = || opgate.logs().matches("swept the index").count();
    let is_checked = Cell::new(false);
    let loading = until("a sweep during the load", async || {
        shop.insert("items", [doc! {"_id": 99}]).await;
        shop.delete("items", 99).await;
        is_checked.get()
    });
    tokio::join!(loading, async {
        let before = sweeps();
        opgate.cli(&["backfill", "r"]).await.success();
        until("the end of the backfill", async || sweeps() > before).await;
        assert!(shop.copies("items").await.iter().any(|(id, _)| id == "0"));
        is_checked.set(true);
    });
    until("the sweep", async || {
        // Keeps the cluster time moving, which an idle server does only every 10 s.
        shop.insert("other", [doc! {}]).await;
        shop.copies("items").await.len() == 25
    })
    .await;
    shop.mirrors("items", "items", doc! {}).await;
}

#[tokio::test]
async fn a_collection_that_is_dropped_during_a_scan_keeps_its_documents() {
    let shop = Shop::new().await;
    let proxy = Proxy::before(&shop.search).await;
    // A scan stays only a few collections ahead of its sink.
    for name in 'a'..='l' {
        shop.insert(&name.to_string(), numbered(0..1)).await;
    }
    let sink = format!("{{elastic: {{url: '{}', index: DB.all, id: '{{collection}}'}}}}", proxy.url());
    let opgate =
        shop.run(&[&format!("{{name: r, backfill: true, match: {{namespace: 'DB.*'}}, sinks: [{sink}]}}")]).await;
    until("the first backfill", async || shop.copies("all").await.len() == 12).await;

    proxy.rules().stop_at = Some(".all");
    opgate.cli(&["backfill", "r"]).await.success();
    until("a write of the backfill", async || proxy.rules().stop_at.is_none()).await;
    shop.collection("l").drop().await.unwrap();
    proxy.allow(usize::MAX);
    opgate.wait_for_log("swept the index").await;
    assert_eq!(shop.copies("all").await.len(), 12);
}
