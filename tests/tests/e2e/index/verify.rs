//! `opgate verify`.

use bson::doc;
use opgate_tests::{Opgate, Process, Webhook, until};
use serde_json::{Value, json};

use super::{
    Shop,
    churn::{Churn, ROUTES},
    numbered,
};

/// The exit status, and the report on the route's one index.
async fn verify(opgate: &Opgate, arguments: &[&str]) -> (i32, Value) {
    let output = opgate.cli(&[&["verify", "--json"], arguments].concat()).await;
    (output.code, output.json()["reports"][0].take())
}

fn drift(report: &Value) -> Vec<String> {
    let line = |drift: &Value| format!("{} {}", drift["kind"].as_str().unwrap(), drift["id"].as_str().unwrap());
    let mut lines: Vec<_> = report["drift"].as_array().unwrap().iter().map(line).collect();
    lines.sort();
    lines
}

#[tokio::test]
async fn a_clean_index_under_writes_verifies_clean_twenty_times_running() {
    let shop = Shop::new().await;
    let churn = Churn::new(&shop, 400).await;
    let opgate = shop.run(&ROUTES).await;
    let twenty_times = async |route: &str| {
        for round in 0..20 {
            let (code, report) = verify(&opgate, &[route]).await;
            assert!(code == 0 && report["checked"].as_u64() > Some(100), "{route}, round {round}: {report}");
        }
    };
    churn.during(async { tokio::join!(twenty_times("plain"), twenty_times("routed")) }).await;
    assert!(churn.writes() > 100);
}

#[tokio::test]
async fn drift_of_each_kind_is_found_and_repaired_under_writes() {
    let shop = Shop::new().await;
    let churn = Churn::new(&shop, 400).await;
    // Beyond the ids that are written to, since a write would repair them.
    shop.insert("items", (500..504).map(|id| doc! {"_id": id, "listed": id != 502, "shelf": "s1"})).await;
    let opgate = shop.run(&ROUTES).await;
    shop.mirrors_listed().await;
    let check = async |route: &str, index: &str, routing: &str| {
        shop.request("DELETE", &format!("DB.{index}/_doc/500{routing}"), Value::Null).await;
        for id in [501, 502, 999] {
            shop.request("PUT", &format!("DB.{index}/_doc/{id}{routing}"), json!({"listed": true})).await;
        }
        let planted = ["extra 502", "extra 999", "missing 500", "stale 501"];
        let text = opgate.cli(&["verify", route]).await;
        assert!(text.code == 1 && text.stdout.contains("1 missing, 1 stale, 2 extra"), "{text:?}");
        let (code, report) = verify(&opgate, &[route, "--repair"]).await;
        assert_eq!((code, drift(&report)), (0, planted.map(String::from).into()), "{report}");
        assert_eq!(verify(&opgate, &[route]).await.0, 0);
    };
    churn.during(async { tokio::join!(check("plain", "items", ""), check("routed", "routed", "?routing=s1")) }).await;
    shop.mirrors_listed().await;
}

