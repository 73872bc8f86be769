//! Which documents a `join` sends again, and to whom.

use std::collections::{BTreeSet, HashMap};

use bson::{Document, doc};
use jiff::Timestamp;
use opgate_tests::{Opgate, Reply, eventually_eq, until};
use serde_json::{Value, json};

use super::Shop;

const ROUTES: &str = "
  - name: joined
    match: {namespace: $DB.products}
    steps:
      - join: {from: categories, local_field: categoryId, as: category, fields: [name]}
      - join: {from: reviews, foreign_field: productId, as: rating, group: {count: {$sum: 1}, stars: {$avg: $stars}}}
      - transform: {script: 'e => [e.key._id, e.document.category?.name ?? null, e.document.rating.count, e.document.rating.stars]'}
    sinks: [{rest: {url: '$HOOK/joined'}}]
  - {name: plain, match: {namespace: $DB.products}, sinks: [{rest: {url: '$HOOK/plain'}}]}";

/// Waits until `/joined` has had exactly these bodies since the last call, in any order.
async fn check(shop: &Shop, seen: &mut usize, expected: Value) {
    let mut bodies = shop.bodies("/joined", *seen + expected.as_array().unwrap().len()).await.split_off(*seen);
    *seen += bodies.len();
    bodies.sort_by_key(|body| body[0].as_i64());
    assert_eq!(json!(bodies), expected);
}

/// Waits until the route has recorded what its documents join. Before that, a delete may refresh a document twice.
async fn recorded(opgate: &Opgate) {
    until("the scan to end", async || opgate.logs().contains("scan finished")).await;
}

async fn set(shop: &Shop, collection: &str, id: i32, fields: Document) {
    shop.collection(collection).update_one(doc! {"_id": id}, doc! {"$set": fields}).await.unwrap();
}

#[tokio::test]
async fn a_change_refreshes_only_what_it_touches() {
    let (shop, seen) = (Shop::open().await, &mut 0);
    let (products, reviews) = (shop.collection("products"), shop.collection("reviews"));
    shop.collection("categories").insert_many([doc! {"_id": 1, "name": "tea"}, doc! {"_id": 2}]).await.unwrap();
    products.insert_many([1, 2, 3].map(|id| doc! {"_id": id, "categoryId": id / 3 + 1})).await.unwrap();
    reviews.insert_one(doc! {"_id": 1, "productId": 1, "stars": 4}).await.unwrap();
    reviews.insert_one(doc! {"_id": 9, "productId": 3, "stars": 1}).await.unwrap();
    let opgate = Opgate::run(&shop.config("read: oplog", ROUTES)).await;

    let mut validate = opgate_tests::opgate(&["validate", "--connect"]);
    validate.current_dir(opgate.directory());
    let warnings = opgate_tests::output(validate).await.success().stderr;
    for warning in ["reviews has no index on `productId`", "products has no index on `categoryId`"] {
        assert!(warnings.contains(warning), "{warnings}");
    }

    // The route has no backfill, and has never sent these products.
    recorded(&opgate).await;
    reviews.delete_one(doc! {"_id": 9}).await.unwrap();
    check(&shop, seen, json!([[3, null, 0, null]])).await;
    set(&shop, "categories", 1, doc! {"name": "pots"}).await;
    check(&shop, seen, json!([[1, "pots", 1, 4.0], [2, "pots", 0, null]])).await;
    set(&shop, "categories", 1, doc! {"views": 1}).await;
    set(&shop, "reviews", 1, doc! {"likes": 1}).await;
    reviews.insert_one(doc! {"_id": 2, "productId": 3, "stars": 2}).await.unwrap();
    check(&shop, seen, json!([[3, null, 1, 2.0]])).await;
    reviews.delete_one(doc! {"_id": 2}).await.unwrap();
    check(&shop, seen, json!([[3, null, 0, null]])).await;

    // The product that a review moves to may be sent twice.
    let latest = async |expected: Value| {
        let last_of_each = async || {
            let bodies = shop.bodies("/joined", 0).await.split_off(*seen);
            json!([1, 2, 3].map(|id| bodies.iter().rfind(|body| body[0] == id).cloned()))
        };
        eventually_eq("the last body of each product", expected, last_of_each).await;
    };
    set(&shop, "reviews", 1, doc! {"productId": 2}).await;
    latest(json!([[1, "pots", 0, null], [2, "pots", 1, 4.0], null])).await;
    shop.collection("categories").delete_one(doc! {"_id": 1}).await.unwrap();
    latest(json!([[1, null, 0, null], [2, null, 1, 4.0], null])).await;

    set(&shop, "products", 1, doc! {"last": true}).await;
    let others = shop.bodies("/plain", 1).await;
    assert_eq!(Vec::from_iter(others.iter().map(|event| &event["op"])), ["update"]);
}

