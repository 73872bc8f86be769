//! Which documents a `join` sends again, and to whom.

use bson::{Document, doc};
use opgate_tests::{Opgate, eventually_eq};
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
    let opgate = Opgate::run(&shop.config("read: oplog", ROUTES)).await;

    let mut validate = opgate_tests::opgate(&["validate", "--connect"]);
    validate.current_dir(opgate.directory());
    let warnings = opgate_tests::output(validate).await.success().stderr;
    for warning in ["reviews has no index on `productId`", "products has no index on `categoryId`"] {
        assert!(warnings.contains(warning), "{warnings}");
    }

    // The route has no backfill, and has never seen these products.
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
            std::collections::HashMap::<_, _>::from_iter(last).into_values().filter(|shown| *shown == name).count()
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
