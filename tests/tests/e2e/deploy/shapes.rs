//! Each shape of the chart, run as real processes and upgraded.

use std::collections::BTreeSet;

use bson::doc;
use opgate_tests::{Authority, Chart, Mongo, STAGES, Webhook, eventually_eq, opgate, output, until};
use serde_json::json;

use super::{cluster::Cluster, items, name, pod::Pod};

const SINGLE: &str = "
sources: {shop: {uri: '${MONGO_URI}'}}
routes:
  - name: orders
    match: {namespace: '${DATABASE}.orders'}
    steps: [{map: {file: scripts/order.js}}]
    sinks: [{rest: {url: '${WEBHOOK_URL}', tls: {ca_file: /etc/opgate-secrets/authority/ca.crt}}}]
";

const STAGED: &str = "
sources: {shop: {uri: '${MONGO_URI}'}}
bus: {replicas: 3}
routes:
  - name: orders
    match: {namespace: '${DATABASE}.orders'}
    steps: [{map: {script: 'order => order'}}]
    sinks: [{rest: {url: '${WEBHOOK_URL}'}}]
";
const AUDIT: &str =
    "  - {name: audit, match: {namespace: '${DATABASE}.orders'}, sinks: [{rest: {url: '${AUDIT_URL}'}}]}";

fn ids(hook: &Webhook) -> BTreeSet<i64> {
    hook.events().iter().map(|event| event["key"]["_id"].as_i64().unwrap()).collect()
}

#[tokio::test]
async fn one_pod_keeps_its_position_through_an_upgrade_and_a_bad_config_stops_at_the_hook() {
    let (mongo, authority) = (Mongo::shared().await, Authority::generate());
    let (database, hook) = (mongo.database(), Webhook::with_tls(&authority, false).await);
    let read = |name| std::fs::read_to_string(authority.file(name)).unwrap();
    let mut cluster = Cluster::with_secrets(json!({
        "shop": {"OPGATE_TOKEN": "secret", "MONGO_URI": mongo.uri()},
        "receiver": {"url": hook.url()},
        "authority": {"ca.crt": read("ca.crt")},
        "shop-tls": {"tls.crt": read("server.crt"), "tls.key": read("server.key")},
    }));
    let chart = |script: &str| {
        let url = json!({"valueFrom": {"secretKeyRef": {"name": "receiver", "key": "url"}}});
        Chart::shape("single").with(json!({
            "config": SINGLE,
            "scripts": {"scripts/order.js": script},
            "env": {"DATABASE": database.name(), "WEBHOOK_URL": url},
            "secretMounts": ["authority"],
            "tls": {"secret": "shop-tls"},
        }))
    };
    cluster.upgrade(&chart("order => ({...order, version: 1})")).await.success();
    let pod = cluster.start("shop-opgate-run");
    pod.ready().await;
    database.collection("orders").insert_one(doc! {"_id": 1}).await.unwrap();
    assert_eq!(hook.wait_events(1).await[0]["document"], json!({"_id": 1, "version": 1}));

    let refusal = cluster.upgrade(&chart("order => {")).await;
    assert!(refusal.code == 2 && refusal.stderr.contains("order.js"), "{refusal:?}");

    cluster.upgrade(&chart("order => ({...order, version: 2})")).await.success();
    pod.delete().await;
    database.collection("orders").insert_one(doc! {"_id": 2}).await.unwrap();
    let pod = cluster.start("shop-opgate-run");
    pod.ready().await;
    eventually_eq("the write that no pod saw", BTreeSet::from([1, 2]), async || ids(&hook)).await;
    assert!(hook.events().iter().any(|event| event["document"] == json!({"_id": 2, "version": 2})));
    pod.delete().await;
}

#[tokio::test]
async fn separate_stages_miss_nothing_while_every_pod_is_replaced_for_a_new_route() {
    let (mongo, hook, audit) = (Mongo::shared().await, Webhook::start().await, Webhook::start().await);
    let database = mongo.database();
    let mut cluster = Cluster::with_secrets(json!({
        // NATS would read this password as a number, if the chart did not quote it.
        "shop": {"OPGATE_TOKEN": "secret", "NATS_PASSWORD": "12e4", "MONGO_URI": mongo.uri()},
    }));
    let chart = Chart::shape("stages")
        .with(json!({"config": STAGED, "env": {"DATABASE": database.name(), "WEBHOOK_URL": hook.url()}}));
    cluster.upgrade(&chart).await.success();
    let mut nodes = Vec::from([0, 1, 2].map(|ordinal| cluster.start_member("shop-opgate-nats", ordinal)));
    let services = ["control", "control"].iter().chain(&STAGES);
    let mut pods: Vec<_> = services.map(|service| cluster.start(&format!("shop-opgate-{service}"))).collect();
    let monitored = nodes.iter().map(|node| (&node.process, format!("http://127.0.0.1:{}", node.ports["monitor"])));
    opgate_tests::Nats::restart_until_all_have_joined(&Vec::from_iter(monitored)).await;
    for pod in nodes.iter().chain(&pods) {
        pod.ready().await;
    }
    healthy(&cluster, &pods, 1).await;

    let config = format!("{STAGED}{AUDIT}");
    cluster.upgrade(&chart.with(json!({"config": config, "env": {"AUDIT_URL": audit.url()}}))).await.success();
    let mut written = BTreeSet::new();
    let mut write = async || {
        let id = written.len() as i64;
        database.collection("orders").insert_one(doc! {"_id": id}).await.unwrap();
        written.insert(id);
        id
    };
    // Control goes first, so the new route exists before its publisher has the new variable.
    for pod in &mut pods {
        let successor = cluster.start(name(&pod.workload));
        write().await;
        successor.ready().await;
        std::mem::replace(pod, successor).delete().await;
        write().await;
    }
    healthy(&cluster, &pods, 2).await;

    nodes.pop().unwrap().process.stop().await;
    let last = write().await;
    nodes.push(cluster.start_member("shop-opgate-nats", 2));
    nodes[2].ready().await;
    eventually_eq("every write", written, async || ids(&hook)).await;
    until("the last write at the new route", async || ids(&audit).contains(&last)).await;
    // Requests for different documents run side by side, so an earlier write may arrive after the last.
    eventually_eq("the writes that the new route lacks", Vec::<i64>::new(), async || {
        let audited = ids(&audit);
        Vec::from_iter((*audited.first().unwrap()..=last).filter(|id| !audited.contains(id)))
    })
    .await;
}

/// Waits until `opgate status --check` passes at each control behind the Service, with this many routes in force.
async fn healthy(cluster: &Cluster, pods: &[Pod], routes: usize) {
    let servers = cluster.endpoints("shop-opgate", pods);
    assert_eq!(servers.len(), 2);
    for server in servers {
        until("a healthy status", async || {
            let mut status = opgate(&["status", "--check", "--json", "--server", &server]);
            status.env("OPGATE_TOKEN", "secret");
            let status = output(status).await;
            status.code == 0 && status.json()["ready"] == true && items(&status.json()["routes"]).len() == routes
        })
        .await;
    }
}
