//! A source goes on where it stopped, or says why it cannot.

use bson::doc;
use futures::future::join_all;
use opgate_tests::{Mongo, Opgate, until};

use super::{READERS, Shop, problem, summary, tailer};

#[tokio::test]
async fn writes_made_while_stopped_arrive_even_if_nothing_came_before() {
    let mongo = Mongo::shared().await;
    let check = async |reader| {
        let shop = Shop::on(&mongo).await;
        let opgate = Opgate::run(&shop.orders(reader)).await;
        opgate.kill();
        shop.collection("orders").insert_many((1..=10).map(|id| doc! {"_id": id})).await.unwrap();
        opgate.restart().await;
        assert_eq!(shop.until("insert 10").await, (1..=10).map(|id| format!("insert {id}")).collect::<Vec<_>>());
    };
    join_all(READERS.map(check)).await;
}

#[tokio::test]
async fn a_dropped_collection_is_followed_into_its_next_life() {
    let mongo = Mongo::shared().await;
    let check = async |reader| {
        let shop = Shop::on(&mongo).await;
        let routes = "{name: orders, match: {namespace: DB.orders, ops: [insert, drop, rename]}, sinks: [{HOOK}]}";
        let opgate = Opgate::run(&shop.config(reader, routes)).await;
        let restart_after = async |event| {
            shop.until(event).await;
            opgate.stop().await;
            opgate.restart().await;
        };
        shop.insert("orders", doc! {"_id": 1}).await;
        restart_after("insert 1").await;
        shop.collection("orders").drop().await.unwrap();
        restart_after("drop").await;
        shop.insert("orders", doc! {"_id": 2}).await;
        restart_after("insert 2").await;
        shop.insert("staging", doc! {"_id": 3}).await;
        shop.collection("staging").aggregate([doc! {"$out": "orders"}]).await.unwrap();
        shop.insert("orders", doc! {"_id": 4}).await;
        shop.until("insert 4").await;
        let events = shop.hook.events();
        assert_eq!(
            events.iter().map(summary).collect::<Vec<_>>(),
            ["insert 1", "drop", "insert 2", "rename", "insert 4"]
        );
        assert_eq!(events[3]["details"]["to"]["collection"], "orders");
    };
    join_all(READERS.map(check)).await;
}

#[tokio::test]
async fn a_new_scope_or_reader_goes_on_with_no_gap() {
    let shop = Shop::on(&Mongo::shared().await).await;
    let opgate = Opgate::run(&shop.orders("")).await;
    shop.insert("orders", doc! {"_id": 0}).await;
    shop.until("insert 0").await;
    let wider = "{name: orders, match: {namespace: [DB.orders, 'DB_other.*']}, sinks: [{HOOK}]}";
    for (id, reader) in [(1, READERS[0]), (2, READERS[1]), (3, READERS[0])] {
        opgate.stop().await;
        shop.insert("orders", doc! {"_id": id}).await;
        opgate.write("opgate.yaml", &shop.config(reader, wider));
        opgate.restart().await;
        shop.until(&format!("insert {id}")).await;
    }
    let other = shop.db.client().database(&format!("{}_other", shop.db.name()));
    other.collection("any").insert_one(doc! {"_id": 4}).await.unwrap();
    shop.until("insert 4").await;
    let mut seen: Vec<String> = shop.hook.events().iter().map(summary).collect();
    assert_eq!(seen.iter().filter(|seen| *seen == "insert 0").count(), 1, "a wider scope repeats nothing");
    seen.dedup();
    assert_eq!(seen, ["insert 0", "insert 1", "insert 2", "insert 3", "insert 4"]);
}

#[tokio::test]
async fn start_and_seek_name_an_instant() {
    let shop = Shop::on(&Mongo::shared().await).await;
    let tick = async || {
        let before = jiff::Timestamp::now().as_millisecond();
        until("the next millisecond", async || jiff::Timestamp::now().as_millisecond() > before + 1).await;
        jiff::Timestamp::now().to_string()
    };
    let early = tick().await;
    shop.insert("orders", doc! {"_id": 1}).await;
    let late = tick().await;
    shop.insert("orders", doc! {"_id": 2}).await;
    let opgate = Opgate::run(&shop.orders(&format!("start: '{late}'"))).await;
    assert_eq!(shop.until("insert 2").await, ["insert 2"]);
    opgate.cli(&["seek", "shop", &early]).await.success();
    let events = shop.hook.wait_events(3).await;
    assert_eq!(events.iter().map(summary).collect::<Vec<_>>(), ["insert 2", "insert 1", "insert 2"]);
    assert_eq!(events[0]["id"], events[2]["id"]);
}

const LONG_AGO: &str = "2020-01-01T00:00:00Z";

