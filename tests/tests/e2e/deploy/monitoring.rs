//! The alert rules and the dashboard: on made-up series with `promtool`, and on a running Opgate with Prometheus.

use bson::doc;
use opgate_tests::{Mongo, Opgate, Prometheus, Webhook, eventually_eq, fixture, output, repository, until};
use regex::Regex;
use serde_json::Value;

use super::{items, text};

const CONFIG: &str = "
sources: {shop: {uri: '${MONGO_URI}'}}
routes:
  - name: orders
    match: {namespace: '${DATABASE}.orders'}
    steps: [{map: {script: 'order => ({total: order.lines.length})'}}]
    sinks: [{rest: {url: '${WEBHOOK_URL}'}}]
";

fn read(name: &str) -> String {
    std::fs::read_to_string(Prometheus::file(name)).unwrap()
}

fn rules() -> Vec<Value> {
    let file: Value = serde_saphyr::from_str(&read("alerts.yaml")).unwrap();
    items(&file["groups"]).iter().flat_map(|group| items(&group["rules"])).cloned().collect()
}

#[tokio::test]
async fn each_alert_passes_its_test_and_is_in_the_guide() {
    let tests = fixture("monitoring/alerts_test.yaml");
    output(Prometheus::promtool(&["test", "rules", tests.to_str().unwrap()])).await.success();
    let [tests, guide] =
        [tests, repository().join("docs/monitoring.md")].map(|it| std::fs::read_to_string(it).unwrap());
    for rule in rules() {
        let alert = text(&rule["alert"]);
        assert!(tests.contains(&format!("alertname=\"{alert}\"")), "no test makes {alert} fire");
        assert!(
            guide.contains(&format!("| `{alert}` | {} |", text(&rule["labels"]["severity"]))),
            "the guide lacks {alert}"
        );
    }
}

#[tokio::test]
async fn real_trouble_raises_its_alerts_and_every_query_names_what_opgate_exposes() {
    let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
    let database = mongo.database();
    let opgate = Opgate::new(CONFIG).env("MONGO_URI", mongo.uri()).env("DATABASE", database.name());
    let opgate = opgate.env("WEBHOOK_URL", &hook.url()).start().await;
    hook.close();
    database.collection("orders").insert_many([doc! {"lines": [1]}, doc! {}]).await.unwrap();
    let letters = async || opgate.metric("opgate_events_total", &["dead_letter"]).await > 0.0;
    opgate.until("a dead letter", letters).await;
    opgate.cli(&["seek", "shop", "now"]).await.success();

    let prometheus = Prometheus::scraping(opgate.address()).await;
    // Pending alerts count. Whether the oplog is short depends on the age of the shared server.
    let raised = async || {
        let alerts = prometheus.query(r#"ALERTS{alertname!~"OpgateOplog.*"}"#).await;
        let mut alerts: Vec<_> = alerts.iter().map(|it| format!("{} {}", it["alertname"], it["unit"])).collect();
        alerts.sort();
        alerts.join(", ").replace('"', "")
    };
    let expected = "OpgateDeadLetters steps.orders, OpgateGap source.shop, OpgateStalled sink.orders.rest";
    eventually_eq("the alerts", expected.to_owned(), raised).await;
    let in_one_state = async || prometheus.query("sum by (unit) (opgate_state) == 1").await.len();
    eventually_eq("one state for each part", 4, in_one_state).await;

    for rule in rules() {
        check_names(&prometheus, text(&rule["expr"]), &rule["annotations"].to_string()).await;
    }
    let dashboard: Value = serde_json::from_str(&read("dashboard.json")).unwrap();
    for variable in items(&dashboard["templating"]["list"]).iter().filter(|variable| variable["type"] == "query") {
        check_names(&prometheus, text(&variable["query"]), "").await;
    }
    let targets: Vec<_> = items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"])).collect();
    assert!(!targets.is_empty());
    for target in targets {
        let query = text(&target["expr"]);
        check_names(&prometheus, query, target["legendFormat"].as_str().unwrap_or_default()).await;
        let query = query.replace("$job", "opgate").replace("$unit", ".*").replace("$__rate_interval", "5m");
        until(&format!("data for {query}"), async || !prometheus.query(&query).await.is_empty()).await;
    }
}

/// Each metric in the query must exist, and have each label that the query or its caption names.
async fn check_names(prometheus: &Prometheus, query: &str, caption: &str) {
    let words = |pattern: &str, text: &str| -> Vec<String> {
        let pattern = Regex::new(pattern).unwrap();
        let lists = pattern.captures_iter(text).map(|found| found.extract::<1>().1[0]);
        lists.flat_map(|list| list.split([',', '|'])).map(|word| word.trim().to_owned()).collect()
    };
    let metrics = [words(r"(\w+)\{", query), words(r"\b(opgate_\w+)\b(?:[^{]|$)", query)].concat();
    let labels = [
        words(r#"(\w+)(?:=|!=|=~|!~)""#, query),
        words(r"\b(?:by|without|on|ignoring) ?\(([^)]+)\)", query),
        words(r"^label_values\(.*, (\w+)\)$", query),
        words(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}", caption),
    ];
    assert!(!metrics.is_empty(), "{query} names no metric");
    for metric in metrics {
        until(&format!("the metric {metric}"), async || !prometheus.query(&metric).await.is_empty()).await;
        let series = prometheus.query(&metric).await;
        for label in labels.iter().flatten() {
            assert!(series.iter().all(|labels| labels[label].is_string()), "{metric} has no label {label}: {query}");
        }
    }
    // Most states do not occur in this test. The API's definition lists them all.
    let api = std::fs::read_to_string(repository().join("proto/opgate/v1/status.proto")).unwrap();
    let states = words(r"// (running, .*)", &api.replace(" or ", ", "));
    for state in words(r#"\bstate(?:=|!=|=~|!~)"([^"]+)""#, query) {
        assert!(states.contains(&state), "there is no state {state}: {query}");
    }
}
