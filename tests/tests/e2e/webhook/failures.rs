//! What each kind of answer leads to.

use std::time::Duration;

use bson::doc;
use opgate_tests::{Authority, Reply, Webhook, eventually_eq, until};

use super::{Shop, dead_letters, ids};

#[tokio::test]
async fn a_refused_event_is_a_dead_letter_that_survives_a_restart_and_can_be_replayed() {
    let shop = Shop::open().await;
    let opgate = shop.run("url: '${HOOK}/token-in-path/{document.name}'").await;
    let is_second = |request: &opgate_tests::Request| request.json()["key"]["_id"] == 2;
    shop.hook
        .reply_with(move |request| Reply::status(if is_second(request) { 422 } else { 200 }).body("private answer"));

    shop.insert((1..=3).map(|id| doc! {"_id": id, "name": "private-name"})).await;
    dead_letters(&opgate, 1).await;
    shop.hook.wait_events(2).await;
    opgate.restart().await;
    shop.insert([doc! {"_id": 4, "name": "private-name"}]).await;

    eventually_eq("the others", vec![1, 3, 4], async || ids(&shop.hook.events())).await;
    let letters = dead_letters(&opgate, 1).await;
    assert!(letters.len() == 1 && letters[0]["cause"].as_str().unwrap().contains("422"), "{letters:?}");
    for secret in ["private-name", "private answer", "token-in-path", &shop.hook.url()] {
        assert!(!opgate.logs().contains(secret), "the log shows {secret}");
    }

    shop.hook.reply_with(|_| Reply::ok());
    opgate.cli(&["dead-letters", "replay", letters[0]["id"].as_str().unwrap()]).await.success();
    eventually_eq("the replay", vec![1, 2, 3, 4], async || ids(&shop.hook.events())).await;
    let tries: Vec<_> = shop.hook.requests().into_iter().filter(is_second).collect();
    let (first, replay) = (&tries[0], tries.last().unwrap());
    assert_eq!((first.header("opgate-replay"), replay.header("opgate-replay")), (None, Some("true")));
    assert_eq!(first.header("webhook-id"), replay.header("webhook-id"));
}

#[tokio::test]
async fn a_batch_that_is_too_large_is_split_until_the_culprit_is_alone() {
    let shop = Shop::open().await;
    let opgate = shop.run("url: '${HOOK}', batch: {max_events: 100}, concurrency: 1").await;
    shop.hook.reply_with(|request| Reply::status(if request.body.len() > 100_000 { 413 } else { 200 }));

    shop.insert((0..11).map(|id| doc! {"_id": id, "text": "x".repeat(if id == 6 { 200_000 } else { 30_000 })})).await;

    assert_eq!(ids(&shop.hook.wait_events(10).await), [0, 1, 2, 3, 4, 5, 7, 8, 9, 10]);
    let letters = dead_letters(&opgate, 1).await;
    assert!(letters.len() == 1 && letters[0]["cause"].as_str().unwrap().contains("413"), "{letters:?}");
}

#[tokio::test]
async fn outages_are_waited_out_and_the_retry_has_the_same_id() {
    let shop = Shop::open().await;
    // If the first try timed out in a stall, its retry would not wait for Retry-After.
    let opgate = shop.run("url: '${HOOK}', timeout: 8s").await;
    shop.hook.close();
    shop.insert([doc! {"_id": 1}]).await;
    opgate.wait_for_log("cannot connect to ${HOOK}").await;

    let too_late = Reply::status(500).after(Duration::from_secs(60));
    let mut replies = [Reply::status(429).header("retry-after", "2"), Reply::status(401), too_late].into_iter();
    shop.hook.reply_with(move |_| replies.next().unwrap_or_else(Reply::ok));
    shop.hook.reopen().await;

    shop.hook.wait_events(1).await;
    let tries = shop.hook.requests();
    assert!(tries.len() >= 4 && tries.iter().all(|retry| retry.header("webhook-id") == tries[0].header("webhook-id")));
    // A lower bound, which load cannot break.
    assert!(tries[1].at - tries[0].at >= Duration::from_secs(2), "Retry-After was not honoured");
    assert!(dead_letters(&opgate, 0).await.is_empty());
}

#[tokio::test]
async fn a_redirect_is_not_followed_and_a_delete_of_what_is_gone_succeeds() {
    let shop = Shop::open().await;
    let opgate = shop.run("url: '${HOOK}/{document.status}', method: DELETE, concurrency: 1").await;
    shop.hook.reply_with(|request| Reply::status(request.path[1..].parse().unwrap()).header("location", "/200"));

    shop.insert([404, 410, 307, 204].map(|status| doc! {"status": status})).await;

    shop.hook.wait_accepted(1).await;
    let letters = dead_letters(&opgate, 1).await;
    assert!(letters.len() == 1 && letters[0]["cause"].as_str().unwrap().contains("307"), "{letters:?}");
    let mut paths: Vec<_> = shop.hook.requests().into_iter().map(|request| request.path).collect();
    paths.retain(|path| path != "/307");
    assert_eq!(paths, ["/404", "/410", "/204"]);
}

#[tokio::test]
async fn certificates_are_verified_by_default_and_the_error_names_the_endpoint() {
    let (shop, authority) = (Shop::open().await, Authority::generate());
    let (open, mutual) = (Webhook::with_tls(&authority, false).await, Webhook::with_tls(&authority, true).await);
    let ca = format!("ca_file: '{}'", authority.ca_file());
    let identity =
        format!("cert_file: '{}', key_file: '{}'", authority.file("client.crt"), authority.file("client.key"));
    let sinks = [
        ("trusting", &open, ca.clone()),
        ("default", &open, String::new()),
        ("known", &mutual, format!("{ca}, {identity}")),
        ("anonymous", &mutual, ca),
    ]
    .map(|(name, hook, tls)| format!("rest: {{name: {name}, url: '{}/{name}', tls: {{{tls}}}}}", hook.url()));
    let opgate = shop.opgate(&[&format!("sinks: [{}]", sinks.join(", "))]).start().await;

    shop.insert([doc! {"_id": 1}]).await;

    let has_line = |parts: [&str; 2]| opgate.logs().lines().any(|line| parts.iter().all(|part| line.contains(part)));
    until("the unknown authority's error", async || has_line([&open.url(), "tls.ca_file"])).await;
    until("the missing identity's error", async || has_line([&mutual.url(), "anonymous"])).await;
    for (hook, path) in [(&open, "/trusting"), (&mutual, "/known")] {
        hook.wait_accepted(1).await;
        assert!(hook.requests().iter().all(|request| request.path == path));
    }
    assert!(dead_letters(&opgate, 0).await.is_empty());
}
