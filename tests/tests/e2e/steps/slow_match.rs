//! A slow match delays its own route only, and that route still gets what it would have got.

use std::time::Duration;

use bson::{Document, doc};
use opgate_tests::{Opgate, Search, eventually_eq, until, within};
use serde_json::Value;

use super::{Shop, dead_letters};

const HEALTHY: &str = "
  - {name: healthy, match: {namespace: $DB.orders}, sinks: [{rest: {url: '$HOOK/healthy'}}]}";

/// Takes the documents with this `n`. On a `slow` one it first waits for the gate to open.
fn gated(n: i32) -> String {
    let wait = "if (e.document?.slow) while (!findId(1, {collection: \"gate\"}));";
    format!("namespace: $DB.orders, timeout: 10m, script: 'e => {{ {wait} return e.document?.n === {n} }}'")
}

impl Shop {
    async fn put(&self, id: i32, document: Document) {
        self.collection("orders").replace_one(doc! {"_id": id}, document).upsert(true).await.unwrap();
    }

    async fn open_gate(&self) {
        self.collection("gate").insert_one(doc! {"_id": 1}).await.unwrap();
    }

    /// The `step` of each event that a path has got, without repeats, grouped by document and otherwise in order.
    fn steps_at(&self, path: &str) -> Vec<i64> {
        let requests = self.hook.accepted().into_iter().filter(|request| request.path == path);
        let mut events: Vec<Value> = requests.map(|request| request.json()).collect();
        let mut seen = std::collections::HashSet::new();
        events.retain(|event| seen.insert(event["id"].to_string()));
        events.sort_by_key(|event| event["key"]["_id"].as_i64());
        events.iter().map(|event| event["document"]["step"].as_i64().unwrap()).collect()
    }

    async fn expect(&self, path: &str, steps: &[i64]) {
        eventually_eq(path, steps.to_vec(), async || self.steps_at(path)).await;
    }
}

#[tokio::test]
async fn a_waiting_script_holds_no_other_route_and_its_own_ends_up_right() {
    let (shop, search, matcher) = (Shop::open().await, Search::shared(), gated(1));
    let target = r#"target: {script: 'e => ({url: "$HOOK/b"})', allow_hosts: [127.0.0.1]}"#;
    let routes = format!(
        "
  - {{name: plain, match: {{{matcher}}}, sinks: [{{rest: {{url: '$HOOK/plain'}}}}, $INDEX]}}
  - {{name: stepped, match: {{{matcher}}}, steps: [{{map: {{script: 'd => d'}}}}], sinks: [{{rest: {{url: '$HOOK/stepped'}}}}]}}
  - name: followed
    match: {{{matcher}, follow: true}}
    sinks: [{{rest: {{name: a, url: '$HOOK/a'}}}}, {{rest: {{name: b, {target}}}}}]{HEALTHY}
  - {{name: last, stop: true, match: {{{matcher}}}, sinks: [{{rest: {{url: '$HOOK/last'}}}}]}}"
    );
    let opgate = Opgate::run(&shop.config("", &routes)).await;
    shop.put(1, doc! {"step": 10, "n": 1, "slow": true}).await;
    shop.put(2, doc! {"step": 20, "n": 0, "slow": true}).await;
    shop.put(3, doc! {"step": 30, "n": 0, "slow": true}).await;
    shop.expect("/healthy", &[10, 20, 30]).await;

    // The new router does not know that the script is slow, and these events do not make it so.
    opgate.kill();
    opgate.restart().await;
    shop.put(1, doc! {"step": 11, "n": 0}).await;
    shop.put(2, doc! {"step": 21, "n": 1}).await;
    shop.put(3, doc! {"step": 31, "n": 0}).await;
    shop.expect("/healthy", &[10, 11, 20, 21, 30, 31]).await;
    assert!(shop.hook.accepted().iter().all(|request| request.path == "/healthy"));
    assert!(opgate.metric("opgate_deferred_events_total", &["followed"]).await >= 3.0);

    shop.open_gate().await;
    for path in ["/plain", "/stepped", "/last"] {
        shop.expect(path, &[10, 21]).await;
    }
    let indexed = async || search.documents(shop.database.name()).await.into_keys().collect::<Vec<_>>();
    eventually_eq("the index", vec!["2".to_owned()], indexed).await;
    let state = shop.mongo.client().database(&format!("{}_state", shop.database.name()));
    let records = async |filter| state.collection::<Document>("follow.followed").count_documents(filter).await.unwrap();
    until("two records, with no marks", async || records(doc! {}).await == 2 && records(doc! {"format": 1}).await == 2)
        .await;

    shop.put(3, doc! {"step": 32, "n": 0}).await;
    shop.put(2, doc! {"step": 22, "n": 0}).await;
    for path in ["/a", "/b"] {
        shop.expect(path, &[10, 11, 21, 22]).await;
    }
}

#[tokio::test]
async fn a_deferred_event_is_matched_under_the_config_that_it_was_read_under() {
    let shop = Shop::open().await;
    let config = |n| {
        let wait = "for (const end = Date.now() + 400; Date.now() < end; );";
        let matcher = format!("{{namespace: $DB.orders, script: 'e => {{ {wait} return e.document.n == {n} }}'}}");
        let sink = "{rest: {url: '$HOOK/slow', concurrency: 1}}";
        shop.config("", &format!("\n  - {{name: slow, match: {matcher}, sinks: [{sink}]}}{HEALTHY}"))
    };
    let opgate = Opgate::run(&config(1)).await;
    let order = |id: i32| doc! {"_id": id, "step": id, "n": id % 2};
    shop.collection("orders").insert_many((1..=12).map(order)).await.unwrap();
    shop.bodies("/healthy", 12).await;
    opgate.write("next.yaml", &config(0));
    opgate.cli(&["apply", "-c", "next.yaml"]).await.success();
    shop.collection("orders").insert_many((13..=14).map(order)).await.unwrap();
    shop.expect("/slow", &[1, 3, 5, 7, 9, 11, 14]).await;
}

