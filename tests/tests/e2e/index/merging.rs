//! `write: update`.

use bson::doc;
use opgate_tests::{Opgate, until};
use serde_json::json;

use super::{Shop, apply, dead_letter, dead_letters};

#[tokio::test]
async fn other_writers_fields_survive_and_removed_fields_go() {
    let shop = Shop::new().await;
    // A copy that another tool wrote, with a cluster time as its version.
    let old = format!("DB.items/_doc/1?version_type=external&version={}", 1_700_000_000_u64 << 32);
    shop.request("PUT", &old, json!({"rank": 7, "stats": {"views": 9}})).await;
    shop.insert("items", [doc! {"_id": 1, "a": 1, "b": null, "stats": {"sold": 2}}, doc! {"_id": 2, "a": 2}]).await;
    let sink = "elastic: {url: URL, index: DB.items, write: update}";
    let route = format!("{{name: items, backfill: true, match: {{namespace: [DB.items, DB.stock]}}, sinks: [{sink}]}}");
    let opgate = shop.run(&[&route]).await;
    let merged = json!({"rank": 7, "a": 1, "b": null, "stats": {"views": 9, "sold": 2}});
    shop.holds("items", json!({"1": merged, "2": {"a": 2}})).await;
    opgate.cli(&["verify", "items"]).await.success();
    shop.holds("items", json!({"1": merged, "2": {"a": 2}})).await;

    shop.collection("items").replace_one(doc! {"_id": 1}, doc! {"a": 3}).await.unwrap();
    shop.insert("stock", [doc! {"_id": 2, "left": 5}]).await;
    let first = json!({"rank": 7, "a": 3, "stats": {"views": 9}});
    shop.holds("items", json!({"1": first, "2": {"a": 2, "left": 5}})).await;
    shop.delete("stock", 2).await;
    shop.holds("items", json!({"1": first, "2": {"a": 2}})).await;

    for n in 0..20 {
        shop.set("items", 1, doc! {"a": n}).await;
        shop.request("POST", "DB.items/_update/1?retry_on_conflict=50", json!({"doc": {format!("f{n}"): n}})).await;
    }
    shop.delete("items", 2).await;
    until("both writers' changes", async || match &shop.copies("items").await[..] {
        [(_, copy)] => copy["a"] == 19 && (0..20).all(|n| copy[format!("f{n}")] == n),
        _ => false,
    })
    .await;
}

#[tokio::test]
async fn a_shared_copy_stays_until_its_last_document_leaves() {
    let shop = Shop::new().await;
    let config = |least: i32| {
        let routes = ["items", "stock", "notes"].map(|name| {
            let query = if name == "items" { "{}".to_owned() } else { format!("{{{name}: {{$gte: {least}}}}}") };
            let sink = "elastic: {url: URL, index: DB.all, write: update}";
            format!(
                "{{name: {name}, backfill: true, match: {{namespace: DB.{name}, query: {query}}}, sinks: [{sink}]}}"
            )
        });
        shop.config("", &routes.each_ref().map(String::as_str))
    };
    shop.insert("items", [doc! {"_id": 1, "a": 1}, doc! {"_id": 2, "a": 2}]).await;
    shop.insert("stock", [doc! {"_id": 1, "stock": 1}, doc! {"_id": 2, "stock": 5}, doc! {"_id": 3, "stock": 1}]).await;
    shop.insert("notes", [doc! {"_id": 2, "notes": 0}, doc! {"_id": 4, "notes": 5}]).await;
    let opgate = Opgate::run(&config(1)).await;
    let (second, fourth) = (json!({"a": 2, "stock": 5}), json!({"notes": 5}));
    shop.holds("all", json!({"1": {"a": 1, "stock": 1}, "2": second, "3": {"stock": 1}, "4": fourth})).await;
    for id in [1, 2] {
        shop.request("POST", &format!("DB.all/_update/{id}?retry_on_conflict=9"), json!({"doc": {"rank": id}})).await;
    }

    opgate.write("opgate.yaml", &config(2));
    let refused = opgate.cli(&["apply", "-c", "opgate.yaml", "--reindex"]).await;
    assert!(refused.code != 0 && refused.stderr.contains("write: update"), "{refused:?}");

    // The sweep takes only the fields of the document that it turns away.
    apply(&opgate, &config(2)).await;
    let first = json!({"a": 1, "rank": 1});
    shop.holds("all", json!({"1": first, "2": {"a": 2, "stock": 5, "rank": 2}, "4": fourth})).await;
    // The note with this id exists, but is not selected.
    shop.delete("stock", 2).await;
    shop.holds("all", json!({"1": first, "2": {"a": 2, "rank": 2}, "4": fourth})).await;
    shop.delete("items", 2).await;
    shop.holds("all", json!({"1": first, "4": fourth})).await;
}

#[tokio::test]
async fn a_replayed_dead_letter_brings_back_no_old_state() {
    let shop = Shop::new().await;
    let strict = "create: {mappings: {dynamic: strict, properties: {n: {type: long}}}}";
    let sink = format!("elastic: {{url: URL, write: update, deletes: ignore, {strict}}}");
    let opgate = shop.run(&[&format!("{{name: items, match: {{namespace: DB.items}}, sinks: [{sink}]}}")]).await;
    shop.insert("items", [doc! {"_id": 1, "n": 1, "odd": 1}]).await;
    dead_letter(&opgate).await;
    shop.collection("items").replace_one(doc! {"_id": 1}, doc! {"n": 2}).await.unwrap();
    shop.holds("items", json!({"1": {"n": 2}})).await;

    shop.request("PUT", "DB.items/_mapping", json!({"dynamic": true})).await;
    opgate.cli(&["dead-letters", "replay", "--route", "items"]).await.success();
    until("the replay", async || dead_letters(&opgate).await.is_empty()).await;
    shop.insert("items", [doc! {"_id": 2, "n": 2}]).await;
    shop.holds("items", json!({"1": {"n": 2}, "2": {"n": 2}})).await;
}

#[tokio::test]
async fn fields_from_before_a_switch_to_update_go_too() {
    let shop = Shop::new().await;
    let config = |write: &str| {
        let sink = format!("elastic: {{url: URL, write: {write}}}");
        shop.config("", &[&format!("{{name: items, backfill: true, match: {{namespace: DB.items}}, sinks: [{sink}]}}")])
    };
    shop.insert("items", [doc! {"_id": 1, "a": 1}]).await;
    let opgate = Opgate::run(&config("replace")).await;
    shop.holds("items", json!({"1": {"a": 1}})).await;
    apply(&opgate, &config("update")).await;
    let state = shop.db.client().database(&shop.named("DB_state"));
    let records = state.collection::<bson::Document>("fields.items.elastic");
    until("the scan", async || records.count_documents(doc! {}).await.unwrap() == 1).await;
    shop.collection("items").replace_one(doc! {"_id": 1}, doc! {"b": 2}).await.unwrap();
    shop.holds("items", json!({"1": {"b": 2}})).await;
}
