//! Stages with so many queues that those with nothing to do are idle.

use bson::{Document, doc};
use opgate_tests::{Nats, Opgate, Relay, Release, Reply, eventually_eq, until};
use serde_json::Value;

use super::{IDENTITY, Shop, apply, shows, status};

const ROUTES: usize = 20;

impl Shop {
    /// The route `rN` sends the collection `cN` to the path `/N/`.
    fn many_routes(&self, steps: &str) -> String {
        let (database, url) = (self.database.name(), self.hook.url());
        let route = |n| {
            format!(
                "  - {{name: r{n}, match: {{namespace: {database}.c{n}}}, steps: [{steps}], sinks: [{{rest: {{url: '{url}/{n}/'}}}}]}}\n"
            )
        };
        self.config(&[]) + &String::from_iter((0..ROUTES).map(route)) + "bus: {max_queue_size: 1MiB}\n"
    }

    async fn insert_for(&self, route: usize, id: i32) {
        self.database.collection::<Document>(&format!("c{route}")).insert_one(doc! {"_id": id}).await.unwrap();
    }

    async fn expect_at(&self, path: &str, id: i32) {
        let has_come = async || self.hook.accepted().iter().any(|it| it.path == path && it.json()["key"]["_id"] == id);
        until(&format!("document {id} at {path}"), has_come).await;
    }

    async fn expect_every_route_to_deliver(&self, id: i32) {
        for route in 0..ROUTES {
            self.insert_for(route, id).await;
        }
        for route in 0..ROUTES {
            self.expect_at(&format!("/{route}/"), id).await;
        }
    }
}

/// Each open queue has one consumer. The router's queue is always open.
async fn expect_open_queues(nats: &Nats, count: u64) {
    let consumers = async || nats.monitor(0, "/jsz").await.and_then(|page| page["consumers"].as_u64());
    eventually_eq("the open queues", Some(count), consumers).await;
}

/// The distinct values of a field among the sinks, sorted.
async fn of_sinks(control: &Opgate, field: &str) -> Vec<String> {
    let status = status(control).await;
    let value = |route: &Value| route["sinks"][0]["publisher"][field].as_str().unwrap().to_owned();
    let mut values: Vec<_> = status["routes"].as_array().unwrap().iter().map(value).collect();
    values.sort();
    values.dedup();
    values
}

#[tokio::test]
async fn an_idle_queue_keeps_its_status_and_opens_for_events_replays_and_pauses() {
    let (shop, nats) = (Shop::open().await, Nats::start().await);
    let config = shop.many_routes(IDENTITY);
    let opgate = Opgate::new(&config).nats(&nats).start().await;
    shows(&opgate, "/healthy", true).await;
    expect_open_queues(&nats, 1).await;

    shop.hook.reply_with(|request| if request.path == "/1/" { Reply::status(400) } else { Reply::ok() });
    shop.insert_for(0, 1).await;
    shop.insert_for(1, 1).await;
    shop.expect_at("/0/", 1).await;
    shows(&opgate, "/routes/1/dead_letters", 1).await;
    expect_open_queues(&nats, 1).await;
    shows(&opgate, "/routes/0/sinks/0/publisher/events", 1).await;
    shows(&opgate, "/routes/0/sinks/0/publisher/state", "running").await;
    shows(&opgate, "/routes/1/sinks/0/publisher/state", "degraded").await;
    assert_eq!(opgate.metric("opgate_healthy", &["sink.r0.rest"]).await, 1.0);

    shop.hook.reply_with(|_| Reply::ok());
    opgate.cli(&["dead-letters", "replay", "--route", "r1"]).await.success();
    shop.expect_at("/1/", 1).await;

    opgate.cli(&["pause", "r2"]).await.success();
    assert_eq!(status(&opgate).await["routes"][2]["sinks"][0]["publisher"]["state"], "paused");
    shop.insert_for(2, 1).await;
    shows(&opgate, "/routes/2/steps/queue_batches", 1).await;
    assert!(shop.hook.requests().iter().all(|request| request.path != "/2/"));
    opgate.cli(&["resume", "r2"]).await.success();
    shop.expect_at("/2/", 1).await;

    apply(&opgate, &config.replace("/3/'", "/moved'"), &[]).await.success();
    assert_eq!(status(&opgate).await["routes"][4]["steps"]["revision"], 2);
    shop.insert_for(3, 1).await;
    shop.expect_at("/moved", 1).await;
    shop.insert_for(0, 2).await;
    shop.expect_at("/0/", 2).await;
}

