//! A source that reads its changes only after the documents have changed again.

use bson::{Document, doc};
use mongodb::{Collection, Database};
use opgate_tests::{Mongo, Opgate, Webhook, eventually};
use serde_json::Value;

pub const READERS: [&str; 2] = ["read: change_stream", "read: oplog"];

pub struct Backlog {
    pub db: Database,
    pub orders: Collection<Document>,
    pub opgate: Opgate,
    hook: Webhook,
}

impl Backlog {
    /// Stores the orders, and starts Opgate. Each route is a name and its conditions, and takes updates alone.
    pub async fn open(source: &str, routes: &[(&str, &str)], orders: impl IntoIterator<Item = Document>) -> Self {
        let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
        let db = mongo.database();
        db.collection("orders").insert_many(orders).await.unwrap();
        let mut config = format!("sources: {{shop: {{uri: '{}', {source}}}}}\nroutes:\n", mongo.uri());
        for (name, conditions) in routes {
            let sink =
                format!("{{rest: {{url: '{}/{name}', batch: {{max_events: 1000}}, concurrency: 1}}}}", hook.url());
            let matcher = format!("{{namespace: {}.orders, ops: [update], {conditions}}}", db.name());
            config += &format!("  - {{name: {name}, match: {matcher}, sinks: [{sink}]}}\n");
        }
        Self { orders: db.collection("orders"), db, opgate: Opgate::run(&config).await, hook }
    }

    /// Makes the writes while Opgate is stopped.
    pub async fn behind(&self, writes: impl AsyncFnOnce(&Collection<Document>)) {
        self.opgate.stop().await;
        writes(&self.orders).await;
        self.opgate.restart().await;
    }

    pub async fn keep_images(&self) {
        let turn_on = doc! {"collMod": "orders", "changeStreamPreAndPostImages": {"enabled": true}};
        self.db.run_command(turn_on).await.unwrap();
    }

    /// A route's events, without repeats, once one about the document `last` has come.
    pub async fn events_until(&self, route: &str, last: i32) -> Vec<Value> {
        eventually(&format!("document {last} on route `{route}`"), async || {
            let requests = self.hook.accepted().into_iter().filter(|request| request.path == format!("/{route}"));
            let mut seen = std::collections::HashSet::new();
            let events = requests.flat_map(|request| request.events());
            let events: Vec<_> = events.filter(|event| seen.insert(event["id"].to_string())).collect();
            events.iter().any(|event| event["key"]["_id"] == last).then_some(events)
        })
        .await
    }
}

pub fn ids(events: &[Value]) -> Vec<i64> {
    events.iter().map(|event| event["key"]["_id"].as_i64().unwrap()).collect()
}
