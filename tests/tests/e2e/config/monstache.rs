//! Configs written for monstache are imported, run, and fill an index as its manual says.

use bson::{Document, doc, oid::ObjectId};
use mongodb::{Collection, Database};
use opgate_tests::{Mongo, Opgate, Search, eventually_eq, fixture, until};
use serde_json::{Value, json};

use super::{opgate_in, opgate_on};

/// A database of its own, which stands in wherever a fixture says `shop`.
pub struct Shop {
    pub mongo: Mongo,
    pub db: Database,
    pub search: Search,
}

impl Shop {
    pub async fn open() -> Self {
        Self::on(Mongo::shared().await)
    }

    /// For configs that follow every database.
    pub async fn private() -> Self {
        Self::on(Mongo::private().start().await)
    }

    fn on(mongo: Mongo) -> Self {
        Self { db: mongo.database(), mongo, search: Search::shared() }
    }

    pub async fn import_and_run(&self, name: &str) -> Opgate {
        self.opgate(&import(name).await).start().await
    }

    pub fn opgate(&self, yaml: &str) -> Opgate {
        let state = "\nstate: {database: shop_state}\n";
        let config = [yaml, state].concat().replace("shop", self.db.name());
        Opgate::new(&config).env("MONGO_URL", self.mongo.uri()).env("SEARCH_URL", self.search.url())
    }

    pub fn collection(&self, name: &str) -> Collection<Document> {
        self.db.collection(name)
    }

    pub async fn insert(&self, collection: &str, document: Document) {
        self.collection(collection).insert_one(document).await.unwrap();
    }

    pub async fn set(&self, collection: &str, id: i32, fields: Document) {
        self.collection(collection).update_one(doc! {"_id": id}, doc! {"$set": fields}).await.unwrap();
    }

    pub async fn delete(&self, collection: &str, id: i32) {
        self.collection(collection).delete_one(doc! {"_id": id}).await.unwrap();
    }

    pub fn index(&self, name: &str) -> String {
        name.replace("shop", self.db.name())
    }

    pub async fn holds(&self, index: &str, documents: Value) {
        eventually_eq(index, documents, async || json!(self.search.documents(&self.index(index)).await)).await;
    }

    pub async fn has_index(&self, index: &str) -> bool {
        self.search.request("GET", &format!("/{}", self.index(index)), Value::Null).await.0 == 200
    }
}

pub async fn import(name: &str) -> String {
    opgate_in(&fixture("monstache"), &["import", "monstache", name]).await.success().stdout
}

#[tokio::test]
async fn direct_reads_streams_mappings_and_drops() {
    let (shop, id) = (Shop::open().await, ObjectId::new());
    shop.insert("Items", doc! {"_id": id, "at": bson::DateTime::from_millis(1_704_164_645_000)}).await;
    shop.insert("users", doc! {"_id": 1, "name": "Ada"}).await;
    shop.insert("carts", doc! {"_id": 1, "old": true}).await;
    let _opgate = shop.import_and_run("basic.toml").await;
    shop.holds("shop.items", json!({id.to_hex(): {"at": "2024-01-02T03:04:05.000Z"}})).await;
    shop.holds("shop-people", json!({"1": {"name": "Ada"}})).await;

    shop.insert("carts", doc! {"_id": 2, "old": false}).await;
    shop.delete("users", 1).await;
    shop.collection("Items").drop().await.unwrap();

    shop.holds("shop.carts", json!({"2": {"old": false}})).await;
    shop.holds("shop-people", json!({})).await;
    until("the drop", async || !shop.has_index("shop.items").await).await;
    assert!(!shop.has_index("shop.users").await);
}

#[tokio::test]
async fn regexes_discovery_and_ignored_deletes() {
    let shop = Shop::open().await;
    for name in ["log_app", "log_debug", "other"] {
        shop.insert(name, doc! {"_id": 1, "n": 1}).await;
    }
    let _opgate = shop.import_and_run("regexes.toml").await;
    shop.holds("shop.log_app", json!({"1": {"n": 1}})).await;

    shop.delete("log_app", 1).await;
    shop.collection("log_app").drop().await.unwrap();
    for name in ["log_debug", "other", "log_app"] {
        shop.insert(name, doc! {"_id": 2, "n": 2}).await;
    }

    shop.holds("shop.log_app", json!({"1": {"n": 1}, "2": {"n": 2}})).await;
    assert!(!shop.has_index("shop.log_debug").await && !shop.has_index("shop.other").await);
}

