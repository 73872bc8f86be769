//! An index of joined documents equals what one aggregation gives, whatever is written and whenever Opgate crashes.

use std::{cell::Cell, time::Duration};

use bson::{Bson, Document, doc, oid::ObjectId};
use fastrand::Rng;
use futures::TryStreamExt;
use opgate_tests::{Opgate, eventually_eq};
use serde_json::json;

use super::{Shop, dead_letters, sorted};

const PRODUCTS: i32 = 30;
const CATEGORIES: i32 = 6;
const REVIEWS: i32 = 90;

const ROUTE: &str =
    "{name: products, backfill: true, match: {namespace: DB.products, query: {listed: true}}, sinks: [elastic: {url: URL}], steps: [
    join: {from: categories, local_field: categoryId, as: category, fields: [name, parentId]},
    join: {from: categories, local_field: category.parentId, as: parent, fields: [name]},
    join: {from: reviews, foreign_field: productId, as: rating, group: {count: {$sum: 1}, stars: {$avg: $stars}}},
    join: {from: reviews, foreign_field: productId, as: best, many: true, query: {shown: true}, sort: {stars: -1}, limit: 2, fields: [_id, stars]},
    unwind: {path: variants, id: '{document.variants.sku}'},
    fields: {exclude: [cost, variants.cost]}]}";

/// What [`ROUTE`] makes.
fn aggregation() -> Vec<Document> {
    let join = |from: &str, local: &str, foreign: &str, into: &str, stages: Vec<Document>| {
        doc! {"$lookup": {"from": from, "localField": local, "foreignField": foreign, "as": into, "pipeline": stages}}
    };
    let first = |field: &str, or: Bson| doc! {"$set": {field: {"$ifNull": [{"$first": format!("${field}")}, or]}}};
    let rating = doc! {"$group": {"_id": null, "count": {"$sum": 1}, "stars": {"$avg": "$stars"}}};
    let best = vec![
        doc! {"$match": {"shown": true}},
        doc! {"$sort": {"stars": -1, "_id": 1}},
        doc! {"$limit": 2},
        doc! {"$project": {"stars": 1}},
    ];
    vec![
        doc! {"$match": {"listed": true}},
        doc! {"$set": {"objectId": {"$toObjectId": "$categoryId"}}},
        join(
            "categories",
            "objectId",
            "_id",
            "category",
            vec![doc! {"$project": {"_id": 0, "name": 1, "parentId": 1}}],
        ),
        first("category", Bson::Null),
        join("categories", "category.parentId", "_id", "parent", vec![doc! {"$project": {"_id": 0, "name": 1}}]),
        first("parent", Bson::Null),
        join("reviews", "_id", "productId", "rating", vec![rating, doc! {"$unset": "_id"}]),
        first("rating", doc! {"count": 0, "stars": null}.into()),
        join("reviews", "_id", "productId", "best", best),
        doc! {"$unset": ["objectId", "cost", "variants.cost"]},
        doc! {"$unwind": "$variants"},
        doc! {"$set": {"_id": "$variants.sku"}},
    ]
}

#[tokio::test]
async fn joins_converge_from_the_change_stream() {
    churn("read: change_stream", 1, 4).await;
}

