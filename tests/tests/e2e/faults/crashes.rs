//! Two replicas of each stage, as real processes, killed and frozen under continuous writes.

use opgate_tests::ledger::{Ledger, Writer};
use opgate_tests::{Mongo, Nats, Opgate, Webhook, until};

const READERS: [&str; 2] = ["change_stream", "oplog"];

/// One source for each reader, each with a route through the processor and one around it. Every stage then has at
/// least two queues, so both of its replicas own one, and a fault in either hits an owner.
pub fn config(mongo: &Mongo, database: &str, hook: &Webhook, ledger: &Ledger) -> String {
    let (mut sources, mut routes) = (String::new(), String::new());
    for reader in READERS {
        sources += &format!("  {reader}: {{uri: '{}', read: {reader}}}\n", mongo.uri());
        for (kind, steps, batch) in
            [("steps", "[{transform: {script: 'e => e'}}]", ""), ("direct", "[]", ", batch: {max_events: 20}")]
        {
            let (name, url) = (format!("{reader}-{kind}"), hook.url());
            ledger.open(&name);
            routes += &format!(
                "  - {{name: {name}, source: {reader}, match: {{namespace: {database}.orders}}, steps: {steps},
     sinks: [{{rest: {{url: '{url}/{name}'{batch}}}}}]}}\n"
            );
        }
    }
    format!("sources:\n{sources}routes:\n{routes}")
}

/// Lets some more writes pass, so that the next fault meets work in flight.
pub async fn some_writes(ledger: &Ledger) {
    let before = ledger.written();
    until("more writes", async || ledger.written() > before + 20).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_is_lost_invented_or_reordered_when_stages_and_nats_are_killed_or_frozen() {
    let (mongo, nats, hook) = (Mongo::shared().await, Nats::start().await, Webhook::start().await);
    let (database, ledger) = (mongo.database(), Ledger::default());
    ledger.watch(&hook);
    let replicas = [(); 2]
        .map(|()| ["publisher-rest", "processor", "router", "tailer"].map(|stage| Opgate::stage(stage, &nats).spawn()));
    let control = Opgate::control(&config(&mongo, database.name(), &hook, &ledger), &nats).start().await;
    let writer = Writer::start(&ledger, database, 2, 100);
    ledger.flowing("the start").await;

    // Each wait ends only when the other replica has taken over whatever these owned.
    for stages in &replicas {
        for stage in stages {
            some_writes(&ledger).await;
            stage.kill();
        }
        ledger.flowing("kill -9 of one replica of each stage").await;
        for stage in stages {
            stage.restart().await;
        }
    }
    for stages in &replicas {
        for stage in stages {
            some_writes(&ledger).await;
            stage.freeze();
        }
        ledger.flowing("freezing one replica of each stage").await;
        ledger.expect_late_requests();
        stages.iter().for_each(|stage| stage.thaw());
        ledger.flowing("thawing them").await;
    }
    control.kill();
    for _ in 0..2 {
        nats.node(0).kill();
        some_writes(&ledger).await;
        nats.restart(0).await;
        ledger.flowing("kill -9 of NATS").await;
    }

    writer.finish().await;
    ledger.settled().await;
    for stage in replicas.iter().flatten() {
        assert_eq!(stage.status(), None, "a stage ended by itself");
    }
}
