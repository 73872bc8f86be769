//! `status`, `pause`, `resume`, `backfill`, `seek` and `dead-letters`.

use bson::{Document, doc};
use opgate_tests::{Opgate, Reply, eventually_eq, until};
use serde_json::{Value, json};

use super::{Shop, shows, status};

const SINK: &str = "/routes/0/sinks/0/publisher";

async fn letters(opgate: &Opgate) -> Vec<Value> {
    opgate.cli(&["dead-letters", "list", "--json"]).await.success().json_lines()
}

#[tokio::test]
async fn a_pause_outlasts_a_restart_and_a_backfill_or_a_seek_sends_again() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&shop.config(&[("orders", "")])).await;
    let before = jiff::Timestamp::now().to_string();
    opgate.cli(&["pause", "orders"]).await.success();
    shop.insert([1, 2]).await;
    shows(&opgate, "/sources/0/router/events", 2).await;
    opgate.stop().await;
    opgate.restart().await;
    shows(&opgate, &format!("{SINK}/state"), "paused").await;
    until("the queue's gauge", async || opgate.metric("opgate_queue_bytes", &["sink.orders.rest"]).await > 0.0).await;
    assert!(shop.hook.requests().is_empty());

    opgate.cli(&["resume", "orders"]).await.success();
    assert_eq!(shop.ids(2).await, [1, 2]);
    opgate.cli(&["backfill", "orders"]).await.success();
    assert_eq!(shop.ids(4).await, [1, 1, 2, 2]);
    opgate.cli(&["seek", "shop", &before]).await.success();
    assert_eq!(shop.ids(6).await, [1, 1, 1, 2, 2, 2]);
    let ops: Vec<_> = shop.hook.events().iter().step_by(2).map(|event| event["op"].clone()).collect();
    assert_eq!(ops, ["insert", "read", "insert"]);

    let unknown = opgate.cli(&["pause", "order"]).await;
    assert!(unknown.code == 1 && unknown.stderr.contains("the config has `orders`"), "{}", unknown.stderr);
    assert_eq!(opgate.cli(&["seek", "shop", "yesterday"]).await.code, 2);
}

#[tokio::test]
async fn dead_letters_are_listed_shown_replayed_and_discarded() {
    let shop = Shop::open().await;
    let throws = "{transform: {script: 'e => { if (e.key._id == 9) throw Error(\"nine\"); return e }'}}";
    let opgate = Opgate::run(&shop.config(&[("orders", throws)])).await;
    shop.hook.reply_with(|_| Reply::status(422));
    shop.insert([1, 2, 3, 9]).await;
    shows(&opgate, "/routes/0/dead_letters", 4).await;
    let listed = letters(&opgate).await;
    let id = |key: i32| listed.iter().find(|letter| letter["key"]["_id"] == key).unwrap()["id"].as_str().unwrap();
    let shown = opgate.cli(&["dead-letters", "show", id(9), "--json"]).await.success().json();
    assert_eq!((&shown["stage"], &shown["event"]["document"]), (&json!("processor"), &json!({"_id": 9})));
    assert!(shown["cause"].as_str().unwrap().contains("nine"), "{shown}");

    shop.hook.reply_with(|_| Reply::ok());
    opgate.cli(&["dead-letters", "discard", id(1)]).await.success();
    opgate.cli(&["dead-letters", "replay", id(2)]).await.success();
    assert_eq!(shop.ids(1).await, [2]);
    assert_eq!(shop.hook.accepted()[0].header("opgate-replay"), Some("true"));
    opgate.cli(&["dead-letters", "replay", "--route", "orders"]).await.success();
    assert_eq!(shop.ids(2).await, [2, 3]);
    let left = async || letters(&opgate).await.iter().map(|letter| letter["id"].clone()).collect::<Vec<_>>();
    eventually_eq("only the letter that fails again", vec![json!(id(9))], left).await;
    assert_eq!(opgate.cli(&["dead-letters", "show", id(1)]).await.code, 1);
}

#[tokio::test]
async fn status_names_the_sink_that_holds_up_its_source() {
    let shop = Shop::open().await;
    let config = shop.config(&[("orders", "")]).replace("/orders'", "/orders', concurrency: 1");
    let opgate = Opgate::run(&format!("bus: {{max_queue_size: 1MiB}}\n{config}")).await;
    // `Retry-After` makes it an outage. Otherwise the orders would be parked, which frees the source now and then.
    shop.hook.reply_with(|_| Reply::status(503).header("retry-after", "1"));
    let noise = || String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(100_000));
    let orders = shop.database.collection::<Document>("orders");
    orders.insert_many((0..100).map(|id| doc! {"_id": id, "noise": noise()})).await.unwrap();
    shows(&opgate, "/sources/0/tailer/state", "waiting").await;
    shows(&opgate, &format!("{SINK}/state"), "failing").await;
    assert_eq!(status(&opgate).await["healthy"], false);
    for expected in ["held up by the sink orders/rest", "503", "of oplog is left", "fix: "] {
        until(expected, async || opgate.cli(&["status"]).await.stdout.contains(expected)).await;
    }
    shop.hook.reply_with(|_| Reply::ok());
    until("every order", async || shop.hook.accepted().len() >= 100).await;
    shows(&opgate, "/healthy", true).await;
}
