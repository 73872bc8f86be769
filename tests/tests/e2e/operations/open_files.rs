//! Connections to users' endpoints stay within the limit of open files.

use std::time::Duration;

use bson::{Document, doc};
use opgate_tests::{Nats, Opgate, Reply, STAGES, Webhook, until};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{Shop, status};

/// `opgate run` with a route for each collection and its `rest` options, and with this hard limit.
async fn run(shop: &Shop, limit: u64, routes: &[(String, String)]) -> Opgate {
    // The endpoints are in this process.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let route = |(at, (collection, options)): (usize, &(String, String))| {
        let namespace = format!("{}.{collection}", shop.database.name());
        format!("  - {{name: r{at}, match: {{namespace: {namespace}}}, sinks: [{{rest: {{{options}}}}}]}}\n")
    };
    let config = shop.config(&[]) + &String::from_iter(routes.iter().enumerate().map(route));
    Opgate::new(&config).open_files(limit, limit).start().await
}

async fn assert_nothing_failed(opgate: &Opgate) {
    assert_eq!(opgate.get("/healthz").await, Some((200, "ok\n".to_owned())));
    let routes = status(opgate).await["routes"].take();
    assert!(routes.as_array().unwrap().iter().all(|route| route["dead_letters"] == 0), "{routes}");
    assert!(!opgate.logs().contains("open files"), "{}", opgate.logs());
}

#[tokio::test]
async fn every_service_raises_its_soft_limit() {
    let (shop, nats) = (Shop::open().await, Nats::start().await);
    let config = shop.config(&[("orders", "")]);
    let stages = STAGES.map(|stage| Opgate::stage(stage, &nats));
    for service in stages.into_iter().chain([Opgate::control(&config, &nats), Opgate::new(&config)]) {
        let service = service.open_files(256, 900).spawn();
        service.until("health", async || service.get("/healthz").await.is_some()).await;
        let limits = std::fs::read_to_string(format!("/proc/{}/limits", service.id())).unwrap();
        let limit = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
        assert_eq!(Vec::from_iter(limit.split_whitespace()), ["900", "900", "files"]);
    }
}

#[tokio::test]
async fn forty_hanging_webhooks_hold_up_neither_a_healthy_one_nor_health_checks() {
    let (shop, hanging) = (Shop::open().await, Webhook::start().await);
    let mut routes = vec![("busy".to_owned(), format!("url: '{}', concurrency: 64, timeout: 5m", hanging.url())); 40];
    routes.push(("orders".to_owned(), format!("url: '{}'", shop.hook.url())));
    let opgate = run(&shop, 1024, &routes).await;
    hanging.hold();
    shop.database.collection::<Document>("busy").insert_many((0..64).map(|id| doc! {"_id": id})).await.unwrap();
    until("the webhooks to hang", async || hanging.requests().len() >= 40 * 8).await;

    shop.insert(0..200).await;
    shop.hook.wait_accepted(200).await;
    assert!(opgate.usage().open_files() < 800);
    assert_nothing_failed(&opgate).await;
    hanging.release();
    hanging.wait_accepted(40 * 64).await;
}

#[tokio::test]
async fn idle_connections_are_closed_to_make_room() {
    let shop = Shop::open().await;
    let options = format!("url: '{}', concurrency: 200", shop.hook.url());
    let routes = Vec::from_iter((0..7).map(|at| (format!("c{at}"), options.clone())));
    let opgate = run(&shop, 1024, &routes).await;
    for (collection, _) in &routes {
        shop.hook.hold();
        let orders = (0..200).map(|id| doc! {"_id": id});
        shop.database.collection::<Document>(collection).insert_many(orders).await.unwrap();
        until("200 connections", async || shop.hook.requests().len() >= 200).await;
        shop.hook.release();
        shop.hook.wait_accepted(200).await;
        shop.hook.take();
    }
    assert!(opgate.usage().open_files() < 800);
    assert_nothing_failed(&opgate).await;
}

#[tokio::test]
async fn waiting_for_a_connection_is_no_part_of_the_timeout() {
    let shop = Shop::open().await;
    let options = format!("url: '{}', concurrency: 500, timeout: 12s", shop.hook.url());
    let opgate = run(&shop, 256, &[("orders".to_owned(), options)]).await;
    // The sink gets about 50 connections, so the last requests wait for 18 s.
    shop.hook.reply_with(|_| Reply::ok().after(Duration::from_secs(2)));
    shop.insert(0..500).await;
    shop.hook.wait_accepted(500).await;
    assert_eq!(opgate.metric("opgate_events_total", &["outcome=\"retried\""]).await, 0.0);
    assert_nothing_failed(&opgate).await;
}
