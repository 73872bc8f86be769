//! What is counted, and the ways to ask for it.

use std::collections::BTreeMap;

use bson::{DateTime, Document, RawDocumentBuf, doc};
use opgate_mongo::statistics::{Cell, Page, Segment, Totals};
use opgate_proto::v1::{StatisticsFilter, StatisticsRequest, control_client::ControlClient};
use opgate_tests::{Mongo, Opgate, eventually, eventually_eq};
use serde_json::{Value, json};

use super::{config, post};

/// 2026-03-01T00:00:00Z.
const DAY: i64 = 1_772_323_200_000;
const MINUTE: i64 = 60_000;

/// Each row as `[minutes into the day, group, count]`.
async fn rows(opgate: &Opgate, path: &str, body: Value) -> Value {
    let (status, answer) = post(opgate, path, body).await;
    assert_eq!(status, 200, "{answer}");
    let row = |row: &Value| json!([(row["slice"].as_i64().unwrap() - DAY) / MINUTE, row["group"], row["count"]]);
    answer.as_array().unwrap().iter().map(row).collect()
}

async fn check_refusal(opgate: &Opgate, path: &str, body: impl ToString, status: u16, words: &str) {
    let answer = post(opgate, path, body).await;
    assert!(answer.0 == status && answer.1["error"].as_str().unwrap().contains(words), "{answer:?}");
}

#[tokio::test]
async fn events_are_counted_in_their_own_buckets_and_answered_by_any_dimensions() {
    let mongo = Mongo::shared().await;
    let (database, other) = (mongo.database(), mongo.database());
    let routes = "
  - name: mail
    match: {namespace: $DB.*}
    sinks: [{stats: {time: at, dimensions: {client: client.name, deliveryprofile: profile}, keep: [subject]}}]";
    let opgate = Opgate::run(&config(&mongo, database.name(), routes)).await;
    let at = |minute: i64| DateTime::from_millis(DAY + minute * MINUTE);
    let mail = [
        doc! {"_id": 1, "at": at(61), "client": {"name": "acme"}, "profile": 1, "subject": "hi", "text": "long"},
        doc! {"_id": 2, "at": DAY + 4 * MINUTE, "client": {"name": "acme"}, "profile": 1.0},
        doc! {"_id": 3, "at": "yesterday"},
        doc! {"_id": 4, "at": at(5), "client": {"name": "bolt"}, "profile": 2},
        doc! {"_id": 5, "at": at(0), "profile": 1_i64},
    ];
    database.collection("sent").insert_many(mail).await.unwrap();

    let group = |client: Value, profile: i32| json!({"client": client, "deliveryprofile": profile});
    let (acme, bolt) = (group("acme".into(), 1), group("bolt".into(), 2));
    let all = json!([[0, acme, 1], [0, group(Value::Null, 1), 1], [5, bolt, 1], [60, acme, 1]]);
    eventually_eq("the counts", all, async || rows(&opgate, "/statistics", json!({"size": "5m"})).await).await;
    for (path, body, expected) in [
        (
            "/deliveryprofile",
            json!({"size": "1d", "filter": {"deliveryprofile": [1.0]}}),
            json!([[0, {"deliveryprofile": 1}, 3]]),
        ),
        (
            "/client",
            json!({"size": "1h", "clients": ["bolt", null]}),
            json!([[0, {"client": "bolt"}, 1], [0, {"client": null}, 1]]),
        ),
        ("/deliveryprofile_client", json!({"size": "1d", "client": "acme", "profiles": [1, 2]}), json!([[0, acme, 2]])),
        ("?route=mail", json!({"lowerTime": DAY + 5 * MINUTE, "upperTime": DAY + 60 * MINUTE}), json!([[5, bolt, 1]])),
    ] {
        assert_eq!(rows(&opgate, &format!("/statistics{path}"), body).await, expected, "{path}");
    }
    let savant = post(&opgate, "/statistics/client", "\u{feff}{\"size\": \"ONE_DAY\", \"profile\": 2}\r\n").await;
    assert_eq!(savant.1, json!([{"slice": DAY, "size": "ONE_DAY", "group": {"client": "bolt"}, "count": 1}]));

    let filters = vec![StatisticsFilter { dimension: "client".into(), values: vec!["\"acme\"".into()] }];
    let request = StatisticsRequest { size: "1h".into(), filters, ..StatisticsRequest::default() };
    let answer = ControlClient::connect(opgate.url("")).await.unwrap().statistics(request).await.unwrap().into_inner();
    assert_eq!(
        Vec::from_iter(answer.rows.iter().map(|row| (row.slice, row.count))),
        [(DAY, 1), (DAY + 60 * MINUTE, 1)]
    );

    check_refusal(&opgate, "/statistics/clint", "", 400, "no dimension `clint`").await;
    check_refusal(&opgate, "/statistics", json!({"size": "7m"}), 400, "5m, 10m, 30m, 1h, 1d").await;
    check_refusal(&opgate, "/statistics", json!({"lowertime": 1}), 400, "`lowerTime`").await;
    check_refusal(&opgate, "/statistics?route=post", "", 404, "mail/stats").await;
    check_refusal(&opgate, "/request/db", "a/b", 400, "the body").await;

    let letters = async || opgate.cli(&["dead-letters", "list", "--json"]).await.json_lines().pop();
    assert_eq!(eventually("a dead letter", letters).await["cause"], "the time field `at` is of type string");
    let state = mongo.client().database(&format!("{}_state", database.name()));
    let kept = state.collection::<Document>("stats.mail.stats.events.records").find_one(doc! {"fields._id": 1}).await;
    assert_eq!(kept.unwrap().unwrap().get_document("fields").unwrap(), &doc! {"_id": 1, "at": at(61), "subject": "hi"});

    let watched = json!([database.name(), other.name()]);
    for _ in 0..2 {
        assert_eq!(post(&opgate, "/request/db", format!("{}\n", other.name())).await, (200, watched.clone()));
    }
    assert_eq!(opgate.get("/request/view").await.unwrap().1, watched.to_string());
    other.collection("sent").insert_one(doc! {"at": at(7), "client": {"name": "bolt"}, "profile": 2}).await.unwrap();
    let counted = async || rows(&opgate, "/statistics", json!({"client": "bolt"})).await;
    eventually_eq("the added database's count", json!([[5, bolt, 2]]), counted).await;
}

