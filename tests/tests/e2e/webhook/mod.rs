//! The `rest` and `log` sinks.

mod connections;
mod delivery;
mod failures;
mod isolation;
mod requests;
mod targets;

use bson::Document;
use mongodb::{Collection, Database};
use opgate_tests::{Mongo, Opgate, Webhook, eventually};
use serde_json::Value;

/// A database of its own, and an endpoint.
struct Shop {
    mongo: Mongo,
    db: Database,
    hook: Webhook,
}

impl Shop {
    async fn open() -> Self {
        let mongo = Mongo::shared().await;
        Self { db: mongo.database(), mongo, hook: Webhook::start().await }
    }

    /// One route over the database for each item, which holds its steps and sinks. `${HOOK}` is the endpoint.
    fn config(&self, routes: &[&str]) -> String {
        let route = |(n, keys)| format!("  - {{name: r{n}, match: {{namespace: {}}}, {keys}}}\n", self.db.name());
        let routes: String = routes.iter().enumerate().map(route).collect();
        format!("sources: {{shop: {{uri: '${{MONGO_URI}}'}}}}\nroutes:\n{routes}")
    }

    fn opgate(&self, routes: &[&str]) -> Opgate {
        Opgate::new(&self.config(routes)).env("MONGO_URI", self.mongo.uri()).env("HOOK", &self.hook.url())
    }

    /// One route with one `rest` sink, started.
    async fn run(&self, options: &str) -> Opgate {
        self.opgate(&[&format!("sinks: [rest: {{{options}}}]")]).start().await
    }

    fn orders(&self) -> Collection<Document> {
        self.db.collection("orders")
    }

    async fn insert(&self, documents: impl IntoIterator<Item = Document>) {
        self.orders().insert_many(documents).await.unwrap();
    }
}

/// Waits for at least `count`, and gives them all.
async fn dead_letters(opgate: &Opgate, count: usize) -> Vec<Value> {
    let list = async || opgate.cli(&["dead-letters", "list", "--json"]).await.success().json_lines();
    eventually("the dead letters", async || Some(list().await).filter(|letters| letters.len() >= count)).await
}

/// The activity of the first route's first sink.
async fn sink_status(opgate: &Opgate) -> Value {
    opgate.cli(&["status", "--json"]).await.json()["routes"][0]["sinks"][0]["publisher"].take()
}

/// The distinct `_id`s, sorted.
fn ids(events: &[Value]) -> Vec<i64> {
    let ids: std::collections::BTreeSet<_> = events.iter().filter_map(|event| event["key"]["_id"].as_i64()).collect();
    ids.into_iter().collect()
}
