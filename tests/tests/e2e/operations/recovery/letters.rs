//! Rescuing dead letters, choosing among them, and making one with `opgate skip`.

use bson::doc;
use opgate_tests::{Opgate, Reply, Request, eventually, eventually_eq, until};

use super::{
    super::{apply, shows, status},
    Shop, expect_letters, listed,
};

fn version(request: &Request) -> u64 {
    request.header("opgate-version").unwrap().parse().unwrap()
}

#[tokio::test]
async fn a_rerun_passes_the_original_change_through_the_fixed_steps_for_each_sink() {
    let shop = Shop::open().await;
    let config = |factor: i32, label: &str| {
        shop.with_routes(&format!(
            r#"
  - name: orders
    match: {{namespace: $DB.orders}}
    steps: [map: {{script: "d => ({{...d, n: d.n * {factor}}})"}}, transform: {{script: "e => {label} + e.document.n"}}]
    sinks: [rest: {{name: a, url: $HOOK/a}}, rest: {{name: b, url: $HOOK/b}}]"#
        ))
    };
    let opgate = Opgate::run(&config(100, "'wrong '")).await;
    let refusal = |request: &Request| if request.text().contains("300") { 409 } else { 422 };
    shop.hook.reply_with(move |request| {
        Reply::status(if request.text().contains("wrong") { refusal(request) } else { 200 })
    });
    for id in 1..=3 {
        shop.put(id, id).await;
    }
    expect_letters(&opgate, 6).await;
    for sink in 0..2 {
        shows(&opgate, &format!("/routes/0/sinks/{sink}/publisher/queue_batches"), 0).await;
    }

    let text = opgate.cli(&["dead-letters", "list", "--limit", "1"]).await.success().stdout;
    let lines: Vec<_> = text.lines().collect();
    assert!(lines[1].starts_with('4') && lines[1].contains("422") && lines[2].starts_with('2'), "{text}");
    for (filters, count) in [
        (&["--cause", "409 conflict"][..], 2),
        (&["--id", "1", "--id", "3"], 4),
        (&["--route", "orders/b"], 3),
        (&["--route", "orders", "--since", "1h", "--id", "2"], 2),
        (&["--since", "2999-01-01T00:00:00Z"], 0),
    ] {
        assert_eq!(listed(&opgate, filters).await.len(), count, "{filters:?}");
    }
    let unchosen = opgate.cli(&["dead-letters", "discard"]).await;
    assert!(unchosen.code == 2 && unchosen.stderr.contains("--cause"), "{}", unchosen.stderr);
    assert_eq!(opgate.cli(&["dead-letters", "list", "--since", "lately"]).await.code, 2);

    // The first fix throws, so each sink's letter becomes one of the steps.
    apply(&opgate, &config(2, "e.no.such"), &[]).await.success();
    opgate.cli(&["dead-letters", "replay", "--route", "orders", "--rerun"]).await.success();
    until("letters of the steps", async || listed(&opgate, &["--cause", "step 2"]).await.len() == 6).await;
    expect_letters(&opgate, 6).await;
    opgate.cli(&["dead-letters", "discard", "--id", "3"]).await.success();
    apply(&opgate, &config(2, "'right '"), &[]).await.success();
    opgate.cli(&["dead-letters", "replay", "--since", "1h", "--rerun"]).await.success();
    for sink in ["/a", "/b"] {
        shop.expect_texts(sink, &["right 2", "right 4"]).await;
    }
    expect_letters(&opgate, 0).await;
}

