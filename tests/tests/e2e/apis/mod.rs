//! Requests as APIs want them: templates, formats, `success` and `auth`, and the `http` and `embed` steps.

mod auth;
mod content;
mod embed;
mod examples;
mod http_step;
mod offline;

use bson::Document;
use mongodb::{Collection, Database};
use opgate_tests::{Mongo, Opgate, Request, Search, Webhook, eventually};
use serde_json::Value;

/// A database, an index and an API of one test's own.
struct Shop {
    mongo: Mongo,
    db: Database,
    api: Webhook,
}

impl Shop {
    async fn open() -> Self {
        let mongo = Mongo::shared().await;
        Self { db: mongo.database(), mongo, api: Webhook::start().await }
    }

    /// A route for each name, over the collection of that name. In its keys, `$API` is the API and `$INDEX` an index.
    fn opgate(&self, routes: &[(&str, &str)]) -> Opgate {
        let db = self.db.name();
        let route =
            |(name, keys): &(&str, &str)| format!("  - {{name: {name}, match: {{namespace: {db}.{name}}}, {keys}}}\n");
        let routes = routes.iter().map(route).collect::<String>().replace("$API", &self.api.url());
        let routes = routes.replace("$INDEX", &format!("elastic: {{url: '{}', index: {db}}}", Search::shared().url()));
        let uri = self.mongo.uri();
        Opgate::new(&format!("sources: {{shop: {{uri: '{uri}'}}}}\nstate: {{database: {db}_state}}\nroutes:\n{routes}"))
    }

    fn collection(&self, name: &str) -> Collection<Document> {
        self.db.collection(name)
    }

    async fn insert(&self, collection: &str, documents: impl IntoIterator<Item = Document>) {
        self.collection(collection).insert_many(documents).await.unwrap();
    }

    /// All requests so far whose path begins so, whatever the answer.
    fn requests(&self, path: &str) -> Vec<Request> {
        self.api.requests().into_iter().filter(|request| request.path.starts_with(path)).collect()
    }

    /// Waits for at least this many accepted requests whose path begins so.
    async fn accepted(&self, path: &str, count: usize) -> Vec<Request> {
        eventually(&format!("{count} requests to {path}"), async || {
            let requests = self.api.accepted().into_iter().filter(|request| request.path.starts_with(path));
            Some(requests.collect::<Vec<_>>()).filter(|requests| requests.len() >= count)
        })
        .await
    }
}

/// Waits for this many dead letters, and gives their causes, sorted.
async fn causes(opgate: &Opgate, count: usize) -> Vec<String> {
    let list = async || opgate.cli(&["dead-letters", "list", "--json"]).await.success().json_lines();
    let letters = eventually("the dead letters", async || Some(list().await).filter(|all| all.len() >= count)).await;
    let mut causes: Vec<_> =
        letters.iter().map(|letter: &Value| letter["cause"].as_str().unwrap().to_owned()).collect();
    causes.sort();
    causes
}

/// Each of the causes holds one of the texts, and there are no others.
#[track_caller]
fn assert_causes(causes: &[String], texts: &[&str]) {
    let is_there = |text: &&str| causes.iter().any(|cause| cause.contains(text));
    assert!(causes.len() == texts.len() && texts.iter().all(is_there), "{causes:#?}");
}

/// Waits until status shows this problem.
async fn problem(opgate: &Opgate, text: &str) {
    opgate.until(text, async || opgate.cli(&["status", "--json"]).await.stdout.contains(text)).await;
}

fn form(request: &Request) -> Vec<(String, String)> {
    assert_eq!(request.header("content-type"), Some("application/x-www-form-urlencoded"));
    reqwest::Url::parse(&format!("http://form/?{}", request.text())).unwrap().query_pairs().into_owned().collect()
}

fn pairs(pairs: &[(&str, &str)]) -> Vec<(String, String)> {
    pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}
