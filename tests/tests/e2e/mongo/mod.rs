//! The `mongo` sink. The conformance suite covers it too.

mod atlas;
mod mirror;
mod once;

use bson::{Document, RawDocumentBuf, doc};
use futures::TryStreamExt;
use mongodb::Database;
use opgate_tests::{Opgate, eventually_eq};
use serde_json::Value;

async fn all(db: &Database, collection: &str) -> Vec<Document> {
    bytes(db, collection).await.into_iter().map(|raw| raw.try_into().unwrap()).collect()
}

/// In the order of their `_id`.
async fn bytes(db: &Database, collection: &str) -> Vec<RawDocumentBuf> {
    db.collection::<RawDocumentBuf>(collection)
        .find(doc! {})
        .sort(doc! {"_id": 1})
        .await
        .unwrap()
        .try_collect()
        .await
        .unwrap()
}

async fn expect(db: &Database, collection: &str, expected: impl Into<Vec<Document>>) {
    eventually_eq(collection, expected.into(), async || all(db, collection).await).await;
}

async fn dead_letters(opgate: &Opgate) -> Vec<Value> {
    opgate.cli(&["dead-letters", "list", "--json"]).await.success().json_lines()
}