#[tokio::test]
async fn it_runs_the_steps_and_calls_no_webhook_and_spares_other_routes_documents() {
    let (shop, hook) = (Shop::new().await, Webhook::start().await);
    let rest = format!("{{rest: {{url: '{}'}}}}", hook.url());
    let doubled = "steps: [{map: {script: 'doc => ({n: doc.n * 2})'}}]";
    let opgate = shop
        .run(&[
            &format!("{{name: a, match: {{namespace: DB.a}}, {doubled}, sinks: [{{elastic: {{url: URL, index: DB.both}}}}, {rest}]}}"),
            "{name: b, match: {namespace: DB.b}, sinks: [{elastic: {url: URL, index: DB.both, deletes: stateful}}]}",
            &format!("{{name: hook, match: {{namespace: DB.c}}, sinks: [{rest}]}}"),
        ])
        .await;
    shop.insert("a", numbered(1..3)).await;
    shop.insert("b", numbered(3..5)).await;
    shop.holds("both", json!({"1": {"n": 2}, "2": {"n": 4}, "3": {"n": 3}, "4": {"n": 4}})).await;
    shop.request("PUT", "DB.both/_doc/1", json!({"n": 1})).await;
    let (code, report) = verify(&opgate, &["a", "--repair"]).await;
    assert_eq!((code, drift(&report)), (0, vec!["stale 1".to_owned()]), "{report}");
    assert!(report["notes"].to_string().contains("cannot tell which documents"), "{report}");

    // A delete that the sink never hears of. Its records show that the copy is its own.
    shop.collection("b").drop().await.unwrap();
    shop.insert("b", numbered(3..4)).await;
    let (code, report) = verify(&opgate, &["b", "--repair"]).await;
    assert_eq!((code, drift(&report)), (0, vec!["extra 4".to_owned()]), "{report}");
    shop.holds("both", json!({"1": {"n": 2}, "2": {"n": 4}, "3": {"n": 3}})).await;
    shop.insert("a", numbered(5..6)).await;
    assert_eq!(hook.wait_events(3).await.iter().map(|event| &event["op"]).collect::<Vec<_>>(), ["insert"; 3]);

    for (route, message) in [("nowhere", "there is no route"), ("hook", "no `elastic` sink")] {
        let refused = opgate.cli(&["verify", route]).await;
        assert!(refused.code != 0 && refused.stderr.contains(message), "{refused:?}");
    }
}

#[tokio::test]
async fn it_says_what_it_waits_for_and_starts_over_when_the_publisher_does() {
    let shop = Shop::new().await;
    let proxy = super::proxy::Proxy::before(&shop.search).await;
    let route =
        format!("{{name: r, match: {{namespace: DB.items}}, sinks: [{{elastic: {{url: '{}'}}}}]}}", proxy.url());
    shop.insert("items", numbered(0..5)).await;
    let opgate = shop.run(&[&route]).await;
    opgate.cli(&["pause", "r"]).await.success();
    let command = Process::spawn("verify", opgate.cli_command(&["verify", "r", "--repair"]));
    command.wait_for_log("opgate resume r").await;
    // The second pass cannot end before the repair is written, and a new config makes the publisher forget that pass.
    proxy.allow(0);
    opgate.cli(&["resume", "r"]).await.success();
    until("the repair", async || proxy.rules().bulks > 0).await;
    opgate.write("opgate.yaml", &shop.config("", &[&route.replace("url:", "timeout: 40s, url:")]));
    let (applied, ()) = tokio::join!(opgate.cli(&["apply", "-c", "opgate.yaml"]), async {
        until("the new revision", async || super::status(&opgate).await["revision"] == 2).await;
        proxy.allow(usize::MAX);
    });
    applied.success();
    assert!(command.exited().await.success() && command.stdout().contains("5 missing"), "{}", command.logs());
    shop.mirrors("items", "items", doc! {}).await;
}

#[tokio::test]
async fn a_document_that_cannot_be_checked_because_of_a_failure_is_a_finding() {
    let shop = Shop::new().await;
    shop.insert("items", numbered(0..3)).await;
    let route = |name: &str, matcher: &str, steps: &str, options: &str| {
        let sink = format!("{{elastic: {{url: URL, index: DB.{name}, {options}}}}}");
        format!("{{name: {name}, match: {{namespace: DB.items, {matcher}}}, steps: [{steps}], sinks: [{sink}]}}")
    };
    let routes = [
        route("step", "", "{map: {script: 'doc => doc.no.such'}}", ""),
        route("matcher", "script: 'e => e.no.such'", "", ""),
        route("template", "", "", "id: '{document.sku}'"),
        route("skipped", "", "{map: {script: 'doc => ({...doc, _meta_monstache: {skip: true}})'}}", ""),
    ];
    let opgate = shop.run(&routes.each_ref().map(String::as_str)).await;
    for route in ["step", "matcher", "template"] {
        let (code, report) = verify(&opgate, &[route]).await;
        assert_eq!(
            (code, drift(&report)),
            (1, ["failed 0", "failed 1", "failed 2"].map(String::from).into()),
            "{report}"
        );
    }
    let repair = opgate.cli(&["verify", "step", "--repair"]).await;
    assert!(repair.code == 1 && repair.stdout.contains("3 failed"), "{repair:?}");
    assert_eq!(verify(&opgate, &["skipped"]).await.0, 0);
}