#[tokio::test]
async fn joins_converge_from_the_oplog_and_through_repairs() {
    let (shop, opgate, mut random) = churn("read: oplog", 2, 2).await;
    let is_verified = Cell::new(false);
    let writes = async {
        while !is_verified.get() {
            write(&shop, &mut random).await;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let verify = async {
        opgate.cli(&["verify", "products"]).await.success();
        is_verified.set(true);
    };
    tokio::join!(writes, verify);
    opgate.cli(&["reindex", "products"]).await.success();
    shop.collection("reviews").delete_many(doc! {"stars": {"$lt": 4}}).await.unwrap();
    converges(&shop).await;
    shop.collection("categories").drop().await.unwrap();
    converges(&shop).await;
    assert_eq!(dead_letters(&opgate).await.len(), 0);
}

/// Writes at random, with a crash in every second round.
async fn churn(source: &str, seed: u64, rounds: u32) -> (Shop, Opgate, Rng) {
    let (shop, mut random) = (Shop::new().await, Rng::with_seed(seed));
    shop.insert("categories", Vec::from_iter((0..CATEGORIES).map(|id| category(id, &mut random)))).await;
    shop.insert("products", Vec::from_iter((0..PRODUCTS).map(|id| product(id, &mut random)))).await;
    shop.insert("reviews", Vec::from_iter((0..REVIEWS).map(|id| review(id, &mut random)))).await;
    let opgate = Opgate::run(&shop.config(source, &[ROUTE])).await;
    for round in 0..rounds {
        // A later write could repair a missed refresh, so each round is short and is checked.
        let crash_at = (round % 2 == 1).then(|| random.usize(20..40));
        for count in 0..50 {
            write(&shop, &mut random).await;
            if crash_at == Some(count) {
                opgate.kill();
            }
            // Lets writes fall between Opgate's look-ups.
            tokio::time::sleep(Duration::from_millis(random.u64(..8))).await;
        }
        if crash_at.is_some() {
            opgate.restart().await;
        }
        converges(&shop).await;
    }
    (shop, opgate, random)
}

async fn converges(shop: &Shop) {
    let rows: Vec<_> = shop.collection("products").aggregate(aggregation()).await.unwrap().try_collect().await.unwrap();
    let expected = sorted(rows.into_iter().map(|mut row: Document| {
        let id = row.remove("_id").unwrap();
        (id.as_str().map_or_else(|| id.to_string(), str::to_owned), plain(row.into()))
    }));
    assert!(!expected.is_empty());
    let first_difference = async || {
        let copies = shop.copies("products").await;
        let mut pairs = (0..copies.len().max(expected.len())).map(|at| (copies.get(at), expected.get(at)));
        pairs.find(|(copy, row)| copy != row).map(|pair| format!("(indexed, aggregated) = {pair:?}"))
    };
    eventually_eq("the index to equal the aggregation", None, first_difference).await;
}

fn plain(value: Bson) -> serde_json::Value {
    match value {
        Bson::ObjectId(id) => json!(id.to_hex()),
        Bson::Array(items) => items.into_iter().map(plain).collect(),
        Bson::Document(fields) => fields.into_iter().map(|(name, value)| (name, plain(value))).collect(),
        other => other.into_relaxed_extjson(),
    }
}

/// Replaces, deletes or edits one document. An edit copies one field from a new random document.
async fn write(shop: &Shop, random: &mut Rng) {
    let (name, mut document) = match random.u8(..8) {
        0 => ("categories", category(random.i32(0..CATEGORIES), random)),
        1 | 2 => ("products", product(random.i32(0..PRODUCTS), random)),
        _ => ("reviews", review(random.i32(0..REVIEWS), random)),
    };
    let (collection, key) = (shop.collection(name), doc! {"_id": document.remove("_id").unwrap()});
    match random.u8(..6) {
        0 => drop(collection.delete_one(key).await.unwrap()),
        1 | 2 => drop(collection.replace_one(key, document).upsert(true).await.unwrap()),
        _ => {
            let (field, value) = document.iter().nth(random.usize(..document.len())).unwrap();
            collection.update_one(key, doc! {"$set": {field: value}}).await.unwrap();
        }
    }
}

fn category_id(number: i32) -> ObjectId {
    ObjectId::from_bytes([0xa0 + number as u8; 12])
}

fn category(id: i32, random: &mut Rng) -> Document {
    let parent = category_id(random.i32(0..CATEGORIES));
    doc! {"_id": category_id(id), "name": format!("name {}", random.u16(..)), "parentId": parent, "views": random.i32(0..99)}
}

fn product(id: i32, random: &mut Rng) -> Document {
    let category = category_id(random.i32(0..CATEGORIES));
    let category = if random.bool() { Bson::from(category) } else { category.to_hex().into() };
    let variants =
        Vec::from_iter((0..random.u8(..4)).map(|n| doc! {"sku": format!("{id}-{n}"), "cost": random.i32(1..9)}));
    doc! {"_id": id, "listed": random.u8(..8) > 0, "categoryId": category, "cost": random.i32(1..9), "variants": variants}
}

/// Some are of two products.
fn review(id: i32, random: &mut Rng) -> Document {
    let [one, other] = [random.i32(0..PRODUCTS), random.i32(0..PRODUCTS)];
    let product = if random.u8(..8) == 0 { Bson::from(vec![one, other]) } else { one.into() };
    doc! {"_id": id, "productId": product, "stars": random.i32(1..6), "shown": random.bool(), "likes": random.i32(0..99)}
}
