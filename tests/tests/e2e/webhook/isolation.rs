//! One bad document or host holds up nothing else.

use std::{collections::BTreeMap, time::Duration};

use bson::{Document, doc};
use opgate_tests::{Opgate, Reply, Request, Webhook, eventually, eventually_eq, until};
use serde_json::Value;

use super::{Shop, dead_letters, ids, sink_status};

fn padded(id: i32, n: i32, bytes: usize) -> Document {
    doc! {"_id": id, "n": n, "text": "x".repeat(bytes)}
}

/// Reads the `_id` from the path, since parsing large bodies is slow in a debug build.
fn id_of(request: &Request) -> i64 {
    request.path.rsplit('/').next().unwrap().parse().unwrap()
}

fn count_accepted(hook: &Webhook) -> usize {
    hook.accepted().iter().map(id_of).collect::<std::collections::BTreeSet<_>>().len()
}

/// Each document's `n`, in the order in which each first arrived.
fn changes(hook: &Webhook, is_meant: impl Fn(i64) -> bool) -> BTreeMap<i64, Vec<i64>> {
    let mut changes = BTreeMap::<_, Vec<_>>::new();
    for request in hook.accepted().iter().filter(|request| is_meant(id_of(request))) {
        let (seen, n) = (changes.entry(id_of(request)).or_default(), request.json()["document"]["n"].as_i64().unwrap());
        seen.extend((!seen.contains(&n)).then_some(n));
    }
    changes
}

impl Shop {
    async fn replace(&self, document: Document) {
        self.orders().replace_one(doc! {"_id": document.get("_id")}, document).upsert(true).await.unwrap();
    }
}

async fn parked(opgate: &Opgate) -> Value {
    sink_status(opgate).await["parked_events"].clone()
}

#[tokio::test]
async fn a_failing_document_is_parked_survives_a_crash_and_returns_in_order() {
    let shop = Shop::open().await;
    let opgate = shop.run("url: '${HOOK}/{key._id}', retry: {for: 1h, statuses: [409]}").await;
    shop.hook.reply_with(|request| Reply::status(if id_of(request) == 0 { 409 } else { 200 }));

    for n in 0..60 {
        shop.replace(padded(0, n, 500_000)).await;
    }
    shop.insert((1..=1500).map(|id| padded(id, 0, 20_000))).await;

    eventually_eq("the other documents", 1500, async || count_accepted(&shop.hook)).await;
    eventually_eq("the parked changes", Value::from(60), async || parked(&opgate).await).await;
    let is_running = |status: &Value| status["state"] == "running" && status["failing_documents"] == 1;
    let status = eventually("one failing document", async || Some(sink_status(&opgate).await).filter(is_running)).await;
    assert!(status["oldest_waiting"].as_i64() > Some(0) && status["last_success"].as_i64() > Some(0), "{status}");

    opgate.process().kill();
    shop.replace(padded(0, 60, 1)).await;
    shop.hook.reply_with(|_| Reply::ok());
    opgate.restart().await;
    eventually_eq("the end of parking", Value::from(0), async || parked(&opgate).await).await;
    let newest = || shop.hook.accepted().iter().rfind(|request| id_of(request) == 0).map(|request| request.body.len());
    until("the newest change", async || newest().is_some_and(|bytes| bytes < 1000)).await;
    assert_eq!(changes(&shop.hook, |id| id == 0)[&0], Vec::from_iter(0..=60));
    assert!(dead_letters(&opgate, 0).await.is_empty());
}

#[tokio::test]
async fn each_change_of_a_document_that_always_fails_becomes_a_dead_letter() {
    let shop = Shop::open().await;
    let opgate = shop.run("url: '${HOOK}/{key._id}', retry: {for: 1s}").await;
    shop.hook.reply_with(|request| Reply::status(if id_of(request) == 0 { 500 } else { 200 }));

    for n in 0..5 {
        shop.replace(padded(0, n, 4 << 20)).await;
    }
    shop.insert((1..=10).map(|id| padded(id, 0, 1))).await;

    assert_eq!(dead_letters(&opgate, 5).await.len(), 5);
    eventually_eq("the other documents", 10, async || count_accepted(&shop.hook)).await;
}

#[tokio::test]
async fn a_busy_document_on_a_slow_endpoint_holds_up_no_other() {
    let shop = Shop::open().await;
    let _opgate = shop.run("url: '${HOOK}/{key._id}'").await;
    shop.hook.reply_with(|request| Reply::ok().after(Duration::from_secs(if id_of(request) == 0 { 3 } else { 0 })));

    for n in 0..100 {
        shop.replace(padded(0, n, 300_000)).await;
    }
    shop.insert((1..=10).map(|id| padded(id, 0, 1))).await;

    eventually_eq("the other documents", 10, async || changes(&shop.hook, |id| id != 0).len()).await;
    shop.hook.reply_with(|_| Reply::ok());
    until("the busy document", async || shop.hook.accepted().len() >= 110).await;
    assert_eq!(changes(&shop.hook, |id| id == 0)[&0], Vec::from_iter(0..100));
}

