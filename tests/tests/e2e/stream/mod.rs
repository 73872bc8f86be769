//! The `kafka` and `nats` sinks, and `order_by`.

mod kafka;
mod kafka_brokers;
mod nats;
mod order_by;

use mongodb::Database;
use opgate_config::{ConfigSource, Plan};
use opgate_tests::{Mongo, Opgate, Output, eventually_eq, output, until};
use serde_json::Value;

/// A route for each of `(name, sinks)`, on the collection of that name.
fn config(mongo: &Mongo, database: &Database, routes: &[(&str, String)]) -> String {
    let route = |(name, sinks): &(&str, String)| {
        format!("- {{name: {name}, match: {{namespace: {}.{name}}}, sinks: [{sinks}]}}\n", database.name())
    };
    format!("sources: {{shop: {{uri: '{}'}}}}\nroutes:\n{}", mongo.uri(), String::from_iter(routes.iter().map(route)))
}

/// Runs a command that needs no server, in the folder of this one's config.
async fn beside(opgate: &Opgate, arguments: &[&str]) -> Output {
    let mut command = opgate_tests::opgate(arguments);
    command.current_dir(opgate.directory());
    output(command).await
}

async fn shows_in_status(opgate: &Opgate, text: &str) {
    until(&format!("`{text}` in status"), async || opgate.cli(&["status", "--json"]).await.stdout.contains(text)).await;
}

/// Waits until there is one dead letter for each of these parts of a cause, and no other.
async fn expect_dead_letters(opgate: &Opgate, causes: &[&str]) {
    eventually_eq("the dead letters", (causes.len(), causes.to_vec()), async || {
        let letters: Vec<Value> = opgate.cli(&["dead-letters", "list", "--json"]).await.success().json_lines();
        let is_listed = |cause: &&str| letters.iter().any(|letter| letter.to_string().contains(cause));
        (letters.len(), causes.iter().copied().filter(is_listed).collect())
    })
    .await;
}

#[test]
fn options_that_cannot_work_are_refused() {
    for (sink, problem) in [
        ("nats: {url: 'nats://h', subject: 'opgate.{op}'}", "Opgate's own"),
        ("nats: {url: 'nats://h', subject: '$KV.opgate-state.x'}", "belong to NATS"),
        ("nats: {url: 'nats://h', subject: 'shop.>'}", "wildcard"),
        ("nats: {url: 'http://h', subject: a}", "not a NATS URL"),
        ("nats: {url: 'nats://h', subject: a, headers: {nats-msg-id: x}}", "itself"),
        ("kafka: {brokers: h, topic: a}", "not a broker's address"),
        ("kafka: {brokers: 'h:1', topic: 'a b.{db}'}", "not a valid topic"),
        ("kafka: {brokers: 'h:1', topic: a, key: '{documnet.a}'}", "unknown placeholder"),
        ("kafka: {brokers: 'h:1', topic: a, value: '{document}', format: debezium}", "together with `format`"),
        ("kafka: {brokers: 'h:1', topic: a, sasl: {username: ann}}", "`password` is missing"),
        ("rest: {url: 'http://h', order_by: customerId}", "no placeholder"),
    ] {
        let text = format!(
            "sources: {{s: {{uri: 'mongodb://h'}}}}\nroutes: [{{name: r, match: {{namespace: a.b}}, sinks: [{sink}]}}]"
        );
        let problems = Plan::check(&ConfigSource::from_text("opgate.yaml", text)).expect_err(sink).to_string();
        assert!(problems.contains(problem), "{sink}: {problems}");
    }
}
