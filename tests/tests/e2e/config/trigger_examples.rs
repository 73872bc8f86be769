//! The low-stock alert and the weekly digest, as the manual shows them.

use bson::doc;
use opgate_tests::{Mongo, Opgate, Webhook, repository};
use serde_json::json;

use super::opgate_in;

/// The example, which this page must show, once its own `tests` have passed.
async fn example(name: &str, page: &str) -> String {
    let read = |path: String| std::fs::read_to_string(repository().join(path)).unwrap();
    let config = read(format!("examples/{name}"));
    opgate_in(&repository().join("examples"), &["test", "-c", name]).await.success();
    assert!(
        read(format!("docs/{page}")).contains(config.split("\ntests:").next().unwrap()),
        "{page} differs from {name}"
    );
    config
}

#[tokio::test]
async fn low_stock_is_reported_once_and_so_is_its_end() {
    let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
    let db = mongo.database();
    let config = example("low-stock.yaml", "transitions.md").await.replace("shop", db.name());
    let products = db.collection("products");
    products.insert_one(doc! {"_id": 1, "name": "Kettle", "stock": 6}).await.unwrap();
    let _running = Opgate::new(&config).env("MONGO_URI", mongo.uri()).env("WEBHOOK_URL", &hook.url()).start().await;

    for change in [-1, -1, -1, -1, 20] {
        products.update_one(doc! {"_id": 1}, doc! {"$inc": {"stock": change}}).await.unwrap();
    }

    let posted = Vec::from_iter(hook.wait_accepted(2).await.iter().map(|request| request.json()["text"].clone()));
    assert_eq!(posted, ["Kettle is running low", "Kettle needs no order any more"]);
}

#[tokio::test]
async fn the_digest_sums_up_the_unshipped_orders() {
    let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
    let db = mongo.database();
    let config = example("weekly-digest.yaml", "schedules.md").await.replace("shop", db.name());
    let orders = ["new", "paid", "paid", "shipped"].map(|status| doc! {"status": status});
    db.collection("orders").insert_many(orders).await.unwrap();
    let config = config.replace("0 9 * * MON", "* * * * * *");
    let _running = Opgate::new(&config).env("MONGO_URI", mongo.uri()).env("WEBHOOK_URL", &hook.url()).start().await;

    let digest = hook.wait_accepted(1).await.remove(0).json();
    assert_eq!(digest["unshipped"], json!([{"_id": "new", "orders": 1}, {"_id": "paid", "orders": 2}]));
    assert!(digest["week"].as_str().is_some_and(|week| week.ends_with(".000Z")), "{digest}");
}
