//! The account of docs/shared-nats.md, with its limits and its permissions.

use bson::{Document, doc};
use opgate_tests::{Nats, Opgate, Reply, repository, until};
use tempfile::NamedTempFile;

use super::streams;
use crate::operations::{IDENTITY, Shop, apply, shows, status};

const LARGE: usize = 600_000;
const SINK: &str = "/routes/0/sinks/0/publisher";

struct Account {
    nats: Nats,
    _file: NamedTempFile,
}

impl Account {
    async fn start(edit: impl Fn(&str) -> String) -> Self {
        let page = std::fs::read_to_string(repository().join("docs/shared-nats.md")).unwrap();
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, edit(page.split("```conf").nth(1).unwrap().split("```").next().unwrap())).unwrap();
        Self { nats: Nats::with_arguments(&["-c", file.path().to_str().unwrap()]).await, _file: file }
    }

    fn url(&self) -> String {
        self.nats.url().replace("//", "//opgate:change-me@")
    }

    fn run(&self, config: &str) -> Opgate {
        Opgate::new(config).env("OPGATE_NATS", &self.url()).env("OPGATE_NATS_PREFIX", "blue").spawn()
    }
}

fn noise(bytes: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(bytes).collect()
}

#[tokio::test]
async fn large_configs_events_letters_and_parked_events_fit_a_small_max_payload() {
    let (shop, account) = (Shop::open().await, Account::start(str::to_owned).await);
    let options = "/orders', concurrency: 2, retry: {for: 1h, statuses: [409]}";
    let config = shop.config(&[("orders", IDENTITY)]).replace("/orders'", options) + "bus: {max_queue_size: 16MiB}\n";
    let padded = || format!("{config}# {}\n", noise(400_000));
    let opgate = account.run(&padded());
    opgate.ready().await;
    apply(&opgate, &padded().replace("16MiB", "20MiB"), &[]).await.success();
    shows(&opgate, "/healthy", true).await;

    // Together the letters are larger than their stream is at first.
    shop.hook.reply_with(|_| Reply::status(422));
    shop.insert_noise(1..9, LARGE).await;
    shows(&opgate, "/routes/0/dead_letters", 8).await;

    shop.hook.reply_with(|request| Reply::status(if request.json()["key"]["_id"] == 0 { 409 } else { 200 }));
    let (orders, mut texts) = (shop.database.collection::<Document>("orders"), Vec::new());
    until("parked events", async || {
        texts.push(noise(LARGE));
        orders.replace_one(doc! {"_id": 0}, doc! {"text": texts.last().unwrap()}).upsert(true).await.unwrap();
        shop.insert([100 + texts.len() as i32]).await;
        status(&opgate).await.pointer(SINK).unwrap()["parked_events"].as_u64() > Some(0)
    })
    .await;

    opgate.stop().await;
    shop.hook.reply_with(|_| Reply::ok());
    opgate.restart().await;
    opgate.cli(&["dead-letters", "replay", "--route", "orders"]).await.success();
    shows(&opgate, "/routes/0/dead_letters", 0).await;
    shows(&opgate, &format!("{SINK}/queue_batches"), 0).await;
    let texts_of = |id: i32| {
        let events = shop.hook.events().into_iter().filter(|event| event["key"]["_id"] == id);
        Vec::from_iter(events.map(|event| event["document"]["text"].as_str().unwrap().to_owned()))
    };
    until("the parked changes", async || texts_of(0).last() == texts.last()).await;
    assert!(texts_of(0) == texts, "the parked changes arrive whole and in order");
    assert!((1..9).all(|id| texts_of(id)[0].len() == LARGE));

    // With two calls in flight and two replicas, the second call is the helper's.
    let helper = Opgate::stage_at("publisher-rest", &account.url()).env("OPGATE_NATS_PREFIX", "blue").start().await;
    let mut next = 1000;
    until("a helper's work", async || {
        shop.hook.take();
        shop.insert_noise(next..next + 4, LARGE).await;
        next += 4;
        shop.hook.wait_accepted(4).await;
        helper.metric("opgate_helped_events_total", &[]).await > 0.0
    })
    .await;
    assert!(![opgate.logs(), helper.logs()].concat().contains("Permissions Violation"), "{}", opgate.logs());
}

#[tokio::test]
async fn a_limit_or_a_missing_permission_is_named_with_what_to_change() {
    let shop = Shop::open().await;
    let account = Account::start(|text| text.replace("max_streams: 20", "max_streams: 8")).await;
    let config = |routes: &[&str], size: &str| {
        let routes = Vec::from_iter(routes.iter().map(|name| (*name, "")));
        format!("{}bus: {{max_queue_size: {size}}}\n", shop.config(&routes))
    };
    let opgate = account.run(&config(&["a"], "256MiB"));
    opgate.wait_for_log("to 64MiB, or raise the account's `disk_max_stream_bytes`").await;
    opgate.write("opgate.yaml", &config(&["a"], "8MiB"));
    opgate.restart().await;

    let before = streams(&account.nats).await;
    for (config, message) in [
        (config(&["a", "b", "c", "d"], "8MiB"), "raise the account's `max_streams` to 9"),
        (config(&["a", "b"], "64MiB"), "set `bus.max_queue_size` to 30MiB, or raise the account's `max_file`"),
    ] {
        let refused = apply(&opgate, &config, &[]).await;
        assert!(refused.stderr.contains(message), "{}", refused.stderr);
    }
    assert_eq!(streams(&account.nats).await, before);

    // The account's last two streams go to queues, so a dead letter has to wait until one is free again.
    apply(&opgate, &config(&["a", "b", "c"], "8MiB"), &[]).await.success();
    shop.hook.reply_with(|request| Reply::status(if request.path == "/a" { 422 } else { 200 }));
    shop.insert([1]).await;
    until("the limit in status", async || status(&opgate).await.to_string().contains("`max_streams`")).await;
    apply(&opgate, &config(&["a"], "8MiB"), &[]).await.success();
    shows(&opgate, "/routes/0/dead_letters", 1).await;

    let denied = Opgate::stage_at("router", &account.url()).spawn();
    denied.wait_for_log("allow that subject for Opgate's user, or check --nats-prefix").await;
}

/// NATS 2.9 takes a message that fits only without its overhead, and then deletes the oldest.
#[tokio::test]
async fn a_queue_that_is_a_few_bytes_too_small_loses_nothing() {
    let (shop, text) = (Shop::open().await, noise(LARGE));
    let (config, orders) = (shop.config(&[("orders", "")]), shop.database.collection::<Document>("orders"));
    let opgate = Opgate::run(&config).await;
    opgate.cli(&["pause", "orders"]).await.success();
    shows(&opgate, &format!("{SINK}/state"), "paused").await;
    orders.insert_one(doc! {"_id": 1, "text": &text}).await.unwrap();
    let queued = async || status(&opgate).await.pointer(SINK).unwrap()["queue_bytes"].as_u64().unwrap();
    until("the first event in the queue", async || queued().await > LARGE as u64).await;

    let size = format!("/orders', max_queue_size: {}B", 2 * queued().await - 25);
    apply(&opgate, &config.replace("/orders'", &size), &[]).await.success();
    orders.insert_one(doc! {"_id": 2, "text": &text}).await.unwrap();
    until("a full queue", async || status(&opgate).await.to_string().contains("orders.rest is full")).await;
    opgate.cli(&["resume", "orders"]).await.success();
    shop.expect_delivered("orders", 1..3).await;
}
