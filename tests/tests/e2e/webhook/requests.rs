//! URLs, headers, signatures and pace.

use std::{collections::BTreeSet, time::Duration};

use bson::doc;

use super::{Shop, dead_letters};

#[tokio::test]
async fn signatures_verify_with_the_standards_own_library_under_either_secret() {
    let [new, old, other] =
        ["bmV3IHNlY3JldCBvZiAyNCBieXRlcyEh", "b2xkIHNlY3JldCwgMjUgYnl0ZXMgbG9uZw==", "bm90IG91cnM="]
            .map(|key| format!("whsec_{key}"));
    let shop = Shop::open().await;
    let sinks = "sinks: [
      rest: {name: one, url: '${HOOK}/one', secret: ['${NEW}', '${OLD}'], headers: {Authorization: 'Bearer ${TOKEN}'}},
      rest: {name: batch, url: '${HOOK}/batch', secret: ['${NEW}', '${UNSET:-}'], batch: {max_events: 5}},
      rest: {name: get, url: '${HOOK}/get', secret: '${NEW}', method: GET}]";
    let _opgate = shop.opgate(&[sinks]).env("NEW", &new).env("OLD", &old).env("TOKEN", "t0ken").start().await;

    shop.insert([doc! {"_id": 1, "name": "Åse \"☕\""}]).await;

    let requests = shop.hook.wait_accepted(3).await;
    for request in &requests {
        let verifies = |secret: &str| {
            standardwebhooks::Webhook::new(secret).unwrap().verify(&request.body, &request.headers).is_ok()
        };
        let is_one = request.path == "/one";
        assert_eq!([verifies(&new), verifies(&old), verifies(&other)], [true, is_one, false], "{}", request.path);
        assert_eq!(request.header("authorization"), is_one.then_some("Bearer t0ken"));
        assert_eq!(request.body.is_empty(), request.method == "GET");
        assert_eq!(request.header("content-type"), (request.method != "GET").then_some("application/json"));
        let parts: Vec<_> = request.header("traceparent").unwrap().split('-').map(str::len).collect();
        assert_eq!(parts, [2, 32, 16, 2]);
    }
    assert_eq!(requests.iter().map(|request| request.header("webhook-id").unwrap()).collect::<BTreeSet<_>>().len(), 3);
}

#[tokio::test]
async fn a_documents_values_stay_text_in_the_url() {
    let shop = Shop::open().await;
    let opgate = shop.run("url: '${HOOK}/api/{document.name}/item?q={document.name}', concurrency: 1").await;
    let encoded = [
        ("../../admin", "..%2F..%2Fadmin"),
        ("a?b=c&d#e", "a%3Fb%3Dc%26d%23e"),
        ("@other.invalid\\", "%40other.invalid%5C"),
        ("%2e%2e", "%252e%252e"),
        ("a b\r\nX: é", "a%20b%0D%0AX%3A%20%C3%A9"),
        ("{db}${HOOK}", "%7Bdb%7D%24%7BHOOK%7D"),
    ];
    let too_long = "x".repeat(70_000);

    shop.insert(["..", ".", "", &too_long].map(|name| doc! {"name": name})).await;
    shop.insert([doc! {"nameless": true}]).await;
    shop.insert(encoded.map(|(name, _)| doc! {"name": name})).await;

    let paths: Vec<_> = shop.hook.wait_accepted(encoded.len()).await.into_iter().map(|request| request.path).collect();
    assert_eq!(paths, encoded.map(|(_, text)| format!("/api/{text}/item?q={text}")));
    let letters = dead_letters(&opgate, 5).await;
    assert_eq!(
        letters.iter().filter(|letter| letter["cause"].as_str().unwrap().contains("{document.name}")).count(),
        4
    );
}

#[tokio::test]
async fn a_rate_limit_spaces_the_requests() {
    let shop = Shop::open().await;
    let _opgate = shop.run("url: '${HOOK}', rate_limit: 10/s").await;
    let start = std::time::Instant::now();

    shop.insert((0..12).map(|id| doc! {"_id": id})).await;

    shop.hook.wait_accepted(12).await;
    // Lower bounds, which load cannot break.
    for (n, request) in (0..).zip(shop.hook.requests()) {
        assert!(request.at - start >= Duration::from_millis(100) * n, "request {n} came early");
    }
}
