//! A document that gets a new shard key is deleted on one shard and inserted on another. Each shard reports its half at a
//! cluster time of its own, and the delete may come last.

use std::{collections::HashSet, time::Duration};

use bson::{Document, doc};
use mongodb::Collection;
use opgate_tests::{Mongo, Opgate, eventually_eq, until};
use serde_json::{Value, json};

use super::{Shop, shards::sharded_orders, summary};
use crate::{
    airbyte::connector::{Connector, configured},
    config::opgate_on,
};

/// Each route's name, conditions and step.
const ROUTES: [(&str, &str, &str); 8] = [
    ("due", "", "timer: {at: at}"),
    ("plain", "", ""),
    ("open", "query: {open: true}, when: [enter, leave]", ""),
    ("far", "query: {to.region: z}, when: [enter, leave]", ""),
    ("followed", "query: {to.region: z}, follow: true", ""),
    ("lines", "", "unwind: {path: lines, id: '{document.lines}'}"),
    ("far-lines", "query: {to.region: z}", "unwind: {path: lines, id: '{document.lines}'}"),
    ("joined", "", "join: {from: buyers, local_field: buyer, as: buyer}"),
];

pub(super) async fn a_late_delete_loses_nothing(mongo: &Mongo) {
    let shop = sharded_orders(mongo).await;
    let (orders, later) = (shop.collection("orders"), bson::DateTime::now().saturating_add_millis(3_600_000));
    let route = |(name, conditions, step): (&str, &str, &str)| {
        let sink = format!("rest: {{url: '{}/{name}', batch: {{max_events: 1}}, concurrency: 1}}", shop.hook.url());
        format!("{{name: {name}, match: {{namespace: DB.orders, {conditions}}}, steps: [{step}], sinks: [{sink}]}}")
    };
    let config = shop.config("", &ROUTES.map(route).join(", "));
    let opgate = Opgate::run(&config).await;
    shop.insert("buyers", doc! {"_id": 7, "name": "old"}).await;
    let order = doc! {"_id": 1, "to": {"region": "z"}, "open": true, "at": later, "lines": ["x"], "buyer": 7};
    shop.insert("orders", order).await;
    expect(&shop, "far", summary, &["insert 1"]).await;
    let checked = opgate_on("opgate.yaml", &config, &["validate", "--connect"]).await.success();
    assert!(!checked.stderr.contains("cannot sample") && !checked.stdout.contains("cannot sample"));
    let connector = Connector::of(mongo, &shop.db);
    let stream = connector.discover().await.into_iter().find(|stream| stream["name"] == "orders").unwrap();
    let catalog = [configured(&stream, "incremental", &[])];
    let snapshot = connector.read(&catalog, &Value::Null).await.success();

    move_with_late_delete(mongo, &orders, 1).await;
    expect(&shop, "followed", summary, &["insert 1", "insert 1", "delete 1", "insert 1"]).await;
    let [_, insert, delete, added] = <[Value; 4]>::try_from(events(&shop, "followed")).unwrap();
    assert_ne!(insert["version"], delete["version"]);
    assert_eq!((&added["key"], &added["document"]), (&insert["key"], &insert["document"]));

    let sync = connector.read(&catalog, snapshot.state()).await.success();
    assert!(sync.data().last().unwrap()["_ab_cdc_deleted_at"].is_null(), "{:?}", sync.data());
    shop.collection("buyers").update_one(doc! {"_id": 7}, doc! {"$set": {"name": "new"}}).await.unwrap();
    let buyer = async || events(&shop, "joined").pop().map(|event| event["document"]["buyer"]["name"].clone());
    eventually_eq("the joined buyer", Some(json!("new")), buyer).await;

    orders.update_one(doc! {"_id": 1, "to.region": "a"}, doc! {"$set": {"open": false}}).await.unwrap();
    shop.insert("orders", doc! {"_id": 2, "to": {"region": "a"}, "at": bson::DateTime::now()}).await;
    let transition = |event: &Value| event["transition"].as_str().unwrap().to_owned();
    expect(&shop, "open", transition, &["enter", "enter", "leave", "enter", "leave"]).await;
    expect(&shop, "far", transition, &["enter", "leave"]).await;
    expect(&shop, "plain", summary, &["insert 1", "insert 1", "delete 1", "update 1", "insert 2"]).await;
    expect(&shop, "followed", summary, &["insert 1", "insert 1", "delete 1", "insert 1", "update 1"]).await;
    let op = |event: &Value| event["op"].as_str().unwrap().to_owned();
    expect(&shop, "lines", op, &["insert", "insert", "delete", "insert", "update"]).await;
    expect(&shop, "far-lines", op, &["insert", "delete"]).await;
    expect(&shop, "due", summary, &["read 2"]).await;
    let waiting =
        async || opgate.cli(&["status", "--json"]).await.json()["routes"][0]["steps"]["waiting_documents"].take();
    eventually_eq("the timers", json!(1), waiting).await;

    // The document is gone before its next move is read.
    opgate.stop().await;
    shop.insert("orders", doc! {"_id": 3, "to": {"region": "z"}}).await;
    move_with_late_delete(mongo, &orders, 3).await;
    orders.delete_one(doc! {"_id": 3, "to.region": "a"}).await.unwrap();
    opgate.restart().await;
    let last_key = async || events(&shop, "followed").pop().map(|event| json!([event["op"], event["key"]]));
    eventually_eq("the real delete", Some(json!(["delete", {"_id": 3, "to.region": "a"}])), last_key).await;

    // A transaction replaces a followed document by one that does not match, which is also deleted before Opgate reads it.
    opgate.stop().await;
    shop.insert("orders", doc! {"_id": 4, "to": {"region": "z"}}).await;
    orders.update_one(doc! {"_id": 4, "to.region": "z"}, doc! {"$set": {"to.region": "y"}}).await.unwrap();
    let mut session = mongo.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    orders.delete_one(doc! {"_id": 4, "to.region": "y"}).session(&mut session).await.unwrap();
    orders.insert_one(doc! {"_id": 4, "to": {"region": "y"}}).session(&mut session).await.unwrap();
    session.commit_transaction().await.unwrap();
    orders.delete_one(doc! {"_id": 4, "to.region": "y"}).await.unwrap();
    opgate.restart().await;
    let ops = async || Vec::from_iter(events(&shop, "followed").iter().filter(|it| it["key"]["_id"] == 4).map(op));
    eventually_eq("its delete", ["insert", "update", "delete", "insert", "delete"].map(String::from).into(), ops).await;
}