/// `bad` documents make the match fail slowly, and one more passes it.
async fn check_failures(conditions: &str, bad: usize, cause: &str) -> (Shop, Opgate) {
    let shop = Shop::open().await;
    let sinks = "[{rest: {url: '$HOOK/slow'}}]";
    let routes =
        format!("\n  - {{name: slow, match: {{namespace: $DB.orders, {conditions}}}, sinks: {sinks}}}{HEALTHY}");
    let opgate = Opgate::new(&shop.config("", &routes)).env("OPGATE_THREADS", "2").start().await;
    let text = |id| if id < bad { "a".repeat(60) + "!" } else { "a".to_owned() };
    let orders = (0..=bad).map(|id| doc! {"_id": id as i32, "step": id as i32, "text": text(id)});
    shop.collection("orders").insert_many(orders).await.unwrap();

    shop.bodies("/healthy", bad + 1).await;
    let failed = async || opgate.metric("opgate_events_total", &["dead_letter"]).await as usize;
    assert!(failed().await < bad, "the healthy route waited for all {bad} failures");
    // Slow matches run at a low priority, so beside busy tests they get about a tenth of a core.
    within(Duration::from_secs(600), "the failures", async || (failed().await >= bad).then_some(())).await;
    let letters = dead_letters(&opgate, bad).await;
    assert!(
        letters.iter().all(|letter| letter["route"] == "slow" && letter["cause"].as_str().unwrap().contains(cause))
    );
    assert_eq!(letters.len(), bad);
    shop.expect("/slow", &[bad as i64]).await;
    (shop, opgate)
}

#[tokio::test]
async fn a_script_that_runs_to_its_limit_is_tried_on_every_event_and_holds_no_other_route() {
    let script = "e => { console.log(\"tried\", e.key._id, \"now\"); while (e.document.text != \"a\"); return true }";
    let (shop, opgate) = check_failures(&format!("timeout: 50ms, script: '{script}'"), 100, "`timeout`").await;
    let logs = opgate.logs();
    assert!((0..100).all(|id| logs.contains(&format!("tried {id} now"))));

    // A replay is matched again, by the corrected script.
    let routes = format!(
        "\n  - {{name: slow, match: {{namespace: $DB.orders, script: 'e => e.key._id < 2'}}, \
         sinks: [{{rest: {{url: '$HOOK/slow'}}}}]}}{HEALTHY}"
    );
    opgate.write("next.yaml", &shop.config("", &routes));
    opgate.cli(&["apply", "-c", "next.yaml"]).await.success();
    replay_all(&opgate, "slow").await;
    assert_eq!(shop.steps_at("/slow"), [0, 1, 100]);
}

#[tokio::test]
async fn a_regular_expression_that_runs_to_its_limit_holds_no_other_route() {
    check_failures("query: {text: {$regex: '^(a+)+$'}}", 12, "search limit").await;
}

#[tokio::test]
async fn a_failed_match_before_a_target_script_is_a_dead_letter_that_a_replay_matches_again() {
    let shop = Shop::open().await;
    let routes = r#"
  - name: orders
    match: {namespace: $DB.orders, script: 'e => findId(e.key._id, {collection: "wanted"}).is'}
    sinks: [{rest: {target: {script: 'e => ({url: "$HOOK/orders"})', allow_hosts: [127.0.0.1]}}}]"#;
    let opgate = Opgate::run(&shop.config("", routes)).await;
    for id in [1, 2] {
        shop.put(id, doc! {"step": id}).await;
    }
    let letters = dead_letters(&opgate, 2).await;
    assert!(letters.iter().all(|letter| letter["cause"].as_str().unwrap().contains("the match of route `orders`")));
    shop.collection("wanted").insert_many([1, 2].map(|id| doc! {"_id": id, "is": id == 2})).await.unwrap();
    replay_all(&opgate, "orders").await;
    assert_eq!(shop.steps_at("/orders"), [2]);
}

async fn replay_all(opgate: &Opgate, route: &str) {
    opgate.cli(&["dead-letters", "replay", "--route", route]).await.success();
    let is_empty = async || opgate.cli(&["dead-letters", "list", "--json"]).await.success().json_lines().is_empty();
    until("the replay", is_empty).await;
}

#[tokio::test]
async fn a_dead_letter_whose_deferred_match_had_passed_is_not_matched_again() {
    let shop = Shop::open().await;
    let config = |n| {
        let wait = "for (const end = Date.now() + 400; Date.now() < end; );";
        let matcher = format!("{{namespace: $DB.orders, script: 'e => {{ {wait} return e.document.n == {n} }}'}}");
        shop.config("", &format!("\n  - {{name: slow, match: {matcher}, sinks: [rest: {{url: '$HOOK/slow'}}]}}"))
    };
    let opgate = Opgate::run(&config(1)).await;
    shop.hook.reply_with(|_| opgate_tests::Reply::status(400));
    shop.collection("orders").insert_one(doc! {"_id": 1, "step": 1, "n": 1}).await.unwrap();
    dead_letters(&opgate, 1).await;

    opgate.write("next.yaml", &config(0));
    opgate.cli(&["apply", "-c", "next.yaml"]).await.success();
    shop.hook.reply_with(|_| opgate_tests::Reply::ok());
    opgate.cli(&["dead-letters", "replay", "--route", "slow"]).await.success();
    shop.expect("/slow", &[1]).await;
}