#[tokio::test]
async fn filters_and_scripts_run_global_first_and_a_routed_document_is_deleted() {
    let shop = Shop::open().await;
    let _opgate = shop.import_and_run("scripts.toml").await;

    shop.insert("posts", doc! {"_id": 1, "author": "ada", "draft": true}).await;
    shop.insert("posts", doc! {"_id": 2, "author": "ada", "title": "Engines"}).await;
    shop.insert("posts", doc! {"_id": 3, "author": "bob", "title": "Looms", "draft": false}).await;
    let post = |author, title| json!({"author": author, "title": title, "seen": ["global", "posts"]});
    shop.holds("shop-by-author", json!({"2": post("ada", "ENGINES"), "3": post("bob", "LOOMS")})).await;
    let hits = shop.search.hits(&shop.index("shop-by-author")).await;
    assert!(hits.iter().all(|hit| hit["_routing"] == hit["_source"]["author"]));

    shop.delete("posts", 2).await;
    shop.holds("shop-by-author", json!({"3": post("bob", "LOOMS")})).await;
}

#[tokio::test]
async fn a_pipeline_applies_to_its_own_namespace_alone() {
    let shop = Shop::open().await;
    shop.insert("orders", doc! {"_id": 1, "total": 5}).await;
    shop.insert("orders", doc! {"_id": 2, "total": 500}).await;
    let _opgate = shop.import_and_run("pipeline.toml").await;

    shop.insert("orders", doc! {"_id": 3, "total": 7}).await;
    shop.insert("orders", doc! {"_id": 4, "total": 700}).await;
    shop.insert("refunds", doc! {"_id": 1, "total": 5}).await;

    shop.holds("shop.orders", json!({"2": {"total": 500}, "4": {"total": 700}})).await;
    shop.holds("shop.refunds", json!({"1": {"total": 5}})).await;
}

#[tokio::test]
async fn patches_and_stateful_deletes() {
    let shop = Shop::open().await;
    let _opgate = shop.import_and_run("patches.toml").await;

    shop.insert("notes", doc! {"_id": 1, "text": "a", "by": "ada"}).await;
    shop.set("notes", 1, doc! {"text": "b"}).await;
    shop.insert("tickets", doc! {"_id": 1, "team": "red"}).await;

    let patches = async || {
        let note = shop.search.documents(&shop.index("shop.notes")).await.remove("1").unwrap_or_default();
        let patch = |entry: &Value| serde_json::from_str(entry["p"].as_str().unwrap()).unwrap();
        note["history"].as_array().into_iter().flatten().map(patch).collect::<Vec<Value>>()
    };
    eventually_eq("the history", vec![json!({"text": "a", "by": "ada"}), json!({"text": "b"})], patches).await;
    shop.holds("shop-team-red", json!({"1": {"team": "red"}})).await;
    shop.delete("tickets", 1).await;
    shop.holds("shop-team-red", json!({})).await;
}

#[tokio::test]
async fn relations_refresh_a_script_join_and_mirror_a_view() {
    let shop = Shop::open().await;
    shop.insert("customers", doc! {"_id": 1, "name": "Ada"}).await;
    shop.insert("orders", doc! {"_id": 10, "customerId": 1}).await;
    shop.insert("parts", doc! {"_id": 1, "name": "cog", "cost": 3}).await;
    shop.db.create_collection("catalog").view_on("parts".to_owned()).pipeline([doc! {"$unset": "cost"}]).await.unwrap();
    let _opgate = shop.import_and_run("relate.toml").await;
    shop.holds("shop.orders", json!({"10": {"customerId": 1, "customer": "Ada"}})).await;
    shop.holds("shop.catalog", json!({"1": {"name": "cog"}})).await;

    shop.set("customers", 1, doc! {"name": "Grace"}).await;
    shop.insert("parts", doc! {"_id": 2, "name": "pin", "cost": 1}).await;
    shop.delete("parts", 1).await;

    shop.holds("shop.orders", json!({"10": {"customerId": 1, "customer": "Grace"}})).await;
    shop.holds("shop.customers", json!({"1": {"name": "Grace"}})).await;
    shop.holds("shop.catalog", json!({"2": {"name": "pin"}})).await;
    assert!(!shop.has_index("shop.parts").await);
}

