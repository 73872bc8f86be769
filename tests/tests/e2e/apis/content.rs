//! Headers, bodies and `success`, on the `rest` sink.

use bson::doc;
use opgate_tests::Reply;
use serde_json::json;

use super::{Shop, assert_causes, causes, form, pairs};

const ODD: &str = "a\"},{b}&c=${TOKEN} {id} é";

#[tokio::test]
async fn a_documents_values_stay_text_in_headers_and_in_each_format() {
    let shop = Shop::open().await;
    let routes = [
        (
            "json",
            r#"sinks: [rest: {url: '$API/json',
              headers: {Idempotency-Key: '{id}', X-Name: '{document.name}', X-Old: '{"a": {b}} {{id}}', X-Key: '${TOKEN}'},
              body: {id: '{id}', text: 'Hi {document.name}', n: 1, on: true, list: ['{document._id}', '${TOKEN}']}}]"#,
        ),
        (
            "form",
            "steps: [transform: {script: 'e => ({amount: 5, metadata: e.document.metadata, items: [{sku: 1}]})'}],
             sinks: [rest: {url: '$API/form', format: form}]",
        ),
        (
            "text",
            "steps: [transform: {script: 'e => e.document.name'}], sinks: [rest: {url: '$API/text', format: text}]",
        ),
        (
            "batch",
            "sinks: [rest: {url: '$API/batch', batch: {max_events: 50}, headers: {X-Team: '{document.team}'},
              body: {team: '{document.team}', n: '{document._id}'}}]",
        ),
        (
            "target",
            r#"sinks: [rest: {headers: {X-Kept: '{op}', X-Name: fixed}, target: {allow_hosts: 127.0.0.1, script:
              'e => [{url: "$API/target/own", headers: e.document.headers, body: {n: e.key._id}}, {url: "$API/target/usual"}]'}}]"#,
        ),
    ];
    let opgate = shop.opgate(&routes).env("TOKEN", "t\"{op}").start().await;

    shop.insert("json", [doc! {"_id": 1, "name": "a\r\nX-Evil: 1"}, doc! {"_id": 2}, doc! {"_id": 3, "name": ODD}])
        .await;
    shop.insert("form", [doc! {"metadata": {"a][b": 1}}, doc! {"metadata": {"note": ODD}}]).await;
    shop.insert("text", [doc! {"name": 5}, doc! {"name": ODD}]).await;
    shop.insert("batch", (0..30).map(|n| doc! {"_id": n, "team": n % 2})).await;
    let headers = [doc! {"Host": "other.test"}, doc! {"X-Name": "a\nb"}, doc! {"X-Name": "own"}];
    shop.insert("target", (0..).zip(headers).map(|(id, headers)| doc! {"_id": id, "headers": headers})).await;

    let request = shop.accepted("/json", 1).await.remove(0);
    let id = request.header("idempotency-key").unwrap();
    let list = ["3", "t\"{op}"];
    assert_eq!(request.json(), json!({"id": id, "text": format!("Hi {ODD}"), "n": 1, "on": true, "list": list}));
    assert_eq!(request.headers["x-name"].as_bytes(), ODD.as_bytes());
    assert_eq!([request.header("x-old"), request.header("x-key")], [Some(r#"{"a": {b}} {{id}}"#), Some("t\"{op}")]);

    let expected = pairs(&[("amount", "5"), ("metadata[note]", ODD), ("items[0][sku]", "1")]);
    assert_eq!(form(&shop.accepted("/form", 1).await[0]), expected);
    let request = shop.accepted("/text", 1).await.remove(0);
    assert_eq!((request.text(), request.header("content-type")), (ODD, Some("text/plain; charset=utf-8")));

    let items = || shop.requests("/batch").iter().map(|request| request.events().len()).sum::<usize>();
    opgate.until("the batches", async || items() == 30).await;
    for request in shop.requests("/batch") {
        assert!(
            request.json().is_array()
                && request.events().iter().all(|item| item["team"] == request.header("x-team").unwrap())
        );
    }

    let [own, usual] = shop.accepted("/target", 2).await.try_into().unwrap();
    assert_eq!(
        (own.header("x-name"), own.header("x-kept"), own.json()),
        (Some("own"), Some("insert"), json!({"n": 2}))
    );
    assert_eq!((usual.header("x-name"), &usual.json()["op"]), (Some("fixed"), &json!("insert")));

    let expected = [
        "`x-name` has a line break",
        "`x-name` has a line break",
        "no value for `{document.name}`",
        "a bracket",
        "needs a string",
        "the header `host`",
    ];
    assert_causes(&causes(&opgate, 6).await, &expected);
    assert_eq!(["/json", "/form", "/text", "/target"].map(|path| shop.requests(path).len()), [1, 1, 1, 2]);
}

#[tokio::test]
async fn success_judges_the_apis_answers_but_not_its_outages() {
    let shop = Shop::open().await;
    let mut tries = std::collections::HashMap::<String, u32>::new();
    shop.api.reply_with(move |request| {
        let tried = tries.entry(request.path.clone()).and_modify(|count| *count += 1).or_insert(1);
        match (request.path.as_str(), *tried) {
            ("/refused", _) => Reply::ok().body(r#"{"ok": false, "error": "no_channel for hunter2-key"}"#),
            ("/later", 1..3) => Reply::ok().header("X-Busy", "yes").body("busy"),
            ("/down", 1) => Reply::status(503).body("<html>"),
            ("/down", 2) => Reply::status(429).body(r#"{"ok": false}"#),
            ("/exists", _) => Reply::status(409),
            ("/odd", _) => Reply::ok().body(r#"{"ok": 1}"#),
            _ => Reply::ok().body("\u{feff}{\"ok\": true}"),
        }
    });
    let sink = r#"sinks: [rest: {url: '$API/{key._id}', keep_response: true, body: {key: '${KEY}', api_key: hunter2-literal},
      success: 'r => r.status === 409 || (r.headers["x-busy"] && r.body === "busy" ? "retry" : r.body.ok)'}]"#;
    let opgate = shop.opgate(&[("chat", sink)]).env("KEY", "hunter2-key").start().await;

    shop.insert("chat", ["fine", "refused", "later", "down", "exists", "odd"].map(|id| doc! {"_id": id})).await;

    let counts =
        async || ["/fine", "/refused", "/later", "/down", "/exists", "/odd"].map(|path| shop.requests(path).len());
    opgate_tests::eventually_eq("the tries", [1, 1, 3, 3, 1, 1], counts).await;
    assert_causes(&causes(&opgate, 2).await, &["`success` returned false", "`success` returned something else"]);
    let failed = opgate.cli(&["deliveries", "chat", "--failed", "--json"]).await.success().stdout;
    assert!(failed.contains("no_channel for ${KEY}") && !failed.contains("hunter2"), "{failed}");
    let explained =
        opgate.cli(&["explain", &format!("{}.chat", shop.db.name()), "fine", "--json"]).await.success().stdout;
    assert!(explained.contains("api_key") && !explained.contains("hunter2"), "{explained}");
}
