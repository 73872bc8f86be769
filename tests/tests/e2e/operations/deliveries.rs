//! `opgate deliveries`, and `keep_response`.

use std::{collections::BTreeSet, time::Duration};

use opgate_tests::{Nats, Opgate, Reply, eventually, until};
use serde_json::{Value, json};

use super::Shop;

const SECRET: &str = "Lit3ral-t0ken";
const COMPLAINT: &str = "the postcode is missing";

async fn deliveries(opgate: &Opgate, arguments: &[&str]) -> Vec<Value> {
    opgate.cli(&[&["deliveries", "--json"], arguments].concat()).await.success().json_lines()
}

#[tokio::test]
async fn attempts_and_responses_are_collected_from_the_owner_and_its_helper() {
    let (shop, nats) = (Shop::open().await, Nats::start().await);
    let mut refusals = 2;
    shop.hook.reply_with(move |request| match request.json()["key"]["_id"].as_i64().unwrap() {
        1 if refusals > 0 => {
            refusals -= 1;
            Reply::status(429)
        }
        1 => Reply::status(202),
        id if id % 2 == 0 => {
            let body = format!("{COMPLAINT} for {SECRET}{}", " ".repeat(10_000));
            Reply::status(422).body(body).after(Duration::from_millis(50))
        }
        _ => Reply::ok().after(Duration::from_millis(50)),
    });
    let options = format!("/orders', concurrency: 4, keep_response: true, headers: {{Key: {SECRET}}}}}}}, {{log: {{");
    let config = shop.config(&[("orders", ""), ("plain", "")]).replace("/orders'", &options);
    let stages = ["tailer", "router", "publisher-rest", "publisher-rest"].map(|it| Opgate::stage(it, &nats).spawn());
    let control = Opgate::control(&config, &nats).start().await;
    for stage in &stages {
        until("a stage's metrics", async || stage.get("/metrics").await.is_some()).await;
    }

    let mut next = 2;
    until("a replica to help", async || {
        shop.insert(next..next + 12).await;
        next += 12;
        let last = (next - 1).to_string();
        until("the last one", async || !deliveries(&control, &["orders/rest", "--id", &last]).await.is_empty()).await;
        let unit = ["sink.orders.rest"];
        stages[2].metric("opgate_helped_events_total", &unit).await
            + stages[3].metric("opgate_helped_events_total", &unit).await
            > 1.0
    })
    .await;
    let listed = async |arguments: &[&str]| {
        let listed = deliveries(&control, &[arguments, &["--limit", "1000"]].concat()).await;
        BTreeSet::from_iter(listed.iter().map(|delivery| delivery["key"]["_id"].as_i64().unwrap() as i32))
    };
    for sink in ["orders/rest", "orders/log"] {
        until("every attempt", async || listed(&[sink]).await == BTreeSet::from_iter(2..next)).await;
    }
    until("the failures", async || listed(&["orders", "--failed"]).await == (2..next).step_by(2).collect()).await;
    assert_eq!(deliveries(&control, &["orders", "--limit", "3"]).await.len(), 3);

    let is_kept = |holder: &Value| {
        let response = holder["response"].as_str().unwrap();
        response.starts_with(COMPLAINT) && response.len() == 4096 && !response.contains(SECRET)
    };
    for failed in deliveries(&control, &["orders", "--failed"]).await {
        assert!(
            is_kept(&failed) && failed["status"] == 422 && failed["duration_ms"].as_f64() >= Some(50.0),
            "{failed}"
        );
    }
    let letters = async |route| control.cli(&["dead-letters", "list", "--route", route, "--json"]).await.json_lines();
    let all = async |route| Some(letters(route).await).filter(|all| all.len() as i32 == (next - 2) / 2);
    let kept = eventually("the dead letters", async || all("orders").await).await;
    assert!(kept.iter().all(is_kept));
    let shown = control.cli(&["dead-letters", "show", kept[0]["id"].as_str().unwrap()]).await.success().stdout;
    assert!(shown.contains(COMPLAINT) && shown.contains("see the response in `opgate deliveries"), "{shown}");
    assert!(control.cli(&["deliveries", "orders", "--failed"]).await.success().stdout.contains(COMPLAINT));
    let plain = eventually("the other route's letters", async || all("plain").await).await;
    assert!(plain.iter().chain(&deliveries(&control, &["plain"]).await).all(|it| it["response"] == ""));
    assert!(stages.iter().chain([&control]).all(|service| !service.logs().contains(COMPLAINT)));

    // Only this route sends the document, so it meets both refusals.
    control.cli(&["pause", "plain"]).await.success();
    shop.insert([1]).await;
    let tries = eventually("the accepted try", async || {
        let tries = deliveries(&control, &["orders/rest", "--id", "1"]).await;
        tries.iter().any(|attempt| attempt["failed"] == false).then_some(tries)
    })
    .await;
    let summary = Vec::from_iter(tries.iter().map(|attempt| json!([attempt["attempt"], attempt["status"]])));
    assert_eq!(summary[..3], [json!([1, 429]), json!([2, 429]), json!([3, 202])]);
    let by_event = deliveries(&control, &["orders/rest", "--id", tries[0]["event_id"].as_str().unwrap()]).await;
    assert_eq!(by_event[..3], tries[..3]);
    assert!(control.cli(&["deliveries", "orders/nowhere"]).await.stderr.contains("no sink `nowhere`"));
}
