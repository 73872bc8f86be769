//! `when`, where a membership depends on something that the route is not sent.

use bson::{Document, doc};
use opgate_tests::{Mongo, Opgate, Webhook, eventually_eq, until};
use serde_json::json;

#[tokio::test]
async fn a_route_s_own_write_ends_a_membership() {
    let mongo = Mongo::shared().await;
    let (database, state) = (mongo.database(), mongo.database());
    let (uri, db) = (mongo.uri(), database.name());
    let route = |name: &str, condition: &str| {
        format!(
            "
  - name: {name}
    match: {{namespace: {db}.{name}, {condition}, when: enter}}
    sinks:
      - mongo:
          uri: '{uri}'
          collection: {db}.{name}
          mode: update
          script: 'e => ({{filter: e.key, update: {{$set: {{status: \"done\"}}, $inc: {{runs: 1}}}}}})'"
        )
    };
    let slow =
        "script: 'e => { const t = Date.now(); while (Date.now() - t < 50); return e.document.status == \"new\" }'";
    let routes = route("quick", "query: {status: new}") + &route("deferred", slow);
    let head = format!("sources: {{shop: {{uri: '{uri}'}}}}\nstate: {{database: {}}}", state.name());
    for name in ["quick", "deferred"] {
        database.run_command(doc! {"create": name, "changeStreamPreAndPostImages": {"enabled": true}}).await.unwrap();
    }
    let _opgate = Opgate::run(&format!("{head}\nroutes:{routes}")).await;

    for (name, runs) in [("quick", 1), ("quick", 2), ("deferred", 1), ("deferred", 2)] {
        let jobs = database.collection::<Document>(name);
        jobs.update_one(doc! {"_id": 1}, doc! {"$set": {"status": "new"}}).upsert(true).await.unwrap();
        let done = async || jobs.count_documents(doc! {"status": "done", "runs": runs}).await.unwrap() == 1;
        until(&format!("run {runs} of {name}"), done).await;
    }
}

#[tokio::test]
async fn a_start_before_the_oldest_snapshot_is_reported_and_the_members_are_still_found() {
    let (mongo, hook) = tokio::join!(Mongo::private().arg("--syncdelay=1").start(), Webhook::start());
    let keep_snapshots =
        async |seconds: i32| mongo.admin(doc! {"setParameter": 1, "minSnapshotHistoryWindowInSeconds": seconds}).await;
    let database = mongo.database();
    let orders = database.collection("orders");
    orders.insert_many([1, 2].map(|id| doc! {"_id": id, "paid": true})).await.unwrap();
    let config = format!(
        "sources: {{shop: {{uri: '{}', start: '{}'}}}}
routes: [{{name: r, match: {{namespace: {}, query: {{paid: true}}, when: [enter, leave]}}, sinks: [rest: {{url: '{}'}}]}}]",
        mongo.uri(),
        jiff::Timestamp::now() + jiff::SignedDuration::from_millis(1),
        orders.namespace(),
        hook.url()
    );
    tokio::time::sleep(std::time::Duration::from_millis(2)).await;
    let deleted =
        database.run_command(doc! {"delete": "orders", "deletes": [{"q": {"_id": 1}, "limit": 1}]}).await.unwrap();
    let then = doc! {"level": "snapshot", "atClusterTime": deleted.get_timestamp("operationTime").unwrap()};
    keep_snapshots(0).await;
    until("the snapshot to be gone", async || {
        database.collection("others").insert_one(doc! {}).await.unwrap();
        database.run_command(doc! {"find": "orders", "readConcern": &then}).await.is_err()
    })
    .await;
    keep_snapshots(300).await;

    let opgate = Opgate::run(&config).await;
    let has_gap = async || opgate.cli(&["status", "--json"]).await.stdout.contains("was finding its members");
    opgate.until("the gap", has_gap).await;
    opgate.wait_for_log("scan finished").await;
    orders.delete_one(doc! {"_id": 2}).await.unwrap();

    let posted = async || {
        json!(Vec::from_iter(
            hook.events().iter().map(|event| [event["transition"].clone(), event["key"]["_id"].clone()])
        ))
    };
    eventually_eq("the leave", json!([["leave", 2]]), posted).await;
}
