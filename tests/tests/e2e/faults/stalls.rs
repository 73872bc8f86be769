//! What happens while the bus or a sink is away, and afterwards.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use bson::doc;
use opgate_tests::{Mongo, Nats, Opgate, Reply, Webhook, eventually_eq, until};

const MEBIBYTE: u64 = 1 << 20;

fn config(mongo: &Mongo, database: &str, hook: &Webhook) -> String {
    format!(
        "sources: {{shop: {{uri: '{}'}}}}
routes: [{{name: orders, match: {{namespace: {database}.orders}}, sinks: [{{rest: {{url: '{}/{{key._id}}'}}}}]}}]\n",
        mongo.uri(),
        hook.url()
    )
}

#[tokio::test]
async fn delivery_goes_on_by_itself_after_nats_restarts_and_readiness_fails_meanwhile() {
    let (mongo, nats, hook) = (Mongo::shared().await, Nats::start().await, Webhook::start().await);
    let database = mongo.database();
    let orders = database.collection("orders");
    let opgate = Opgate::new(&config(&mongo, database.name(), &hook)).nats(&nats).start().await;
    orders.insert_one(doc! {"_id": 1}).await.unwrap();
    // The queues are empty again, so each reader has a pull outstanding.
    hook.wait_events(1).await;

    nats.node(0).kill();
    until("readiness to fail", async || opgate.get("/readyz").await.is_some_and(|(status, _)| status == 503)).await;
    assert_eq!(opgate.get("/healthz").await.unwrap().0, 200);
    orders.insert_one(doc! {"_id": 2}).await.unwrap();
    nats.restart(0).await;
    opgate.ready().await;
    orders.insert_one(doc! {"_id": 3}).await.unwrap();

    let ids = async || hook.events().iter().filter_map(|event| event["key"]["_id"].as_u64()).collect();
    eventually_eq("all three orders", BTreeSet::from([1, 2, 3]), ids).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_blocked_sink_costs_no_more_memory_for_a_longer_backlog() {
    const DOCUMENTS: i32 = 3200;
    // A server of its own, since every change stream on the shared one would have to read past this.
    let (mongo, hook) = (Mongo::private().start().await, Webhook::start().await);
    let arrived = Arc::new(Mutex::new(BTreeSet::new()));
    let record = arrived.clone();
    hook.stop_recording();
    hook.reply_with(move |request| {
        assert!(request.body.len() > 100_000);
        record.lock().unwrap().insert(request.path.clone());
        Reply::ok()
    });
    hook.hold();
    let opgate = Opgate::run(&(config(&mongo, "shop", &hook) + "bus: {max_queue_size: 16MiB}")).await;
    let idle = opgate.memory();

    // 320 MB, twenty times a queue, of text that compression cannot shrink.
    let mut random = fastrand::Rng::with_seed(10);
    let text: String = std::iter::repeat_with(|| random.alphanumeric()).take(100_000).collect();
    let orders = mongo.client().database("shop").collection("orders");
    for first in (0..DOCUMENTS).step_by(100) {
        orders.insert_many((first..first + 100).map(|id| doc! {"_id": id, "text": &text})).await.unwrap();
    }
    opgate.until("the source to wait for room", async || opgate.logs().contains("is full")).await;
    assert!(arrived.lock().unwrap().is_empty());

    hook.release();
    for count in (100..=DOCUMENTS as usize).step_by(100) {
        opgate.until("more of the backlog", async || arrived.lock().unwrap().len() >= count).await;
    }
    let growth = (opgate.peak_memory() - idle) / MEBIBYTE;
    assert!(growth < 150, "memory grew by {growth} MiB for a backlog of 320 MB");
}
