//! Names that stand for several indexes: rollover aliases and data streams.

use bson::doc;
use opgate_tests::eventually_eq;
use serde_json::{Value, json};

use super::{Shop, dead_letters, numbered, problem};

fn route(name: &str, options: &str) -> String {
    format!(
        "{{name: {name}, match: {{namespace: DB.items}}, sinks: [elastic: {{url: URL, index: DB.{name}, {options}}}]}}"
    )
}

#[tokio::test]
async fn behind_a_rollover_alias_a_document_keeps_one_copy() {
    let shop = Shop::new().await;
    shop.request("PUT", "DB.items-000001", json!({"aliases": {"DB.items": {"is_write_index": true}}})).await;
    let opgate = shop.run(&[&route("items", "")]).await;
    shop.insert("items", numbered(1..5)).await;
    shop.mirrors("items", "items", doc! {}).await;

    shop.request("POST", "DB.items/_rollover", Value::Null).await;
    // Second copies, as a writer that ignores the rollover leaves them.
    for id in [3, 4] {
        shop.request("PUT", &format!("DB.items/_doc/{id}"), json!({"n": -1})).await;
    }
    shop.set("items", 1, doc! {"n": 10}).await;
    shop.delete("items", 2).await;
    shop.set("items", 3, doc! {"n": 30}).await;
    shop.delete("items", 4).await;
    shop.insert("items", numbered(5..6)).await;

    shop.holds("items-000001", json!({"1": {"n": 10}, "3": {"n": 30}})).await;
    shop.holds("items-000002", json!({"5": {"n": 5}})).await;
    opgate.cli(&["verify", "items"]).await.success();

    shop.request("DELETE", "DB.items-000001", Value::Null).await;
    shop.insert("items", numbered(6..7)).await;
    shop.mirrors("items-000002", "items", doc! {}).await;
}

#[tokio::test]
async fn a_data_stream_is_appended_to_and_refused_as_a_mirror() {
    let shop = Shop::new().await;
    let template = json!({"index_patterns": ["DB.log", "DB.mirror"], "data_stream": {}});
    shop.request("PUT", "_index_template/DB", template).await;
    let opgate = shop.run(&[&route("mirror", ""), &route("log", "deletes: ignore")]).await;
    let item = |n: i32| doc! {"_id": 1, "n": n, "@timestamp": bson::DateTime::from_millis(0)};
    shop.insert("items", [item(1)]).await;
    shop.set("items", 1, doc! {"n": 2}).await;
    shop.delete("items", 1).await;
    shop.insert("items", [item(3)]).await;

    let entries = async || {
        let mut found: Vec<_> = shop.copies("log").await.iter().map(|(_, entry)| entry["n"].as_i64()).collect();
        // An update has no document if the look-up comes after the delete.
        found.retain(|n| *n != Some(2));
        found.sort();
        found
    };
    eventually_eq("the inserts", vec![Some(1), Some(3)], entries).await;
    shop.set("items", 1, doc! {"n": 4}).await;
    eventually_eq("the update", vec![Some(1), Some(3), Some(4)], entries).await;
    assert_eq!(shop.copies("log").await[0].0, "1");
    problem(&opgate, 0, "set `deletes: ignore`").await;
    assert!(dead_letters(&opgate).await.is_empty());

    drop(opgate);
    shop.request("DELETE", "_data_stream/DB.*", Value::Null).await;
    shop.request("DELETE", "_index_template/DB", Value::Null).await;
}
