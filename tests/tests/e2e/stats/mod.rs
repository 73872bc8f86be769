//! The `stats` sink, its queries, and the console.

mod browser;
mod console;
mod exact;
mod history;
mod operating;
mod queries;
mod read_only;
mod sums;

use opgate_tests::{Mongo, Opgate, http};
use serde_json::Value;

/// `$DB` in `routes` stands for the database.
fn config(mongo: &Mongo, database: &str, routes: &str) -> String {
    let routes = routes.replace("$DB", database);
    format!("sources: {{shop: {{uri: '{}'}}}}\nstate: {{database: {database}_state}}\nroutes:{routes}", mongo.uri())
}

/// The status and the JSON of the answer.
async fn post(opgate: &Opgate, path: &str, body: impl ToString) -> (u16, Value) {
    let reply = http().post(opgate.url(path)).body(body.to_string()).send().await.unwrap();
    (reply.status().as_u16(), reply.json().await.unwrap())
}
