//! The newest state wins, whatever is retried, rejected or read late.

use bson::doc;
use opgate_tests::{Mongo, Opgate, Search, Webhook, until};
use serde_json::json;

use super::{Shop, dead_letter, dead_letters, numbered, proxy::Proxy, status};

const ITEMS: &str = "{name: items, match: {namespace: DB.items}, sinks: [{elastic: {url: URL}}]}";

/// A backfill of 1,000 documents that has read some, written none, and cannot end before [`resume`].
async fn held_backfill(shop: &Shop) -> Opgate {
    // Random text does not compress, so it fills the small queues.
    let pad = || std::iter::repeat_with(fastrand::alphanumeric).take(10_000).collect::<String>();
    shop.insert("items", (0..1000).map(|id| doc! {"_id": id, "zone": id % 3, "pad": pad()})).await;
    let route = ITEMS.replace("URL", "URL, create: {mappings: {dynamic: false}}");
    let opgate = Opgate::run(&(shop.config("", &[&route]) + "bus: {max_queue_size: 1MiB}")).await;
    opgate.cli(&["pause", "items"]).await.success();
    opgate.cli(&["backfill", "items"]).await.success();
    until("the first chunk", async || scanned(&opgate).await > 0).await;
    opgate
}

async fn resume(opgate: &Opgate) {
    assert!((1..999).contains(&scanned(opgate).await), "the scan has reached the last document");
    opgate.cli(&["resume", "items"]).await.success();
}

async fn scanned(opgate: &Opgate) -> u64 {
    status(opgate).await["sources"][0]["tailer"]["scans"][0]["done"].as_u64().unwrap_or(0)
}

#[tokio::test]
async fn a_transaction_ends_on_its_last_change_and_an_aborted_one_does_nothing() {
    let (shop, hook) = (Shop::new().await, Webhook::start().await);
    let sinks = format!("[{{elastic: {{url: URL}}}}, {{rest: {{url: '{}'}}}}]", hook.url());
    let _opgate = shop.run(&[&format!("{{name: items, match: {{namespace: DB.items}}, sinks: {sinks}}}")]).await;
    shop.db.create_collection("items").await.unwrap();
    let (items, mut session) = (shop.collection("items"), shop.db.client().start_session().await.unwrap());
    session.start_transaction().await.unwrap();
    items.insert_one(doc! {"_id": 2}).session(&mut session).await.unwrap();
    session.abort_transaction().await.unwrap();

    session.start_transaction().await.unwrap();
    items.insert_one(doc! {"_id": 1, "n": 0}).session(&mut session).await.unwrap();
    for n in [1, 2] {
        items.update_one(doc! {"_id": 1}, doc! {"$set": {"n": n}}).session(&mut session).await.unwrap();
    }
    items.delete_one(doc! {"_id": 1}).session(&mut session).await.unwrap();
    items.insert_one(doc! {"_id": 1, "n": 3}).session(&mut session).await.unwrap();
    session.commit_transaction().await.unwrap();

    let events = hook.wait_events(5).await;
    let seen: Vec<_> = events.iter().map(|event| json!([event["op"], event["document"]["n"]])).collect();
    assert_eq!(json!(seen), json!([["insert", 0], ["update", 1], ["update", 2], ["delete", null], ["insert", 3]]));
    assert_eq!(events.iter().map(|event| event["id"].to_string()).collect::<std::collections::HashSet<_>>().len(), 5);
    shop.holds("items", json!({"1": {"n": 3}})).await;
}

#[tokio::test]
async fn a_backfill_brings_back_no_document_that_was_deleted_meanwhile() {
    let shop = Shop::new().await;
    let opgate = held_backfill(&shop).await;
    shop.delete("items", 0).await;
    shop.delete("items", 999).await;
    resume(&opgate).await;
    until("the backfill", async || shop.search.count(&shop.named("DB.items")).await >= 998).await;
    shop.mirrors("items", "items", doc! {}).await;
}

