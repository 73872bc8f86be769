//! A private NATS server that hangs is replaced, and one that only seems to is not.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use opgate_tests::{Opgate, eventually_eq, programs, until};
use rustix::process::{Signal, kill_process, test_kill_process};

use super::Shop;

/// Longer than Opgate waits for a silent server.
const LONG: Duration = Duration::from_secs(14);

/// `opgate run` with a `nats-server` that notes its start in `starts`, and runs `script` before the real server.
fn with_server_script(shop: &Shop, script: &str) -> Opgate {
    let real = programs::on_path("nats-server").unwrap();
    let real = format!("exec {} \"$@\"", real.display());
    let script = format!("#!/bin/sh\n[ \"$1\" = -v ] && {real}\necho >> ../starts\n{script}\n{real}\n");
    let opgate = Opgate::new(&shop.config(&[("orders", "")])).file("nats-server", &script);
    fs::set_permissions(opgate.directory().join("nats-server"), fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", opgate.directory().display(), std::env::var("PATH").unwrap());
    opgate.env("PATH", &path)
}

fn starts(opgate: &Opgate) -> usize {
    fs::read(opgate.directory().join("starts")).unwrap().len()
}

#[tokio::test]
async fn a_hung_server_is_replaced() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&shop.config(&[("orders", "")])).await;
    let hung = opgate.private_nats();
    kill_process(hung, Signal::STOP).unwrap();
    shop.insert([1]).await;
    eventually_eq("the order", [1].into(), async || shop.delivered("orders")).await;
    assert!(test_kill_process(hung).is_err() && opgate.logs().contains("replacing it"), "{}", opgate.logs());
}

#[tokio::test]
async fn a_suspended_machine_is_not_taken_for_a_hung_server() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&shop.config(&[("orders", "")])).await;
    let server = opgate.private_nats();
    // Opgate sleeps with a question unanswered, and wakes first.
    kill_process(server, Signal::STOP).unwrap();
    tokio::time::sleep(Duration::from_secs(2)).await;
    opgate.freeze();
    tokio::time::sleep(LONG).await;
    opgate.thaw();
    tokio::time::sleep(Duration::from_secs(1)).await;
    kill_process(server, Signal::CONT).unwrap();
    shop.insert([1]).await;
    eventually_eq("the order", [1].into(), async || shop.delivered("orders")).await;
    assert_eq!(opgate.private_nats(), server);
}

#[tokio::test]
async fn a_server_that_is_slow_to_recover_its_store_is_waited_for() {
    let shop = Shop::open().await;
    let opgate = with_server_script(&shop, "[ -e ../is-large ] && sleep 14").start().await;
    opgate.write("is-large", "");
    kill_process(opgate.private_nats(), Signal::KILL).unwrap();
    shop.insert([1]).await;
    eventually_eq("the order", [1].into(), async || shop.delivered("orders")).await;
    assert_eq!(starts(&opgate), 2);
}

#[tokio::test]
async fn a_server_that_hangs_as_it_starts_is_replaced() {
    let shop = Shop::open().await;
    let opgate = with_server_script(&shop, "mkdir ../has-hung && kill -STOP $$").start().await;
    assert_eq!(starts(&opgate), 2);
}

#[tokio::test]
async fn a_hung_server_ends_with_its_run() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&shop.config(&[("orders", "")])).await;
    let hung = opgate.private_nats();
    kill_process(hung, Signal::STOP).unwrap();
    assert!(opgate.stop().await.success());
    until("nats-server to end", async || test_kill_process(hung).is_err()).await;
}
