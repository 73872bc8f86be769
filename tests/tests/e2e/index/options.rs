//! `create`, `pipeline`, `join`, and the location that a script chooses.

use bson::doc;
use serde_json::{Value, json};

use super::{Shop, dead_letter, dead_letters, numbered, problem};

#[tokio::test]
async fn create_shapes_a_missing_index_and_leaves_one_that_exists() {
    let shop = Shop::new().await;
    shop.request("PUT", "DB.old", json!({"mappings": {"properties": {"n": {"type": "short"}}}})).await;
    let sink = "{elastic: {url: URL, create: {mappings: {properties: {n: {type: keyword}}}}}}";
    let _opgate = shop.run(&[&format!("{{name: all, match: {{namespace: 'DB.*'}}, sinks: [{sink}]}}")]).await;
    for (index, kind) in [("new", "keyword"), ("old", "short")] {
        shop.insert(index, numbered(1..2)).await;
        shop.holds(index, json!({"1": {"n": 1}})).await;
        assert_eq!(shop.type_of(index, "n").await, kind);
    }
}

#[tokio::test]
async fn a_missing_ingest_pipeline_is_waited_for() {
    let shop = Shop::new().await;
    let opgate =
        shop.run(&["{name: r, match: {namespace: DB.items}, sinks: [{elastic: {url: URL, pipeline: DB}}]}"]).await;
    shop.insert("items", numbered(1..2)).await;
    problem(&opgate, 0, "create the ingest pipeline").await;
    shop.request("PUT", "_ingest/pipeline/DB", json!({"processors": [{"set": {"field": "seen", "value": true}}]}))
        .await;
    shop.holds("items", json!({"1": {"n": 1, "seen": true}})).await;
    assert!(dead_letters(&opgate).await.is_empty());
    assert!(opgate.cli(&["verify", "r"]).await.success().stdout.contains("only presence was checked"));
    shop.request("DELETE", "_ingest/pipeline/DB", Value::Null).await;
}

#[tokio::test]
async fn children_are_found_through_their_parent_and_follow_a_new_one() {
    let shop = Shop::new().await;
    let create =
        "{settings: {number_of_shards: 4}, mappings: {properties: {kin: {type: join, relations: {author: book}}}}}";
    let route = |name: &str, parent: &str| {
        let options =
            format!("url: URL, index: DB.library, create: {create}, join: {{field: kin, name: {name}, {parent}}}");
        format!("{{name: {name}, match: {{namespace: DB.{name}}}, sinks: [{{elastic: {{{options}}}}}]}}")
    };
    let opgate = shop.run(&[&route("author", ""), &route("book", "parent: '{document.by}'")]).await;
    let authors_with_books = async || {
        let query = json!({"query": {"has_child": {"type": "book", "query": {"match_all": {}}}}});
        let found = shop.request("POST", "DB.library/_search", query).await;
        found["hits"]["hits"].as_array().unwrap().iter().map(|hit| hit["_id"].clone()).collect::<Vec<_>>()
    };
    let library = |by: &str| {
        let (author, book) =
            (json!({"kin": {"name": "author"}}), json!({"by": by, "kin": {"name": "book", "parent": by}}));
        json!({"ann": author, "bob": author, "1": book})
    };
    shop.insert("author", [doc! {"_id": "ann"}, doc! {"_id": "bob"}]).await;
    shop.insert("book", [doc! {"_id": 1, "by": "ann"}]).await;
    shop.holds("library", library("ann")).await;
    assert_eq!(authors_with_books().await, ["ann"]);
    shop.set("book", 1, doc! {"by": "bob"}).await;
    shop.holds("library", library("bob")).await;
    assert_eq!(authors_with_books().await, ["bob"]);

    shop.delete("book", 1).await;
    shop.insert("book", [doc! {"_id": 2}]).await;
    assert!(dead_letter(&opgate).await["cause"].to_string().contains("join.parent"));
    shop.holds("library", json!({"ann": {"kin": {"name": "author"}}, "bob": {"kin": {"name": "author"}}})).await;
}

#[tokio::test]
async fn a_monstache_script_chooses_the_place_and_a_delete_finds_it() {
    let shop = Shop::new().await;
    let script = "module.exports = function(doc) { doc._meta_monstache = doc.skip ? {skip: true} : \
                  {index: \"DB.\" + doc.kind, id: \"p\" + doc._id, routing: doc.kind}; return doc; }";
    let steps = format!("[{{map: {{script: '{script}'}}}}]");
    let route =
        format!("{{name: r, match: {{namespace: DB.items}}, steps: {steps}, sinks: [{{elastic: {{url: URL}}}}]}}");
    let opgate = shop.run(&[&route]).await;
    shop.insert("items", [doc! {"_id": 1, "kind": "pots"}, doc! {"_id": 2, "kind": "pots"}]).await;
    shop.holds("pots", json!({"p1": {"kind": "pots"}, "p2": {"kind": "pots"}})).await;
    assert_eq!(shop.search.hits(&shop.named("DB.pots")).await[0]["_routing"], "pots");
    shop.set("items", 2, doc! {"skip": true}).await;
    shop.set("items", 1, doc! {"kind": "pans"}).await;
    shop.holds("pans", json!({"p1": {"kind": "pans"}})).await;
    shop.holds("pots", json!({"p2": {"kind": "pots"}})).await;
    assert!(opgate.cli(&["verify", "r"]).await.success().stdout.contains("not compared"));
    shop.collection("items").delete_many(doc! {}).await.unwrap();
    shop.holds("p*", json!({})).await;
}

impl Shop {
    /// A field's type in the mapping of `DB.index`.
    pub(super) async fn type_of(&self, index: &str, field: &str) -> Value {
        let found = self.request("GET", &format!("DB.{index}/_mapping"), Value::Null).await;
        found.as_object().unwrap().values().next().unwrap()["mappings"]["properties"][field]["type"].clone()
    }
}