#[tokio::test]
async fn a_rejected_document_holds_up_no_other_and_its_replay_overwrites_nothing_newer() {
    let shop = Shop::new().await;
    let opgate = shop.run(&[ITEMS]).await;
    let documents = [doc! {"_id": 1, "v": {"k": 1}}, doc! {"_id": 2, "v": "private"}, doc! {"_id": 3, "v": {"k": 2}}];
    shop.insert("items", documents).await;
    shop.holds("items", json!({"1": {"v": {"k": 1}}, "3": {"v": {"k": 2}}})).await;
    let letter = dead_letter(&opgate).await;
    assert!(letter["cause"].to_string().contains("[v]") && !opgate.logs().contains("private"), "{letter}");

    // In a new index the old state would be accepted, and no version is left to stop it.
    shop.set("items", 2, doc! {"v": {"k": 3}}).await;
    shop.mirrors("items", "items", doc! {}).await;
    shop.request("DELETE", "DB.items", json!(null)).await;
    opgate.cli(&["dead-letters", "replay", letter["id"].as_str().unwrap()]).await.success();
    shop.holds("items", json!({"2": {"v": {"k": 3}}})).await;
    until("the letter to go", async || dead_letters(&opgate).await.is_empty()).await;
}

#[tokio::test]
async fn an_item_that_gets_429_is_retried_and_the_newer_change_wins() {
    let shop = Shop::new().await;
    let proxy = Proxy::before(&shop.search).await;
    let opgate = shop.run(&[&ITEMS.replace("URL", &proxy.url())]).await;
    proxy.rules().busy = ("1", 3);
    shop.insert("items", numbered(0..3)).await;
    until("the first refusal", async || proxy.rules().busy.1 < 3).await;
    shop.set("items", 1, doc! {"n": 7}).await;
    until("the last refusal", async || proxy.rules().busy.1 == 0).await;
    shop.insert("items", numbered(3..4)).await;
    shop.mirrors("items", "items", doc! {}).await;
    assert!(dead_letters(&opgate).await.is_empty());
}

#[tokio::test]
async fn a_document_that_changes_shards_has_one_current_copy() {
    let mongo = Mongo::private().sharded().start().await;
    let shop = Shop::on(&mongo, Search::shared());
    let namespace = shop.named("DB.items");
    let move_chunk = async |zone: i32, to: &str| {
        mongo.admin(doc! {"moveChunk": &namespace, "find": {"zone": zone}, "to": to}).await;
    };
    mongo.admin(doc! {"enableSharding": shop.db.name(), "primaryShard": "config"}).await;
    mongo.admin(doc! {"shardCollection": &namespace, "key": {"zone": 1}}).await;
    for zone in [1, 2] {
        mongo.admin(doc! {"split": &namespace, "middle": {"zone": zone}}).await;
    }
    move_chunk(2, "shard1").await;
    let opgate = held_backfill(&shop).await;
    move_chunk(1, "shard1").await;
    resume(&opgate).await;

    // Both ways, since the order of the delete and the insert depends on the shards.
    let (items, mut session) = (shop.collection("items"), shop.db.client().start_session().await.unwrap());
    for (id, zone) in [(0, 2), (2, 0), (3, 2), (5, 0)] {
        let key = doc! {"_id": id, "zone": id % 3};
        session.start_transaction().await.unwrap();
        items.update_one(key.clone(), doc! {"$set": {"n": 1}}).session(&mut session).await.unwrap();
        items.update_one(key, doc! {"$set": {"zone": zone}}).session(&mut session).await.unwrap();
        session.commit_transaction().await.unwrap();
    }
    shop.delete("items", 1).await;
    until("the backfill", async || shop.search.count(&namespace).await >= 999).await;
    shop.mirrors("items", "items", doc! {}).await;
    opgate.cli(&["verify", "items"]).await.success();
}