#[tokio::test]
async fn a_plain_replay_warns_of_a_later_change_and_current_sends_the_document_as_it_is() {
    let shop = Shop::open().await;
    let routes = r#"
  - name: orders
    match: {namespace: $DB.orders, ops: [insert, replace, delete]}
    steps: [transform: {script: "e => [e.key._id, e.op, e.document?.n ?? 'gone'].join(' ')"}]
    sinks: [rest: {url: $HOOK/put}]"#;
    let opgate = Opgate::run(&shop.with_routes(routes)).await;
    shop.hook.reply_with(|request| Reply::status(if request.text().contains("insert") { 422 } else { 200 }));
    for id in 1..=4 {
        shop.put(id, 1).await;
    }
    shop.put(2, 2).await;
    shop.put(3, 2).await;
    shop.orders().delete_one(doc! {"_id": 4}).await.unwrap();
    expect_letters(&opgate, 4).await;
    shop.expect_texts("/put", &["2 replace 2", "3 replace 2", "4 delete gone"]).await;
    shop.hook.reply_with(|_| Reply::ok());

    let replay =
        async |flags: &[&str]| opgate.cli(&[&["dead-letters", "replay"], flags].concat()).await.success().stderr;
    let (unchanged, changed) = (replay(&["--id", "1"]).await, replay(&["--id", "2"]).await);
    assert!(!unchanged.contains("later change") && changed.contains("had a later change"), "{unchanged}\n{changed}");
    expect_letters(&opgate, 2).await;
    replay(&["--route", "orders", "--current"]).await;
    let expected =
        ["1 insert 1", "2 insert 1", "2 replace 2", "3 read 2", "3 replace 2", "4 delete gone", "4 delete gone"];
    shop.expect_texts("/put", &expected).await;
    expect_letters(&opgate, 0).await;

    let version =
        |text: &str| version(shop.received("/put").iter().find(|request| request.text().contains(text)).unwrap());
    assert!(version("2 insert") < version("2 replace") && version("3 replace") <= version("3 read"));

    let advice = changed.split('`').nth(1).unwrap().replace('\'', "");
    opgate.cli(&Vec::from_iter(advice.split(' ').skip(1))).await.success();
    let last =
        async || shop.received("/put").iter().map(|it| it.text().replace('"', "")).rfind(|text| text.starts_with('2'));
    eventually_eq("the receiver's state", Some("2 replace 2".to_owned()), last).await;
}

#[tokio::test]
async fn skip_frees_a_sink_that_waits_on_one_event_whether_it_is_parked_or_in_flight() {
    let shop = Shop::open().await;
    let routes = "[{name: orders, match: {namespace: $DB.orders}, sinks: [rest: {url: $HOOK/orders, timeout: 3s, retry: {for: 1h}}]}]";
    let opgate = Opgate::run(&shop.with_routes(&format!(" {routes}"))).await;
    shop.hook.reply_with(|request| match request.json()["document"]["n"].as_i64() {
        Some(500) => Reply::status(500).header("retry-after", "3000"),
        Some(429) => Reply::status(429).after(std::time::Duration::from_secs(1)),
        _ => Reply::ok(),
    });
    let tried = async |n: i32| {
        let find = async || shop.hook.requests().iter().map(Request::json).find(|event| event["document"]["n"] == n);
        eventually("a try", find).await["id"].as_str().unwrap().to_owned()
    };

    // Nothing is behind it, so the sink cannot tell it from an outage.
    shop.put(1, 500).await;
    let event = tried(500).await;
    shows(&opgate, "/routes/0/sinks/0/publisher/parked_events", 1).await;
    assert_eq!(opgate.cli(&["skip", "orders", "42"]).await.code, 2);
    let skipped = opgate.cli(&["skip", "orders/rest", &event, "--json"]).await.success().json();
    assert_eq!(skipped["queues"][0], "sink.orders.rest");
    assert_eq!(expect_letters(&opgate, 1).await[0]["event_id"], event);
    shows(&opgate, "/routes/0/sinks/0/publisher/queue_batches", 0).await;
    until("the end of the failure", async || {
        status(&opgate).await["routes"][0]["sinks"][0]["publisher"]["state"] != "failing"
    })
    .await;

    shop.put(2, 429).await;
    shop.put(2, 1).await;
    opgate.cli(&["skip", "orders", &tried(429).await]).await.success();
    shop.expect_delivered("orders", 2..3).await;
    let letters = expect_letters(&opgate, 2).await;
    assert!(letters[1]["cause"].as_str().unwrap().starts_with("skipped with `opgate skip`"), "{letters:?}");
    let unknown = opgate.cli(&["skip", "orders", &"7".repeat(32)]).await;
    assert!(unknown.code == 1 && unknown.stderr.contains("is not retrying"), "{}", unknown.stderr);
}

#[tokio::test]
async fn the_letters_of_a_step_that_was_removed_are_replayed_also_during_a_pause() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&shop.config(&[("orders", "{filter: {script: 'd => d.no.such'}}")])).await;
    shop.insert(1..=2).await;
    expect_letters(&opgate, 2).await;
    shows(&opgate, "/routes/0/steps/queue_batches", 0).await;
    assert_eq!(opgate.cli(&["dead-letters", "discard", "--route", "orders", "--cause", ""]).await.code, 2);

    opgate.cli(&["pause", "orders"]).await.success();
    let waits = opgate.cli(&["dead-letters", "replay", "--id", "1"]).await.success().stderr;
    assert!(waits.contains("after `opgate resume orders`"), "{waits}");
    apply(&opgate, &shop.config(&[("orders", "")]), &[]).await.success();
    opgate.cli(&["dead-letters", "replay", "--route", "orders"]).await.success();
    opgate.cli(&["resume", "orders"]).await.success();
    shop.expect_delivered("orders", 1..3).await;
    expect_letters(&opgate, 0).await;
}
