//! The disk of NATS fills: status says so, nothing is lost, and delivery goes on when there is room.

use bson::{Document, doc};
use opgate_tests::{
    Nats, Opgate, SmallDisk, eventually_eq,
    ledger::{Ledger, Writer},
    until,
};

use super::{Shop, shows};

fn run_on(disk: &SmallDisk, shop: &Shop) -> Opgate {
    Opgate::new(&shop.config(&[("orders", "")])).arg("--data-dir").arg(disk.path("data").to_str().unwrap())
}

async fn write_under_a_ledger(shop: &Shop) -> (Ledger, Writer) {
    let ledger = Ledger::default();
    ledger.open("orders");
    ledger.watch(&shop.hook);
    let writer = Writer::start(&ledger, shop.database.clone(), 1, 40);
    ledger.flowing("the start").await;
    (ledger, writer)
}

async fn status_says(opgate: &Opgate, words: &str) {
    let says = async || {
        let status = opgate.cli(&["status"]).await;
        (status.stdout + &status.stderr).contains(words)
    };
    opgate.until(&format!("status to say `{words}`"), says).await;
}

#[tokio::test]
async fn a_private_nats_waits_for_room_even_across_a_restart() {
    let (shop, disk) = (Shop::open().await, SmallDisk::mount(64).await);
    let opgate = run_on(&disk, &shop).start().await;
    let (ledger, writer) = write_under_a_ledger(&shop).await;
    disk.fill(12);
    status_says(&opgate, "the disk of the data directory is almost full").await;
    shows(&opgate, "/healthy", false).await;
    disk.make_room();
    ledger.flowing("an almost full disk").await;

    disk.fill(0);
    status_says(&opgate, "the disk of the data directory is full").await;
    opgate.process().restart();
    status_says(&opgate, "the disk of the data directory is full").await;
    let (code, reason) = opgate.get("/readyz").await.unwrap();
    assert_eq!(code, 503, "{reason}");
    disk.make_room();
    ledger.flowing("a full disk").await;
    writer.finish().await;
    ledger.settled().await;
    shows(&opgate, "/healthy", true).await;
}

#[tokio::test]
async fn a_backlog_that_fills_the_disk_drains_without_help() {
    let (shop, disk) = (Shop::open().await, SmallDisk::mount(128).await);
    disk.fill(60);
    let opgate = run_on(&disk, &shop).start().await;
    shop.hook.close();
    // Random text does not compress, and there is more of it than the disk has room for.
    let text = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(250_000));
    let orders = (0..260).map(|id| doc! {"_id": id, "text": &text});
    shop.database.collection::<Document>("orders").insert_many(orders).await.unwrap();
    status_says(&opgate, "the disk of the data directory is almost full").await;

    let (server, arrived) = (opgate.private_nats(), || {
        std::collections::HashSet::<_>::from_iter(
            shop.hook.accepted().iter().map(|sent| sent.headers["webhook-id"].clone()),
        )
    });
    shop.hook.reopen().await;
    until("every order", async || arrived().len() == 260).await;
    assert_eq!(opgate.private_nats(), server);
}

#[tokio::test]
async fn an_external_nats_loses_nothing_and_status_says_to_restart_it() {
    // NATS takes its limit from the room that it starts with, and Opgate reserves much more than it uses.
    const LARGE: u64 = 64 << 10;
    let (shop, disk) = (Shop::open().await, SmallDisk::mount(LARGE).await);
    let nats = Nats::with_arguments(&["--store_dir", disk.path("nats").to_str().unwrap()]).await;
    let opgate = Opgate::new(&shop.config(&[("orders", "")])).nats(&nats).start().await;
    let (ledger, writer) = write_under_a_ledger(&shop).await;
    disk.resize(16).await;
    disk.fill(0);
    status_says(&opgate, "If its disk is full or has been, make room and then restart nats-server").await;
    nats.node(0).kill();
    disk.fill(0);
    nats.node(0).restart();
    status_says(&opgate, "a server that starts on a full disk does not load its streams").await;

    disk.resize(LARGE).await;
    nats.restart(0).await;
    ledger.flowing("a full disk").await;
    writer.finish().await;
    ledger.settled().await;
    shows(&opgate, "/healthy", true).await;
}

/// On a full disk NATS fails to save the last sequence of an empty queue, which then starts from 1 again.
#[tokio::test]
async fn a_queue_whose_sequence_fell_back_skips_no_new_event() {
    let (shop, store) = (Shop::open().await, tempfile::tempdir().unwrap());
    let nats = Nats::with_arguments(&["--store_dir", store.path().to_str().unwrap()]).await;
    let opgate = Opgate::new(&shop.config(&[("orders", "")])).nats(&nats).start().await;
    shop.insert([1]).await;
    shop.ids(1).await;
    shows(&opgate, "/routes/0/sinks/0/publisher/queue_batches", 0).await;
    // The pause lets the queue's writer come before its reader.
    opgate.cli(&["pause", "orders"]).await.success();
    shows(&opgate, "/routes/0/sinks/0/publisher/state", "paused").await;
    nats.node(0).kill();
    std::fs::remove_dir_all(store.path().join("jetstream/$G/streams/opgate~sink~orders~rest/msgs")).unwrap();
    nats.restart(0).await;

    shop.insert([2]).await;
    status_says(&opgate, "NATS lost the end of the queue sink.orders.rest").await;
    opgate.cli(&["resume", "orders"]).await.success();
    eventually_eq("both orders", [1, 2].into(), async || shop.delivered("orders")).await;
}
