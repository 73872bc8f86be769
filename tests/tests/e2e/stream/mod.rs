//! The `kafka` and `nats` sinks, and `order_by`.

mod kafka;
mod nats;
mod order_by;

use mongodb::Database;
use opgate_tests::{Mongo, Opgate, eventually_eq, until};
use serde_json::Value;

/// A route for each of `(name, sinks)`, on the collection of that name.
fn config(mongo: &Mongo, database: &Database, routes: &[(&str, String)]) -> String {
    let route = |(name, sinks): &(&str, String)| {
        format!("- {{name: {name}, match: {{namespace: {}.{name}}}, sinks: [{sinks}]}}\n", database.name())
    };
    format!("sources: {{shop: {{uri: '{}'}}}}\nroutes:\n{}", mongo.uri(), String::from_iter(routes.iter().map(route)))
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
