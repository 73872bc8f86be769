//! An index converges through crashes.

use opgate_tests::{Mongo, Nats, Opgate, Search, until};

use super::{
    Shop,
    churn::{Churn, ROUTES},
    dead_letters,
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
