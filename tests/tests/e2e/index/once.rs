//! `opgate run --once`.

use bson::doc;
use opgate_tests::Opgate;
use serde_json::{Value, json};

use super::{Shop, numbered};

#[tokio::test]
async fn it_exits_when_all_is_delivered_and_with_1_after_a_dead_letter() {
    let shop = Shop::new().await;
    shop.insert("items", numbered(0..700)).await;
    let routes = [
        "{name: followed, backfill: true, match: {namespace: DB.items}, steps: [map: {script: 'doc => doc'}], \
          sinks: [elastic: {url: URL}]}",
        "{name: read, backfill: true, match: {namespace: DB.items, ops: [read]}, \
          sinks: [elastic: {url: URL, index: DB.read, deletes: ignore}]}",
    ];
    let opgate = Opgate::new(&shop.config("", &routes)).arg("--once").spawn();
    let counts = async || (shop.copies("items").await.len(), shop.copies("read").await.len());
    assert_eq!(opgate.exited().await.code(), Some(0), "{}", opgate.logs());
    assert_eq!(counts().await, (700, 700));

    shop.insert("items", [doc! {"_id": 700, "n": 700}, doc! {"_id": 701, "n": "no number"}]).await;
    opgate.process().restart();
    assert_eq!(opgate.exited().await.code(), Some(1), "{}", opgate.logs());
    assert_eq!(counts().await, (701, 701));
    assert!(opgate.logs().contains("dead letters: "));
    assert!(shop.copies("items").await.contains(&("700".to_owned(), json!({"n": 700}))));

    // Earlier dead letters do not count, and a deleted index is filled again.
    shop.delete("items", 701).await;
    shop.request("DELETE", "DB.items", Value::Null).await;
    opgate.process().restart();
    assert_eq!(opgate.exited().await.code(), Some(0), "{}", opgate.logs());
    assert_eq!(counts().await, (701, 701));
}

#[tokio::test]
async fn it_exits_with_1_while_a_sweep_is_held() {
    let shop = Shop::new().await;
    shop.insert("items", numbered(0..20)).await;
    let config = |query: &str| {
        let conditions = format!("namespace: DB.items, query: {query}");
        shop.config(
            "",
            &[&format!("{{name: items, backfill: true, match: {{{conditions}}}, sinks: [elastic: {{url: URL}}]}}")],
        )
    };
    let opgate = Opgate::new(&config("{n: {$gte: 0}}")).arg("--once").spawn();
    assert_eq!(opgate.exited().await.code(), Some(0), "{}", opgate.logs());
    opgate.write("opgate.yaml", &config("{m: {$gte: 0}}"));
    opgate.process().restart();
    assert_eq!(opgate.exited().await.code(), Some(1), "{}", opgate.logs());
    assert!(opgate.logs().contains("opgate sweep items"), "{}", opgate.logs());
    assert_eq!(shop.copies("items").await.len(), 20);
}
