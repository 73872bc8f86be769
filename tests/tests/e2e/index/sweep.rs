//! An index converges where no change tells of the difference.

use bson::doc;
use opgate_tests::{Mongo, Opgate, Search, Webhook, eventually, until};
use serde_json::{Value, json};

use super::{Shop, apply, dead_letters, numbered, proxy::Proxy, status};

const ITEMS: &str = "{name: items, backfill: true, match: {namespace: DB.items}, sinks: [{elastic: {url: URL}}]}";

#[tokio::test]
async fn a_delete_that_was_lost_with_the_history_leaves_the_index() {
    let (mongo, hook) = (Mongo::private().tiny_oplog().start().await, Webhook::start().await);
    let shop = Shop::on(&mongo, Search::shared());
    let webhook =
        format!("{{name: hook, match: {{namespace: DB.items}}, sinks: [{{rest: {{url: '{}'}}}}]}}", hook.url());
    shop.insert("items", numbered(1..4)).await;
    let opgate = Opgate::run(&shop.config("on_history_lost: backfill", &[ITEMS, &webhook])).await;
    shop.mirrors("items", "items", doc! {}).await;
    opgate.stop().await;
    shop.delete("items", 2).await;
    shop.set("items", 3, doc! {"n": 7}).await;
    mongo.roll_oplog().await;
    opgate.restart().await;
    shop.holds("items", json!({"1": {"n": 1}, "3": {"n": 7}})).await;
    until("the webhook's gap", async || {
        status(&opgate).await["sources"][0]["tailer"]["gaps"].to_string().contains("hook")
    })
    .await;
}

#[tokio::test]
async fn a_collection_that_is_replaced_whole_replaces_its_index() {
    let shop = Shop::new().await;
    let routed =
        ITEMS.replace("name: items", "name: routed").replace("URL", "URL, index: DB.routed, routing: '{document.n}'");
    let archive =
        ITEMS.replace("name: items", "name: archive").replace("URL", "URL, index: DB.archive, deletes: ignore");
    shop.insert("items", numbered(0..3)).await;
    let _opgate = shop.run(&[ITEMS, &routed, &archive]).await;
    let converges = async || {
        shop.mirrors("items", "items", doc! {}).await;
        shop.mirrors("routed", "items", doc! {}).await;
    };
    converges().await;
    shop.mirrors("archive", "items", doc! {}).await;
    shop.insert("staging", [doc! {"_id": 2, "n": 7}, doc! {"_id": 3, "n": 3}]).await;
    let rename = doc! {"renameCollection": shop.named("DB.staging"), "to": shop.named("DB.items"), "dropTarget": true};
    shop.db.client().database("admin").run_command(rename).await.unwrap();
    converges().await;
    shop.insert("staging", numbered(3..6)).await;
    shop.collection("staging").aggregate([doc! {"$out": "items"}]).await.unwrap();
    converges().await;
    let all = json!({"0": {"n": 0}, "1": {"n": 1}, "2": {"n": 7}, "3": {"n": 3}, "4": {"n": 4}, "5": {"n": 5}});
    shop.holds("archive", all).await;
}

#[tokio::test]
async fn a_changed_step_converges() {
    let shop = Shop::new().await;
    let config = |condition: &str| {
        let steps = format!("steps: [{{filter: {{script: 'doc => {condition}'}}}}], sinks");
        shop.config("", &[&ITEMS.replace("sinks", &steps)])
    };
    shop.insert("items", numbered(0..4)).await;
    let opgate = Opgate::run(&config("doc.n < 3")).await;
    shop.mirrors("items", "items", doc! {"n": {"$lt": 3}}).await;
    apply(&opgate, &config("doc.n > 1")).await;
    shop.mirrors("items", "items", doc! {"n": {"$gt": 1}}).await;
}

