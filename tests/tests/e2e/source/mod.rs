//! Reading MongoDB: resuming, documents, access, re-reading, and the two readers side by side.

mod access;
mod backfill;
mod blocked;
mod distance;
mod documents;
mod hosted;
mod identity;
mod readers;
mod relate;
mod restore;
mod resume;
mod shard_moves;
mod shards;
mod silence;
mod slow;
mod uris;
mod workload;

use bson::Document;
use mongodb::{Collection, Database};
use opgate_tests::{Mongo, Opgate, Webhook, eventually};
use serde_json::Value;

const READERS: [&str; 2] = ["read: change_stream", "read: oplog"];

/// A database of its own and a webhook.
struct Shop {
    uri: String,
    db: Database,
    hook: Webhook,
}

impl Shop {
    async fn on(mongo: &Mongo) -> Self {
        Self { uri: mongo.uri().to_owned(), db: mongo.database(), hook: Webhook::start().await }
    }

    fn collection(&self, name: &str) -> Collection<Document> {
        self.db.collection(name)
    }

    async fn insert(&self, collection: &str, document: Document) {
        self.collection(collection).insert_one(document).await.unwrap();
    }

    /// A config with these source options and routes, in which `DB` is the database and `HOOK` a batched sink.
    fn config(&self, source: &str, routes: &str) -> String {
        let sink = format!("rest: {{url: '{}/', batch: {{max_events: 1000}}, concurrency: 1}}", self.hook.url());
        let config = format!("sources: {{shop: {{{source}, uri: 'URI'}}}}\nroutes: [{routes}]").replace("{, ", "{");
        config.replace("DB", self.db.name()).replace("HOOK", &sink).replace("URI", &self.uri)
    }

    /// One route, on the collection `orders`.
    fn orders(&self, source: &str) -> String {
        self.config(source, "{name: orders, match: {namespace: DB.orders}, sinks: [{HOOK}]}")
    }

    /// Waits for an event with this summary, and gives the summaries so far without the repeats that a crash allows.
    async fn until(&self, last: &str) -> Vec<String> {
        eventually(last, async || {
            let summaries: Vec<String> = self.events().iter().map(summary).collect();
            summaries.iter().any(|seen| seen == last).then_some(summaries)
        })
        .await
    }

    fn events(&self) -> Vec<Value> {
        let mut seen = std::collections::HashSet::new();
        self.hook.events().into_iter().filter(|event| seen.insert(event["id"].to_string())).collect()
    }
}

/// `insert 1`, `drop`.
fn summary(event: &Value) -> String {
    let op = event["op"].as_str().unwrap();
    event["key"].get("_id").map_or(op.to_owned(), |id| format!("{op} {id}"))
}

/// What `opgate status` says of the tailer.
async fn tailer(opgate: &Opgate) -> Value {
    let status = opgate.cli(&["status", "--json"]).await;
    serde_json::from_str::<Value>(&status.stdout).map_or(Value::Null, |status| status["sources"][0]["tailer"].clone())
}

/// Waits until the tailer reports a problem that holds `text`, and gives its cause and fix.
async fn problem(opgate: &Opgate, text: &str) -> String {
    eventually(text, async || Some(tailer(opgate).await["problem"].to_string()).filter(|found| found.contains(text)))
        .await
}
