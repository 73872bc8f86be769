//! `opgate replay`.

use std::collections::BTreeSet;

use bson::doc;
use opgate_tests::{Opgate, Process, Reply, Request, Search, eventually, eventually_eq, until};
use serde_json::{Value, json};

use super::{
    super::{apply, shows, status},
    Shop,
};

async fn replay(opgate: &Opgate, arguments: &[&str]) -> Value {
    opgate.cli(&[&["replay", "--json"], arguments].concat()).await.success().json()
}

async fn counted(opgate: &Opgate, sink: &str) -> Option<u64> {
    let (now, day) = (jiff::Timestamp::now().as_millisecond(), 86_400_000);
    let query = json!({"lowerTime": now - 2 * day, "upperTime": now + day, "size": "1d"});
    let rows = opgate_tests::http()
        .post(opgate.url(&format!("/statistics?route=orders/{sink}")))
        .json(&query)
        .send()
        .await
        .ok()?;
    rows.json::<Vec<Value>>().await.ok()?.iter().map(|row| row["count"].as_u64()).sum()
}

impl Shop {
    fn replayed(&self, path: &str) -> Vec<Request> {
        self.received(path).into_iter().filter(|request| request.header("opgate-replay").is_some()).collect()
    }
}

fn webhook_ids(requests: &[Request]) -> BTreeSet<String> {
    requests.iter().map(|request| request.header("webhook-id").unwrap().to_owned()).collect()
}

#[tokio::test]
async fn a_stretch_goes_through_todays_match_and_steps_to_one_sink() {
    for read in ["change_stream", "oplog"] {
        let shop = Shop::open().await;
        let config = |label: &str, least: i32| {
            let routes = format!(
                r#"
  - name: orders
    match: {{namespace: $DB.orders, query: {{n: {{$gte: {least}}}}}, ops: [insert, replace]}}
    steps: [transform: {{script: "e => '{label} ' + e.key._id"}}]
    sinks: [rest: {{name: a, url: $HOOK/a}}, rest: {{name: b, url: $HOOK/b}}]
  - {{name: mail, match: {{namespace: [$DB.orders, $DB.other]}}, sinks: [rest: {{url: $HOOK/mail}}]}}"#
            );
            shop.with_routes(&routes).replacen("{uri:", &format!("{{read: {read}, uri:"), 1)
        };
        let opgate = Opgate::run(&config("old", 0)).await;
        shop.put(1, 1).await;
        let since = shop.between_writes().await;
        for (id, n) in [(2, 1), (3, 0), (4, 1)] {
            shop.put(id, n).await;
        }
        let until = shop.between_writes().await;
        shop.put(5, 1).await;
        let first = ["old 1", "old 2", "old 3", "old 4", "old 5"];
        shop.expect_texts("/a", &first).await;
        shop.expect_texts("/b", &first).await;
        // A rename keeps the ids too.
        apply(&opgate, &config("new", 1).replace("name: a,", "name: renamed,"), &[]).await.success();

        assert_eq!(replay(&opgate, &["orders", "--since", &since, "--dry-run"]).await["events"], 3);
        shop.expect_delivered("mail", 1..6).await;
        let event = shop.received("/mail").iter().map(Request::json).find(|event| event["key"]["_id"] == 4).unwrap();
        let by_event = ["orders", "--since", &since, "--dry-run", "--id", event["id"].as_str().unwrap()];
        assert_eq!(replay(&opgate, &by_event).await["events"], 1);
        assert_eq!(replay(&opgate, &["orders/renamed", "--since", &since, "--until", &until]).await["events"], 2);
        shop.expect_texts("/a", &[&["new 2", "new 4"], &first[..]].concat()).await;
        assert_eq!(webhook_ids(&shop.received("/a")).len(), 5, "the events keep their ids");
        replay(&opgate, &["orders/b", "--since", &since, "--id", "5", "--new-ids"]).await;
        shop.expect_texts("/b", &[&["new 5"], &first[..]].concat()).await;
        assert_eq!(webhook_ids(&shop.received("/b")).len(), 6, "the event has a new id");
        assert_eq!((shop.replayed("/a").len(), shop.replayed("/mail").len()), (2, 0));

        for (arguments, code, text) in [
            (&["orders", "--since", "2001-01-01T00:00:00Z"][..], 1, "the oldest time to replay from is 20"),
            (&["orders", "--since", "1h", "--until", "2h"], 2, "later than --since"),
            (&["orders/c", "--since", "1s"], 1, "there is no sink `c`"),
            (&["orders", "--cancel"], 1, "no replay of `orders` is running"),
        ] {
            let refused = opgate.cli(&[&["replay"], arguments].concat()).await;
            assert!(refused.code == code && refused.stderr.contains(text), "{arguments:?}: {}", refused.stderr);
        }
    }
}

