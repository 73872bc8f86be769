//! `opgate explain`.

use bson::{Document, Uuid, doc, oid::ObjectId};
use opgate_tests::{Opgate, Reply, Webhook, eventually_eq, until};
use serde_json::Value;

use super::{Shop, shows};

const CONFIG: &str = "
sources:
  shop: {uri: '${MONGO_URI}'}
  direct: {uri: '${MONGO_URI}', read: oplog}
state: {database: $DB_state}
routes:
  - {name: inserts, source: shop, match: {namespace: $DB.orders, ops: [insert]}, sinks: [log]}
  - {name: paid, source: shop, match: {namespace: $DB.orders, query: {total: 5, status: paid}}, sinks: [log]}
  - {name: totals, source: shop, match: {namespace: $DB.orders, changed: [total]}, sinks: [log]}
  - {name: scripted, source: shop, match: {namespace: $DB.orders, script: 'e => e.op == \"update\"'}, sinks: [log]}
  - {name: follows, source: shop, match: {namespace: $DB.orders, query: {status: new}, follow: true}, sinks: [log]}
  - name: filtered
    source: shop
    match: {namespace: $DB.orders}
    steps: [{transform: {script: 'e => 1'}}, {filter: {script: 'doc => doc.status == \"paid\"'}}]
    sinks: [log]
  - name: broken
    source: shop
    match: {namespace: $DB.orders, ops: [insert]}
    steps: [{transform: {script: 'e => e.no.such'}}]
    sinks: [log]
  - name: held
    source: shop
    match: {namespace: $DB.orders, ops: [update]}
    steps: [{call_once: {url: '$HOOK/once'}}, {transform: {script: 'e => ({status: e.document.status})'}}]
    sinks: [{rest: {url: '$HOOK/held/{key._id}?key=Lit3ral'}}]
  - {name: first, source: shop, match: {namespace: $DB.orders, ops: [insert]}, stop: true, sinks: [{rest: {url: '$HOOK'}}]}
  - {name: last, source: shop, match: {namespace: $DB.orders}, sinks: [log]}
  - {name: other, source: shop, match: {namespace: $DB.others}, sinks: [log]}
  - {name: oplog, source: direct, match: {namespace: $DB.orders}, sinks: [log]}
";

/// For each change, its op, and each route with its condition, or else its sink's state, or else its verdict.
fn summary(lines: &[Value]) -> Vec<String> {
    let route = |route: &Value| {
        let words = [&route["condition"], &route["sinks"][0]["state"], &route["verdict"]];
        let word = words.into_iter().filter_map(Value::as_str).find(|word| !word.is_empty()).unwrap();
        format!(" {}:{word}", route["route"].as_str().unwrap())
    };
    let change = |line: &Value| {
        Some(line["op"].as_str()?.to_owned() + &String::from_iter(line["routes"].as_array()?.iter().map(route)))
    };
    lines.iter().filter_map(change).collect()
}

