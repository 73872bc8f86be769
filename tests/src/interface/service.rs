//! What only a running deployment shows: its events, HTTP routes, gRPC API and metrics.

use bson::{Document, doc};
use mongodb::Database;
use serde_json::Value;

use super::{grpc, json};
use crate::{Mongo, Nats, Opgate, Webhook, eventually, http, until};

const CONFIG: &str = "
sources: {shop: {uri: '${MONGO_URI}', before: true}}
state: {database: $DB_state}
routes:
  - name: orders
    match: {namespace: $DB.orders, ops: [insert, update, replace, delete, rename]}
    sinks: [{rest: {url: '${WEBHOOK_URL}'}}, {stats: {dimensions: {status: status}}}]
  - name: busy
    match: {namespace: $DB.busy}
    steps: [{filter: {script: 'doc => { const end = Date.now() + 2; while (Date.now() < end); return false }'}}]
    sinks: [log]
";

/// A server cannot list its HTTP routes, so a new one must be added here. Those under `/api` follow from gRPC.
const EVERY_SERVICE: [&str; 3] = ["GET /healthz", "GET /readyz", "GET /metrics"];
const CONTROL: [&str; 5] =
    ["GET /", "POST /statistics", "POST /statistics/status", "GET /request/view", "POST /request/db"];

pub async fn describe(mongo: &Mongo) -> Vec<String> {
    let (database, nats, hook) = (mongo.database(), Nats::start().await, Webhook::start().await);
    database.run_command(doc! {"create": "orders", "changeStreamPreAndPostImages": {"enabled": true}}).await.unwrap();
    let configure = |service: Opgate| {
        service.env("MONGO_URI", mongo.uri()).env("WEBHOOK_URL", &hook.url()).env("OPGATE_THREADS", "1")
    };
    let control = configure(Opgate::new(&CONFIG.replace("$DB", database.name())).nats(&nats)).start().await;
    let stage = configure(Opgate::stage("processor", &nats)).start().await;

    let mut lines = events(&database, &hook).await;
    lines.extend(status(&control).await);
    let counts = async || Some(call(&control, "POST /statistics", "").await.1).filter(|rows| rows[0].is_object());
    lines.extend(json::shape("statistics", &eventually("a count", counts).await));

    let api = grpc::describe(&control).await;
    for method in grpc::control_methods(&api) {
        // The body is refused, so nothing is done.
        let route = format!("POST /api/{method}");
        lines.push(format!("http control {route}, with bad JSON: {}", call(&control, &route, "{").await.0));
    }
    lines.extend(api);
    for route in EVERY_SERVICE {
        lines.push(format!("http stage {route}: {}", call(&stage, route, "").await.0));
    }
    for route in EVERY_SERVICE.into_iter().chain(CONTROL) {
        let body = if route == "POST /request/db" { format!("{}.orders", database.name()) } else { String::new() };
        lines.push(format!("http control {route}: {}", call(&control, route, &body).await.0));
    }
    lines.extend(metrics(&database, [&control, &stage]).await);
    lines
}

/// The fields of each kind of event, and the headers that it comes with.
async fn events(database: &Database, hook: &Webhook) -> Vec<String> {
    let (orders, key) = (database.collection::<Document>("orders"), doc! {"_id": 1});
    orders.insert_one(doc! {"_id": 1, "status": "open", "note": "", "lines": vec!["a long line"; 50]}).await.unwrap();
    let shorten = doc! {"$set": {"status": "paid", "lines": {"$slice": ["$lines", 49]}}};
    orders.update_one(key.clone(), vec![shorten, doc! {"$unset": "note"}]).await.unwrap();
    // A look-up must still find the document.
    hook.wait_events(2).await;
    orders.replace_one(key.clone(), doc! {"status": "sent"}).await.unwrap();
    orders.delete_one(key).await.unwrap();
    let rename = doc! {"renameCollection": orders.namespace().to_string(), "to": format!("{}.old", database.name())};
    database.client().database("admin").run_command(rename).await.unwrap();

    let mut lines = Vec::new();
    for request in hook.wait_accepted(5).await {
        let event = request.json();
        lines.extend(json::shape(&format!("event {}", event["op"].as_str().expect("an op")), &event));
        lines.extend(request.headers.keys().map(|name| format!("webhook header {name}")));
    }
    lines
}

async fn status(control: &Opgate) -> Vec<String> {
    let settled = async || {
        let status = control.cli(&["status", "--json"]).await.success().json();
        let is_measured = !status["sources"][0]["tailer"]["oplog_seconds_left"].is_null();
        (status["healthy"] == true && is_measured).then_some(status)
    };
    let mut lines = json::shape("status", &eventually("a healthy status with the oplog's time", settled).await);
    // Whether there has been an error differs from run to run.
    lines.retain(|line| !line.contains(".last_error") || line.ends_with(".last_error: present"));
    lines
}

/// The type of each metric, and the values of its labels.
async fn metrics(database: &Database, services: [&Opgate; 2]) -> Vec<String> {
    let pages = async || {
        let mut pages = String::new();
        for service in services {
            pages += &service.get("/metrics").await.expect("metrics").1;
        }
        pages
    };
    until("the metric `opgate_queue_bytes`", async || pages().await.contains("opgate_queue_bytes{")).await;
    // This one appears once a replica has helped a saturated owner.
    until("the metric `opgate_helped_events_total`", async || {
        database.collection("busy").insert_many(vec![doc! {}; 50]).await.unwrap();
        pages().await.contains("opgate_helped_events_total{")
    })
    .await;

    let mut lines = Vec::new();
    for line in pages().await.lines() {
        if let Some((name, kind)) = line.strip_prefix("# TYPE ").and_then(|rest| rest.split_once(' ')) {
            lines.push(format!("metric {name}: {kind}"));
        } else if let Some((name, rest)) = line.split_once('{').filter(|_| !line.starts_with('#')) {
            let labels = rest.split('}').next().unwrap_or_default().split(',').filter(|label| !label.is_empty());
            lines.extend(labels.map(|label| format!("metric {name}: label {label}")));
        }
    }
    lines
}

/// The answer's status and media type, and its JSON if it has any. An unknown route is answered by the gRPC server.
async fn call(service: &Opgate, route: &str, body: &str) -> (String, Value) {
    let (method, path) = route.split_once(' ').expect("a method and a path");
    let reply = http().request(method.parse().unwrap(), service.url(path)).body(body.to_owned()).send().await.unwrap();
    let media_type = reply.headers().get("content-type").and_then(|value| value.to_str().ok()?.split(';').next());
    let answer = format!("{} {}", reply.status().as_u16(), media_type.unwrap_or("with no type"));
    (answer, reply.json().await.unwrap_or_default())
}