#[tokio::test]
async fn a_request_that_hangs_holds_up_none_that_began_with_it() {
    let shop = Shop::open().await;
    let _opgate = shop.run("url: '${HOOK}/{key._id}', timeout: 10m").await;
    shop.hook.reply_with(|request| Reply::ok().after(Duration::from_secs(if id_of(request) == 0 { 600 } else { 0 })));

    // A document's second change is sent only once its first request is known to have ended.
    shop.insert((0..=100).map(|id| padded(id, 0, 1))).await;
    shop.orders().update_many(doc! {}, doc! {"$set": {"n": 1}}).await.unwrap();

    let others = async || shop.hook.accepted().iter().filter(|request| id_of(request) != 0).count();
    eventually_eq("both changes of the other documents", 200, others).await;
}

#[tokio::test]
async fn good_documents_get_past_a_run_of_bad_ones() {
    let shop = Shop::open().await;
    let sinks = "{name: one, url: '${HOOK}/one'}}, {rest: {name: many, url: '${HOOK}/many', batch: {max_events: 1000}}";
    let _opgate = shop.opgate(&[&format!("sinks: [{{rest: {sinks}}}]")]).start().await;
    shop.hook.reply_with(|request| Reply::status(if request.text().contains("\"bad\"") { 500 } else { 200 }));

    shop.insert((0..600).map(|id| doc! {"_id": id, if id < 500 { "bad" } else { "good" }: "x".repeat(5000)})).await;

    for path in ["/one", "/many"] {
        let accepted = || shop.hook.accepted().into_iter().filter(|request| request.path == path);
        let events = async || ids(&Vec::from_iter(accepted().flat_map(|request| request.events())));
        eventually_eq(path, Vec::from_iter(500..600), events).await;
    }
}

#[tokio::test]
async fn a_404_is_an_outage_unless_other_events_are_accepted() {
    let shop = Shop::open().await;
    let opgate = shop.run("url: '${HOOK}/{key._id}'").await;
    shop.hook.reply_with(|_| Reply::status(404));
    for (n, id) in (0..3).flat_map(|n| (1..=5).map(move |id| (n, id))) {
        shop.replace(padded(id, n, 1)).await;
    }
    let lasted = |requests: Vec<Request>| Some(requests.last()?.at - requests[0].at);
    until("a lasting outage", async || lasted(shop.hook.requests()) > Some(Duration::from_secs(4))).await;
    assert_eq!(sink_status(&opgate).await["state"], "failing");

    shop.hook.reply_with(|request| Reply::status(if id_of(request) == 6 { 404 } else { 200 }));
    let all = BTreeMap::from_iter((1..=5).map(|id| (id, vec![0, 1, 2])));
    eventually_eq("every change, in order", all, async || changes(&shop.hook, |_| true)).await;
    assert!(dead_letters(&opgate, 0).await.is_empty());

    shop.insert([padded(6, 0, 1), padded(7, 0, 1)]).await;
    let letters = dead_letters(&opgate, 1).await;
    assert!(letters.len() == 1 && letters[0]["cause"].as_str().unwrap().contains("404"), "{letters:?}");
}

#[tokio::test]
async fn a_host_that_is_down_or_hangs_holds_up_no_other() {
    let (shop, down, hanging) = (Shop::open().await, Webhook::start().await, Webhook::start().await);
    down.close();
    hanging.hold();
    let urls = [&down, &hanging, &shop.hook].map(Webhook::url);
    let script = format!("e => {urls:?}.map(host => ({{url: host + \"/\" + e.key._id}}))");
    let opgate = shop.run(&format!("target: {{script: '{script}', allow_hosts: 127.0.0.1}}, concurrency: 4")).await;

    shop.insert((0..200).map(|id| padded(id, 0, 20_000))).await;
    for id in 0..20 {
        shop.replace(padded(id, 1, 1)).await;
    }

    let all = BTreeMap::from_iter((0..200).map(|id| (id, if id < 20 { vec![0, 1] } else { vec![0] })));
    until("the host that is up", async || shop.hook.accepted().len() >= 220).await;
    assert_eq!((changes(&shop.hook, |_| true), shop.hook.requests().len()), (all.clone(), 220));
    until("the outage in status", async || sink_status(&opgate).await["state"] == "failing").await;

    opgate.restart().await;
    down.reopen().await;
    hanging.release();
    for hook in [&down, &hanging] {
        eventually_eq("a host that is back", all.clone(), async || changes(hook, |_| true)).await;
    }
    eventually_eq("the end of parking", Value::from(0), async || parked(&opgate).await).await;
    assert!(dead_letters(&opgate, 0).await.is_empty());
}

