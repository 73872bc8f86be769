//! The delete strategies, and what a drop does.

use bson::doc;
use opgate_tests::{eventually_eq, until};
use serde_json::{Value, json};

use super::{Shop, dead_letter, numbered};

/// Nothing is ever refreshed by itself, so a search sees only what the sink refreshes.
const SHARDED: &str = "create: {settings: {number_of_shards: 4, refresh_interval: -1}}";

fn route(name: &str, options: &str) -> String {
    format!("{{name: {name}, match: {{namespace: DB.items}}, sinks: [{{elastic: {{url: URL, {options}}}}}]}}")
}

/// The shelves that have a copy of document 1. A get needs no refresh, and causes none.
async fn shelves(shop: &Shop, index: &str) -> Vec<String> {
    let mut found = Vec::new();
    for shelf in ["a", "b", "c", "d", "e"] {
        let path = shop.named(&format!("DB.{index}/_doc/1?routing={shelf}"));
        let (_, copy) = shop.search.request("GET", &path, Value::Null).await;
        found.extend((copy["_routing"] == shelf).then(|| shelf.to_owned()));
    }
    found
}

#[tokio::test]
async fn a_document_whose_routing_changes_has_one_copy_and_then_none() {
    let shop = Shop::new().await;
    let opgate = shop.run(&[&route("items", &format!("routing: '{{document.shelf}}', {SHARDED}"))]).await;
    shop.insert("items", [doc! {"_id": 1, "shelf": "a"}]).await;
    eventually_eq("the first copy", vec!["a".to_owned()], async || shelves(&shop, "items").await).await;
    for shelf in ["b", "c", "d", "e"] {
        shop.set("items", 1, doc! {"shelf": shelf}).await;
        eventually_eq("one copy", vec![shelf.to_owned()], async || shelves(&shop, "items").await).await;
    }
    opgate.restart().await;
    shop.delete("items", 1).await;
    until("no copy", async || shelves(&shop, "items").await.is_empty()).await;
    shop.holds("items", json!({})).await;
}

#[tokio::test]
async fn stateful_follows_a_document_between_indexes_and_ids_and_ignore_deletes_nothing() {
    let shop = Shop::new().await;
    let moving = route("moving", "index: 'DB.by-{document.year}', id: '{document.code}'");
    let _opgate = shop.run(&[&moving, &route("archive", "index: DB.archive, deletes: ignore")]).await;
    shop.insert("items", [doc! {"_id": 1, "year": 1, "code": "x"}]).await;
    shop.holds("by-1", json!({"x": {"year": 1, "code": "x"}})).await;
    shop.set("items", 1, doc! {"year": 2, "code": "y"}).await;
    shop.holds("by-*", json!({"y": {"year": 2, "code": "y"}})).await;
    shop.holds("archive", json!({"1": {"year": 2, "code": "y"}})).await;
    shop.delete("items", 1).await;
    shop.holds("by-*", json!({})).await;
    shop.insert("items", [doc! {"_id": 2, "year": 2, "code": "z"}]).await;
    shop.holds("archive", json!({"1": {"year": 2, "code": "y"}, "2": {"year": 2, "code": "z"}})).await;
}

#[tokio::test]
async fn stateless_searches_for_the_copy_and_protection_refuses_to_guess() {
    let shop = Shop::new().await;
    let options = |name: &str| {
        let index = format!("index: 'DB.{name}-{{document.year}}', delete_index_pattern: 'DB.{name}-*'");
        format!("{index}, deletes: stateless, routing: '{{document.year}}', {SHARDED}")
    };
    let bold = route("bold", &(options("bold") + ", delete_protection: false"));
    let opgate = shop.run(&[&route("careful", &options("careful")), &bold]).await;
    shop.insert("items", [doc! {"_id": 1, "year": 1}, doc! {"_id": 2, "year": 1}]).await;
    for index in ["careful-*", "bold-*"] {
        shop.holds(index, json!({"1": {"year": 1}, "2": {"year": 1}})).await;
    }
    // With no state, a move leaves the old copy.
    shop.set("items", 2, doc! {"year": 2}).await;
    for index in ["careful-2", "bold-2"] {
        shop.holds(index, json!({"2": {"year": 2}})).await;
    }
    shop.insert("items", [doc! {"_id": 3, "year": 1}]).await;
    shop.collection("items").delete_many(doc! {}).await.unwrap();
    shop.holds("bold-*", json!({})).await;
    let letter = dead_letter(&opgate).await;
    assert!(letter["route"] == "careful" && letter["cause"].to_string().contains("delete_protection"), "{letter}");
    shop.holds("careful-1", json!({"2": {"year": 1}})).await;
    assert_eq!(shop.db.client().database(&shop.named("DB_state")).list_collection_names().await.unwrap(), [""; 0]);
}

#[tokio::test]
async fn a_drop_deletes_only_an_index_that_the_collection_alone_feeds() {
    let shop = Shop::new().await;
    let opgate = shop
        .run(&[
            "{name: own, match: {namespace: [DB.a, DB.a2]}, sinks: [{elastic: {url: URL, on_drop: delete}}]}",
            "{name: both, match: {namespace: [DB.a, DB.a2]}, sinks: [{elastic: {url: URL, index: DB.both, on_drop: delete}}]}",
            "{name: kept, match: {namespace: DB.a}, sinks: [{elastic: {url: URL, index: DB.kept}}]}",
        ])
        .await;
    shop.insert("a", numbered(1..2)).await;
    shop.insert("a2", numbered(2..3)).await;
    shop.holds("a", json!({"1": {"n": 1}})).await;
    shop.collection("a").drop().await.unwrap();
    until("the index to go", async || shop.indexes("DB.a").await.is_empty()).await;
    opgate.wait_for_log("left the index").await;

    shop.insert("a", numbered(3..4)).await;
    shop.holds("a", json!({"3": {"n": 3}})).await;
    shop.holds("a2", json!({"2": {"n": 2}})).await;
    shop.holds("both", json!({"1": {"n": 1}, "2": {"n": 2}, "3": {"n": 3}})).await;
    shop.holds("kept", json!({"1": {"n": 1}, "3": {"n": 3}})).await;
    shop.db.drop().await.unwrap();
    until("the database's indexes to go", async || shop.indexes("DB.a*").await.is_empty()).await;
}
