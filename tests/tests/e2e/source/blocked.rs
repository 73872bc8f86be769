//! Status stays true while a tailer cannot go on. No router runs here, so the source's queue only fills.

use bson::{Document, doc};
use opgate_tests::{Mongo, Nats, Opgate, Process, eventually_eq, free_port, until};
use serde_json::{Value, json};

use super::{Shop, problem, tailer};

/// Control and a tailer, which takes MongoDB's address from `MONGO_URI`.
async fn start(shop: &Shop, nats: &Nats) -> (Opgate, Opgate) {
    let config = shop.orders("").replace(&shop.uri, "${MONGO_URI}") + "\nbus: {max_queue_size: 1MiB}";
    let stage = Opgate::stage("tailer", nats).env("MONGO_URI", &shop.uri).spawn();
    (Opgate::control(&config, nats).env("MONGO_URI", &shop.uri).start().await, stage)
}

/// Random text does not compress, so three of these fill the queue.
fn large(id: i32) -> Document {
    doc! {"_id": id, "noise": String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(300_000))}
}

/// The state, and the first scan's sinks and count.
async fn shown(control: &Opgate) -> Value {
    let tailer = tailer(control).await;
    json!([tailer["state"], tailer["scans"][0]["sinks"], tailer["scans"][0]["done"]])
}

#[tokio::test]
async fn a_scan_shows_how_far_it_is_while_the_queue_is_full_and_while_mongodb_is_down() {
    let (shop, nats) = (Shop::on(&Mongo::shared().await).await, Nats::start().await);
    // The first chunk is one document. It is small, so the second has 16: more than the queue and its writer hold.
    let orders = [doc! {"_id": 0}].into_iter().chain((1..20).map(large));
    shop.collection("orders").insert_many(orders).await.unwrap();
    let (control, stage) = start(&shop, &nats).await;
    control.cli(&["backfill", "orders"]).await.success();
    eventually_eq("the second chunk", json!(["waiting", ["orders/rest"], 17]), async || shown(&control).await).await;

    stage.stop().await;
    let nowhere = format!("mongodb://127.0.0.1:{}/?serverSelectionTimeoutMS=200", free_port());
    let _stage = Opgate::stage("tailer", &nats).env("MONGO_URI", &nowhere).spawn();
    eventually_eq("the saved chunk", json!(["failing", ["orders/rest"], 1]), async || shown(&control).await).await;
}

#[tokio::test]
async fn the_lag_grows_and_a_new_request_shows_while_the_queue_is_full() {
    let (shop, nats) = (Shop::on(&Mongo::shared().await).await, Nats::start().await);
    let (control, _stage) = start(&shop, &nats).await;
    // The writer holds the fourth, and the tailer is free to take a request.
    shop.collection("orders").insert_many((0..4).map(large)).await.unwrap();
    problem(&control, "is full").await;

    // The command waits for the request to be saved, which it cannot be yet.
    let _backfill = Process::spawn("backfill", control.cli_command(&["backfill", "orders"]));
    eventually_eq("the new scan", json!(["waiting", ["orders/rest"], 0]), async || shown(&control).await).await;
    let lag = async || tailer(&control).await["lag_ms"].as_u64().unwrap_or(0);
    let before = lag().await;
    until("the lag to grow", async || lag().await > before + 1000).await;
}
