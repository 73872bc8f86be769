//! `mode: mirror`: exact copies, drops, sweeps and `opgate verify`.

use bson::{DateTime, Decimal128, Document, doc, oid::ObjectId};
use opgate_tests::{Mongo, Opgate, eventually_eq, until};

use super::{all, bytes, dead_letters, expect};

#[tokio::test]
async fn a_mirror_equals_its_route_and_removes_only_what_it_may() {
    let mongo = Mongo::shared().await;
    let (db, copy) = (mongo.database(), mongo.database());
    let (uri, name) = (mongo.uri(), db.name());
    let config = |query: &str| {
        format!(
            "sources: {{shop: {{uri: '{uri}'}}}}\nstate: {{database: {name}_state}}
routes:
  - name: r
    match: {{namespace: {name}, query: {query}}}
    backfill: true
    sinks: [mongo: {{uri: '{uri}', collection: '{}.{{collection}}', mode: mirror, max_sweep: 50%}}]",
            copy.name()
        )
    };
    let (items, copies) = (db.collection::<Document>("items"), copy.collection::<Document>("items"));
    items.insert_many((0..40).map(|id| doc! {"_id": id, "n": id})).await.unwrap();
    let price = "1.10".parse::<Decimal128>().unwrap();
    let odd = [
        doc! {"_id": ObjectId::new(), "z": 1_i64, "a": 1.0, "price": price, "at": DateTime::now(), "2": 1, "1": [{"b": 1, "a": 2}]},
        doc! {"_id": {"b": 1, "a": 2}, "$set": {"x": 1}, "a.b": "$z"},
    ];
    db.collection("odd").insert_many(odd).await.unwrap();
    let opgate = Opgate::run(&config("{hidden: {$exists: false}}")).await;
    items.update_one(doc! {"_id": 1}, doc! {"$set": {"m": 1}}).await.unwrap();
    items.delete_one(doc! {"_id": 2}).await.unwrap();
    for collection in ["items", "odd"] {
        eventually_eq(collection, bytes(&db, collection).await, async || bytes(&copy, collection).await).await;
    }
    let count = async || copies.count_documents(doc! {}).await.unwrap();
    items.update_one(doc! {"_id": 3}, doc! {"$set": {"hidden": true}}).await.unwrap();
    eventually_eq("a document to leave the route", 38, count).await;
    opgate.cli(&["verify", "r"]).await.success();

    // A repair restores the sink's documents, and waits before it removes another program's.
    copies.delete_one(doc! {"_id": 4}).await.unwrap();
    copies.update_one(doc! {"_id": 5}, doc! {"$set": {"n": 5.0}}).await.unwrap();
    copies.insert_one(doc! {"_id": "foreign"}).await.unwrap();
    let report = opgate.cli(&["verify", "r", "--repair"]).await.stdout;
    assert!(
        report.contains("1 missing, 1 stale, 1 extra") && report.contains("cannot show that it wrote 1"),
        "{report}"
    );
    eventually_eq("the repair", 39, count).await;
    opgate.cli(&["sweep", "r", "--confirm"]).await.success();
    opgate.cli(&["verify", "r"]).await.success();

    // A held sweep survives a crash, and spares a document that is written meanwhile.
    opgate.write("opgate.yaml", &config("{n: {$not: {$gt: 1}}}"));
    opgate.cli(&["apply", "-c", "opgate.yaml"]).await.success();
    until("a held sweep", async || opgate.cli(&["status"]).await.stdout.contains("would remove 36 of")).await;
    opgate.restart().await;
    items.update_one(doc! {"_id": 30}, doc! {"$set": {"n": 0}}).await.unwrap();
    until("the write", async || all(&copy, "items").await.contains(&doc! {"_id": 30, "n": 0})).await;
    assert_eq!(count().await, 38);
    opgate.cli(&["sweep", "r", "--confirm"]).await.success();
    expect(&copy, "items", [doc! {"_id": 0, "n": 0}, doc! {"_id": 1, "n": 1, "m": 1}, doc! {"_id": 30, "n": 0}]).await;

    copies.insert_one(doc! {"_id": "foreign"}).await.unwrap();
    items.drop().await.unwrap();
    expect(&copy, "items", [doc! {"_id": "foreign"}]).await;
    let odd = bytes(&db, "odd").await;
    mongo.admin(doc! {"renameCollection": format!("{name}.odd"), "to": format!("{name}.even")}).await;
    eventually_eq("the rename", (vec![], odd), async || (bytes(&copy, "odd").await, bytes(&copy, "even").await)).await;
    assert!(dead_letters(&opgate).await.is_empty());
}

#[tokio::test]
async fn a_dropped_copy_is_filled_again_even_if_a_write_has_brought_its_collection_back() {
    let mongo = Mongo::shared().await;
    let (db, copy, state) = (mongo.database(), mongo.database(), mongo.database());
    let (uri, name, copy_name, state_name) = (mongo.uri(), db.name(), copy.name(), state.name());
    let config = format!(
        "sources: {{shop: {{uri: '{uri}'}}}}\nstate: {{database: {state_name}}}
routes:
  - name: r
    match: {{namespace: {name}.items}}
    sinks: [mongo: {{uri: '{uri}', collection: {copy_name}.items, mode: mirror}}]"
    );
    let opgate = Opgate::run(&config).await;
    let items = db.collection::<Document>("items");
    items.insert_one(doc! {"_id": 1}).await.unwrap();
    let position = state.collection::<Document>("mongo.r.mongo.position");
    until("the copy's record", async || position.find_one(doc! {"_id": "targets"}).await.unwrap().is_some()).await;
    assert!(!opgate.stderr().contains("filling it again"));

    copy.drop().await.unwrap();
    items.insert_one(doc! {"_id": 2}).await.unwrap();
    expect(&copy, "items", [doc! {"_id": 1}, doc! {"_id": 2}]).await;
    opgate.wait_for_log("filling it again").await;
}
