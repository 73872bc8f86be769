//! The database and the sinks that an upgrade must not disturb.

use std::collections::{BTreeMap, HashSet};

use bson::{Document, doc};
use mongodb::{Collection, Database};
use opgate_tests::{Mongo, Opgate, Search, Webhook, eventually_eq, http};
use serde_json::Value;

pub struct Shop {
    mongo: Mongo,
    database: Database,
    pub hook: Webhook,
    search: Search,
}

impl Shop {
    pub async fn open() -> Self {
        let mongo = Mongo::shared().await;
        Self { database: mongo.database(), mongo, hook: Webhook::start().await, search: Search::shared() }
    }

    /// In `routes`, `$DB` is the database, `$HOOK` the webhook and `$SEARCH` the search server.
    pub fn config(&self, routes: &str) -> String {
        let source = format!("sources: {{shop: {{uri: '{}'}}}}", self.mongo.uri());
        let config = format!("{source}\nstate: {{database: $DB_state}}\nroutes:{routes}");
        config
            .replace("$DB", self.database.name())
            .replace("$HOOK", &self.hook.url())
            .replace("$SEARCH", self.search.url())
    }

    pub fn collection(&self, name: &str) -> Collection<Document> {
        self.database.collection(name)
    }

    pub async fn insert(&self, id: i32, status: &str, region: &str) {
        self.collection("orders").insert_one(doc! {"_id": id, "status": status, "region": region}).await.unwrap();
    }

    pub async fn set(&self, id: i32, fields: Document) {
        self.collection("orders").update_one(doc! {"_id": id}, doc! {"$set": fields}).await.unwrap();
    }

    pub async fn delete(&self, id: i32) {
        self.collection("orders").delete_one(doc! {"_id": id}).await.unwrap();
    }

    /// What this path of the webhook accepted, as `1 read; 2 read delete`: by document, and then in order of arrival.
    /// A repeat with the same id is left out, since a crash allows it. A second backfill has other ids.
    pub fn delivered(&self, path: &str) -> String {
        let (mut seen, mut documents) = (HashSet::new(), BTreeMap::<i64, String>::new());
        let requests = self.hook.accepted().into_iter().filter(|request| request.path == path);
        for event in requests.map(|request| request.json()).filter(|event| seen.insert(event["id"].to_string())) {
            let id = event["key"]["_id"].as_i64().unwrap();
            let ops = documents.entry(id).or_insert_with(|| id.to_string());
            *ops = format!("{ops} {}", event["op"].as_str().unwrap());
        }
        Vec::from_iter(documents.into_values()).join("; ")
    }

    pub async fn expect_delivered(&self, path: &str, expected: &str) {
        eventually_eq(&format!("the events at {path}"), expected.to_owned(), async || self.delivered(path)).await;
    }

    /// Waits until the region's index holds these documents and no others.
    pub async fn expect_indexed(&self, region: &str, ids: &[i32]) {
        let index = format!("{}.{region}", self.database.name());
        let indexed = async || {
            let mut ids: Vec<i32> = self.search.documents(&index).await.keys().map(|id| id.parse().unwrap()).collect();
            ids.sort_unstable();
            ids
        };
        eventually_eq(&format!("the index {index}"), ids.to_vec(), indexed).await;
    }

    pub async fn remove_indexes(&self) {
        for region in ["eu", "us"] {
            self.search.request("DELETE", &format!("{}.{region}", self.database.name()), Value::Null).await;
        }
    }
}

/// Waits until a `stats` sink has counted this many for the regions `eu` and `us`, over all time.
pub async fn expect_counted(control: &Opgate, sink: &str, expected: [i64; 2]) {
    let counted = async || {
        let reply = http().post(control.url(&format!("/statistics?route={sink}"))).send().await.unwrap();
        let rows: Vec<Value> = reply.json().await.unwrap_or_default();
        ["eu", "us"].map(|region| {
            rows.iter().filter(|row| row["group"]["region"] == region).filter_map(|row| row["count"].as_i64()).sum()
        })
    };
    eventually_eq(&format!("the counts of {sink}"), expected, counted).await;
}
