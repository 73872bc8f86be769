//! Two documents that get one id in one index.

use bson::doc;
use opgate_tests::{Opgate, until};
use serde_json::json;

use super::{Shop, apply, dead_letters, warnings};

#[tokio::test]
async fn a_copy_stays_while_a_selected_document_has_its_id_and_the_collision_is_reported() {
    let shop = Shop::new().await;
    let route = |name: &str, conditions: &str, options: &str| {
        format!("{{name: {name}, match: {{{conditions}}}, sinks: [elastic: {{url: URL, {options}}}]}}")
    };
    let routes = [
        route("types", "namespace: DB.types, query: {on: true}", ""),
        route("east", "namespace: DB.east", "index: DB.all"),
        route("west", "namespace: DB.west", "index: DB.all"),
        route("codes", "namespace: DB.codes", "id: '{document.code}'"),
    ];
    let opgate = shop.run(&routes.each_ref().map(String::as_str)).await;
    let warnings = warnings(&opgate).await;
    assert!(warnings.contains("`west/elastic` shares an index") && warnings.lines().count() == 1, "{warnings}");

    let first = json!({"on": true, "n": 1});
    shop.insert("types", [doc! {"_id": 1, "on": true, "n": 1}, doc! {"_id": 2, "on": true, "n": 1}]).await;
    shop.insert("east", [doc! {"_id": 1, "n": 1}]).await;
    shop.insert("codes", [doc! {"_id": 1, "code": "x", "n": 1}]).await;
    shop.holds("types", json!({"1": first, "2": first})).await;
    shop.holds("all", json!({"1": {"n": 1}})).await;
    shop.holds("codes", json!({"x": {"code": "x", "n": 1}})).await;

    shop.insert("types", [doc! {"_id": "1", "on": true, "n": 2}, doc! {"_id": "2", "on": false}]).await;
    shop.insert("west", [doc! {"_id": 1, "n": 2}]).await;
    shop.insert("codes", [doc! {"_id": 2, "code": "x", "n": 2}]).await;
    for collection in ["types", "west", "codes"] {
        let cause = shop.named(&format!("of `DB.{collection}`, has the same id"));
        until(&cause, async || json!(dead_letters(&opgate).await).to_string().contains(&cause)).await;
    }

    shop.delete("types", "1").await;
    shop.set("types", "2", doc! {"n": 3}).await;
    shop.delete("west", 1).await;
    shop.delete("codes", 2).await;
    shop.holds("types", json!({"1": first, "2": first})).await;
    shop.holds("all", json!({"1": {"n": 1}})).await;
    shop.holds("codes", json!({"x": {"code": "x", "n": 1}})).await;

    // The document "2" exists, but the route does not select it.
    for (collection, id) in [("types", 1), ("types", 2), ("east", 1), ("codes", 1)] {
        shop.delete(collection, id).await;
    }
    for index in ["types", "all", "codes"] {
        shop.holds(index, json!({})).await;
    }
}

#[tokio::test]
async fn a_route_that_turns_a_document_away_leaves_the_copy_of_another_route() {
    let shop = Shop::new().await;
    let config = |query: &str| {
        let route = |name: &str, conditions: &str, index: &str| {
            let sink = format!("elastic: {{url: URL, index: DB.{index}}}");
            format!("{{name: {name}, backfill: true, match: {{{conditions}}}, sinks: [{sink}]}}")
        };
        let routes = [
            route("east", "namespace: DB.east", "all"),
            route("west", &format!("namespace: DB.west, query: {query}"), "all"),
            route("lit", "namespace: DB.lamps, query: {on: true}", "lamps"),
            route("dark", "namespace: DB.lamps, query: {on: false}", "lamps"),
        ];
        shop.config("", &routes.each_ref().map(String::as_str))
    };
    shop.insert("east", [doc! {"_id": 1, "n": 1}]).await;
    shop.insert("west", [doc! {"_id": 1, "n": 0}, doc! {"_id": 2, "n": 2}]).await;
    shop.insert("lamps", [doc! {"_id": 1, "on": true}, doc! {"_id": 2, "on": false}]).await;
    let opgate = Opgate::run(&config("{n: 2}")).await;
    shop.holds("all", json!({"1": {"n": 1}, "2": {"n": 2}})).await;
    shop.mirrors("lamps", "lamps", doc! {}).await;

    apply(&opgate, &config("{n: 3}")).await;
    shop.holds("all", json!({"1": {"n": 1}})).await;
    for on in [false, true, false] {
        shop.set("lamps", 1, doc! {"on": on}).await;
        shop.set("lamps", 2, doc! {"on": !on}).await;
        shop.mirrors("lamps", "lamps", doc! {}).await;
    }
    shop.collection("lamps").update_one(doc! {"_id": 1}, doc! {"$unset": {"on": 1}}).await.unwrap();
    shop.holds("lamps", json!({"2": {"on": true}})).await;
    assert!(dead_letters(&opgate).await.is_empty());
}

#[tokio::test]
async fn an_update_that_brings_a_document_into_the_route_is_reported_as_a_collision() {
    let shop = Shop::new().await;
    let route = "{name: items, match: {namespace: DB.items, query: {on: true}}, sinks: [elastic: {url: URL}]}";
    let opgate = shop.run(&[route]).await;
    shop.insert("items", [doc! {"_id": 1, "on": true}]).await;
    shop.holds("items", json!({"1": {"on": true}})).await;
    shop.insert("items", [doc! {"_id": "1"}]).await;
    shop.set("items", "1", doc! {"on": true}).await;
    until("the report", async || json!(dead_letters(&opgate).await).to_string().contains("has the same id")).await;
}
