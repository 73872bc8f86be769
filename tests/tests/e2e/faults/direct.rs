//! One process, whose stages pass changes in memory while they keep up.

use std::time::Duration;

use bson::doc;
use opgate_tests::ledger::{Ledger, Writer};
use opgate_tests::{Mongo, Nats, Opgate, Webhook, until};

use super::crashes::{config, some_writes};

/// How many messages have ever been stored in the queues.
pub async fn stored(nats: &Nats) -> u64 {
    let page = nats.monitor(0, "/jsz?streams=true").await.unwrap();
    let streams = page["account_details"][0]["stream_detail"].as_array().unwrap().iter();
    let queues = streams.filter(|stream| stream["name"].as_str().unwrap().starts_with("opgate~"));
    queues.map(|stream| stream["state"]["last_seq"].as_u64().unwrap()).sum()
}

#[tokio::test]
async fn a_change_is_stored_only_if_it_has_to_wait() {
    let (mongo, nats, hook) = (Mongo::shared().await, Nats::start().await, Webhook::start().await);
    let database = mongo.database();
    let config = format!(
        "sources: {{shop: {{uri: '{}'}}}}\nroutes: [{{name: r, match: {{namespace: {}}}, sinks: [rest: {{url: '{}'}}]}}]",
        mongo.uri(),
        database.name(),
        hook.url()
    );
    let opgate = Opgate::new(&config).nats(&nats).start().await;
    let orders = database.collection("orders");

    for id in 1..=50 {
        orders.insert_one(doc! {"_id": id}).await.unwrap();
        hook.wait_events(id as usize).await;
    }
    assert!(stored(&nats).await < 25, "most changes were stored");

    hook.hold();
    orders.insert_one(doc! {"_id": 51}).await.unwrap();
    until("the request", async || hook.requests().len() == 51).await;
    let sink = async || opgate.cli(&["status", "--json"]).await.json()["routes"][0]["sinks"][0]["publisher"].take();
    until("the change to be stored", async || sink().await["queue_batches"] == 1).await;
    hook.release();
    orders.insert_one(doc! {"_id": 52}).await.unwrap();
    hook.wait_events(52).await;
    until("an empty queue", async || sink().await["queue_batches"] == 0).await;
    assert_eq!(hook.requests().len(), 52, "the stored copy was sent too");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_is_lost_or_reordered_when_one_process_is_killed_while_its_sinks_are_quick_or_slow() {
    let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
    let (database, ledger) = (mongo.database(), Ledger::default());
    ledger.watch(&hook);
    let opgate = Opgate::run(&config(&mongo, database.name(), &hook, &ledger)).await;
    let writer = Writer::start(&ledger, database, 3, 100);
    ledger.flowing("the start").await;

    // Each length of outage ends with the changes at another point: in memory, being stored, or stored.
    for (closed_ms, is_killed) in [(0, true), (150, true), (400, false), (250, true), (1200, true), (0, false)] {
        some_writes(&ledger).await;
        hook.close();
        tokio::time::sleep(Duration::from_millis(closed_ms)).await;
        if !is_killed {
            assert!(opgate.stop().await.success());
        }
        opgate.kill();
        hook.reopen().await;
        opgate.restart().await;
        ledger.flowing("a restart").await;
    }

    writer.finish().await;
    ledger.settled().await;
}
