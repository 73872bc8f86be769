//! A document's history of merge patches.

use bson::doc;
use opgate_tests::{eventually, until};
use serde_json::{Value, json};

use super::Shop;

/// Waits until document 1 has this `n`. Gives the state after each entry, which must end on the document.
async fn states(shop: &Shop, index: &str, n: i32) -> Vec<Value> {
    let current = async || shop.copies(index).await.into_iter().find(|(id, copy)| id == "1" && copy["n"] == n);
    let (_, mut document) = eventually("the last update", current).await;
    let entries = document.as_object_mut().unwrap().remove("json-merge-patches").unwrap();
    let (mut state, mut states) = (json!({}), Vec::new());
    for (entry, v) in entries.as_array().unwrap().iter().zip(entries[0]["v"].as_u64().unwrap()..) {
        assert!(entry["v"] == v && entry["ts"].as_u64().is_some_and(|ts| ts.ilog10() == 9), "{entry}");
        json_patch::merge(&mut state, &entry["p"].as_str().unwrap().parse().unwrap());
        states.push(state.clone());
    }
    assert_eq!(state, document);
    states
}

#[tokio::test]
async fn rapid_updates_crashes_replays_and_backfills_lose_and_repeat_no_entry() {
    let shop = Shop::new().await;
    let sinks =
        "[{elastic: {url: URL, patches: {}}}, {elastic: {name: short, url: URL, index: DB.short, patches: {keep: 3}}}]";
    let opgate = shop.run(&[&format!("{{name: r, match: {{namespace: DB.items}}, sinks: {sinks}}}")]).await;
    let start = jiff::Timestamp::now().to_string();
    let state = |n| json!({"n": n, "box": {"fixed": true}});
    shop.insert("items", [doc! {"_id": 1, "n": 0, "box": {"fixed": true}}]).await;
    for n in 1..=60 {
        shop.set("items", 1, doc! {"n": n}).await;
        if n == 30 {
            states(&shop, "items", n).await;
        }
        if n == 45 {
            opgate.process().restart();
        }
    }
    assert_eq!(states(&shop, "items", 60).await, (0..=60).map(state).collect::<Vec<_>>());

    opgate.ready().await;
    opgate.cli(&["seek", "shop", &start]).await.success();
    opgate.cli(&["backfill", "r"]).await.success();
    until("the backfill's end", async || opgate.logs().matches("swept the index").count() == 2).await;
    opgate.cli(&["verify", "r"]).await.success();
    shop.collection("items")
        .update_one(doc! {"_id": 1}, doc! {"$set": {"n": 61}, "$unset": {"box.fixed": 1}})
        .await
        .unwrap();
    let all: Vec<_> = (0..=60).map(state).chain([json!({"n": 61, "box": {}})]).collect();
    assert_eq!(states(&shop, "items", 61).await, all);
    assert_eq!(states(&shop, "short", 61).await, all[59..]);

    opgate.cli(&["reindex", "r"]).await.success();
    assert_eq!(states(&shop, "items", 61).await, all);
}
