//! The configs in examples/ and the README, run as they are but for the name of their database.

use bson::{Document, doc};
use mongodb::Database;
use opgate_tests::{Mongo, Opgate, Search, Webhook, eventually_eq, repository};
use serde_json::json;

use super::opgate_in;

struct Example {
    db: Database,
    hook: Webhook,
    opgate: Opgate,
}

/// Also runs its own `tests`. It is not started yet.
async fn example(name: &str) -> Example {
    let directory = repository().join("examples");
    opgate_in(&directory, &["test", "-c", name]).await.success();
    let read = |name| std::fs::read_to_string(directory.join(name)).unwrap();
    let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
    let db = mongo.database();
    let opgate = Opgate::new(&read(name).replace("shop", db.name()))
        .file("product.js", &read("product.js"))
        .env("MONGO_URI", mongo.uri())
        .env("WEBHOOK_URL", &hook.url())
        .env("SEARCH_URL", Search::shared().url());
    Example { db, hook, opgate }
}

#[tokio::test]
async fn the_readme_posts_an_order_when_it_is_paid_and_at_no_other_time() {
    let readme = std::fs::read_to_string(repository().join("README.md")).unwrap();
    let config = readme.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
    let db = mongo.database();
    // One request at a time, so that nothing can arrive after the last order.
    let config = config
        .replace("shop", db.name())
        .replace("http://localhost:9000/paid\"", &format!("{}/paid\", concurrency: 1", hook.url()));
    let running = Opgate::new(&config).env("MONGO_URI", mongo.uri()).start().await;
    let orders = db.collection("orders");
    let set = async |id: i32, fields| orders.update_one(doc! {"_id": id}, doc! {"$set": fields}).await.unwrap();

    orders.insert_one(doc! {"_id": 1, "status": "paid"}).await.unwrap();
    orders.insert_many([2, 3, 4].map(|id| doc! {"_id": id, "status": "new"})).await.unwrap();
    set(2, doc! {"status": "paid"}).await;
    orders.replace_one(doc! {"_id": 3}, doc! {"status": "paid"}).await.unwrap();
    set(2, doc! {"note": "a later edit"}).await;
    orders.delete_many(doc! {"_id": {"$in": [1, 4]}}).await.unwrap();
    orders.insert_one(doc! {"_id": 5, "status": "paid"}).await.unwrap();

    running.until("the last order", async || hook.events().iter().any(|event| event["key"]["_id"] == 5)).await;
    let posted: Vec<_> = hook.events().iter().map(|event| json!([event["op"], event["key"]["_id"]])).collect();
    assert_eq!(json!(posted), json!([["insert", 1], ["update", 2], ["replace", 3], ["insert", 5]]));
    assert!(!running.stderr().contains("warning:"), "{}", running.stderr());
}

#[tokio::test]
async fn inserts_are_formatted_and_posted() {
    let Example { db, hook, opgate } = example("post-inserts.yaml").await;
    let _running = opgate.start().await;

    db.collection("users").insert_one(doc! {"_id": 1, "name": "Ada"}).await.unwrap();

    let request = hook.wait_accepted(1).await.remove(0);
    assert_eq!((&*request.method, &*request.path), ("POST", "/signups"));
    assert_eq!(request.json(), json!({"id": 1, "text": "Ada signed up"}));
}

#[tokio::test]
async fn a_drop_calls_the_webhook() {
    let Example { db, hook, opgate } = example("notify-on-drop.yaml").await;
    let _running = opgate.start().await;

    db.collection("carts").insert_one(doc! {}).await.unwrap();
    db.collection::<Document>("carts").drop().await.unwrap();

    let request = hook.wait_accepted(1).await.remove(0);
    assert_eq!((&request.path, &request.json()["op"]), (&format!("/dropped/{}/carts", db.name()), &json!("drop")));
}

#[tokio::test]
async fn an_index_follows_a_collection_through_a_script() {
    let Example { db, opgate, .. } = example("sync-to-search.yaml").await;
    let (products, search, index) = (db.collection("products"), Search::shared(), format!("{}-products", db.name()));
    products.insert_one(doc! {"_id": 1, "name": "Kettle", "cents": 2450, "cost": 900}).await.unwrap();
    let _running = opgate.start().await;
    let indexed = async || json!(search.documents(&index).await);
    eventually_eq("the backfill", json!({"1": {"name": "Kettle", "price": 24.5}}), indexed).await;

    products.insert_one(doc! {"_id": 2, "name": "Cup", "cents": 350}).await.unwrap();
    products.update_one(doc! {"_id": 1}, doc! {"$set": {"hidden": true}}).await.unwrap();

    eventually_eq("the changes", json!({"2": {"name": "Cup", "price": 3.5}}), indexed).await;
}

#[tokio::test]
async fn the_changes_of_matching_collections_are_put() {
    let Example { db, hook, opgate } = example("put-changes.yaml").await;
    let _running = opgate.start().await;

    for name in ["staff", "stock_oslo"] {
        let collection = db.collection(name);
        collection.insert_one(doc! {"_id": 7, "count": 4, "note": "low"}).await.unwrap();
        collection.update_one(doc! {}, doc! {"$set": {"count": 3}, "$unset": {"note": 1}}).await.unwrap();
    }

    let request = hook.wait_accepted(1).await.remove(0);
    assert_eq!((&*request.method, &*request.path), ("PUT", "/api/stock_oslo"));
    assert_eq!(request.json(), json!({"id": 7, "set": {"count": 3}, "unset": ["note"]}));
}
