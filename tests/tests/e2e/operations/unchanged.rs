//! A webhook that is busy while a config change leaves it alone.

use std::time::Duration;

use opgate_tests::{
    Authority, Nats, Opgate, Reply, Request, Webhook,
    ledger::{Ledger, Writer},
    until,
};

use super::{IDENTITY, Shop, apply, shows};

fn id_of(request: &Request) -> i64 {
    request.json()["key"]["_id"].as_i64().unwrap()
}

/// `opgate` takes the commands, and runs `config` already.
async fn goes_on_beside_a_hanging_request(shop: &Shop, opgate: &Opgate) {
    shop.hook.reply_with(|request| match (request.path.as_str(), id_of(request)) {
        ("/kept", 1) => Reply::ok().after(Duration::from_secs(600)),
        _ => Reply::ok(),
    });
    let sent = || Vec::from_iter(shop.hook.requests().iter().filter(|it| it.path == "/kept").map(id_of));
    let write = async |first, last| {
        shop.insert(first..=last).await;
        until("the writes", async || (first..=last).all(|id| sent().contains(&id.into()))).await;
    };
    write(1, 20).await;
    apply(opgate, &config(shop, &[("other", ""), ("kept", "")]), &[]).await.success();
    write(21, 40).await;
    apply(opgate, &config(shop, &[("kept", ""), ("other", IDENTITY)]), &[]).await.success();
    write(41, 60).await;
    let mut sent = sent();
    sent.sort_unstable();
    assert_eq!(sent, Vec::from_iter(1..=60));
}

fn config(shop: &Shop, routes: &[(&str, &str)]) -> String {
    shop.config(routes).replace("rest: {", "rest: {timeout: 10m, ")
}

#[tokio::test]
async fn a_hanging_request_neither_delays_a_change_to_another_route_nor_causes_repeats() {
    let shop = Shop::open().await;
    goes_on_beside_a_hanging_request(&shop, &Opgate::run(&config(&shop, &[("kept", "")])).await).await;
}

#[tokio::test]
async fn a_hanging_request_delays_no_change_with_separate_services() {
    let (shop, nats) = (Shop::open().await, Nats::start().await);
    let _stages = ["tailer", "router", "processor", "publisher-rest"].map(|stage| Opgate::stage(stage, &nats).spawn());
    let control = Opgate::control(&config(&shop, &[("kept", "")]), &nats).start().await;
    shows(&control, "/healthy", true).await;
    goes_on_beside_a_hanging_request(&shop, &control).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_sink_that_stayed_busy_through_other_changes_still_takes_up_its_own() {
    let (shop, ledger) = (Shop::open().await, Ledger::default());
    ledger.open("kept");
    let judge = ledger.clone();
    shop.hook.reply_with(move |request| {
        if request.path.starts_with("/kept") {
            judge.receive("kept", &request.json());
        }
        Reply::ok().after(Duration::from_millis(50))
    });
    let opgate = Opgate::run(&shop.config(&[("kept", "")])).await;
    let writer = Writer::start(&ledger, shop.database.clone(), 9, 100);
    let (added, edited) =
        (shop.config(&[("kept", ""), ("other", "")]), shop.config(&[("kept", ""), ("other", IDENTITY)]));
    let moved = |config: &str| config.replace("/kept'", "/kept/moved'");
    for config in [added.clone(), edited.clone(), moved(&edited), moved(&added)] {
        ledger.flowing("a config change").await;
        apply(&opgate, &config, &[]).await.success();
    }
    ledger.flowing("the last config change").await;
    writer.finish().await;
    ledger.settled().await;
    let requests = shop.hook.requests();
    let paths = requests.iter().map(|request| request.path.as_str()).filter(|path| path.starts_with("/kept"));
    let mut paths = Vec::from_iter(paths);
    paths.dedup();
    assert_eq!(paths, ["/kept", "/kept/moved"]);
}

#[tokio::test]
async fn a_failing_sink_reads_its_corrected_ca_file_when_another_route_changes() {
    let (shop, right, wrong) = (Shop::open().await, Authority::generate(), Authority::generate());
    let secure = Webhook::with_tls(&right, false).await;
    let options = format!("'{}', tls: {{ca_file: '{}'}}", secure.url(), wrong.ca_file());
    let config = |routes| shop.config(routes).replace(&format!("'{}/kept'", shop.hook.url()), &options);
    let opgate = Opgate::run(&config(&[("kept", "")])).await;
    shop.insert([1]).await;
    shows(&opgate, "/routes/0/sinks/0/publisher/state", "failing").await;

    std::fs::copy(right.ca_file(), wrong.ca_file()).unwrap();
    apply(&opgate, &config(&[("kept", ""), ("other", "")]), &[]).await.success();
    assert_eq!(id_of(&secure.wait_accepted(1).await[0]), 1);
}
