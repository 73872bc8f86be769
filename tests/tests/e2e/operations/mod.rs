//! Operating a running Opgate: its API, its commands, its replicas and its traces.

mod access;
mod apply;
mod commands;
mod deliveries;
mod explain;
mod formats;
mod full_disk;
mod hangs;
mod history;
mod hosting;
mod idle;
mod kept_cursor;
mod letters;
mod lost_config;
mod open_files;
mod queues;
mod recovery;
mod runbook;
mod secrets;
mod shared_nats;
mod sharing;
mod tls;
mod traces;
mod transitions;
mod unchanged;
mod variables;

use bson::{Document, doc};
use mongodb::Database;
use opgate_tests::{Mongo, Opgate, Output, Webhook};
use serde_json::Value;

/// A database with `orders`, and a webhook at which each route has its own path.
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

    /// Each route is a name and its steps.
    fn config(&self, routes: &[(&str, &str)]) -> String {
        let (database, url) = (self.database.name(), self.hook.url());
        let route = |(name, steps): &(&str, &str)| {
            format!(
                "  - {{name: {name}, match: {{namespace: {database}.orders}}, steps: [{steps}],
     sinks: [{{rest: {{url: '{url}/{name}'}}}}]}}\n"
            )
        };
        format!(
            "sources: {{shop: {{uri: '{}'}}}}\nroutes:\n{}",
            self.mongo.uri(),
            String::from_iter(routes.iter().map(route))
        )
    }

    async fn insert(&self, ids: impl IntoIterator<Item = i32>) {
        let orders = self.database.collection::<Document>("orders");
        orders.insert_many(ids.into_iter().map(|id| doc! {"_id": id})).await.unwrap();
    }

    /// A time after every write so far and before every later one, by MongoDB's own clock.
    async fn between_writes(&self) -> String {
        let time = self.mongo.clock().await + 1;
        opgate_tests::until("MongoDB's clock", async || self.mongo.clock().await > time).await;
        opgate_event::date_text(time)
    }

    /// Waits for at least `count` events, and gives their documents' ids, sorted.
    async fn ids(&self, count: usize) -> Vec<i64> {
        let events = self.hook.wait_events(count).await;
        let mut ids: Vec<_> = events.iter().map(|event| event["key"]["_id"].as_i64().unwrap()).collect();
        ids.sort_unstable();
        ids
    }
}

const IDENTITY: &str = "{transform: {script: 'e => e'}}";

async fn apply(opgate: &Opgate, config: &str, flags: &[&str]) -> Output {
    opgate.write("next.yaml", config);
    opgate.cli(&[&["apply", "-c", "next.yaml"], flags].concat()).await
}

async fn status(opgate: &Opgate) -> Value {
    opgate.cli(&["status", "--json"]).await.success().json()
}

/// Waits until `status` has this value at a JSON pointer.
async fn shows(opgate: &Opgate, pointer: &str, value: impl Into<Value>) {
    let probe = async || status(opgate).await.pointer(pointer).cloned();
    opgate_tests::eventually_eq(pointer, Some(value.into()), probe).await;
}