#[tokio::test]
async fn a_mirror_gets_the_current_state_and_counts_stay_exact() {
    let (shop, search) = (Shop::open().await, Search::shared());
    let config = |label: &str, more: &str| {
        shop.with_routes(&format!(
            r#"
  - name: orders
    match: {{namespace: $DB.orders}}
    steps: [map: {{script: "d => ({{...d, by: '{label}'}})"}}]
    sinks: [elastic: {{url: '{}'}}, stats: {{name: events}}, stats: {{name: documents, count: documents}}{more}]"#,
            search.url()
        ))
    };
    let (opgate, index) = (Opgate::run(&config("old", "")).await, format!("{}.orders", shop.database.name()));
    let since = shop.between_writes().await;
    for (id, n) in [(1, 1), (2, 1), (3, 1)] {
        shop.put(id, n).await;
    }
    let until = shop.between_writes().await;
    shop.put(1, 2).await;
    shop.orders().delete_one(doc! {"_id": 2}).await.unwrap();
    let indexed = async || {
        let documents = search.documents(&index).await;
        Vec::from_iter(documents.iter().map(|(id, document)| format!("{id} {} {}", document["n"], document["by"])))
            .join(", ")
    };
    eventually_eq("the index", r#"1 2 "old", 3 1 "old""#.to_owned(), indexed).await;

    apply(&opgate, &config("new", ", stats: {name: added, sizes: [1d]}"), &[]).await.success();
    replay(&opgate, &["orders", "--since", &since, "--until", &until]).await;
    eventually_eq("the index", r#"1 2 "new", 3 1 "new""#.to_owned(), indexed).await;
    replay(&opgate, &["orders", "--since", &since, "--new-ids"]).await;
    // A count takes events in order, so once the last order is counted, the replays have been.
    shop.put(4, 1).await;
    eventually_eq("the index", r#"1 2 "new", 3 1 "new", 4 1 "new""#.to_owned(), indexed).await;
    for (at, sink, count) in [(1, "events", 5), (2, "documents", 3), (3, "added", 5)] {
        shows(&opgate, &format!("/routes/0/sinks/{at}/publisher/queue_batches"), 0).await;
        eventually_eq(sink, Some(count), async || counted(&opgate, sink).await).await;
    }
    search.request("DELETE", &format!("/{index}"), Value::Null).await;
}

#[tokio::test]
async fn it_waits_for_its_sink_outlasts_a_crash_and_can_be_cancelled() {
    const ORDERS: i32 = 6000;
    let shop = Shop::open().await;
    let routes = "
  - {name: orders, match: {namespace: $DB.orders}, sinks: [rest: {url: $HOOK/orders, batch: {max_events: 500}}]}
  - {name: other, match: {namespace: $DB.other}, sinks: [rest: {url: $HOOK/other}]}";
    let since = shop.between_writes().await;
    shop.insert(0..ORDERS).await;
    let opgate = Opgate::run(&shop.with_routes(routes)).await;
    let latest = async || {
        status(&opgate).await["sources"][0]["tailer"]["replays"].as_array().and_then(|all| all.last().cloned())
    };
    let start = async || {
        shop.hook.reply_with(|request| Reply::status(if request.path == "/orders" { 429 } else { 200 }));
        let command = Process::spawn("replay", opgate.cli_command(&["replay", "orders", "--since", &since]));
        until("a replay", async || latest().await.is_some_and(|it| it["result"] == "" && it["events"] != 0)).await;
        command
    };

    start().await.wait_for_log("waiting: `sink.orders.rest`").await;
    shop.database.collection("other").insert_one(doc! {"_id": 1}).await.unwrap();
    shop.expect_delivered("other", 1..2).await;
    let second = opgate.cli(&["replay", "orders", "--since", &since]).await;
    assert!(second.stderr.contains("a replay of `orders` is running"), "{}", second.stderr);
    until("the replay in status", async || opgate.cli(&["status"]).await.stdout.contains("replaying to orders/rest"))
        .await;
    opgate.restart().await;
    shop.hook.reply_with(|_| Reply::ok());
    let finished = eventually("the end", async || latest().await.filter(|it| it["result"] == "finished")).await;
    assert_eq!(finished["events"], ORDERS);
    let distinct = async || {
        let events = shop.received("/orders").into_iter().flat_map(|request| request.events());
        events.map(|event| event["key"]["_id"].as_i64()).collect::<BTreeSet<_>>().len()
    };
    eventually_eq("the replayed orders", ORDERS as usize, distinct).await;

    let command = start().await;
    let cancelled = replay(&opgate, &["orders", "--cancel"]).await;
    assert!(cancelled["result"] == "cancelled" && cancelled["events"].as_i64() < Some(ORDERS.into()), "{cancelled}");
    assert_eq!(command.exited().await.code(), Some(1));
}

#[tokio::test]
async fn cancelling_for_one_sink_does_not_stop_the_replay_to_another() {
    let shop = Shop::open().await;
    let routes = " [{name: orders, match: {namespace: $DB.orders}, sinks: [log, rest: {url: $HOOK/orders}]}]";
    let since = shop.between_writes().await;
    shop.insert(0..6000).await;
    let opgate = Opgate::run(&shop.with_routes(routes)).await;
    opgate.cli(&["pause", "orders"]).await.success();
    let command = Process::spawn("replay", opgate.cli_command(&["replay", "orders", "--since", &since]));
    shows(&opgate, "/sources/0/tailer/replays/0/result", "").await;

    let refused = opgate.cli(&["replay", "orders/rest", "--cancel"]).await;
    assert!(refused.code == 1 && refused.stderr.contains("goes to orders/log, orders/rest"), "{}", refused.stderr);
    assert_eq!(replay(&opgate, &["orders", "--cancel"]).await["result"], "cancelled");
    assert_eq!(command.exited().await.code(), Some(1));
}

#[tokio::test]
async fn an_index_loses_no_document_to_a_drop_or_a_stop_and_gains_none_that_its_ops_ignore() {
    let (shop, search) = (Shop::open().await, Search::shared());
    let index = shop.database.name();
    let config = |label: &str| {
        shop.with_routes(&format!(
            r#"
  - {{name: welcome, match: {{namespace: $DB.orders, ops: [insert]}}, stop: true, sinks: [rest: {{url: $HOOK/welcome}}]}}
  - name: all
    match: {{namespace: [$DB.orders, $DB.dropped]}}
    steps: [map: {{script: "d => ({{by: '{label}'}})"}}]
    sinks: [elastic: {{url: '{0}', index: '{index}-all-{{collection}}'}}]
  - name: new
    match: {{namespace: $DB.users, ops: [insert]}}
    steps: [map: {{script: "d => ({{by: '{label}'}})"}}]
    sinks: [elastic: {{url: '{0}', index: '{index}-users', deletes: ignore}}]
  - {{name: edits, match: {{namespace: $DB.users, ops: [replace]}}, sinks: [rest: {{url: $HOOK/edits}}]}}"#,
            search.url()
        ))
    };
    let (users, dropped) = (shop.database.collection("users"), shop.database.collection("dropped"));
    users.insert_one(doc! {"_id": 1}).await.unwrap();
    let opgate = Opgate::run(&config("old")).await;
    let indexed = async |name: &str| {
        let documents = search.documents(&format!("{index}-{name}")).await;
        Vec::from_iter(documents.iter().map(|(id, document)| format!("{id} {}", document["by"].as_str().unwrap())))
            .join(", ")
    };
    let expect =
        async |name: &str, expected: &str| eventually_eq(name, expected.to_owned(), async || indexed(name).await).await;
    let since = shop.between_writes().await;
    dropped.insert_one(doc! {"_id": 1}).await.unwrap();
    dropped.drop().await.unwrap();
    users.replace_one(doc! {"_id": 1}, doc! {"n": 1}).await.unwrap();
    users.insert_one(doc! {"_id": 2}).await.unwrap();
    shop.put(1, 1).await;
    shop.put(1, 2).await;
    expect("all-orders", "1 old").await;
    expect("users", "2 old").await;

    apply(&opgate, &config("new"), &[]).await.success();
    for route in ["all", "new"] {
        replay(&opgate, &[route, "--since", &since]).await;
    }
    expect("all-orders", "1 new").await;
    expect("users", "2 new").await;
    shows(&opgate, "/routes/1/sinks/0/publisher/queue_batches", 0).await;
    expect("all-dropped", "1 old").await;
    search.request("DELETE", &format!("/{index}-all-orders,{index}-all-dropped,{index}-users"), Value::Null).await;
}
