//! Recovering from a mistake: pausing, replaying history, rescuing dead letters, and skipping an event.

mod history;
mod letters;
mod pause;

use std::collections::HashSet;

use bson::{Document, doc};
use mongodb::Collection;
use opgate_tests::{Opgate, Request, eventually_eq};
use serde_json::Value;

use super::Shop;

impl Shop {
    /// In `routes`, `$DB` is the database and `$HOOK` the webhook.
    fn with_routes(&self, routes: &str) -> String {
        let config = format!(
            "sources: {{shop: {{uri: '{}'}}}}\nstate: {{database: $DB_state}}\nroutes:{routes}",
            self.mongo.uri()
        );
        config.replace("$DB", self.database.name()).replace("$HOOK", &self.hook.url())
    }

    fn orders(&self) -> Collection<Document> {
        self.database.collection("orders")
    }

    /// Inserts or replaces, so that each event holds the document as it was then.
    async fn put(&self, id: i32, n: i32) {
        self.orders().replace_one(doc! {"_id": id}, doc! {"n": n}).upsert(true).await.unwrap();
    }

    /// What this path has accepted, without the repeats that a restart allows.
    fn received(&self, path: &str) -> Vec<Request> {
        let (mut requests, mut seen) = (self.hook.accepted(), HashSet::new());
        let identity =
            |request: &Request| ["webhook-id", "opgate-replay"].map(|name| request.header(name).map(str::to_owned));
        requests.retain(|request| request.path == path && seen.insert(identity(request)));
        requests
    }

    /// Waits until the path has accepted these bodies and no others, in any order. Each is a JSON string.
    async fn expect_texts(&self, path: &str, expected: &[&str]) {
        let texts = async || {
            let mut texts: Vec<_> = self.received(path).iter().map(|request| request.text().replace('"', "")).collect();
            texts.sort();
            texts.join(", ")
        };
        eventually_eq(path, expected.join(", "), texts).await;
    }
}

async fn listed(opgate: &Opgate, filters: &[&str]) -> Vec<Value> {
    opgate.cli(&[&["dead-letters", "list", "--json"], filters].concat()).await.success().json_lines()
}

async fn expect_letters(opgate: &Opgate, count: usize) -> Vec<Value> {
    let probe = async || Some(listed(opgate, &[]).await).filter(|letters| letters.len() == count);
    opgate_tests::eventually(&format!("{count} dead letters"), probe).await
}