#[tokio::test]
async fn a_refused_sweep_is_a_dead_letter_whose_replay_sweeps() {
    let shop = Shop::new().await;
    let proxy = Proxy::before(&shop.search).await;
    shop.insert("items", numbered(0..2)).await;
    let opgate = shop.run(&[&ITEMS.replace("URL", &format!("'{}'", proxy.url()))]).await;
    shop.mirrors("items", "items", doc! {}).await;
    // As a copy whose delete was missed.
    let version = shop.request("GET", "DB.items/_doc/0", Value::Null).await["_version"].take();
    let stale = format!("DB.items/_doc/9?refresh=true&version_type=external&version={version}");
    shop.request("PUT", &stale, json!({"n": 9})).await;
    proxy.rules().forbidden = Some("/_search");
    opgate.cli(&["backfill", "items"]).await.success();
    let letter = eventually("a dead letter", async || dead_letters(&opgate).await.pop()).await;
    assert!(letter["cause"].as_str().unwrap().contains("cannot sweep"), "{letter}");
    proxy.rules().forbidden = None;
    opgate.cli(&["dead-letters", "replay", "--route", "items"]).await.success();
    shop.mirrors("items", "items", doc! {}).await;
}

#[tokio::test]
async fn a_changed_query_converges_and_spares_what_is_not_the_routes_to_remove() {
    let shop = Shop::new().await;
    let config = |query: &str| {
        let route = |name: &str, options: &str| {
            let matcher = format!("{{namespace: DB.items, query: {query}}}");
            format!("{{name: {name}, backfill: true, match: {matcher}, sinks: [{{elastic: {{url: URL, {options}}}}}]}}")
        };
        let other = "{name: other, backfill: true, match: {namespace: DB.other}, sinks: [{elastic: {url: URL, index: DB.shared}}]}";
        shop.config("", &[&route("own", ""), &route("shared", "index: DB.shared"), other])
    };
    shop.insert("items", numbered(0..4)).await;
    shop.insert("other", numbered(9..10)).await;
    let opgate = Opgate::run(&config("{n: {$lt: 3}}")).await;
    shop.mirrors("items", "items", doc! {"n": {"$lt": 3}}).await;
    shop.holds("shared", json!({"0": {"n": 0}, "1": {"n": 1}, "2": {"n": 2}, "9": {"n": 9}})).await;
    apply(&opgate, &config("{n: {$gt: 1}}")).await;
    shop.mirrors("items", "items", doc! {"n": {"$gt": 1}}).await;
    opgate.wait_for_log("not sweeping the index, because it is shared").await;
    shop.holds("shared", json!({"2": {"n": 2}, "3": {"n": 3}, "9": {"n": 9}})).await;
}

#[tokio::test]
async fn a_document_that_fails_in_a_backfill_is_not_swept_out() {
    let shop = Shop::new().await;
    shop.insert("items", numbered(0..3)).await;
    let opgate = shop.run(&[ITEMS]).await;
    shop.mirrors("items", "items", doc! {}).await;
    // Moves the cluster time past the version of the copies.
    shop.insert("items", numbered(3..4)).await;
    shop.mirrors("items", "items", doc! {}).await;
    let steps = "steps: [{map: {script: 'doc => doc.n == 1 ? undefined : doc'}}], sinks";
    apply(&opgate, &shop.config("", &[&ITEMS.replace("sinks", steps)])).await;
    opgate.wait_for_log("swept the index").await;
    assert!(!dead_letters(&opgate).await.is_empty());
    shop.mirrors("items", "items", doc! {}).await;
}

#[tokio::test]
async fn an_order_and_its_line_that_are_inserted_back_to_back_are_indexed_together() {
    let shop = Shop::new().await;
    let relate = "relate: [{from: DB.lines, from_field: order, to: DB.orders, to_field: _id}]";
    let lookup = "{lookup: {from: DB.lines, local_field: _id, foreign_field: order, as: lines, many: true}}";
    let route =
        format!("{{name: r, match: {{namespace: DB.orders}}, steps: [{lookup}], sinks: [{{elastic: {{url: URL}}}}]}}");
    let opgate = Opgate::run(&shop.config(relate, &[&route])).await;
    for id in 0..50 {
        shop.insert("orders", [doc! {"_id": id}]).await;
        shop.insert("lines", [doc! {"_id": id + 100, "order": id}]).await;
    }
    shop.holds(
        "orders",
        (0..50).map(|id| (id.to_string(), json!({"lines": [{"_id": id + 100, "order": id}]}))).collect(),
    )
    .await;
    opgate.cli(&["verify", "r"]).await.success();
}
