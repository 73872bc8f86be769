//! The steps of a route, in a running Opgate.

mod call_once;
mod fields;
mod holding;
mod joins;
mod plugin;
mod refreshes;
mod scripts;
mod slow_match;
mod values;
mod workers;

use bson::Document;
use mongodb::{Collection, Database};
use opgate_tests::{Mongo, Opgate, Search, Webhook, eventually};
use serde_json::Value;

/// A database, an index and an endpoint of one test's own.
struct Shop {
    mongo: Mongo,
    database: Database,
    hook: Webhook,
}

impl Shop {
    async fn open() -> Self {
        let mongo = Mongo::shared().await;
        Self { database: mongo.database(), mongo, hook: Webhook::start().await }
    }

    /// `source` is more options of the source. In `routes`, `$DB`, `$HOOK` and `$INDEX` stand for this shop's.
    fn config(&self, source: &str, routes: &str) -> String {
        let name = self.database.name();
        let index = format!("{{elastic: {{url: '{}', index: $DB}}}}", Search::shared().url());
        format!(
            "sources: {{shop: {{uri: '{}', {source}}}}}\nstate: {{database: {name}_state}}\nroutes:{}",
            self.mongo.uri(),
            routes.replace("$INDEX", &index).replace("$DB", name).replace("$HOOK", &self.hook.url())
        )
    }

    fn collection(&self, name: &str) -> Collection<Document> {
        self.database.collection(name)
    }

    /// Waits for this many accepted requests to a path, and gives their bodies.
    async fn bodies(&self, path: &str, count: usize) -> Vec<Value> {
        eventually(&format!("{count} requests to {path}"), async || {
            let requests = self.hook.accepted().into_iter().filter(|request| request.path == path);
            Some(requests.map(|request| request.json()).collect::<Vec<_>>()).filter(|bodies| bodies.len() >= count)
        })
        .await
    }
}

/// Waits for this many dead letters, and gives them.
async fn dead_letters(opgate: &Opgate, count: usize) -> Vec<Value> {
    eventually(&format!("{count} dead letters"), async || {
        let letters = opgate.cli(&["dead-letters", "list", "--json"]).await.success().json_lines();
        (letters.len() >= count).then_some(letters)
    })
    .await
}
