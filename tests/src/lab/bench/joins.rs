//! A backfill that builds search documents with two joins and `unwind`, beside a plain backfill of the same products.

use std::ops::Range;

use anyhow::Result;
use bson::{Document, doc};
use mongodb::{Database, IndexModel};
use opgate_tests::Search;

use super::backfill::{self, Filled};
use super::backlog::text;
use super::report::Bound::{AtLeast, AtMost};
use super::{Report, Rig, Scenario};

const CATEGORIES: u32 = 1000;
const VARIANTS: u32 = 3;
const REVIEWS: u32 = 3;
const STEPS: &str = r#"
    join: {from: categories, local_field: categoryId, as: category, fields: [name]},
    join: {from: reviews, foreign_field: productId, as: rating, group: {count: {$sum: 1}, stars: {$avg: $stars}}},
    unwind: {path: variants, as: variant, id: "{document.variant.sku}"}"#;

pub async fn run(rig: &Rig, report: &mut Report) -> Result<()> {
    if !rig.wants(Scenario::Joins) {
        return Ok(());
    }
    let (search, shop) = (Search::with_java_options("-Xms2g -Xmx2g").await, rig.mongo.database());
    let count = rig.options.documents / 2;
    for (collection, field) in [("products", "categoryId"), ("reviews", "productId")] {
        shop.collection::<Document>(collection)
            .create_index(IndexModel::builder().keys(doc! {field: 1}).build())
            .await?;
    }
    insert(&shop, "categories", 0..CATEGORIES, |id| doc! {"_id": id, "name": format!("Category {id}")}).await?;
    add_products(&shop, 0..count).await?;
    let fill = async |steps: &str, written: u32| -> Result<Filled> {
        backfill::fill(rig, &search, &format!("{}.products", shop.name()), steps, written).await
    };
    // Otherwise the first contender would pay for compiling the server's code.
    fill("", count).await?;
    let (plain, joined) = (fill("", count).await?, fill(STEPS, count * VARIANTS).await?);
    add_products(&shop, count..count * 10).await?;
    let large = fill(STEPS, count * 10 * VARIANTS).await?;
    shop.drop().await?;

    let rows = [("Plain", plain), ("Two joins and `unwind`", joined), ("The same at ten times the size", large)];
    let title = format!("Indexing {count} products, each with {VARIANTS} variants and {REVIEWS} reviews");
    report.table(&title, &backfill::COLUMNS, rows.map(|(name, figures)| (name.to_owned(), figures.to_vec())));
    let ([plain_rate, ..], [rate, .., memory], [.., large_memory]) = (plain, joined, large);
    report.target("Backfill with joins and `unwind`, times the plain rate", rate / plain_rate, AtLeast(0.5));
    report.target("Its peak memory at ten times the size, times the usual", large_memory / memory, AtMost(1.2));
    Ok(())
}

async fn add_products(shop: &Database, ids: Range<u32>) -> Result<()> {
    let product = |id: u32| {
        let variant = |n: u32| doc! {"sku": format!("SKU-{id}-{n}"), "price": f64::from(id % 20_000 + n) / 100.0};
        let variants = Vec::from_iter((0..VARIANTS).map(variant));
        doc! {"_id": id, "name": format!("Product {id}"), "description": text(id), "categoryId": id % CATEGORIES, "variants": variants}
    };
    let review = |id: u32| doc! {"_id": id, "productId": id / REVIEWS, "stars": id % 5 + 1, "text": &text(id)[..100]};
    insert(shop, "reviews", ids.start * REVIEWS..ids.end * REVIEWS, review).await?;
    insert(shop, "products", ids, product).await
}

async fn insert(shop: &Database, collection: &str, ids: Range<u32>, make: impl Fn(u32) -> Document) -> Result<()> {
    for first in ids.clone().step_by(5000) {
        shop.collection::<Document>(collection).insert_many((first..ids.end.min(first + 5000)).map(&make)).await?;
    }
    Ok(())
}
