//! Regular expressions on long texts, and searches that reach a limit.

use bson::{Document, doc};
use opgate_tests::{Mongo, Opgate, Process, Search, Webhook, eventually, eventually_eq, opgate, output};
use serde_json::{Value, json};

/// Backtracks without end on a run of `a` that something else follows.
const NESTED: &str = "^(a+)+$";

fn endless() -> String {
    "a".repeat(60) + "!"
}

#[tokio::test]
async fn a_long_text_matches_as_it_does_in_mongodb() {
    let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
    let (db, pattern) = (mongo.database(), r".*\burgent\b.*");
    let matcher = format!("{{namespace: {}.notes, query: {{text: {{$regex: '{pattern}'}}}}}}", db.name());
    let route =
        format!("{{name: urgent, match: {matcher}, sinks: [{{rest: {{url: '{}', concurrency: 1}}}}]}}", hook.url());
    let _opgate = Opgate::run(&format!("sources: {{shop: {{uri: '{}'}}}}\nroutes: [{route}]", mongo.uri())).await;

    let (notes, line) = (db.collection::<Document>("notes"), "some words ".repeat(750));
    let texts = [format!("{line}\nurgent"), format!("urgent {line}"), format!("{line}urgently"), "urgent".to_owned()];
    notes.insert_many((0..).zip(texts).map(|(id, text)| doc! {"_id": id, "text": text})).await.unwrap();
    assert_eq!(notes.count_documents(doc! {"text": {"$regex": pattern}}).await.unwrap(), 3);
    let delivered = async || hook.events().iter().map(|event| event["key"]["_id"].clone()).collect::<Vec<_>>();
    eventually_eq("the matching notes", [0, 1, 3].map(Value::from).into(), delivered).await;
}

#[tokio::test]
async fn a_search_that_reaches_a_limit_is_a_dead_letter_for_its_route_alone() {
    let (mongo, hook, search) = (Mongo::shared().await, Webhook::start().await, Search::shared());
    let (db, state) = (mongo.database(), mongo.database());
    let (notes, namespace) = (db.collection::<Document>("notes"), format!("{}.notes", db.name()));
    let query = json!({"text": {"$regex": NESTED}}).to_string();
    let config = format!(
        "sources: {{shop: {{uri: '{}'}}}}\nstate: {{database: {}}}\nroutes:
  - {{name: nested, match: {{namespace: {namespace}, query: {query}}}, sinks: [{{elastic: {{url: '{}'}}}}]}}
  - {{name: all, match: {{namespace: {namespace}}}, sinks: [{{rest: {{url: '{}'}}}}]}}
tests:
  - name: limit
    event: {{op: insert, db: {}, collection: notes, document: {{_id: 1, text: {}}}}}
    expect: {{nested/elastic: [{{dead_letter: search limit}}], all/rest: [{{}}]}}",
        mongo.uri(),
        state.name(),
        search.url(),
        hook.url(),
        db.name(),
        endless(),
    );
    let service = Opgate::run(&config).await;
    let tail = Process::spawn("tail", opgate(&["tail", &namespace, "--uri", mongo.uri(), "--query", &query]));
    tail.wait_for_log("listening").await;

    notes.insert_one(doc! {"_id": 1, "text": "aaa"}).await.unwrap();
    notes.replace_one(doc! {"_id": 1}, doc! {"text": endless()}).await.unwrap();
    notes.insert_one(doc! {"_id": 2, "text": "aa"}).await.unwrap();
    hook.wait_events(3).await;
    let indexed = async || search.documents(&namespace).await.into_keys().collect::<Vec<_>>();
    eventually_eq("the index to keep the document", ["1", "2"].map(String::from).into(), indexed).await;
    let listed = async || service.cli(&["dead-letters", "list", "--json"]).await.success().json_lines();
    let letters = eventually("the dead letter", async || Some(listed().await).filter(|all| !all.is_empty())).await;
    assert!(matches!(&letters[..], [only] if only["route"] == "nested" && only["op"] == "replace"), "{letters:?}");
    assert!(letters[0]["cause"].as_str().unwrap().contains("search limit"), "{letters:?}");

    let verified = service.cli(&["verify", "nested", "--json"]).await.json();
    let drift = verified["reports"][0]["drift"].as_array().unwrap();
    assert!(matches!(&drift[..], [only] if only["kind"] == "failed" && only["id"] == "1"), "{verified}");
    tail.wait_for_log("search limit").await;
    let mut test = opgate(&["test"]);
    test.current_dir(service.directory());
    output(test).await.success();
    search.request("DELETE", &namespace, Value::Null).await;
}
