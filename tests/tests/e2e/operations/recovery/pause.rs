//! What is made during a pause meets the config that is in force at the resume.

use opgate_tests::{Opgate, Reply, Search, eventually_eq, until};
use serde_json::{Value, json};

use super::{
    super::{apply, shows, status},
    Shop, expect_letters,
};

const BEFORE: &str = r#"
  - {name: fixed, match: {namespace: $DB.orders}, steps: [transform: {script: "e => 'old ' + e.key._id"}], sinks: [rest: {url: $HOOK/fixed}]}
  - {name: narrowed, match: {namespace: $DB.orders}, steps: [transform: {script: "e => 'is ' + e.key._id"}], sinks: [rest: {url: $HOOK/narrowed}]}
  - {name: plain, match: {namespace: $DB.orders}, sinks: [rest: {url: $HOOK/plain}]}
  - {name: gains, match: {namespace: $DB.orders}, sinks: [rest: {url: $HOOK/gains}]}
  - {name: loses, match: {namespace: $DB.orders}, steps: [filter: {script: "d => false"}], sinks: [rest: {url: $HOOK/loses}]}
  - {name: live, match: {namespace: $DB.orders}, sinks: [rest: {url: $HOOK/live}]}"#;

const AFTER: &str = r#"
  - {name: fixed, match: {namespace: $DB.orders}, steps: [transform: {script: "e => 'new ' + e.key._id"}], sinks: [rest: {url: $HOOK/fixed}]}
  - {name: narrowed, match: {namespace: $DB.orders, query: {_id: {$gt: 2}}}, steps: [transform: {script: "e => 'is ' + e.key._id"}], sinks: [rest: {url: $HOOK/narrowed}]}
  - {name: plain, match: {namespace: $DB.orders, query: {_id: {$gt: 2}}}, sinks: [rest: {url: $HOOK/plain}]}
  - {name: gains, match: {namespace: $DB.orders}, steps: [transform: {script: "e => e.key._id == 2 ? e.no.such : 'gained ' + e.key._id"}], sinks: [rest: {url: $HOOK/gains}]}
  - {name: loses, match: {namespace: $DB.orders}, sinks: [rest: {url: $HOOK/loses}]}
  - {name: live, match: {namespace: $DB.orders}, sinks: [rest: {url: $HOOK/live}]}"#;

const PAUSED: [&str; 5] = ["fixed", "narrowed", "plain", "gains", "loses"];

#[tokio::test]
async fn what_waits_meets_the_steps_and_the_match_of_the_resume() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&shop.with_routes(BEFORE)).await;
    for route in PAUSED {
        opgate.cli(&["pause", route]).await.success();
    }
    shop.insert(1..=3).await;
    shop.expect_delivered("live", 1..4).await;
    apply(&opgate, &shop.with_routes(AFTER), &[]).await.success();
    opgate.restart().await;
    // The paused routes hold up no other, not even the one whose steps are gone.
    shop.insert([4]).await;
    shop.expect_delivered("live", 1..5).await;
    assert!(shop.hook.requests().iter().all(|request| request.path == "/live"));

    for route in PAUSED {
        opgate.cli(&["resume", route]).await.success();
    }
    shop.expect_texts("/fixed", &["new 1", "new 2", "new 3", "new 4"]).await;
    shop.expect_texts("/narrowed", &["is 3", "is 4"]).await;
    shop.expect_delivered("plain", 3..5).await;
    shop.expect_texts("/gains", &["gained 1", "gained 3", "gained 4"]).await;
    shop.expect_delivered("loses", 1..5).await;
    let letter = &expect_letters(&opgate, 1).await[0];
    assert_eq!(
        [&letter["route"], &letter["stage"], &letter["key"]["_id"]],
        [&json!("gains"), &json!("processor"), &json!(2)]
    );
}

