//! Order, formats and batches.

use bson::{Binary, DateTime, Decimal128, Regex, doc, spec::BinarySubtype};
use opgate_tests::{Opgate, Reply, Webhook, eventually_eq};
use serde_json::{Value, json};

use super::{Shop, ids};

#[tokio::test]
async fn awkward_values_arrive_as_documented_with_and_without_a_script() {
    let shop = Shop::open().await;
    let routes = [
        "sinks: [rest: {url: '${HOOK}/bare'}]",
        "steps: [transform: {script: 'e => e'}], sinks: [rest: {url: '${HOOK}/transformed'}]",
        "steps: [map: {script: 'd => d'}], sinks: [rest: {url: '${HOOK}/mapped'}]",
        "sinks: [rest: {url: '${HOOK}/extended', format: extended}]",
    ];
    let _opgate = shop.opgate(&routes).start().await;
    let regex = Regex { pattern: "^a".try_into().unwrap(), options: "i".try_into().unwrap() };
    let awkward = doc! {
        "_id": 1,
        "v": [f64::NAN, f64::INFINITY],
        "decimal": "1234567890123456789.01".parse::<Decimal128>().unwrap(),
        "long": 9_007_199_254_740_993_i64,
        "date": DateTime::from_millis(400_000_000_000_000),
        "inside": [[Binary { subtype: BinarySubtype::Uuid, bytes: (0..16).collect() }], [regex]],
    };

    shop.insert([awkward.clone(), doc! {"_id": 2}]).await;

    let requests = shop.hook.wait_accepted(8).await;
    let of = |path, id: Value| {
        let found = requests.iter().find(|request| request.path == path && request.json()["key"]["_id"] == id);
        found.unwrap_or_else(|| panic!("{path} got no document {id}"))
    };
    let plain = concat!(
        r#""document":{"_id":1,"v":[null,null],"decimal":1234567890123456789.01,"long":9007199254740993,"#,
        r#""date":"9999-12-31T23:59:59.999Z","inside":[["00010203-0405-0607-0809-0a0b0c0d0e0f"],"#,
        r#"[{"$regularExpression":{"pattern":"^a","options":"i"}}]]}"#,
    );
    for path in ["/bare", "/transformed", "/mapped"] {
        assert!(of(path, json!(1)).text().contains(plain), "{path}: {}", of(path, json!(1)).text());
        assert_eq!(of(path, json!(2)).json()["document"], json!({"_id": 2}));
    }
    let extended = of("/extended", json!({"$numberInt": "1"})).json();
    assert_eq!(extended["document"], bson::Bson::from(awkward).into_canonical_extjson());
}

#[tokio::test]
async fn batches_share_a_url_and_keep_each_document_in_order_through_failures() {
    let shop = Shop::open().await;
    let _opgate = shop.run("url: '${HOOK}/{op}', batch: {max_events: 7}, concurrency: 3").await;
    let mut random = fastrand::Rng::with_seed(7);
    shop.hook.reply_with(move |_| Reply::status(if random.u8(..10) == 0 { 500 } else { 200 }));
    shop.hook.hold();

    shop.insert((0..20).map(|id| doc! {"_id": id, "n": 0})).await;
    shop.orders().update_many(doc! {}, doc! {"$set": {"n": 1}}).await.unwrap();
    shop.orders().delete_many(doc! {}).await.unwrap();
    shop.insert((0..20).map(|id| doc! {"_id": id, "n": 2})).await;
    shop.hook.release();

    let history = |id: i64| {
        let (mut seen, own) = (std::collections::HashSet::new(), shop.hook.events());
        let first_arrivals =
            own.iter().filter(|event| event["key"]["_id"] == id && seen.insert(event["id"].to_string()));
        first_arrivals.map(|event| event["op"].as_str().unwrap().to_owned()).collect::<Vec<_>>().join(" ")
    };
    let whole = vec!["insert update delete insert".to_owned(); 20];
    eventually_eq("each document's history", whole, async || (0..20).map(history).collect()).await;
    let requests = shop.hook.requests();
    for request in &requests {
        assert!(request.json().is_array() && request.events().len() <= 7);
        assert!(request.events().iter().all(|event| event["op"] == request.path[1..]));
    }
    assert!(requests.iter().any(|request| request.events().len() > 1));
    assert_eq!(ids(&shop.hook.events()).len(), 20);
}

/// The router passes a full batch on as it is to a queue that gets all of it, and packs a new one for any other.
#[tokio::test]
async fn a_backlog_reaches_each_route_in_order_whether_it_takes_whole_batches_or_parts() {
    let shop = Shop::open().await;
    let route = |name, query| {
        let sink = format!("rest: {{url: '${{HOOK}}/{name}', batch: {{max_events: 500}}, concurrency: 1}}");
        format!("  - {{name: {name}, match: {{namespace: {}{query}}}, sinks: [{sink}]}}\n", shop.db.name())
    };
    let routes = route("all", "") + &route("most", ", query: {rare: false}");
    let config = format!("sources: {{shop: {{uri: '{}'}}}}\nroutes:\n{routes}", shop.mongo.uri());
    let _opgate = Opgate::new(&config).env("HOOK", &shop.hook.url()).start().await;

    let is_rare = |id: &i64| id % 700 == 350;
    shop.insert((0..3000).map(|id| doc! {"_id": id, "rare": is_rare(&id), "note": "n".repeat(1000)})).await;

    shop.hook.wait_events(3000 + 2996).await;
    let arrived = |path: &str| -> Vec<i64> {
        let events = shop.hook.requests().into_iter().filter(|request| request.path == path).flat_map(|r| r.events());
        events.map(|event| event["key"]["_id"].as_i64().unwrap()).collect()
    };
    assert_eq!(arrived("/all"), Vec::from_iter(0..3000));
    assert_eq!(arrived("/most"), Vec::from_iter((0..3000).filter(|id| !is_rare(id))));
}

/// The document is marked after the kill, which comes to the same as the first receiver marking it.
#[tokio::test]
async fn what_one_receiver_has_handled_reaches_the_other_after_a_crash() {
    let (shop, other) = tokio::join!(Shop::open(), Webhook::start());
    shop.insert([doc! {"_id": 1}]).await;
    let sinks = format!("[rest: {{url: '${{HOOK}}'}}, {{name: other, rest: {{url: '{}'}}}}]", other.url());
    let config =
        shop.config(&[&format!("sinks: {sinks}")]).replace("match: {", "match: {query: {due: 1, handled: null}, ");
    let opgate = shop.opgate(&[]).file("opgate.yaml", &config).start().await;
    // A writer's first batch is always stored.
    shop.insert([doc! {"_id": 0, "due": 1}]).await;
    tokio::join!(shop.hook.wait_events(1), other.wait_events(1));

    other.reply_with(|_| Reply::status(503));
    shop.orders().update_one(doc! {"_id": 1}, doc! {"$set": {"due": 1}}).await.unwrap();
    shop.hook.wait_events(2).await;
    opgate.kill();
    shop.orders().update_one(doc! {"_id": 1}, doc! {"$set": {"handled": true}}).await.unwrap();
    other.reply_with(|_| Reply::ok());
    opgate.restart().await;
    eventually_eq("both documents", vec![0, 1], async || ids(&other.events())).await;
}