#[tokio::test]
async fn parked_events_open_their_queue_after_a_restart() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&shop.many_routes("").replacen("/0/'", "/0/', retry: {for: 1h}", 1)).await;
    shop.hook.reply_with(|request| if request.json()["key"]["_id"] == 0 { Reply::status(500) } else { Reply::ok() });
    let (mut ids, sink) = (0.., "/routes/0/sinks/0/publisher");
    until("a parked event", async || {
        shop.insert_for(0, ids.next().unwrap()).await;
        status(&opgate).await.pointer(sink).unwrap()["parked_events"] == 1
    })
    .await;
    shop.expect_at("/0/", ids.start - 1).await;
    shows(&opgate, &format!("{sink}/queue_bytes"), 0).await;
    opgate.kill();

    shop.hook.reply_with(|_| Reply::ok());
    opgate.restart().await;
    shop.expect_at("/0/", 0).await;
}

#[tokio::test]
async fn replicas_share_idle_queues_and_take_over_those_of_one_that_dies() {
    let (shop, nats) = (Shop::open().await, Nats::start().await);
    let stage = |stage| Opgate::stage(stage, &nats).spawn();
    let (_others, publishers) = (["tailer", "router"].map(stage), ["publisher-rest"; 2].map(stage));
    let control = Opgate::control(&shop.many_routes(""), &nats).start().await;
    shows(&control, "/healthy", true).await;
    until("two owners", async || of_sinks(&control, "owner").await.len() == 2).await;

    publishers[0].kill();
    shop.expect_every_route_to_deliver(1).await;
    assert!(publishers[1].stop().await.success());
    eventually_eq("the sinks' states", vec!["unowned".to_owned()], async || of_sinks(&control, "state").await).await;
}

#[tokio::test]
async fn an_idle_queue_opens_for_an_event_that_came_while_its_replica_was_disconnected() {
    let (shop, nats) = (Shop::open().await, Nats::start().await);
    let relay = Relay::before(nats.url().trim_start_matches("nats://")).await;
    let _others = ["tailer", "router"].map(|stage| Opgate::stage(stage, &nats).spawn());
    let _publisher = Opgate::stage_at("publisher-rest", &format!("nats://{}", relay.address)).spawn();
    let control = Opgate::control(&shop.many_routes(""), &nats).start().await;
    shows(&control, "/healthy", true).await;
    expect_open_queues(&nats, 1).await;

    relay.set_open(false);
    shop.insert_for(0, 1).await;
    shows(&control, "/routes/0/sinks/0/publisher/queue_batches", 1).await;
    assert!(shop.hook.requests().is_empty());
    relay.set_open(true);
    shop.expect_at("/0/", 1).await;
}

#[tokio::test]
async fn unusable_options_show_with_no_traffic() {
    let shop = Shop::open().await;
    let nats = Nats::start().await;
    let config = shop.many_routes("").replace("/0/'", "/0/', headers: {authorization: '${IDLE_TOKEN}'}");
    let _stages = ["tailer", "router", "publisher-rest"].map(|stage| Opgate::stage(stage, &nats).spawn());
    let control = Opgate::control(&config, &nats).env("IDLE_TOKEN", "secret").start().await;
    shows(&control, "/routes/0/sinks/0/publisher/state", "failing").await;
    shows(&control, "/routes/1/sinks/0/publisher/state", "running").await;
    assert!(status(&control).await.to_string().contains("IDLE_TOKEN"));
}

#[tokio::test]
async fn every_queue_has_an_owner_beside_a_released_replica() {
    for release in Release::all() {
        let (shop, nats) = (Shop::open().await, Nats::start().await);
        let _stages = ["tailer", "router", "publisher-rest"].map(|stage| Opgate::stage(stage, &nats).spawn());
        let control = Opgate::control(&shop.many_routes(""), &nats).start().await;
        shows(&control, "/healthy", true).await;

        let old = Opgate::stage("publisher-rest", &nats).release(&release).start().await;
        let is_shared = async || {
            let owners = of_sinks(&control, "owner").await;
            owners.len() == 2 && !owners[0].is_empty()
        };
        until("two owners", is_shared).await;
        shop.expect_every_route_to_deliver(1).await;
        assert!(old.stop().await.success());
        shop.expect_every_route_to_deliver(2).await;
    }
}

#[tokio::test]
async fn steps_stay_open_until_the_gap_of_their_sink_has_ended() {
    let (shop, nats) = (Shop::open().await, Nats::start().await);
    let config =
        shop.many_routes(IDENTITY).replacen(".c0}", ".orders}", 1).replacen("/0/'", "/0/', when_full: skip", 1);
    let opgate = Opgate::new(&config).nats(&nats).start().await;
    shop.hook.reply_with(|request| Reply::status(if request.path == "/0/" { 429 } else { 200 }));
    shop.insert_noise(0..300, 20_000).await;
    shows(&opgate, "/routes/0/sinks/0/publisher/skipping", true).await;
    // Another route's queues open later, so they close later.
    shop.insert_for(1, 1).await;
    shop.expect_at("/1/", 1).await;
    expect_open_queues(&nats, 3).await;

    shop.hook.reply_with(|_| Reply::ok());
    shows(&opgate, "/routes/0/sinks/0/publisher/skipping", false).await;
}
