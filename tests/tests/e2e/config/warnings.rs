//! Queries as people paste them, in each command that takes one.

use bson::{DateTime, Document, doc, oid::ObjectId};
use opgate_tests::{Mongo, Opgate, Process, Webhook, http, opgate};
use serde_json::{Value, json};

use super::opgate_on;

const HEX: &str = "66f1c0ffee0000000000002a";

/// Each validates and matches nothing. With it are the part to replace, and what its warning must offer in its place.
const PASTED: [(&str, &str, &str); 6] = [
    (r#"{createdAt: {$gte: "2026-03-01"}}"#, r#""2026-03-01""#, r#"{$date: "2026-03-01T00:00:00Z"}"#),
    (r#"{userId: "HEX"}"#, r#""HEX""#, r#"{$oid: "HEX"}"#),
    (r#"{userId: ObjectId("HEX")}"#, r#"ObjectId("HEX")"#, r#"{$oid: "HEX"}"#),
    (r#"{createdAt: {$gt: ISODate("2026-03-01")}}"#, r#"ISODate("2026-03-01")"#, r#"{$date: "2026-03-01T00:00:00Z"}"#),
    ("{name: /^a/}", "/^a/", r#"{$regex: "^a"}"#),
    ("{fullDocument.status: paid}", "fullDocument.status", "status"),
];

fn order() -> Document {
    let (user, time) =
        (ObjectId::parse_str(HEX).unwrap(), DateTime::parse_rfc3339_str("2026-04-01T00:00:00Z").unwrap());
    doc! {"_id": 1, "createdAt": time, "userId": user, "name": "ada", "status": "paid", "total": 5, "ref": HEX}
}

/// A route for each query, which posts inserts to `/` and its number.
fn config(uri: &str, namespace: &str, url: &str, queries: &[String]) -> String {
    let route = |(n, query)| {
        let conditions = format!("{{namespace: {namespace}, ops: insert, query: {query}}}");
        format!("- {{name: r{n}, match: {conditions}, sinks: [rest: {{url: '{url}/{n}'}}]}}\n")
    };
    let routes: String = queries.iter().enumerate().map(route).collect();
    format!("sources: {{shop: {{uri: '{uri}'}}}}\nroutes:\n{routes}").replace("HEX", HEX)
}

fn warnings(stderr: &str) -> Vec<&str> {
    stderr.lines().filter(|line| line.starts_with("warning:")).collect()
}

#[track_caller]
fn assert_warned(stderr: &str) {
    let lines = warnings(stderr);
    assert_eq!(lines.len(), PASTED.len(), "{stderr}");
    for (line, (.., spelling)) in lines.iter().zip(PASTED) {
        assert!(line.contains(&format!("write `{}`", spelling.replace("HEX", HEX))), "{line}");
    }
}

#[tokio::test]
async fn every_command_warns_of_a_pasted_query_and_the_spelling_that_it_gives_matches() {
    let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
    let db = mongo.database();
    let config = |queries: &[String]| config(mongo.uri(), &format!("{}.orders", db.name()), &hook.url(), queries);
    let pasted = config(&PASTED.map(|(query, ..)| query.to_owned()));
    for (arguments, code) in [(&["validate"][..], 0), (&["validate", "--strict"], 1), (&["test"], 0)] {
        let output = opgate_on("opgate.yaml", &pasted, arguments).await;
        assert_warned(&output.stderr);
        assert_eq!(output.code, code, "{output:?}");
    }
    let logged = opgate_on("opgate.yaml", &pasted, &["test", "--log-format", "json"]).await.stderr;
    let records = logged.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    assert_warned(&records.map(|record| format!("{}\n", record["message"].as_str().unwrap())).collect::<String>());
    assert!(warnings(&logged).is_empty());

    let running = Opgate::run(&pasted).await;
    assert_warned(&running.stderr());
    let applied = running.cli(&["apply", "--json"]).await.success();
    assert_warned(&applied.stderr);
    assert_eq!(applied.json()["warnings"].as_array().unwrap().len(), PASTED.len());

    let mut queries = PASTED.map(|(query, wrong, right)| query.replace(wrong, right)).to_vec();
    queries.push(r#"'db.orders.find({userId: ObjectId("HEX"), name: /^A/i, total:{$gt:1}})'"#.to_owned());
    running.write("opgate.yaml", &config(&queries));
    assert_eq!(running.cli(&["apply"]).await.success().stderr, "");
    db.collection("orders").insert_one(order()).await.unwrap();
    let mut paths: Vec<_> = hook.wait_accepted(queries.len()).await.into_iter().map(|request| request.path).collect();
    paths.sort();
    assert_eq!(paths, ["/0", "/1", "/2", "/3", "/4", "/5", "/6"]);
}

#[tokio::test]
async fn a_tail_understands_mongosh_and_warns_of_the_rest() {
    let mongo = Mongo::shared().await;
    let db = mongo.database();
    let namespace = format!("{}.orders", db.name());
    let running = Opgate::run(&config(mongo.uri(), &namespace, "http://127.0.0.1:1", &["{none: 1}".to_owned()])).await;
    let query = format!("{{$or: [{{userId: ObjectId('{HEX}'), name: /^a/}}, {{'fullDocument.status': 'paid'}}]}}");
    let arguments = ["tail", &namespace, "--query", &query];
    let direct = opgate(&[&arguments[..], &["--uri", mongo.uri()]].concat());
    let tails = [direct, running.cli_command(&arguments)].map(|command| Process::spawn("tail", command));
    for tail in &tails {
        tail.wait_for_log("listening").await;
        assert!(matches!(warnings(&tail.stderr())[..], [only] if only.contains("write `status`")), "{}", tail.stderr());
    }

    // The console gets the warning in the stream's first reply.
    let request = http().post(running.url("/api/Tail")).json(&json!({"namespace": namespace, "query": query}));
    let opened: Value = serde_json::from_slice(&request.send().await.unwrap().chunk().await.unwrap().unwrap()).unwrap();
    assert_eq!(opened["warnings"].as_array().unwrap().len(), 1);

    db.collection("orders").insert_many([doc! {"_id": 0, "name": "ada"}, order()]).await.unwrap();

    for tail in &tails {
        tail.until("an event", async || tail.stdout().ends_with('\n')).await;
        assert_eq!(serde_json::from_str::<Value>(&tail.stdout()).unwrap()["key"], json!({"_id": 1}));
    }
}

#[tokio::test]
async fn connect_compares_namespaces_fields_and_types_with_what_exists() {
    let mongo = Mongo::shared().await;
    let db = mongo.database();
    db.collection("orders").insert_one(order()).await.unwrap();
    db.create_collection("empty").await.unwrap();
    for (collection, query, expected) in [
        ("ordres", "{}", format!("does not exist; did you mean `{}.orders`?", db.name())),
        ("orders", "{staus: x}", "no sampled document has `staus` (1 sampled); did you mean `status`?".to_owned()),
        ("ord*", "{total: '5'}", "`total` has the type int in the sampled documents".to_owned()),
        // The sample shows that `ref` does hold strings.
        ("orders", "{ref: '66f1c0ffee0000000000002b', total: 5.5}", String::new()),
        ("empty", "{anything: 1}", String::new()),
    ] {
        let conditions = format!("{{namespace: '{}.{collection}', ops: insert, query: {query}}}", db.name());
        let routes = format!("routes: [{{name: r, match: {conditions}, sinks: [log]}}]");
        let config = format!("sources: {{shop: {{uri: '{}'}}}}\n{routes}", mongo.uri());

        let output = opgate_on("opgate.yaml", &config, &["validate", "--connect"]).await.success();

        let lines = warnings(&output.stderr);
        assert!(lines.len() == usize::from(!expected.is_empty()) && lines.concat().contains(&expected), "{output:?}");
        assert!(!["ada", "paid", HEX].iter().any(|content| output.stderr.contains(content)), "{output:?}");
        let strict = opgate_on("opgate.yaml", &config, &["validate", "--connect", "--strict"]).await;
        assert_eq!(strict.code, i32::from(!expected.is_empty()), "{strict:?}");
    }
}

#[tokio::test]
async fn connect_finds_a_misspelt_field_of_a_timer_a_sum_or_order_by() {
    let mongo = Mongo::shared().await;
    let db = mongo.database();
    db.collection("orders").insert_one(order()).await.unwrap();
    let (uri, name) = (mongo.uri(), db.name());
    let config = format!(
        "sources: {{shop: {{uri: '{uri}'}}}}
routes:
  - {{name: a, match: {{namespace: {name}.orders}}, steps: [timer: {{at: creatdAt}}], sinks: [log]}}
  - {{name: b, match: {{namespace: {name}.orders}}, sinks: [stats: {{sum: {{x: totl}}, dimensions: {{y: status}}}}]}}
  - name: c
    match: {{namespace: {name}.orders}}
    sinks: [rest: {{url: 'URL', order_by: '{{document.usrId}}'}}]"
    );
    let hook = Webhook::start().await;
    let output = opgate_on("opgate.yaml", &config.replace("URL", &hook.url()), &["validate", "--connect"]).await;
    for field in ["createdAt", "total", "userId"] {
        assert!(output.stderr.contains(&format!("did you mean `{field}`?")), "{output:?}");
    }
    assert_eq!(output.stderr.matches("no sampled document").count(), 3, "{output:?}");
}