#[tokio::test]
async fn parked_events_keep_their_order_when_the_sink_is_changed_to_another_target() {
    let (shop, old) = (Shop::open().await, Webhook::start().await);
    old.reply_with(|request| Reply::status(if id_of(request) == 0 { 500 } else { 200 }));
    let rest = |to: String| format!("sinks: [rest: {{{to}, retry: {{for: 1h}}}}]");
    let target = |hook: &Webhook, method: &str| {
        let script = format!("e => ({{url: \"{}/\" + e.key._id, verb: \"{method}\"}})", hook.url());
        rest(format!("target: {{script: '{script}', allow_hosts: 127.0.0.1}}"))
    };
    let opgate = shop.opgate(&[&rest(format!("url: '{}/{{key._id}}'", old.url()))]).start().await;

    for (n, next) in [target(&old, "PUT"), target(&shop.hook, "POST")].iter().enumerate() {
        shop.replace(padded(0, n as i32, 1)).await;
        shop.replace(padded(1, n as i32, 1)).await;
        eventually_eq("the parked changes", Value::from(n + 1), async || parked(&opgate).await).await;
        opgate.write("next.yaml", &shop.config(&[next]));
        opgate.cli(&["apply", "-c", "next.yaml"]).await.success();
        let is_moved = || old.requests().iter().any(|request| request.method == "PUT" && id_of(request) == 0);
        until("the parked change to go where the script says", async || is_moved()).await;
    }
    shop.replace(padded(0, 2, 1)).await;

    let all = BTreeMap::from([(0, vec![0, 1, 2])]);
    eventually_eq("the changes at the new host", all, async || changes(&shop.hook, |id| id == 0)).await;
    eventually_eq("the end of parking", Value::from(0), async || parked(&opgate).await).await;
}

#[tokio::test]
async fn a_delete_waits_out_a_gateway_that_answers_404_to_everything() {
    let shop = Shop::open().await;
    let script = format!("e => ({{url: \"{}/\" + e.key._id, verb: e.document.verb}})", shop.hook.url());
    let opgate = shop.run(&format!("target: {{script: '{script}', allow_hosts: 127.0.0.1}}, concurrency: 1")).await;
    shop.hook.reply_with(|_| Reply::status(404));

    shop.insert([doc! {"_id": 1, "verb": "PUT"}, doc! {"_id": 2, "verb": "DELETE"}]).await;
    until("the delete", async || shop.hook.requests().iter().any(|request| request.method == "DELETE")).await;
    shop.hook.reply_with(|_| Reply::ok());

    eventually_eq("both requests", 2, async || count_accepted(&shop.hook)).await;
    assert!(dead_letters(&opgate, 0).await.is_empty());
}

#[tokio::test]
async fn a_route_is_unhealthy_while_most_of_its_events_become_dead_letters() {
    let shop = Shop::open().await;
    let opgate = shop.opgate(&["sinks: [rest: {url: '${HOOK}/{key._id}'}]", "sinks: [log]"]).start().await;
    let check = async || opgate.cli(&["status", "--check", "--json"]).await;
    // Readiness does not wait for the sinks to start.
    until("health at the start", async || check().await.code == 0).await;
    shop.hook.reply_with(|request| Reply::status(if id_of(request) < 30 { 400 } else { 422 }));

    shop.insert((0..100).map(|id| doc! {"_id": id})).await;
    dead_letters(&opgate, 100).await;
    for _ in ["before a restart", "after it"] {
        // The sink's report may be from when only the first orders had failed.
        let has_cause = |status: &Value| {
            let sink = &status["routes"][0]["sinks"][0]["publisher"];
            sink["state"] == "degraded" && sink["problem"]["cause"].to_string().contains("answered 422")
        };
        let current = async || Some(opgate.cli(&["status", "--json"]).await.success().json()).filter(has_cause);
        let status = eventually("`degraded`, with the commonest cause", current).await;
        assert_eq!(check().await.code, 1);
        let health = [&status["healthy"], &status["routes"][0]["healthy"], &status["ready"]];
        assert_eq!(health, [false, false, true], "{status}");
        until("the other route's health", async || opgate.metric("opgate_route_healthy", &["r1"]).await == 1.0).await;
        opgate.restart().await;
    }

    shop.hook.reply_with(|_| Reply::ok());
    opgate.cli(&["dead-letters", "replay", "--route", "r0"]).await.success();
    until("health after the replay", async || check().await.code == 0).await;
}