/// The reviews change before the route has read any product, so no record knows where they were.
#[tokio::test]
async fn documents_that_were_never_sent_are_refreshed() {
    let shop = Shop::open().await;
    let routes = "
  - name: rated
    match: {namespace: $DB.products}
    steps:
      - http: {url: '$HOOK/api/{key._id}', as: answer}
      - join: {from: reviews, foreign_field: productId, as: reviews, many: true}
      - transform: {script: 'e => [e.key._id, e.document.reviews.length]'}
    sinks: [{rest: {url: '$HOOK/rated'}}]
  - name: chained
    match: {namespace: $DB.products, query: {_id: 4}, when: [stay]}
    steps:
      - join: {from: categories, local_field: categoryId, as: category}
      - join: {from: departments, local_field: category.departmentId, as: department}
      - transform: {script: 'e => e.document.department.name'}
    sinks: [{rest: {url: '$HOOK/chained'}}]";
    shop.hook.reply_with(|_| Reply::ok().body("{}"));
    let reviews = shop.collection("reviews");
    shop.collection("products").insert_many((1..=4).map(|id| doc! {"_id": id, "categoryId": 1})).await.unwrap();
    shop.collection("categories").insert_one(doc! {"_id": 1, "departmentId": 1}).await.unwrap();
    shop.collection("departments").insert_one(doc! {"_id": 1}).await.unwrap();
    reviews.insert_many([1, 2].map(|id| doc! {"_id": id, "productId": id})).await.unwrap();
    let start = Timestamp::from_second(Timestamp::now().as_second() + 2).unwrap();
    until("the start", async || shop.mongo.clock().await > start.as_millisecond()).await;
    reviews.delete_one(doc! {"_id": 1}).await.unwrap();
    set(&shop, "reviews", 2, doc! {"productId": 3}).await;

    let opgate = Opgate::run(&shop.config(&format!("start: '{start}'"), routes)).await;
    let sent = async || json!(BTreeSet::from_iter(shop.bodies("/rated", 0).await.iter().map(Value::to_string)));
    eventually_eq("the refreshes", json!(["[1,0]", "[2,0]", "[3,1]"]), sent).await;
    let ended =
        async || opgate.logs().lines().filter(|line| line.contains("scan finished") && line.contains("links-")).count();
    eventually_eq("the scans that have ended", 2, ended).await;
    set(&shop, "departments", 1, doc! {"name": "Home"}).await;
    assert_eq!(shop.bodies("/chained", 1).await, ["Home"]);
    assert!(shop.hook.requests().iter().all(|request| request.path != "/api/4"));
}

/// A script makes the field, the route has a wildcard, and the documents are more than one chunk.
#[tokio::test]
async fn a_computed_field_is_refreshed_from_the_records() {
    let shop = Shop::open().await;
    let routes = "
  - name: orders
    backfill: true
    match: {namespace: '$DB.orders_*'}
    steps:
      - map: {script: 'd => ({...d, code: d.country.toUpperCase()})'}
      - join: {from: countries, local_field: code, foreign_field: code, as: land}
      - transform: {script: 'e => `${e.collection}/${e.key._id} ${e.document.land?.name}`'}
    sinks: [{rest: {url: '$HOOK/orders', batch: {max_events: 100}}}]";
    for name in ["orders_a", "orders_b"] {
        shop.collection(name).insert_many((0..300).map(|id| doc! {"_id": id, "country": "fr"})).await.unwrap();
    }
    let _opgate = Opgate::run(&shop.config("documents: none", routes)).await;
    let all_show = async |name: &str| {
        let count = async || {
            let sent = shop.hook.events();
            let last = sent.iter().filter_map(|payload| payload.as_str()?.split_once(' '));
            HashMap::<_, _>::from_iter(last).into_values().filter(|shown| *shown == name).count()
        };
        eventually_eq(name, 600, count).await;
    };
    all_show("undefined").await;
    shop.collection("countries").insert_one(doc! {"_id": 1, "code": "FR", "name": "Gaul"}).await.unwrap();
    all_show("Gaul").await;
    set(&shop, "countries", 1, doc! {"name": "France"}).await;
    all_show("France").await;
    set(&shop, "countries", 1, doc! {"code": "FX"}).await;
    all_show("undefined").await;
    let loaded = [doc! {"$set": {"code": "FR", "name": "Loaded"}}, doc! {"$out": "countries"}];
    shop.collection("countries").aggregate(loaded).await.unwrap();
    all_show("Loaded").await;
}

#[tokio::test]
async fn the_manuals_test_of_a_join_passes() {
    let page = std::fs::read_to_string(opgate_tests::repository().join("docs/search-documents.md")).unwrap();
    let example = page.split("### Testing a join").nth(1).unwrap().split("```yaml\n").nth(1).unwrap();
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("opgate.yaml"), example.split("```").next().unwrap()).unwrap();
    let mut command = opgate_tests::opgate(&["test", "-c", "opgate.yaml"]);
    command.current_dir(&directory);
    assert!(opgate_tests::output(command).await.success().stdout.ends_with("1 passed, 0 failed\n"));
}