#[tokio::test]
async fn each_route_says_which_condition_turned_a_change_away_or_what_became_of_it() {
    let shop = Shop::open().await;
    shop.hook.reply_with(|request| Reply::status(if request.path == "/" { 400 } else { 200 }));
    let config = CONFIG.replace("$DB", shop.database.name()).replace("$HOOK", &shop.hook.url());
    let opgate = Opgate::new(&config).env("MONGO_URI", shop.mongo.uri()).start().await;
    opgate.cli(&["pause", "held"]).await.success();
    let (orders, id) = (shop.database.collection::<Document>("orders"), ObjectId::new());
    let (namespace, hex) = (orders.namespace().to_string(), id.to_hex());
    let since = opgate_event::date_text(bson::DateTime::now().timestamp_millis() - 2000);
    orders.insert_many([doc! {"_id": id, "status": "new", "total": 5}, doc! {"_id": 7}]).await.unwrap();
    orders.update_one(doc! {"_id": id}, doc! {"$set": {"status": "paid"}}).await.unwrap();

    let explain = async |more: &[&str]| opgate.cli(&[&["explain", &namespace, &hex], more].concat()).await.success();
    let expected = [
        "insert inserts:delivered paid:query totals:delivered scripted:script follows:delivered filtered:step \
         broken:dead_letter held:ops first:dead_letter last:stop",
        "update inserts:ops paid:delivered totals:changed scripted:delivered follows:delivered filtered:delivered \
         broken:ops held:waiting first:ops last:delivered",
        "now inserts:matched paid:matched totals:matched scripted:script follows:matched filtered:matched \
         broken:failed held:matched first:matched last:stop",
        "insert oplog:delivered",
        "update oplog:delivered",
        "now oplog:matched",
    ];
    let verdicts = async || summary(&explain(&["--since", &since, "--json"]).await.json_lines());
    eventually_eq("every verdict", expected.map(String::from).to_vec(), verdicts).await;

    let text = explain(&["--since", &since, "--source", "shop"]).await.stdout;
    let request = format!(r#"would send POST {}/held/{hex}?key=«hidden» {{"status":"paid"}}"#, shop.hook.url());
    for part in [
        "judged by today's config",
        r#"paid: turned away by query: the clause `{"status":"paid"}` does not hold"#,
        "the earlier route `first` matched",
        "step 2 (filter) dropped it",
        "step 1 (call_once) was not called",
        "the route is paused",
        "answered 400",
        &request,
    ] {
        assert!(text.contains(part), "{part} is not in {text}");
    }
    assert!(!text.contains("Lit3ral") && !text.contains("oplog:"), "{text}");
    assert!(shop.hook.requests().iter().all(|request| !request.path.starts_with("/held")));

    let unknown = opgate.cli(&["explain", &namespace, "8", "--since", &since]).await.success().stdout;
    assert!(unknown.contains("no change of this document") && unknown.contains("no such document now"), "{unknown}");
    assert!(opgate.cli(&["explain", "no.route", "1"]).await.success().stdout.contains("no route's `namespace`"));
    assert_eq!(opgate.cli(&["explain", "shop.*", "1"]).await.code, 2);
    assert_eq!(opgate.cli(&["explain", &namespace, "1", "--since", "soon"]).await.code, 2);
}

#[tokio::test]
async fn a_pipeline_that_drops_a_change_is_named_and_one_accepted_request_of_two_is_no_delivery() {
    let (shop, other) = (Shop::open().await, Webhook::start().await);
    shop.hook.reply_with(|_| Reply::status(429).header("retry-after", "3600"));
    // The other host accepts its second try, which is then the event's last attempt.
    let mut statuses = [429].into_iter();
    other.reply_with(move |_| Reply::status(statuses.next().unwrap_or(200)));
    let config = "
sources:
  shop:
    uri: '${MONGO_URI}'
    pipeline: {stream: [{$match: {operationType: insert}}], read: [{$match: {card: null}}]}
routes:
  - name: orders
    match: {namespace: $DB.orders}
    sinks:
      - rest:
          target: {script: 'e => [{url: \"$HOOK\"}, {url: \"$OTHER\"}]', allow_hosts: 127.0.0.1}
";
    let config = config.replace("$DB", shop.database.name()).replace("$HOOK", &shop.hook.url());
    let opgate = Opgate::new(&config.replace("$OTHER", &other.url())).env("MONGO_URI", shop.mongo.uri()).start().await;
    let (orders, id) = (shop.database.collection::<Document>("orders"), Uuid::new());
    let (namespace, uuid) = (orders.namespace().to_string(), id.to_string());
    let since = opgate_event::date_text(bson::DateTime::now().timestamp_millis() - 2000);
    orders.insert_one(doc! {"_id": id}).await.unwrap();
    orders.update_one(doc! {"_id": id}, doc! {"$set": {"card": "Lit3ral"}}).await.unwrap();
    let attempts = async || opgate.cli(&["deliveries", "orders", "--id", &uuid, "--json"]).await.success().json_lines();
    until("two refusals and a success", async || {
        let attempts = attempts().await;
        let count = |status: i32| attempts.iter().filter(|attempt| attempt["status"] == status).count();
        count(429) >= 2 && count(200) >= 1
    })
    .await;

    let text = opgate.cli(&["explain", &namespace, &uuid, "--since", &since]).await.success().stdout;
    for part in ["rest: waiting: try", "`pipeline` of `shop` drops the update at", "drops the document as it is now"] {
        assert!(text.contains(part), "{part} is not in {text}");
    }
    assert!(["Lit3ral", "drops the insert", "no such document"].iter().all(|part| !text.contains(part)), "{text}");
}

#[tokio::test]
async fn a_dead_letter_is_found_among_too_many_to_scan() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&shop.config(&[("orders", "{transform: {script: 'e => e.no.such'}}")])).await;
    let since = opgate_event::date_text(bson::DateTime::now().timestamp_millis() - 2000);
    shop.insert(0..2001).await;
    shows(&opgate, "/routes/0/dead_letters", 2001).await;
    let namespace = format!("{}.orders", shop.database.name());
    let text = opgate.cli(&["explain", &namespace, "1042", "--since", &since]).await.success().stdout;
    assert!(text.contains("rest: dead letter") && text.contains("too many dead letters"), "{text}");
}
