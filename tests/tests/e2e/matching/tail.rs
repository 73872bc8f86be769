//! `opgate tail`.

use std::process::{Command, Stdio};

use bson::{Document, doc, oid::ObjectId};
use opgate_tests::{Mongo, Opgate, Process, eventually, opgate, output};
use serde_json::{Value, json};

async fn listening(command: Command) -> Process {
    let tail = Process::spawn("tail", command);
    tail.wait_for_log("listening").await;
    tail
}

async fn events(tail: &Process, count: usize) -> Vec<Value> {
    tail.until("events", async || tail.stdout().matches('\n').count() >= count).await;
    tail.stdout().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn summary(events: &[Value]) -> Vec<Value> {
    events.iter().map(|event| json!([event["op"], event["key"]["_id"]])).collect()
}

#[tokio::test]
async fn a_tail_selects_follows_and_resumes() {
    let mongo = Mongo::shared().await;
    let db = mongo.database();
    let orders = db.collection::<Document>("orders");
    let (namespace, oid) = (format!("{}.orders", db.name()), ObjectId::new());
    let tail = |more: &[&str]| opgate(&[&["tail", &namespace, "--uri", mongo.uri()], more].concat());
    let by_query = listening(tail(&["--query", r#"{"paid": true}"#, "--follow", "--raw"])).await;
    let by_id = listening(tail(&["--id", "2", "--id", &oid.to_hex()])).await;
    let by_pasted_id = listening(tail(&["--id", &format!("ObjectId('{oid}')")])).await;
    let by_op = listening(tail(&["--ops", "create,update"])).await;

    orders.insert_many([doc! {"_id": 1, "paid": true}, doc! {"_id": 2}]).await.unwrap();
    orders.update_one(doc! {"_id": 1}, doc! {"$set": {"paid": false}}).await.unwrap();
    for id in [2, 1] {
        orders.delete_one(doc! {"_id": id}).await.unwrap();
    }
    orders.insert_one(doc! {"_id": oid}).await.unwrap();

    let followed = events(&by_query, 3).await;
    assert_eq!(summary(&followed), [json!(["insert", 1]), json!(["update", 1]), json!(["delete", 1])]);
    assert_eq!(followed[1]["raw"]["updateDescription"]["updatedFields"], json!({"paid": false}));
    let listed = events(&by_id, 3).await;
    assert_eq!(summary(&listed), [json!(["insert", 2]), json!(["delete", 2]), json!(["insert", oid.to_hex()])]);
    assert!(listed[0].get("raw").is_none());
    assert_eq!(summary(&events(&by_pasted_id, 1).await), [json!(["insert", oid.to_hex()])]);
    assert_eq!(summary(&events(&by_op, 2).await), [json!(["create", null]), json!(["update", 1])]);

    // The two first inserts share a cluster time, and the cursor lies between them.
    let resumed = listening(tail(&["--after", followed[0]["cursor"].as_str().unwrap()])).await;
    let rest = events(&resumed, 5).await;
    assert_eq!((rest.len(), &rest[0]["id"]), (5, &listed[0]["id"]));
}

#[tokio::test]
async fn a_tail_through_control_sees_what_no_route_watches() {
    let mongo = Mongo::shared().await;
    let db = mongo.database();
    let route = format!("{{name: r, match: {{namespace: {}.other}}, sinks: [{{log: {{}}}}]}}", db.name());
    let server = Opgate::run(&format!("sources: {{shop: {{uri: '{}'}}}}\nroutes: [{route}]", mongo.uri())).await;
    let namespace = format!("{}.orders", db.name());
    let query = r#"{"text": {"$exists": true}}"#;
    let orders = db.collection::<Document>("orders");
    orders.insert_one(doc! {"_id": 0}).await.unwrap();
    let tail = listening(server.cli_command(&["tail", &namespace, "--query", query])).await;

    // Over gRPC's usual limit for a message.
    orders.insert_many([doc! {"_id": 1}, doc! {"_id": 2, "text": "x".repeat(5 << 20)}]).await.unwrap();
    let seen = events(&tail, 1).await;
    assert_eq!((summary(&seen), &seen[0]["source"]), (vec![json!(["insert", 2])], &json!("shop")));
    assert!(server.stop().await.success(), "an open tail must not hold up a shutdown");
    assert_eq!(tail.exited().await.code(), Some(1));
}

#[tokio::test]
async fn a_tail_waits_out_an_outage() {
    let mongo = Mongo::private().start().await;
    let db = mongo.database();
    let orders = db.collection::<Document>("orders");
    let impatient = format!("{}&serverSelectionTimeoutMS=2000", mongo.uri());
    let tail = listening(opgate(&["tail", db.name(), "--uri", &impatient])).await;
    orders.insert_one(doc! {"_id": 1}).await.unwrap();
    events(&tail, 1).await;
    mongo.member(0).kill();
    tail.wait_for_log("waiting for MongoDB").await;
    mongo.member(0).restart();
    eventually("a write", async || orders.insert_one(doc! {"_id": 2}).await.ok()).await;
    assert_eq!(summary(&events(&tail, 2).await), [json!(["insert", 1]), json!(["insert", 2])]);
}

#[tokio::test]
async fn a_tail_ends_quietly_when_its_reader_does() {
    let mongo = Mongo::shared().await;
    let mut command = opgate(&["tail", mongo.database().name(), "--uri", mongo.uri()]);
    let mut tail = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(tail.stdout.take());
    eventually("the tail to end", async || tail.try_wait().unwrap()).await;
    let ended = tail.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&ended.stderr).replace("listening\n", "");
    assert_eq!((ended.status.code(), said.as_str()), (Some(0), ""));
}

#[tokio::test]
async fn a_bad_query_or_cursor_is_a_usage_error() {
    let mongo = Mongo::shared().await;
    for (flag, value, says) in [
        ("--query", r#"{"$where": "1"}"#, "`$where`"),
        ("--query", "{a: 1", "expected `}`"),
        ("--after", "x", "cursor"),
        ("--ops", "upsert", "insert, update"),
    ] {
        let refused = output(opgate(&["tail", "shop", "--uri", mongo.uri(), flag, value])).await;
        assert!(refused.code == 2 && refused.stderr.contains(says), "{refused:?}");
    }
}