/// Moves the order from `z` to `a`, and makes `shard1` commit the delete in a later second than the insert.
async fn move_with_late_delete(mongo: &Mongo, orders: &Collection<Document>, id: i32) {
    let admin = mongo.direct(2).await.database("admin");
    let hang = |mode| doc! {"configureFailPoint": "hangBeforeCommitingTxn", "mode": mode};
    admin.run_command(hang("alwaysOn")).await.unwrap();
    let release = async {
        let moved = doc! {"_id": id, "to.region": "a"};
        until("the insert", async || orders.find_one(moved.clone()).await.unwrap().is_some()).await;
        tokio::time::sleep(Duration::from_millis(1100)).await;
        admin.run_command(hang("off")).await.unwrap();
    };
    let update = orders.update_one(doc! {"_id": id, "to.region": "z"}, doc! {"$set": {"to.region": "a"}});
    tokio::join!(update.into_future(), release).0.unwrap();
}

/// The route's events, without repeats of an event id.
fn events(shop: &Shop, route: &str) -> Vec<Value> {
    let requests = shop.hook.accepted().into_iter().filter(|request| request.path[1..] == *route);
    let mut seen = HashSet::new();
    requests.flat_map(|request| request.events()).filter(|event| seen.insert(event["id"].to_string())).collect()
}

async fn expect(shop: &Shop, route: &str, describe: impl Fn(&Value) -> String, expected: &[&str]) {
    let expected = Vec::from_iter(expected.iter().map(ToString::to_string));
    eventually_eq(route, expected, async || events(shop, route).iter().map(&describe).collect()).await;
}
