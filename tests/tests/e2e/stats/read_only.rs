//! The read-only token, over HTTP and gRPC, on the command line and in the console.

use std::process::Command;

use bson::doc;
use opgate_tests::{Mongo, Opgate, Output, eventually_eq, http, output, programs, until};
use serde_json::{Value, json};

use super::{
    browser::{Browser, ENTER},
    config,
};

const CARD: &str = "4111-1111";
const ALLOWED: [&str; 3] = ["Status", "Statistics", "ListStatistics"];
const ROUTES: &str = "
  - {name: counted, match: {namespace: $DB.orders}, sinks: [stats: {dimensions: {status: status}}]}
  - name: failing
    match: {namespace: $DB.orders}
    steps: [filter: {script: 'doc => { throw new Error(doc.card) }'}]
    sinks: [log]
";

async fn call(opgate: &Opgate, method: &str, path: &str) -> (u16, String) {
    let reply = http().request(method.parse().unwrap(), opgate.url(path)).bearer_auth("look").send().await.unwrap();
    (reply.status().as_u16(), reply.text().await.unwrap())
}

async fn grpcurl(opgate: &Opgate, verb: &[&str]) -> Output {
    let mut command = Command::new(programs::grpcurl());
    command.args(["-plaintext", "-H", "authorization: Bearer look", opgate.address()]).args(verb);
    output(command).await
}

#[tokio::test]
async fn it_sees_status_and_statistics_but_no_document_and_changes_nothing() {
    let mongo = Mongo::shared().await;
    let database = mongo.database();
    let opgate = Opgate::new(&config(&mongo, database.name(), ROUTES));
    let opgate = opgate.env("OPGATE_TOKEN", "s3cret").env("OPGATE_READ_TOKEN", "look");
    let (opgate, browser) = tokio::join!(opgate.start(), Browser::start());
    database.collection("orders").insert_one(doc! {"_id": 1, "status": "paid", "card": CARD}).await.unwrap();
    until("the full status to quote the document", async || opgate.cli(&["status"]).await.stdout.contains(CARD)).await;
    let count = async || {
        let rows: Value = serde_json::from_str(&call(&opgate, "POST", "/statistics/status").await.1).unwrap();
        rows[0]["count"].clone()
    };
    eventually_eq("the count", json!(1), count).await;

    // The server lists its methods, so that one added later is tried too.
    let methods = grpcurl(&opgate, &["list", "opgate.v1.Control"]).await.success().stdout;
    let methods: Vec<_> = methods.lines().filter_map(|line| line.strip_prefix("opgate.v1.Control.")).collect();
    assert!(methods.contains(&"Apply") && methods.contains(&"Tail"), "{methods:?}");
    for method in methods {
        let (code, body) = call(&opgate, "POST", &format!("/api/{method}")).await;
        let grpc = grpcurl(&opgate, &[&format!("opgate.v1.Control/{method}")]).await;
        let expected = if ALLOWED.contains(&method) { (200, true, false) } else { (403, false, true) };
        assert_eq!((code, grpc.code == 0, grpc.stderr.contains("PermissionDenied")), expected, "{method}: {grpc:?}");
        assert!(!format!("{body} {grpc:?}").contains(CARD), "{method}");
    }
    for (method, path, expected) in [
        ("POST", "/statistics", 200),
        ("GET", "/request/view", 200),
        ("GET", "/metrics", 200),
        ("POST", "/request/db", 403),
        ("GET", "/added/later", 403),
    ] {
        let (code, body) = call(&opgate, method, path).await;
        assert!(code == expected && !body.contains(CARD), "{path}: {code} {body}");
    }

    let as_reader = async |arguments: &[&str]| {
        let mut command = opgate.cli_command(arguments);
        command.env_remove("OPGATE_TOKEN");
        output(command).await
    };
    let status = as_reader(&["status"]).await.success().stdout;
    assert!(status.contains("steps failing") && status.contains("read-only") && !status.contains(CARD), "{status}");
    let refused = as_reader(&["pause", "counted"]).await;
    assert!(refused.code == 1 && refused.stderr.contains("read-only token"), "{refused:?}");
    assert_eq!(opgate.cli(&["status", "--json"]).await.json()["routes"][0]["paused"], false);

    browser.open(&opgate.url("/")).await;
    browser.press("[name=token]", &format!("look{ENTER}")).await;
    for (page, content) in [
        ("", "failing"),
        ("route?route=failing", "Route failing"),
        ("dead-letters", "Not for the read-only token"),
        ("statistics", "paid"),
    ] {
        browser.open(&opgate.url(&format!("/#/{page}"))).await;
        browser.wait_for("main", content).await;
        assert_eq!(browser.texts("nav a").await, ["Overview", "Statistics"]);
        assert!(browser.texts(".pipeline button, [role=alert]").await.is_empty(), "{page}");
        assert!(!browser.texts("main").await.concat().contains(CARD), "{page}");
    }
    browser.press("[name=unlock]", ENTER).await;
    browser.press("[name=token]", &format!("s3cret{ENTER}")).await;
    browser.wait_for("nav", "Dead letters").await;
}
