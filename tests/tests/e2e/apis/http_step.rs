//! The `http` step.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use bson::doc;
use opgate_tests::{Reply, Search, eventually_eq};
use serde_json::json;

use super::{Shop, assert_causes, causes};

#[tokio::test]
async fn the_answer_joins_the_document_and_only_a_bad_event_is_a_dead_letter() {
    let (shop, is_down) = (Shop::open().await, Arc::new(AtomicBool::new(false)));
    let down = is_down.clone();
    shop.api.reply_with(move |request| match request.path.strip_prefix("/geo/") {
        None => Reply::ok(),
        Some(_) if down.load(SeqCst) => Reply::status(500),
        Some("refused") => Reply::status(422),
        Some("crash") => Reply::status(500),
        Some(city) => Reply::ok().body(json!({"city": city, "id": {"$oid": "text"}}).to_string()),
    });
    let route =
        "steps: [http: {url: '$API/geo/{document.city}', method: GET, as: place.geo, cache: 1h, retry: {for: 100ms}}],
      sinks: [rest: {url: '$API/out'}]";
    let opgate = shop.opgate(&[("people", route)]).start().await;

    shop.insert("people", (0..40).map(|id| doc! {"_id": id, "city": if id % 2 == 0 { "oslo" } else { "bergen" }}))
        .await;
    for request in shop.accepted("/out", 40).await {
        let document = request.json()["document"].take();
        assert_eq!(document["place"], json!({"geo": {"city": document["city"], "id": {"$oid": "text"}}}));
    }
    assert_eq!(shop.requests("/geo").len(), 2);

    // Cached events go on succeeding, which says nothing about the API.
    is_down.store(true, SeqCst);
    shop.insert("people", [doc! {"city": "bodo"}]).await;
    let has_been_tried = async || {
        shop.insert("people", [doc! {"city": "oslo"}]).await;
        shop.requests("/geo/bodo").len() >= 6
    };
    opgate.until("more tries than a bad event gets", has_been_tried).await;
    is_down.store(false, SeqCst);
    opgate
        .until("the delivery", async || shop.requests("/out").iter().any(|request| request.text().contains("bodo")))
        .await;

    shop.insert("people", [doc! {"city": "refused"}, doc! {"city": "crash"}, doc! {}]).await;
    opgate.until("a failure", async || !shop.requests("/geo/crash").is_empty()).await;
    let mut n = 0;
    let has_given_up = async || {
        n += 1;
        shop.insert("people", [doc! {"city": format!("town{n}")}]).await;
        causes(&opgate, 0).await.len() >= 3
    };
    opgate.until("the dead letters", has_given_up).await;
    assert_causes(&causes(&opgate, 3).await, &["answered 422", "answered 500", "step 1 (http): `url`"]);
}

#[tokio::test]
async fn a_post_is_paced_and_verify_repeats_none() {
    let shop = Shop::open().await;
    shop.api.reply_with(|request| Reply::ok().body(json!({"score": request.json()["total"]}).to_string()));
    let route = "steps: [http: {url: '$API/score', body: {total: '{document.total}'}, as: risk, rate_limit: 20/s}], sinks: [$INDEX]";
    let opgate = shop.opgate(&[("orders", route)]).start().await;
    let start = std::time::Instant::now();

    shop.insert("orders", (0..6).map(|id| doc! {"_id": id, "total": id * 10})).await;

    let scores = async || {
        Vec::from_iter(
            Search::shared().documents(shop.db.name()).await.into_values().map(|it| it["risk"]["score"].clone()),
        )
    };
    eventually_eq("the index", (0..6).map(|id| json!((id * 10).to_string())).collect(), scores).await;
    // A lower bound, which load cannot break.
    assert!(shop.requests("/score")[5].at - start >= std::time::Duration::from_millis(250));
    let verified = opgate.cli(&["verify", "orders"]).await;
    assert!(verified.code != 0 && verified.stdout.contains("6 failed"), "{}{}", verified.stdout, verified.stderr);
    assert_eq!(shop.requests("/score").len(), 6);
    assert_eq!(Search::shared().count(shop.db.name()).await, 6);
}
