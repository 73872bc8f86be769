//! Reaching the cluster: credentials, certificates, several nodes, and what it refuses.

use bson::doc;
use opgate_tests::{Authority, Opgate, Reply, Webhook};
use serde_json::{Value, json};

use super::{Shop, dead_letter, dead_letters, numbered, problem, proxy::Proxy, warnings};

fn route(name: &str, options: &str) -> String {
    format!("{{name: {name}, match: {{namespace: DB.items}}, sinks: [{{elastic: {{index: DB.{name}, {options}}}}}]}}")
}

#[tokio::test]
async fn credentials_and_a_private_authority_are_used_and_their_lack_is_explained() {
    let (shop, authority) = (Shop::new().await, Authority::generate());
    let proxy = Proxy::before(&shop.search).await;
    proxy.rules().credentials = vec!["Basic YW5uOnMzY3JldA==", "ApiKey a2V5"];
    let url = proxy.secure_url(&authority).await;
    let trusted = format!("url: '{url}', tls: {{ca_file: '{}'}}", authority.ca_file());
    let routes = [
        route("untrusted", &format!("url: '{url}', api_key: '${{KEY}}'")),
        route("refused", &format!("{trusted}, user: ann, password: '${{WRONG}}'")),
        route("basic", &format!("{trusted}, user: ann, password: '${{RIGHT}}'")),
        route("keyed", &format!("{trusted}, api_key: '${{KEY}}'")),
        route("inline", "url: '${WITH_USER}'"),
        route("unverified", &format!("url: '{url}', tls: {{verify: false}}, api_key: '${{KEY}}'")),
    ];
    let opgate = Opgate::new(&shop.config("", &routes.each_ref().map(String::as_str)));
    let opgate = opgate.env("KEY", "a2V5").env("RIGHT", "s3cret").env("WRONG", "gu3ss");
    let opgate = opgate.env("WITH_USER", &proxy.url().replace("//", "//ann:s3cret@")).start().await;
    shop.insert("items", numbered(1..2)).await;
    for index in ["basic", "keyed", "inline", "unverified"] {
        shop.holds(index, json!({"1": {"n": 1}})).await;
    }
    assert!(warnings(&opgate).await.contains("with `verify: false`"));
    let untrusted = problem(&opgate, 0, "tls.ca_file").await;
    assert!(untrusted.contains(&url), "{untrusted}");
    problem(&opgate, 1, "refused the credentials").await;
    assert!(shop.indexes("DB.untrusted").await.is_empty());

    proxy.rules().credentials.push("Basic YW5uOmd1M3Nz");
    shop.holds("refused", json!({"1": {"n": 1}})).await;
    let shown = opgate.logs() + &opgate.cli(&["status", "--json"]).await.stdout;
    assert!(["a2V5", "s3cret", "gu3ss"].iter().all(|secret| !shown.contains(secret)), "{shown}");
}

#[tokio::test]
async fn a_node_that_fails_is_passed_over_and_only_an_oversized_document_is_given_up() {
    let (shop, down, sick) = (Shop::new().await, Webhook::start().await, Webhook::start().await);
    let proxy = Proxy::before(&shop.search).await;
    down.close();
    sick.reply_with(|_| Reply::status(503));
    proxy.rules().max_bytes = Some(100_000);
    let urls = format!("url: ['{}', '{}', '{}']", down.url(), sick.url(), proxy.url());
    let opgate = shop.run(&[&route("items", &urls)]).await;
    shop.insert(
        "items",
        (0..11).map(|id| doc! {"_id": id, "text": "x ".repeat(if id == 4 { 100_000 } else { 15_000 })}),
    )
    .await;
    shop.mirrors("items", "items", doc! {"_id": {"$ne": 4}}).await;
    assert!(dead_letter(&opgate).await["cause"].to_string().contains("413"));
    assert!(!sick.requests().is_empty());
}

#[tokio::test]
async fn only_the_dead_letter_has_the_servers_whole_reason() {
    let shop = Shop::new().await;
    let opgate = shop.run(&[&route("items", "url: URL, create: {mappings: {properties: {n: {type: long}}}}")]).await;
    shop.insert("items", [doc! {"_id": 1, "n": "pr1vate"}]).await;
    let reason = dead_letter(&opgate).await["response"].to_string();
    assert!(reason.contains("caused by") && reason.contains("pr1vate"), "{reason}");
    opgate.wait_for_log("dead letter: ").await;
    assert!(!(opgate.logs() + &opgate.cli(&["status", "--json"]).await.stdout).contains("pr1vate"));
}

#[tokio::test]
async fn a_blocked_or_closed_index_is_waited_for() {
    let shop = Shop::new().await;
    shop.request("PUT", "DB.items", json!({"settings": {"blocks.write": true}})).await;
    let opgate = shop.run(&[&route("items", "url: URL")]).await;
    shop.insert("items", numbered(1..2)).await;
    problem(&opgate, 0, "lift the index's block").await;
    shop.request("PUT", "DB.items/_settings", json!({"blocks.write": false})).await;
    shop.mirrors("items", "items", doc! {}).await;

    shop.request("POST", "DB.items/_close", Value::Null).await;
    shop.insert("items", numbered(2..3)).await;
    problem(&opgate, 0, "open the index").await;
    shop.request("POST", "DB.items/_open", Value::Null).await;
    shop.mirrors("items", "items", doc! {}).await;
    assert!(dead_letters(&opgate).await.is_empty());
}

#[tokio::test]
async fn a_proxys_404_and_the_limit_on_shards_are_waited_out() {
    let shop = Shop::new().await;
    let proxy = Proxy::before(&shop.search).await;
    let searching = format!("url: '{}', delete_index_pattern: DB.items", proxy.url());
    let huge = "url: URL, create: {settings: {number_of_shards: 1000, number_of_replicas: 1000}}";
    let opgate = shop.run(&[&route("items", &searching), &route("huge", huge)]).await;
    shop.insert("items", numbered(1..3)).await;
    shop.mirrors("items", "items", doc! {}).await;

    proxy.rules().unrouted = Some("/_search");
    shop.delete("items", 1).await;
    problem(&opgate, 0, "something other than the cluster answered 404").await;
    proxy.rules().unrouted = None;
    shop.mirrors("items", "items", doc! {}).await;

    problem(&opgate, 1, "cluster.max_shards_per_node").await;
    shop.request("PUT", "DB.huge", json!({})).await;
    shop.mirrors("huge", "items", doc! {}).await;
    assert!(dead_letters(&opgate).await.is_empty());
}