/// The source must be running. Unless it may read the oplog, that must have rolled.
pub async fn refuses_a_seek_before_the_oplog(opgate: &Opgate) {
    let gaps = tailer(opgate).await["gaps"].clone();
    let named_oldest = async || {
        let refused = opgate.cli(&["seek", "shop", LONG_AGO]).await;
        assert_eq!(refused.code, 1, "{refused:?}");
        let (_, oldest) = refused.stderr.split_once("the oldest time to seek to is ").expect(&refused.stderr);
        oldest.trim().parse::<jiff::Timestamp>().unwrap()
    };
    let oldest = named_oldest().await;
    assert!(jiff::Timestamp::now().duration_since(oldest).as_mins() < 30, "{oldest}");
    let after = tailer(opgate).await;
    assert_eq!((&after["state"], &after["gaps"]), (&"running".into(), &gaps));
    let earlier = oldest - jiff::SignedDuration::from_secs(1);
    assert_eq!(opgate.cli(&["seek", "shop", &earlier.to_string()]).await.code, 1);
    // MongoDB may cut its oplog again between the two commands.
    let seeks = async || opgate.cli(&["seek", "shop", &named_oldest().await.to_string()]).await.code == 0;
    until("a seek to the oldest time", seeks).await;
    opgate.ready().await;
}

/// One rolling of the oplog serves every case, since it is slow.
#[tokio::test]
async fn a_rolled_oplog_stops_only_a_source_that_stood_still() {
    let mongo = Mongo::private().auth().tiny_oplog().start().await;
    let start = async |options: &str| {
        let mut shop = Shop::on(&mongo).await;
        if options.is_empty() {
            shop.uri = mongo.user("reader", &[("read", shop.db.name())]).await;
        }
        let opgate = Opgate::run(&shop.orders(options)).await;
        shop.insert("orders", doc! {"_id": 1}).await;
        shop.until("insert 1").await;
        (shop, opgate)
    };
    let running = join_all(READERS.map(&start)).await;
    join_all([&running[0].1, &running[1].1].map(refuses_a_seek_before_the_oplog)).await;
    let (_, without_oplog) = start("").await;
    let quiet = Shop { uri: format!("{}&readPreference=secondaryPreferred", mongo.uri()), ..Shop::on(&mongo).await };
    let on_secondary = Opgate::run(&quiet.orders("")).await;
    quiet.insert("orders", doc! {"_id": 1}).await;
    quiet.until("insert 1").await;
    let stopped = join_all([READERS[0], READERS[1], "on_history_lost: backfill"].map(&start)).await;
    join_all(stopped.iter().map(|(_, opgate)| opgate.stop())).await;
    for (shop, _) in &stopped {
        shop.insert("orders", doc! {"_id": "missed"}).await;
    }
    mongo.roll_oplog().await;
    join_all([&running[0].1, &running[1].1, &without_oplog].map(refuses_a_seek_before_the_oplog)).await;

    let stop_inside_the_oplog = async |opgate: &Opgate| {
        let shipped = async || opgate.metric("opgate_oplog_seconds_left", &[]).await > 0.0;
        until("a position inside the oplog", async || {
            mongo.client().database("filler").collection("ticks").insert_one(doc! {}).await.unwrap();
            shipped().await
        })
        .await;
        opgate.stop().await;
    };
    join_all(running.iter().map(async |(shop, opgate)| {
        stop_inside_the_oplog(opgate).await;
        shop.insert("orders", doc! {"_id": 2}).await;
        opgate.restart().await;
        assert_eq!(shop.until("insert 2").await, ["insert 1", "insert 2"]);
    }))
    .await;

    join_all(stopped.iter().enumerate().map(async |(place, (shop, opgate))| {
        opgate.process().restart();
        if place < 2 {
            assert!(problem(opgate, "history lost").await.contains("opgate seek shop TIME"));
            assert_eq!(tailer(opgate).await["state"], "history_lost");
            assert!(!opgate.is_ready().await);
            assert_eq!(opgate.cli(&["seek", "shop", LONG_AGO]).await.code, 1);
            opgate.cli(&["seek", "shop", "now"]).await.success();
        }
        opgate.ready().await;
        shop.insert("orders", doc! {"_id": 2}).await;
        assert_eq!(shop.until("insert 2").await, ["insert 1", "insert 2"]);
        until("the gap in status", async || tailer(opgate).await["gaps"].to_string().contains("missing for orders"))
            .await;
    }))
    .await;

    // Its last change has left the oplog, and there is no primary to ask about that.
    stop_inside_the_oplog(&on_secondary).await;
    mongo.admin(doc! {"replSetStepDown": 600, "force": true}).await;
    on_secondary.restart().await;

    // The same config, with its URI now leading to another replica set.
    let (mut shop, opgate) = running.into_iter().next().unwrap();
    opgate.stop().await;
    shop.uri = Mongo::shared().await.uri().to_owned();
    opgate.write("opgate.yaml", &shop.orders(""));
    opgate.process().restart();
    problem(&opgate, "another deployment").await;
    assert!(!opgate.is_ready().await);
}