#[tokio::test]
async fn a_pause_counts_what_has_passed_the_steps_and_keeps_a_sink_whose_events_wait() {
    let shop = Shop::open().await;
    let config = shop.config(&[("orders", super::super::IDENTITY)]);
    let two_sinks = config.replace("sinks: [", "sinks: [log, ");
    let opgate = Opgate::run(&two_sinks).await;
    shop.hook.reply_with(|_| Reply::status(429));
    shop.insert(1..=3).await;
    until("the steps", async || status(&opgate).await["routes"][0]["steps"]["events"].as_u64() >= Some(3)).await;
    let paused = opgate.cli(&["pause", "orders", "--json"]).await.success().json();
    // A restart may have put an event in the queue twice.
    assert!(paused["passed"].as_u64() >= Some(3) && paused["is_lower_bound"] == false, "{paused}");

    shows(&opgate, "/routes/0/steps/state", "paused").await;
    shop.insert([4]).await;
    until("a waiting event", async || status(&opgate).await["routes"][0]["steps"]["queue_batches"] != 0).await;
    let again = opgate.cli(&["pause", "orders"]).await.success().stdout;
    assert!(again.contains(&format!("{} events had already passed the steps", paused["passed"])), "{again}");
    let refused = apply(&opgate, &config, &[]).await;
    assert!(
        refused.stderr.contains("steps.orders still holds events that may be for sink.orders.log"),
        "{}",
        refused.stderr
    );
}

#[tokio::test]
async fn steps_that_are_removed_and_put_back_during_a_pause_run_as_they_are_at_the_resume() {
    let shop = Shop::open().await;
    let config = |label: &str| {
        let steps = format!(r#"{{transform: {{script: "e => '{label} ' + e.key._id"}}}}"#);
        // `other` stays paused, and so keeps every revision in use.
        shop.config(&[
            ("orders", if label.is_empty() { "" } else { &steps }),
            ("other", super::super::IDENTITY),
            ("live", ""),
        ])
    };
    let opgate = Opgate::run(&config("old")).await;
    for route in ["orders", "other"] {
        opgate.cli(&["pause", route]).await.success();
    }
    for (id, next) in [(1, ""), (2, "wrong"), (3, "new")] {
        shop.insert([id]).await;
        shop.expect_delivered("live", 1..id + 1).await;
        shows(&opgate, "/routes/0/sinks/0/publisher/state", "paused").await;
        if id == 3 {
            shows(&opgate, "/routes/0/steps/state", "paused").await;
        }
        apply(&opgate, &config(next), &[]).await.success();
    }
    opgate.cli(&["resume", "orders"]).await.success();
    shop.expect_texts("/orders", &["new 1", "new 2", "new 3"]).await;
}

#[tokio::test]
async fn a_mirror_keeps_a_document_that_only_the_match_before_the_pause_turned_away() {
    let (shop, search) = (Shop::open().await, Search::shared());
    let config = |most: i32| {
        shop.with_routes(&format!(
            "
  - {{name: index, match: {{namespace: $DB.orders, query: {{n: {{$lte: {most}}}}}}}, sinks: [elastic: {{url: '{}'}}]}}
  - {{name: live, match: {{namespace: $DB.orders}}, sinks: [rest: {{url: $HOOK/live}}]}}",
            search.url()
        ))
    };
    let (opgate, index) = (Opgate::run(&config(1)).await, format!("{}.orders", shop.database.name()));
    let indexed = async || Vec::from_iter(search.documents(&index).await.values().map(|it| it["n"].as_i64().unwrap()));
    shop.put(1, 1).await;
    eventually_eq("the index", vec![1], indexed).await;
    opgate.cli(&["pause", "index"]).await.success();
    shop.put(1, 2).await;
    until("the change", async || shop.received("/live").len() == 2).await;
    apply(&opgate, &config(2), &[]).await.success();
    opgate.cli(&["resume", "index"]).await.success();
    eventually_eq("the index", vec![2], indexed).await;
    search.request("DELETE", &format!("/{index}"), Value::Null).await;
}

#[tokio::test]
async fn a_pause_names_the_sink_whose_requests_are_still_in_flight() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&shop.config(&[("orders", "")]).replace("rest: {", "rest: {timeout: 10m, ")).await;
    shop.hook.reply_with(|_| Reply::ok().after(std::time::Duration::from_secs(600)));
    shop.insert([1]).await;
    until("a request", async || !shop.hook.requests().is_empty()).await;
    let warning = opgate.cli(&["pause", "orders"]).await.success().stderr;
    assert!(
        warning.contains("sink.orders.rest has not stopped yet: it must finish its requests in flight"),
        "{warning}"
    );
}
