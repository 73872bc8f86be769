//! The configs of docs/atlas.md that write only to MongoDB, run as they are but for the names of their databases.

use bson::{Bson, Document, doc, oid::ObjectId};
use mongodb::Database;
use opgate_tests::{Mongo, Opgate, eventually, eventually_eq, opgate, output, repository};

use super::{all, expect};

/// Also runs its own `tests`, with no variable set.
async fn start(name: &str) -> (Database, Opgate) {
    let path = repository().join(format!("examples/atlas/{name}.yaml"));
    output(opgate(&["test", "-c", path.to_str().unwrap()])).await.success();
    let mongo = Mongo::shared().await;
    let db = mongo.database();
    db.run_command(doc! {"create": "orders", "changeStreamPreAndPostImages": {"enabled": name == "archive"}})
        .await
        .unwrap();
    let config = std::fs::read_to_string(path).unwrap().replace("shop", db.name());
    let config = format!("{config}state: {{database: {}_state}}\n", db.name());
    (db, Opgate::new(&config).env("MONGO_URI", mongo.uri()).start().await)
}

#[tokio::test]
async fn audit_log() {
    let (db, _opgate) = start("audit-log").await;
    let (orders, id) = (db.collection("orders"), ObjectId::new());
    orders.insert_one(doc! {"_id": id, "total": 5_i64}).await.unwrap();
    orders.update_one(doc! {}, doc! {"$set": {"address.city": "Oslo"}}).await.unwrap();
    orders.delete_one(doc! {}).await.unwrap();

    let log = eventually("three entries", async || Some(all(&db, "audit").await).filter(|log| log.len() == 3)).await;
    assert_eq!(Vec::from_iter(log.iter().map(|entry| entry.get_str("op").unwrap())), ["insert", "update", "delete"]);
    assert_eq!(log[0].get_document("document").unwrap(), &doc! {"_id": id, "total": 5_i64});
    assert!(log[2].get_datetime("time").is_ok());
}

#[tokio::test]
async fn updated_at() {
    let (db, _opgate) = start("updated-at").await;
    let products = db.collection::<Document>("products");
    let stamp = async || all(&db, "products").await[0].get_datetime("updatedAt").ok().copied();
    products.insert_one(doc! {"name": "Kettle"}).await.unwrap();
    let first = eventually("a stamp", stamp).await;
    products.replace_one(doc! {}, doc! {"name": "Cup"}).await.unwrap();
    assert!(eventually("another stamp", stamp).await >= first);
}

#[tokio::test]
async fn counter() {
    let ((db, _opgate), id) = (start("counter").await, ObjectId::new());
    db.collection("orders").insert_many(vec![doc! {"customerId": id}; 3]).await.unwrap();
    expect(&db, "customers", [doc! {"_id": id, "orders": 3}]).await;
}

#[tokio::test]
async fn copied_field() {
    let (db, _opgate) = start("copied-field").await;
    db.collection("orders").insert_many([7, 7, 8].map(|id| doc! {"customerId": id})).await.unwrap();
    let customers = db.collection("customers");
    customers.insert_one(doc! {"_id": 7, "name": "Ada"}).await.unwrap();
    customers.update_one(doc! {}, doc! {"$set": {"name": "Ada King"}}).await.unwrap();

    let names =
        async || Vec::from_iter(all(&db, "orders").await.iter().map(|order| order.get("customerName").cloned()));
    let new = Some(Bson::from("Ada King"));
    eventually_eq("the copies", vec![new.clone(), new, None], names).await;
}

#[tokio::test]
async fn cascading_delete() {
    let (db, _opgate) = start("cascading-delete").await;
    let orders = [(1, 7), (2, 8), (3, 7)].map(|(id, customer)| doc! {"_id": id, "customerId": customer});
    db.collection::<Document>("orders").insert_many(&orders).await.unwrap();
    db.collection("customers").insert_one(doc! {"_id": 7}).await.unwrap();
    db.collection::<Document>("customers").delete_one(doc! {}).await.unwrap();
    expect(&db, "orders", &orders[1..2]).await;
}

#[tokio::test]
async fn archive() {
    let (db, _opgate) = start("archive").await;
    let order = doc! {"_id": ObjectId::new(), "total": "12.50".parse::<bson::Decimal128>().unwrap()};
    db.collection::<Document>("orders").insert_one(&order).await.unwrap();
    db.collection::<Document>("orders").delete_one(doc! {}).await.unwrap();
    let kept = eventually("the archive", async || all(&db, "deleted_orders").await.pop()).await;
    assert_eq!(kept.get_document("order").unwrap(), &order);
}
