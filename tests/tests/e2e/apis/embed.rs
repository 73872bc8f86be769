//! The `embed` step.

use std::sync::{
    Arc,
    atomic::{AtomicU16, Ordering::SeqCst},
};

use bson::doc;
use opgate_tests::{Embedder, Reply, Search, eventually};
use serde_json::{Value, json};

use super::{Shop, assert_causes, causes, problem};

#[tokio::test]
async fn a_real_model_finds_a_product_by_meaning_and_is_asked_once_for_each_text() {
    let (shop, embedder) = tokio::join!(Shop::open(), Embedder::start());
    let (search, index, long) = (Search::shared(), shop.db.name(), "far too many words ".repeat(300));
    let products = [
        doc! {"_id": "kettle", "name": "Electric kettle", "description": "Boils water in a minute"},
        doc! {"_id": "boots", "name": "Hiking boots", "description": "Leather, for rough trails"},
        doc! {"_id": "long", "name": "Manual", "description": &long},
        doc! {"_id": "lamp", "name": "Desk lamp"},
        doc! {"_id": "blank"},
    ];
    shop.insert("products", products).await;
    let step = |more| {
        format!(
            "embed: {{url: '${{EMBED_URL}}', model: all-minilm, as: vector, text: '{{document.name}} {{document.description}}'{more}}}"
        )
    };
    let whole = format!("backfill: true, steps: [{}], sinks: [$INDEX]", step(""));
    let cut = format!("steps: [{}], sinks: [rest: {{url: '$API'}}]", step(", max_chars: 200"));
    let opgate =
        shop.opgate(&[("products", &whole), ("manuals", &cut)]).env("EMBED_URL", &embedder.url()).start().await;
    shop.insert("manuals", [doc! {"name": "Manual", "description": &long}]).await;

    let indexed =
        eventually("the backfill", async || Some(search.documents(index).await).filter(|all| all.len() == 4)).await;
    assert_causes(&causes(&opgate, 1).await, &["step 1 (embed)"]);
    assert_eq!(indexed["blank"], json!({}));
    assert_eq!(shop.api.wait_events(1).await[0]["document"]["vector"].as_array().unwrap().len(), 384);
    for (question, product) in
        [("something for making tea", "kettle"), ("shoes for the mountains", "boots"), ("light to read by", "lamp")]
    {
        let wanted = embedder.vector(question).await;
        let likeness = |id: &&str| -> f64 {
            indexed[*id]["vector"].as_array().unwrap().iter().zip(&wanted).map(|(a, b)| a.as_f64().unwrap() * b).sum()
        };
        assert_eq!(
            ["kettle", "boots", "lamp"].into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))),
            Some(product)
        );
    }

    // With the server gone, all of this can only come from the cache.
    embedder.process().kill();
    shop.collection("products").delete_one(doc! {"_id": "long"}).await.unwrap();
    shop.collection("products").update_one(doc! {"_id": "kettle"}, doc! {"$set": {"price": 30}}).await.unwrap();
    opgate.until("the price", async || search.documents(index).await["kettle"]["price"] == 30).await;
    opgate.cli(&["verify", "products"]).await.success();
    opgate.cli(&["reindex", "products"]).await.success();
    let rebuilt = search.documents(index).await;
    assert!(rebuilt.len() == 4 && indexed.iter().all(|(id, document)| rebuilt[id]["vector"] == document["vector"]));
}

#[tokio::test]
async fn a_failing_server_is_an_outage_and_a_wrong_vector_is_a_dead_letter() {
    let (shop, status) = (Shop::open().await, Arc::new(AtomicU16::new(400)));
    let shared = status.clone();
    shop.api.reply_with(move |request| {
        if request.path != "/v1/embeddings" {
            return Reply::ok();
        }
        let item = |(index, text): (usize, &Value)| match text.as_str().unwrap() {
            "short" => json!({"index": index, "embedding": [1.0]}),
            text => json!({"index": index, "embedding": [text.len(), 0.5]}),
        };
        let data: Vec<_> = request.json()["input"].as_array().unwrap().iter().enumerate().rev().map(item).collect();
        Reply::status(shared.load(SeqCst)).body(json!({"data": data}).to_string())
    });
    let route = "steps: [embed: {url: '$API/v1', model: m, text: '{document.name}', as: vector, batch_size: 8,
      headers: {X-Team: a}, auth: {bearer_file: ./key}}], sinks: [rest: {url: '$API/out'}]";
    let opgate = shop.opgate(&[("products", route)]).file("key", "k").start().await;

    shop.insert("products", (0..40).map(|n| doc! {"name": "x".repeat(n % 20 + 1)})).await;
    problem(&opgate, "answered 400").await;
    status.store(500, SeqCst);
    problem(&opgate, "answered 500").await;
    status.store(200, SeqCst);

    for request in shop.accepted("/out", 40).await {
        let document = request.json()["document"].take();
        assert_eq!(document["vector"][0].as_f64(), Some(document["name"].as_str().unwrap().len() as f64));
    }
    let requests = shop.accepted("/v1", 1).await;
    let sizes: Vec<_> = requests.iter().map(|request| request.json()["input"].as_array().unwrap().len()).collect();
    assert!(sizes.iter().all(|size| *size <= 8) && sizes.iter().any(|size| *size > 1), "{sizes:?}");
    assert_eq!([requests[0].header("authorization"), requests[0].header("x-team")], [Some("Bearer k"), Some("a")]);

    shop.insert("products", [doc! {"name": "short"}, doc! {"name": "beside it"}]).await;
    shop.accepted("/out", 41).await;
    assert_causes(&causes(&opgate, 1).await, &["the vector has 1 numbers, and not 2"]);
}
