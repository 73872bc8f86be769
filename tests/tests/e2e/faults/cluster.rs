//! A NATS cluster whose nodes come and go.

use opgate_tests::ledger::{Ledger, Writer};
use opgate_tests::{Mongo, Nats, Opgate, Webhook, programs, until};

#[tokio::test]
async fn queues_flow_after_a_node_returns_with_consumers_that_were_deleted_while_it_was_down() {
    let (mongo, nats, hook) = (Mongo::shared().await, Nats::installed_cluster().await, Webhook::start().await);
    let (database, ledger) = (mongo.database(), Ledger::default());
    ledger.open("orders");
    ledger.watch(&hook);
    let config = format!(
        "sources: {{shop: {{uri: '{}'}}}}
bus: {{replicas: 3, max_queue_size: 64MiB}}
routes: [{{name: orders, match: {{namespace: {}.orders}}, steps: [{{transform: {{script: 'e => e'}}}}],
  sinks: [{{rest: {{url: '{}/orders', batch: {{max_events: 100}}}}}}]}}]",
        mongo.uri(),
        database.name(),
        hook.url()
    );
    let opgate = Opgate::new(&config).nats(&nats).start().await;
    let writer = Writer::start(&ledger, database, 3, 20);
    ledger.flowing("the start").await;
    let replace_consumers = async |when| {
        opgate.stop().await;
        opgate.restart().await;
        ledger.flowing(when).await;
    };

    nats.node(2).kill();
    replace_consumers("a restart while a node is down").await;
    nats.restart(2).await;
    replace_consumers("a restart once it is back").await;

    writer.finish().await;
    ledger.settled().await;
}

/// A restarted node of NATS 2.9 repeats a purge of some keys as a purge of all.
#[tokio::test]
async fn restarted_nodes_keep_the_config_after_other_keys_were_removed() {
    let (mongo, nats, hook) = (Mongo::shared().await, Nats::installed_cluster().await, Webhook::start().await);
    let (database, ledger) = (mongo.database(), Ledger::default());
    ledger.open("orders");
    ledger.watch(&hook);
    let config = |more: &str| {
        format!(
            "sources: {{shop: {{uri: '{}'}}}}
bus: {{replicas: 3, max_queue_size: 64MiB}}
routes:
  - {{name: orders, match: {{namespace: {}.orders}}, sinks: [{{rest: {{url: '{}/orders'}}}}]}}
{more}",
            mongo.uri(),
            database.name(),
            hook.url()
        )
    };
    let spare = format!("  - {{name: spare, match: {{namespace: {}.spare}}, sinks: [{{log: {{}}}}]}}", database.name());
    let without_spare = config("");
    let opgate = Opgate::new(&config(&spare)).nats(&nats).start().await;
    let writer = Writer::start(&ledger, database, 3, 20);
    ledger.flowing("the start").await;

    opgate.write("opgate.yaml", &without_spare);
    opgate.cli(&["apply"]).await.success();
    let streams = async || nats.monitor(0, "/jsz?streams=true").await.map(|page| page.to_string());
    let is_removed = async || streams().await.is_some_and(|streams| !streams.contains("~spare"));
    until("the removed route's queue to go", is_removed).await;

    for node in 0..3 {
        nats.restart(node).await;
        nats.current(node).await;
    }
    ledger.flowing("the restarts").await;
    writer.finish().await;
    ledger.settled().await;
    let status = opgate.cli(&["status", "--json"]).await.success().json();
    assert_eq!(status["revision"], 2);
    let is_old = programs::on_path("nats-server") != Some(programs::cluster_nats());
    assert_eq!(status["warnings"].to_string().contains("upgrade every node to NATS 2.10.27"), is_old, "{status}");
}
