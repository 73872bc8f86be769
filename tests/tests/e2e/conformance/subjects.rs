//! Each kind of sink, as the suite sees it.

use std::{fs, time::Duration};

use bson::{Bson, Document, doc};
use futures::TryStreamExt;
use mongodb::Database;
use opgate_tests::{Mongo, Opgate, Relay, Reply, Search, Webhook, http};
use serde_json::{Value, json};
use tempfile::TempDir;
use url::Url;

pub use super::streams::{Kafka, Nats};
use super::{SECRET, Subject};

pub struct Rest(Webhook, Relay);

impl Subject for Rest {
    const REFUSES: bool = true;

    async fn open(_: &Mongo, _: &Database) -> Self {
        let hook = Webhook::start().await;
        hook.reply_with(|request| match &request.json()["document"] {
            document if document["at"].is_string() => Reply::status(422),
            // Time for the next change to overtake it, if the sink lets it.
            document if document["n"] == 1 => Reply::ok().after(Duration::from_millis(700)),
            _ => Reply::ok(),
        });
        let relay = Relay::before(&hook.url()).await;
        Self(hook, relay)
    }

    fn config(&self) -> (String, String) {
        ("rest: {url: '${TARGET}'}".into(), format!("http://{}/{SECRET}", self.1.address))
    }

    async fn events(&self, _: &Opgate) -> Vec<Value> {
        self.0.events()
    }

    fn set_reachable(&self, reachable: bool) -> bool {
        self.1.set_open(reachable);
        true
    }
}

pub struct Elastic {
    search: Search,
    index: String,
    relay: Relay,
}

impl Subject for Elastic {
    const MIRRORS: bool = true;
    const REFUSES: bool = true;

    async fn open(_: &Mongo, database: &Database) -> Self {
        let search = Search::shared();
        let server = Url::parse(search.url()).unwrap().socket_addrs(|| None).unwrap()[0];
        let relay = Relay::before(&server.to_string()).await;
        Self { search, index: format!("{}.items", database.name()), relay }
    }

    fn config(&self) -> (String, String) {
        let url = Url::parse(self.search.url()).unwrap();
        // A server that needs no credentials ignores them.
        let (user, password) = url.password().map_or(("ann", SECRET), |password| (url.username(), password));
        ("elastic: {url: '${TARGET}'}".into(), format!("{}://{user}:{password}@{}", url.scheme(), self.relay.address))
    }

    async fn events(&self, _: &Opgate) -> Vec<Value> {
        self.search.hits(&self.index).await.iter().map(|hit| json!({"document": hit["_source"]})).collect()
    }

    fn set_reachable(&self, reachable: bool) -> bool {
        self.relay.set_open(reachable);
        true
    }

    async fn clean_up(&self) {
        self.search.request("DELETE", &self.index, Value::Null).await;
    }
}

pub struct Stats(Relay);

impl Subject for Stats {
    const MIRRORS: bool = true;
    const REFUSES: bool = true;
    const HOLDS_TEXT: bool = false;
    const WRITES_TO_STATE: bool = true;

    async fn open(mongo: &Mongo, _: &Database) -> Self {
        Self(Relay::before(mongo.admin(doc! {"hello": 1}).await.get_str("primary").unwrap()).await)
    }

    fn config(&self) -> (String, String) {
        let options = format!("directConnection=true&serverSelectionTimeoutMS=3000&appName={SECRET}");
        let sink = "stats: {count: documents, time: at, dimensions: {id: id, n: n}, sizes: 1d}";
        (sink.into(), format!("mongodb://{}/?{options}", self.0.address))
    }

    /// A document for each unit of each count. None while control is reconnecting to the state database.
    async fn events(&self, opgate: &Opgate) -> Vec<Value> {
        let reply = http().post(opgate.url("/statistics")).body("{}").send().await.unwrap();
        let rows: Vec<Value> = reply.json().await.unwrap_or_default();
        let units = |row: &Value| vec![json!({"document": row["group"]}); row["count"].as_u64().unwrap() as usize];
        rows.iter().flat_map(units).collect()
    }

    fn set_reachable(&self, reachable: bool) -> bool {
        self.0.set_open(reachable);
        true
    }
}

pub struct MongoMirror(Database, Relay);

impl Subject for MongoMirror {
    const MIRRORS: bool = true;
    const REFUSES: bool = true;

    async fn open(mongo: &Mongo, database: &Database) -> Self {
        database.run_command(doc! {"create": "copy", "validator": {"at": {"$type": "number"}}}).await.unwrap();
        Self(database.clone(), Relay::before(mongo.admin(doc! {"hello": 1}).await.get_str("primary").unwrap()).await)
    }

    fn config(&self) -> (String, String) {
        let options = format!("directConnection=true&serverSelectionTimeoutMS=3000&appName={SECRET}");
        let sink = format!("mongo: {{uri: '${{TARGET}}', collection: {}.copy, mode: mirror}}", self.0.name());
        (sink, format!("mongodb://{}/?{options}", self.1.address))
    }

    async fn events(&self, _: &Opgate) -> Vec<Value> {
        let copies = self.0.collection::<Document>("copy").find(doc! {}).await.unwrap();
        copies.map_ok(|copy| json!({"document": Bson::from(copy).into_relaxed_extjson()})).try_collect().await.unwrap()
    }

    fn set_reachable(&self, reachable: bool) -> bool {
        self.1.set_open(reachable);
        true
    }
}

pub struct Log;

impl Subject for Log {
    async fn open(_: &Mongo, _: &Database) -> Self {
        Self
    }

    fn config(&self) -> (String, String) {
        ("log: {note: 'for ${TARGET}'}".into(), SECRET.into())
    }

    async fn events(&self, opgate: &Opgate) -> Vec<Value> {
        let event = |line: &str| line.split_once("for ${TARGET}")?.1.split_once("event=")?.1.parse().ok();
        opgate.logs().lines().filter_map(event).collect()
    }

    fn set_reachable(&self, _: bool) -> bool {
        false
    }
}

pub struct File(TempDir);

impl Subject for File {
    async fn open(_: &Mongo, _: &Database) -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join(SECRET)).unwrap();
        Self(directory)
    }

    fn config(&self) -> (String, String) {
        ("file: {path: '${TARGET}'}".into(), format!("{}/{SECRET}/events", self.0.path().display()))
    }

    async fn events(&self, _: &Opgate) -> Vec<Value> {
        fs::read_to_string(self.config().1).unwrap_or_default().lines().filter_map(|line| line.parse().ok()).collect()
    }

    fn set_reachable(&self, reachable: bool) -> bool {
        let [here, away] = [SECRET, "away"].map(|name| self.0.path().join(name));
        if reachable { fs::rename(away, here) } else { fs::rename(here, away) }.unwrap();
        true
    }
}