#[tokio::test]
async fn documents_count_once_where_they_now_belong() {
    let mongo = Mongo::shared().await;
    let database = mongo.database();
    let routes = "
  - name: open
    match: {namespace: $DB.orders, query: {status: {$ne: done}}}
    backfill: true
    sinks: [{stats: {count: documents, time: at, dimensions: {status: status}, sizes: [1d]}}]";
    let orders = database.collection("orders");
    orders.insert_many((1..=5).map(|id| doc! {"_id": id, "at": DAY, "status": "new"})).await.unwrap();
    let opgate = Opgate::run(&config(&mongo, database.name(), routes)).await;
    let counts = async || rows(&opgate, "/statistics", json!({})).await;
    let row = |status: &str, count: i32| json!([0, {"status": status}, count]);
    eventually_eq("the backfill", json!([row("new", 5)]), counts).await;

    opgate.cli(&["backfill", "open"]).await.success();
    for (id, status) in [(1, "paid"), (2, "done")] {
        orders.update_one(doc! {"_id": id}, doc! {"$set": {"status": status}}).await.unwrap();
    }
    orders.delete_one(doc! {"_id": 3}).await.unwrap();
    eventually_eq("the changes", json!([row("new", 2), row("paid", 1)]), counts).await;

    orders.drop().await.unwrap();
    orders.insert_one(doc! {"_id": 1, "at": DAY, "status": "sent"}).await.unwrap();
    eventually_eq("the drop", json!([row("sent", 1)]), counts).await;
}

#[tokio::test]
async fn too_many_rows_are_refused_with_a_size_that_fits() {
    let mongo = Mongo::shared().await;
    let name = mongo.database().name().to_owned();
    let routes = " [{name: ticks, match: {namespace: $DB.ticks}, sinks: [{stats: {sizes: [1s, 2s, 1d]}}]}]";
    let opgate = Opgate::run(&config(&mongo, &name, routes)).await;
    // What 102,400 events would leave, one every two seconds.
    let mut pages = BTreeMap::<_, Vec<_>>::new();
    for size in [1000, 2000, 1440 * MINUTE] {
        for (page, slot) in (0..102_400).map(|tick| Page::of(size, DAY + tick * 2000)) {
            pages.entry(page).or_default().push(Cell { group: 0, slot, totals: Totals { count: 1, sums: Vec::new() } });
        }
    }
    let segments = pages.into_iter().flat_map(|(page, cells)| Segment::write(page, &[RawDocumentBuf::new()], cells));
    let state = mongo.client().database(&format!("{name}_state"));
    state.collection::<RawDocumentBuf>("stats.ticks.stats.events.counts").insert_many(segments).await.unwrap();

    check_refusal(&opgate, "/statistics", json!({"size": "1s"}), 400, "use the size `1d`").await;
    let days = json!([[0, {}, 43_200], [1440, {}, 43_200], [2880, {}, 16_000]]);
    assert_eq!(rows(&opgate, "/statistics", json!({"size": "1d"})).await, days);
}