#[tokio::test]
async fn an_index_that_monstache_filled_is_taken_over_in_place() {
    // The config has no direct read of this collection, so nothing rewrites it.
    let shop = Shop::open().await;
    let index = shop.index("shop.carts");
    let mut session = shop.mongo.client().start_session().await.unwrap();
    for id in 1..=3 {
        shop.collection("carts").insert_one(doc! {"_id": id, "n": 0}).session(&mut session).await.unwrap();
        // monstache's version for an update: the cluster time, plus one.
        let time = session.operation_time().unwrap();
        let version = (u64::from(time.time) << 32 | u64::from(time.increment)) + 1;
        let path = format!("/{index}/_doc/{id}?version={version}&version_type=external");
        assert_eq!(shop.search.request("PUT", &path, json!({"n": 0})).await.0, 201);
    }
    shop.insert("carts", doc! {"_id": 4, "lost": true}).await;
    let untouched = async || shop.search.request("GET", &format!("/{index}/_doc/3"), Value::Null).await;
    let before = untouched().await;
    let opgate = shop.import_and_run("basic.toml").await;

    shop.set("carts", 1, doc! {"n": 1}).await;
    shop.delete("carts", 2).await;

    shop.holds("shop.carts", json!({"1": {"n": 1}, "3": {"n": 0}})).await;
    opgate.cli(&["verify", shop.db.name(), "--repair"]).await.success();
    shop.holds("shop.carts", json!({"1": {"n": 1}, "3": {"n": 0}, "4": {"lost": true}})).await;
    assert_eq!(untouched().await, before);
}

#[tokio::test]
async fn every_key_is_carried_over_or_listed_with_its_reason() {
    let output = opgate_in(&fixture("monstache"), &["import", "monstache", "everything.toml"]).await.success();
    let decided = output.stdout.split("\nundecided:").next().unwrap();
    let plan = opgate_config::Plan::check(&opgate_config::ConfigSource::from_text("out", decided)).unwrap();

    assert_eq!(plan.sources[0].start, opgate_config::Start::At("2024-01-02T03:04:05Z".parse().unwrap()));
    let opgate_config::SinkKind::Elastic(elastic) = &plan.routes[0].sinks[0].kind else { panic!() };
    assert_eq!(elastic.password.as_ref().unwrap().resolve().unwrap(), "pa${ss}: #word");
    assert!(elastic.urls.len() == 2 && elastic.tls.ca_file.is_some() && elastic.tls.key_file.is_some());
    let listed = ["resume", "gzip", "aws-connect", "relate.max-depth", "no-such-key", "time-machine-namespaces"];
    for note in listed.map(|key| format!("- {key}: ")).iter().map(String::as_str).chain([
        "cycle",
        "uses Underscore's `_.invert`",
        "`write: update`",
    ]) {
        assert!(output.stderr.contains(note), "{note}\n{}", output.stderr);
    }
    assert!(!output.stderr.contains("#word") && !output.stderr.contains("_.omit"));
    for (db, collection, routes) in
        [("app", "users", 1), ("app", "a", 1), ("b", "tmp", 1), ("b", "fs.chunks", 0), ("sync", "meta", 0)]
    {
        let taking = plan.routes.iter().filter(|route| route.matcher.covers(db, collection));
        assert_eq!(taking.count(), routes, "{db}.{collection}");
    }
}

#[tokio::test]
async fn a_file_that_monstache_would_refuse_exits_2_with_the_place() {
    for (toml, saying) in [
        ("gzip = true\nmongo-url = [", "m.toml:2:"),
        ("\n\nelasticsearch-urls = \"http://me:hunter2@h\"", "m.toml:3:22"),
        ("delete-strategy = 7", "0, 1 or 2"),
        ("resume-from-timestamp = 1704164645000", "milliseconds"),
        ("\n{{range .LIST}}\n{{end}}", "m.toml:2:1"),
        ("gzip =\u{a0}true", "no-break space"),
        ("[[script]]\npath = \"gone.js\"", "gone.js"),
        ("[[script]]\nscript = \"module.exports = function( {\"", "does not compile"),
        (&format!("a = {}", "[".repeat(100_000)), "m.toml:1:"),
    ] {
        let output = opgate_on("m.toml", toml, &["import", "monstache", "m.toml"]).await;
        assert!(output.code == 2 && output.stderr.contains(saying) && !output.stderr.contains("hunter2"), "{output:?}");
    }
}

#[tokio::test]
async fn a_script_file_that_cannot_be_used_is_named_with_its_cause() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::create_dir(directory.path().join("conf")).unwrap();
    std::fs::write(directory.path().join("conf/m.toml"), "[[script]]\npath = \"a.js\"").unwrap();
    for (script, saying) in [(&b"\r\n"[..], "a.js is empty"), (&b"// caf\xe9"[..], "a.js: line 1 is not UTF-8")] {
        std::fs::write(directory.path().join("a.js"), script).unwrap();
        let output = opgate_in(directory.path(), &["import", "monstache", "conf/m.toml"]).await;
        assert!(output.code == 2 && output.stderr.contains(saying), "{output:?}");
    }
}
