//! An index stays equal to its route, and can be checked, repaired and rebuilt.
//!
//! `OPGATE_TEST_SEARCH_URL` names the server, which may be an Elasticsearch.

mod access;
mod catalogue;
mod churn;
mod collisions;
mod crashes;
mod deletes;
mod edits;
mod held;
mod joined;
mod merging;
mod mirror;
mod once;
mod options;
mod order;
mod overflow;
mod patches;
mod proxy;
mod random_edits;
mod refill;
mod reindex;
mod related;
mod rollover;
mod sweep;
mod unwound;
mod upgrade;
mod verify;

use bson::{Bson, Document, doc};
use futures::TryStreamExt;
use mongodb::{Collection, Database};
use opgate_tests::{Mongo, Opgate, Search, eventually, eventually_eq};
use serde_json::{Value, json};

/// A database of its own, and the indexes whose names begin with that database's.
struct Shop {
    uri: String,
    db: Database,
    search: Search,
}

impl Shop {
    async fn new() -> Self {
        Self::on(&Mongo::shared().await, Search::shared())
    }

    fn on(mongo: &Mongo, search: Search) -> Self {
        Self { uri: mongo.uri().to_owned(), db: mongo.database(), search }
    }

    /// One source with these options, and these routes. `DB` is the database, and `URL` the search server.
    fn config(&self, source: &str, routes: &[&str]) -> String {
        let routes: String = routes.iter().map(|route| format!("  - {route}\n")).collect();
        let config =
            format!("sources: {{shop: {{uri: 'URI', {source}}}}}\nstate: {{database: DB_state}}\nroutes:\n{routes}");
        self.named(&config).replace("URL", &format!("'{}'", self.search.url())).replace("URI", &self.uri)
    }

    async fn run(&self, routes: &[&str]) -> Opgate {
        Opgate::run(&self.config("", routes)).await
    }

    fn named(&self, text: &str) -> String {
        text.replace("DB", self.db.name())
    }

    fn collection(&self, name: &str) -> Collection<Document> {
        self.db.collection(name)
    }

    async fn insert(&self, collection: &str, documents: impl IntoIterator<Item = Document>) {
        self.collection(collection).insert_many(documents).await.unwrap();
    }

    async fn set(&self, collection: &str, id: impl Into<Bson>, fields: Document) {
        self.collection(collection).update_one(doc! {"_id": id.into()}, doc! {"$set": fields}).await.unwrap();
    }

    async fn delete(&self, collection: &str, id: impl Into<Bson>) {
        self.collection(collection).delete_one(doc! {"_id": id.into()}).await.unwrap();
    }

    /// A request to the search server that must succeed. `DB` is the database, in the path and in the body.
    async fn request(&self, method: &str, path: &str, body: Value) -> Value {
        let body = self.named(&body.to_string()).parse().unwrap();
        let (status, answer) = self.search.request(method, &self.named(path), body).await;
        assert!(status < 300, "{method} {path}: {answer}");
        answer
    }

    /// The real indexes that a pattern stands for, sorted.
    async fn indexes(&self, pattern: &str) -> Vec<String> {
        indexes(&self.search, &self.named(pattern)).await
    }

    /// The id and the content of every copy in `DB.index`, sorted.
    async fn copies(&self, index: &str) -> Vec<(String, Value)> {
        let hits = self.search.hits(&format!("{}.{index}", self.db.name())).await;
        sorted(hits.into_iter().map(|mut hit| (hit["_id"].as_str().unwrap().to_owned(), hit["_source"].take())))
    }

    /// Waits until `DB.index` holds one copy of each of these, by id, and nothing else.
    async fn holds(&self, index: &str, documents: Value) {
        let expected = sorted(documents.as_object().unwrap().clone());
        eventually_eq(&format!("the index `{index}`"), expected, async || self.copies(index).await).await;
    }

    /// Waits until `DB.index` is equal to the documents of a collection that match. Their ids must be integers.
    async fn mirrors(&self, index: &str, collection: &str, filter: Document) {
        let documents: Vec<_> = self.collection(collection).find(filter).await.unwrap().try_collect().await.unwrap();
        let entry = |mut document: Document| (document.remove("_id").unwrap().to_string(), json!(document));
        let expected = sorted(documents.into_iter().map(entry));
        let first_difference = async || {
            let copies = self.copies(index).await;
            let mut pairs = (0..copies.len().max(expected.len())).map(|at| (copies.get(at), expected.get(at)));
            pairs.find(|(copy, document)| copy != document).map(|pair| format!("(indexed, stored) = {pair:?}"))
        };
        eventually_eq(&format!("`{index}` to equal `{collection}`"), None, first_difference).await;
    }
}

impl Drop for Shop {
    /// The shared server slows down with every index that is left on it.
    fn drop(&mut self) {
        let (url, pattern) = (self.search.url().to_owned(), self.named("DB*"));
        let remove = async move {
            let search = Search::at(&url);
            for index in indexes(&search, &pattern).await {
                search.request("DELETE", &index, Value::Null).await;
            }
        };
        std::thread::spawn(|| tokio::runtime::Runtime::new().unwrap().block_on(remove)).join().ok();
    }
}

async fn indexes(search: &Search, pattern: &str) -> Vec<String> {
    let (status, found) = search.request("GET", &format!("{pattern}/_alias?expand_wildcards=all"), Value::Null).await;
    let mut names: Vec<_> =
        found.as_object().filter(|_| status == 200).into_iter().flat_map(|o| o.keys().cloned()).collect();
    names.sort();
    names
}

fn sorted(copies: impl IntoIterator<Item = (String, Value)>) -> Vec<(String, Value)> {
    let mut copies: Vec<_> = copies.into_iter().collect();
    copies.sort_by(|a, b| a.0.cmp(&b.0));
    copies
}

/// `{_id: 0, n: 0}` and so on.
fn numbered(ids: std::ops::Range<i32>) -> impl Iterator<Item = Document> {
    ids.map(|id| doc! {"_id": id, "n": id})
}

async fn status(opgate: &Opgate) -> Value {
    serde_json::from_str(&opgate.cli(&["status", "--json"]).await.stdout).unwrap_or_default()
}

/// Waits until the sink of the route at this place has a problem that holds `text`, and gives its cause and fix.
async fn problem(opgate: &Opgate, route: usize, text: &str) -> String {
    let shown = async || status(opgate).await["routes"][route]["sinks"][0]["publisher"]["problem"].to_string();
    eventually(text, async || Some(shown().await).filter(|shown| shown.contains(text))).await
}

/// What `opgate validate` warns of in the running config.
async fn warnings(opgate: &Opgate) -> String {
    let mut command = opgate_tests::opgate(&["validate"]);
    command.current_dir(opgate.directory());
    opgate_tests::output(command).await.success().stderr
}

async fn dead_letters(opgate: &Opgate) -> Vec<Value> {
    opgate.cli(&["dead-letters", "list", "--json"]).await.success().json_lines()
}

/// Waits for a dead letter, which must be the only one.
async fn dead_letter(opgate: &Opgate) -> Value {
    let mut letters =
        eventually("a dead letter", async || Some(dead_letters(opgate).await).filter(|all| !all.is_empty())).await;
    assert_eq!(letters.len(), 1, "{letters:?}");
    letters.remove(0)
}

async fn apply(opgate: &Opgate, config: &str) {
    opgate.write("opgate.yaml", config);
    opgate.cli(&["apply", "-c", "opgate.yaml"]).await.success();
}
