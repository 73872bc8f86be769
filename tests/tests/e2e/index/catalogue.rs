//! `examples/catalogue.yaml`, with a real embeddings server.

use bson::doc;
use opgate_tests::{Embedder, Opgate, eventually_eq, repository};
use serde_json::{Value, json};

use super::{Shop, dead_letters};

/// The shared server may lack a plugin for nearest neighbours, so this compares the stored vectors.
#[tokio::test]
async fn a_variant_is_found_by_meaning_and_follows_all_three_collections() {
    let (shop, embedder) = tokio::join!(Shop::new(), Embedder::start());
    let product = |id: i32, name: &str, description: &str, skus: &[&str]| {
        let variants = Vec::from_iter(skus.iter().map(|sku| doc! {"sku": *sku, "cost": 3}));
        doc! {"_id": id, "name": name, "description": description, "categoryId": id, "cost": 2, "variants": variants}
    };
    let products = [
        product(1, "Kettle", "Boils a litre of water in two minutes", &["k1", "k2"]),
        product(2, "Boots", "Leather footwear for mountain trails", &["b1"]),
    ];
    shop.insert("products", products).await;
    shop.insert("categories", [doc! {"_id": 1, "name": "Kitchen"}, doc! {"_id": 2, "name": "Outdoors"}]).await;
    shop.insert("reviews", [5, 4].map(|stars| doc! {"_id": stars, "productId": 1, "stars": stars})).await;
    let config = std::fs::read_to_string(repository().join("examples/catalogue.yaml")).unwrap();
    let config = config.replace("shop-", "DB.").replace("shop.", "DB.") + "state: {database: DB_state}\n";
    let opgate = Opgate::new(&shop.named(&config)).env("MONGO_URI", &shop.uri).env("SEARCH_URL", shop.search.url());
    let opgate = opgate.env("EMBED_URL", &embedder.url()).start().await;

    let rows = async || {
        let row = |(id, copy): (String, Value)| {
            assert!(!copy.to_string().contains("cost") && copy["variants"].is_null(), "{id}");
            json!([id, copy["category"]["name"], copy["rating"]["count"], copy["rating"]["stars"]])
        };
        json!(Vec::from_iter(shop.copies("catalogue").await.into_iter().map(row)))
    };
    let expected = json!([["b1", "Outdoors", 0, null], ["k1", "Kitchen", 2, 4.5], ["k2", "Kitchen", 2, 4.5]]);
    eventually_eq("the backfill", expected, rows).await;

    for (question, name) in [("something to make hot tea with", "Kettle"), ("hiking shoes", "Boots")] {
        let wanted = embedder.vector(question).await;
        let closeness = |copy: &Value| -> f64 {
            copy["vector"].as_array().unwrap().iter().zip(&wanted).map(|(a, b)| a.as_f64().unwrap() * b).sum()
        };
        let copies = shop.copies("catalogue").await;
        let nearest = copies.iter().max_by(|a, b| closeness(&a.1).total_cmp(&closeness(&b.1))).unwrap();
        assert_eq!(nearest.1["name"], name, "{question}");
    }

    // No text changes from here on, so the cache has every vector.
    embedder.process().kill();
    shop.set("categories", 2, doc! {"name": "Hiking"}).await;
    shop.set("reviews", 4, doc! {"productId": 2}).await;
    shop.set("products", 2, doc! {"variants": [{"sku": "b1"}, {"sku": "k2", "cost": 9}]}).await;
    shop.set("products", 1, doc! {"variants": [{"sku": "k1"}]}).await;
    let expected = json!([["b1", "Hiking", 1, 4.0], ["k1", "Kitchen", 1, 5.0], ["k2", "Hiking", 1, 4.0]]);
    eventually_eq("the changes", expected, rows).await;
    opgate.cli(&["verify", "catalogue"]).await.success();
    assert!(dead_letters(&opgate).await.is_empty());
}
