//! Routes with a `schedule`.

use std::collections::{BTreeMap, BTreeSet};

use bson::doc;
use jiff::Timestamp;
use opgate_tests::{Mongo, Opgate, Webhook, until};
use serde_json::{Value, json};

/// A route's events, by the second for which their run was due.
fn runs(hook: &Webhook, route: &str) -> BTreeMap<i64, Vec<Value>> {
    let mut runs = BTreeMap::<_, Vec<_>>::new();
    for event in hook.accepted().iter().filter(|request| request.path[1..] == *route).map(|request| request.json()) {
        let due: Timestamp = event["details"]["due"].as_str().unwrap_or_else(|| panic!("{event}")).parse().unwrap();
        runs.entry(due.as_second()).or_default().push(event);
    }
    runs
}

#[tokio::test]
async fn a_run_reads_what_matches_and_missed_runs_are_made_up_once() {
    let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
    let database = mongo.database();
    let invoices = database.collection("invoices");
    invoices.insert_many((1..=4).map(|id| doc! {"_id": id, "paid": id > 2})).await.unwrap();
    let (uri, url, namespace) = (mongo.uri(), hook.url(), invoices.namespace());
    let config = |yearly: &str| {
        format!(
            "sources: {{shop: {{uri: '{uri}'}}, clock: {{uri: '{uri}'}}}}
routes:
  - {{name: first, source: shop, stop: true, match: {{namespace: {namespace}}}, sinks: [log]}}
  - name: unpaid
    source: shop
    schedule: {{cron: '* * * * * *'}}
    match: {{namespace: {namespace}, query: {{paid: false}}}}
    sinks: [rest: {{url: '{url}/unpaid', concurrency: 1}}]
  - {{name: tick, source: clock, schedule: {{cron: '* * * * * *'}}, sinks: [rest: {{url: '{url}/tick'}}]}}
  - {{name: yearly, source: shop, schedule: {{cron: '{yearly}'}}, sinks: [rest: {{url: '{url}/yearly'}}]}}"
        )
    };
    let opgate = Opgate::run(&config("0 0 29 2 *")).await;
    let last_ids = || {
        let runs = runs(&hook, "unpaid");
        let whole = runs.values().nth_back(1).into_iter().flatten();
        json!(BTreeSet::from_iter(whole.map(|event| event["key"]["_id"].as_i64())))
    };
    opgate.until("a run", async || last_ids() == json!([1, 2])).await;
    invoices.update_one(doc! {"_id": 1}, doc! {"$set": {"paid": true}}).await.unwrap();
    invoices.insert_one(doc! {"_id": 5, "paid": false}).await.unwrap();
    opgate.until("a run after the changes", async || last_ids() == json!([2, 5])).await;
    opgate.until("a tick", async || !runs(&hook, "tick").is_empty()).await;

    // One run of this route falls into the outage, and several of the others.
    let missed = Timestamp::now().as_second() + 4;
    let cron = Timestamp::from_second(missed).unwrap().strftime("%-S %-M %-H %-d %-m *").to_string();
    opgate.write("opgate.yaml", &config(&cron));
    opgate.cli(&["apply", "-c", "opgate.yaml"]).await.success();
    opgate.kill();
    let killed = Timestamp::now().as_second();
    until("the outage", async || Timestamp::now().as_second() > missed.max(killed + 2)).await;
    let restarted = Timestamp::now().as_second();
    opgate.restart().await;

    for route in ["unpaid", "tick"] {
        opgate.until("later runs", async || runs(&hook, route).range(restarted..).count() > 1).await;
        assert_eq!(runs(&hook, route).range(killed + 1..restarted).count(), 0, "{route}");
        for events in runs(&hook, route).values() {
            let distinct = |field: &str| BTreeSet::from_iter(events.iter().map(|event| event[field].to_string())).len();
            assert!(
                events.iter().all(|event| event["op"] == "read") && distinct("id") == distinct("key"),
                "{events:?}"
            );
        }
    }
    let ticks = runs(&hook, "tick");
    assert_eq!(BTreeSet::from_iter(ticks.values().map(|events| events[0]["id"].to_string())).len(), ticks.len());
    // On a very slow machine the time may have passed before the config was in force.
    if killed < missed {
        opgate.until("the missed run", async || runs(&hook, "yearly").contains_key(&missed)).await;
    }
    opgate.cli(&["backfill", "yearly"]).await.success();
    opgate.until("a run on request", async || runs(&hook, "yearly").range(restarted..).count() == 1).await;
}

#[tokio::test]
async fn the_runs_that_a_pause_has_missed_are_made_up_once() {
    let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
    let (uri, url) = (mongo.uri(), hook.url());
    let route = |name| {
        format!("  - {{name: {name}, schedule: {{cron: '* * * * * *'}}, sinks: [rest: {{url: '{url}/{name}'}}]}}\n")
    };
    let opgate =
        Opgate::run(&format!("sources: {{s: {{uri: '{uri}'}}}}\nroutes:\n{}{}", route("paused"), route("other"))).await;
    opgate.cli(&["pause", "paused"]).await.success();
    let paused = Timestamp::now().as_second();
    opgate.until("runs during the pause", async || runs(&hook, "other").range(paused + 1..).count() > 2).await;
    let resumed = Timestamp::now().as_second();
    opgate.cli(&["resume", "paused"]).await.success();
    opgate.until("a later run", async || runs(&hook, "paused").range(resumed..).count() > 0).await;
    assert_eq!(runs(&hook, "paused").range(paused + 2..resumed).count(), 0);
}
