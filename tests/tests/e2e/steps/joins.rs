//! `lookup` and `full_document`.

use bson::doc;
use opgate_tests::Opgate;
use serde_json::json;

use super::Shop;

#[tokio::test]
async fn lookup_joins_as_mongodb_compares_and_takes_no_value_for_a_query() {
    let shop = Shop::open().await;
    let routes = "
  - name: orders
    match: {namespace: $DB.orders}
    steps:
      - lookup: {from: customers, local_field: buyer, as: customer}
      - lookup: {from: $DB.products, local_field: lines.sku, foreign_field: sku, as: joined.products, many: true}
      - transform: {script: 'e => [e.key._id, e.document.customer, e.document.joined.products.map(p => p._id)]'}
    sinks: [{rest: {url: '$HOOK/orders'}}]";
    let _opgate = Opgate::run(&shop.config("", routes)).await;
    shop.collection("customers").insert_many([doc! {"_id": 7_i64, "name": "Ada"}, doc! {"_id": "b"}]).await.unwrap();
    let products = [doc! {"_id": 1, "sku": "x"}, doc! {"_id": 2, "sku": ["x", "y"]}, doc! {"_id": 3}];
    shop.collection("products").insert_many(products).await.unwrap();
    let anything = bson::Regex { pattern: ".".try_into().unwrap(), options: "".try_into().unwrap() };
    let orders = [
        doc! {"_id": 1, "buyer": 7.0, "lines": [{"sku": "y"}, {"sku": "x"}]},
        doc! {"_id": 2, "buyer": 8, "lines": [{"sku": "y"}]},
        doc! {"_id": 3, "buyer": anything, "lines": [{"sku": {"$ne": 0}}, {"sku": null}]},
        doc! {"_id": 4},
    ];
    shop.collection("orders").insert_many(orders).await.unwrap();

    let mut bodies = shop.bodies("/orders", 4).await;
    bodies.sort_by_key(|body| body[0].as_i64());
    let expected = json!([[1, {"_id": 7, "name": "Ada"}, [1, 2]], [2, null, [2]], [3, null, []], [4, null, []]]);
    assert_eq!(json!(bodies), expected);
}

#[tokio::test]
async fn full_document_looks_up_updates_for_its_own_route_alone() {
    let shop = Shop::open().await;
    let routes = "
  - {name: full, match: {namespace: $DB.orders, ops: [update]}, steps: [{full_document: {}}], sinks: [{rest: {url: '$HOOK/full'}}]}
  - {name: bare, match: {namespace: $DB.orders, ops: [update]}, sinks: [{rest: {url: '$HOOK/bare'}}]}";
    let _opgate = Opgate::run(&shop.config("documents: none", routes)).await;
    let orders = shop.collection("orders");
    orders.insert_one(doc! {"_id": 1, "total": 5, "status": "new"}).await.unwrap();
    for status in ["paid", "sent"] {
        orders.update_one(doc! {}, doc! {"$set": {"status": status}}).await.unwrap();
    }

    let documents: Vec<_> = shop.bodies("/full", 2).await.iter().map(|event| event["document"].clone()).collect();
    assert_eq!(documents, ["paid", "sent"].map(|status| json!({"_id": 1, "total": 5, "status": status})));
    assert!(shop.bodies("/bare", 2).await.iter().all(|event| event["document"].is_null()));
}
