//! One busy queue, worked on by two replicas.

use std::time::Duration;

use opgate_tests::{
    Nats, Opgate, Reply,
    ledger::{Ledger, Writer},
    until,
};

use super::Shop;

const SLOW: &str = "{transform: {script: 'e => { const end = Date.now() + 2; while (Date.now() < end); return e }'}}";

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn other_replicas_help_a_saturated_owner_and_one_that_dies_costs_a_retry() {
    let (shop, nats, ledger) = (Shop::open().await, Nats::start().await, Ledger::default());
    ledger.open("orders");
    let judge = ledger.clone();
    shop.hook.reply_with(move |request| {
        judge.receive("orders", &request.json());
        Reply::ok().after(Duration::from_millis(20))
    });
    let config = shop.config(&[("orders", SLOW)]).replace("/orders'", "/orders', concurrency: 8");
    let stages = ["router", "processor", "publisher-rest"];
    let replica = |stage| Opgate::stage(stage, &nats).env("OPGATE_THREADS", "1").spawn();
    let (tailer, _owners) = (replica("tailer"), stages.map(replica));
    let control = Opgate::control(&config, &nats).start().await;
    super::shows(&control, "/healthy", true).await;
    let helpers = stages.map(replica);

    let writer = Writer::start(&ledger, shop.database.clone(), 7, 200);
    for helper in &helpers {
        helper.ready().await;
        until("a replica to help", async || {
            // A standstill leaves a backlog, which saturates each stage in turn.
            tailer.freeze();
            let before = ledger.written();
            until("a backlog", async || ledger.written() > before + 100).await;
            tailer.thaw();
            ledger.flowing("a backlog").await;
            helper.metric("opgate_helped_events_total", &[]).await > 0.0
        })
        .await;
    }
    helpers.iter().for_each(|helper| helper.kill());
    ledger.flowing("the helpers' death").await;
    writer.finish().await;
    ledger.settled().await;
}
