//! An index converges through crashes.

use bson::doc;
use opgate_tests::{Mongo, Nats, Opgate, Search, until};

use super::{
    Shop,
    churn::{Churn, ROUTES},
    dead_letters, numbered,
    proxy::Proxy,
    status,
};

/// Each kill happens with the backfill unfinished, since the test decides how many of its requests get through.
#[tokio::test]
async fn random_writes_during_a_backfill_converge_though_the_tailer_the_publisher_and_the_server_are_killed() {
    const DOCUMENTS: i32 = 10_000;
    let (mongo, search, nats) = tokio::join!(Mongo::shared(), Search::private(), Nats::start());
    let shop = Shop::on(&mongo, search);
    let churn = Churn::new(&shop, DOCUMENTS).await;
    let proxy = Proxy::before(&shop.search).await;
    proxy.allow(0);
    let config = shop.config("", &ROUTES).replace(shop.search.url(), &proxy.url());
    let [tailer, _router, publisher] =
        ["tailer", "router", "publisher-elastic"].map(|stage| Opgate::stage(stage, &nats).spawn());
    let control = Opgate::control(&config, &nats).spawn();
    let faults = async {
        until("the first bulk request", async || proxy.rules().bulks > 0).await;
        tailer.process().restart();
        proxy.pass(1).await;
        publisher.process().restart();
        proxy.pass(1).await;
        shop.search.restart().await;
        tailer.process().restart();
        proxy.pass(1).await;
        assert!(shop.search.count(&shop.named("DB.*")).await < DOCUMENTS as u64 * 14 / 10, "the backfill was over");
        proxy.allow(usize::MAX);
        publisher.process().restart();
        until("the end of the scans", async || {
            let tailer = &status(&control).await["sources"][0]["tailer"];
            tailer["state"] == "running" && tailer["scans"].as_array().is_none_or(Vec::is_empty)
        })
        .await;
    };
    churn.during(faults).await;
    shop.mirrors_listed().await;
    assert!(churn.writes() > 100);
    assert!(dead_letters(&control).await.is_empty());
}

/// A crash leaves the checkpoint behind what the index has, by a moment. A seek does the same by as much as is needed.
#[tokio::test]
async fn an_edit_while_changes_are_repeated_leaves_no_copy_under_an_old_id() {
    let (shop, nats) = tokio::join!(Shop::new(), Nats::start());
    let config = |id: &str| {
        let sinks = format!("[elastic: {{url: URL, id: '{id}'}}]");
        shop.config("", &[&format!("{{name: r, backfill: true, match: {{namespace: DB.items}}, sinks: {sinks}}}")])
    };
    let [tailer, _router, _publisher] =
        ["tailer", "router", "publisher-elastic"].map(|stage| Opgate::stage(stage, &nats).spawn());
    let control = Opgate::control(&config("old-{key._id}"), &nats).start().await;
    let since = jiff::Timestamp::now().to_string();
    for first in (0..3000).step_by(100) {
        shop.insert("items", numbered(first..first + 100)).await;
    }
    until("the copies", async || shop.search.count(&shop.named("DB.items")).await == 3000).await;

    tailer.stop().await;
    assert!(control.cli(&["seek", "shop", &since]).await.stderr.contains("the request is stored"));
    control.write("opgate.yaml", &config("{key._id}"));
    control.process().restart();
    control.wait_for_log("revision=2").await;
    tailer.process().restart();
    shop.mirrors("items", "items", doc! {}).await;
}
