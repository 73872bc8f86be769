//! A change of the config takes effect at one position, however far behind Opgate is.

use bson::{Document, doc};
use opgate_tests::{Nats, Opgate, Reply, Webhook, eventually, until};
use serde_json::Value;

use super::{Shop, apply, shows, status};

/// The path and the document's id of each accepted request, in order of arrival and without repeats.
fn arrivals(hook: &Webhook) -> Vec<(String, i64)> {
    let mut arrivals = Vec::new();
    for request in hook.accepted() {
        let arrival = (request.path.clone(), request.json()["key"]["_id"].as_i64().unwrap());
        arrivals.extend((!arrivals.contains(&arrival)).then_some(arrival));
    }
    arrivals
}

/// Waits until each path has had exactly these ids.
async fn arrive(hook: &Webhook, expected: &[(&str, std::ops::Range<i64>)]) {
    let each = expected.iter().flat_map(|(path, ids)| ids.clone().map(|id| ((*path).to_owned(), id)));
    let sorted = |mut arrivals: Vec<_>| {
        arrivals.sort();
        arrivals
    };
    opgate_tests::eventually_eq("the deliveries", sorted(each.collect()), async || sorted(arrivals(hook))).await;
}

async fn tailer_has_read(opgate: &Opgate, count: u64) {
    until("the tailer", async || opgate.metric("opgate_events_total", &["source.", "done"]).await >= count as f64)
        .await;
}

fn gaps(status: &Value) -> Vec<String> {
    let gaps = status["sources"][0]["tailer"]["gaps"].as_array().into_iter().flatten();
    gaps.map(|gap| gap["cause"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn a_backlog_is_matched_shaped_and_delivered_under_the_config_that_it_was_read_under() {
    let (shop, nats) = (Shop::open().await, Nats::start().await);
    let config = |name: &str, ids: &str| {
        let steps = format!("{{transform: {{script: 'e => ({{key: e.key, shape: \"{name}\"}})'}}}}");
        shop.config(&[(name, &steps)]).replace(".orders}", &format!(".orders, query: {{_id: {ids}}}}}"))
    };
    let tailer = Opgate::stage("tailer", &nats).spawn();
    let control = Opgate::control(&config("first", "{$lt: 10}"), &nats).start().await;
    // With no router, every change waits in the first queue.
    shop.insert(0..20).await;
    tailer_has_read(&tailer, 20).await;
    let edited = config("second", "{$gte: 25}").replace("name: second", "name: first");
    apply(&control, &edited, &[]).await.success();
    shop.insert(20..40).await;
    tailer_has_read(&tailer, 40).await;
    let replaced = apply(&control, &config("third", "{$gte: 0}"), &[]).await.success();
    assert!(replaced.stdout.contains("sink.first.rest"), "{}", replaced.stdout);
    shop.insert(40..45).await;

    let _stages = ["router", "processor", "publisher-rest"].map(|stage| Opgate::stage(stage, &nats).spawn());
    arrive(&shop.hook, &[("/first", 0..10), ("/second", 25..40), ("/third", 40..45)]).await;
    assert!(shop.hook.accepted().iter().all(|request| request.json()["shape"] == request.path[1..]));
    assert!(arrivals(&shop.hook).is_sorted_by_key(|(path, _)| path.clone()), "a new sink overtook the one it replaced");
    shows(&control, "/removed", Value::Array(Vec::new())).await;
    assert_eq!(gaps(&status(&control).await), [""; 0]);
}

#[tokio::test]
async fn a_renamed_route_sink_and_source_keep_their_backlog_pause_dead_letters_and_followed_documents() {
    let shop = Shop::open().await;
    let config = |source: &str, route: &str, sink: &str| {
        let (uri, database, url) = (shop.mongo.uri(), shop.database.name(), shop.hook.url());
        format!(
            "sources: {{{source}: {{uri: '{uri}'}}}}\nstate: {{database: {database}_state}}
routes:
  - name: {route}
    match: {{namespace: {database}.orders, query: {{n: {{$exists: false}}}}, follow: true}}
    backfill: true
    sinks: [{{rest: {{name: {sink}, url: '{url}/hook'}}}}, {{stats: {{}}}}]"
        )
    };
    shop.insert([0]).await;
    shop.hook.reply_with(|request| Reply::status(if request.json()["key"]["_id"] == 1 { 400 } else { 200 }));
    let opgate = Opgate::run(&config("shop", "old", "a")).await;
    // A scan that was still running would read the next order too.
    opgate.wait_for_log("scan finished").await;
    shop.hook.wait_events(1).await;
    shop.insert([1]).await;
    shows(&opgate, "/routes/0/dead_letters", 1).await;
    opgate.cli(&["pause", "old"]).await.success();
    shop.insert(2..5).await;

    let renamed = apply(&opgate, &config("shop", "new", "b"), &[]).await.success();
    assert!(renamed.stdout.starts_with("rename route old to new\nrename sink old/a to new/b\n"), "{}", renamed.stdout);
    opgate.stop().await;
    shop.insert(5..8).await;
    shop.database.collection::<Document>("orders").update_one(doc! {"_id": 0}, doc! {"$set": {"n": 1}}).await.unwrap();
    opgate.write("opgate.yaml", &config("store", "newer", "b"));
    opgate.restart().await;
    let route = &status(&opgate).await["routes"][0];
    assert!(route["name"] == "newer" && route["paused"] == true && route["dead_letters"] == 1, "{route}");

    shop.hook.reply_with(|_| Reply::ok());
    opgate.cli(&["resume", "newer"]).await.success();
    let letters = opgate.cli(&["dead-letters", "list", "--route", "newer", "--json"]).await.success().json_lines();
    assert_eq!((&letters[0]["route"], &letters[0]["sink"]), (&"newer".into(), &"b".into()));
    opgate.cli(&["dead-letters", "replay", "--route", "newer"]).await.success();
    arrive(&shop.hook, &[("/hook", 0..8)]).await;
    let update = eventually("the update", async || shop.hook.events().into_iter().find(|e| e["op"] == "update")).await;
    assert_eq!(update["source"], "store");
    assert_eq!(shop.hook.events().iter().filter(|event| event["op"] == "read").count(), 1);
    until("metrics under the new name", async || opgate.metric("opgate_events_total", &["sink.newer.b"]).await > 0.0)
        .await;
    let counted = async || {
        let query = serde_json::json!({"lowerTime": 0, "upperTime": 4_000_000_000_000_i64, "size": "1d"});
        let rows: Vec<Value> =
            opgate_tests::http().post(opgate.url("/statistics")).json(&query).send().await.ok()?.json().await.ok()?;
        rows.iter().map(|row| row["count"].as_u64()).sum()
    };
    opgate_tests::eventually_eq("the count", Some(8), counted).await;
}

#[tokio::test]
async fn a_corrected_url_gets_the_backlog_of_a_failing_sink_and_force_records_what_it_drops() {
    let (shop, down) = (Shop::open().await, Webhook::start().await);
    down.close();
    let config = shop.config(&[("fixed", ""), ("removed", "")]);
    let opgate = Opgate::run(&config.replace(&shop.hook.url(), &down.url())).await;
    shop.insert(0..5).await;
    shows(&opgate, "/routes/1/sinks/0/publisher/state", "failing").await;

    // A start cannot know that the sinks fail, so the removed one goes on trying.
    opgate.write("opgate.yaml", &shop.config(&[("fixed", "")]));
    opgate.restart().await;
    arrive(&shop.hook, &[("/fixed", 0..5)]).await;
    shows(&opgate, "/removed/0/activity/state", "failing").await;
    let before = status(&opgate).await;
    assert!(before["healthy"] == false && gaps(&before).is_empty(), "{before}");

    apply(&opgate, &shop.config(&[("fixed", "")]), &["--force"]).await.success();
    let gap = eventually("the gap", async || gaps(&status(&opgate).await).pop()).await;
    assert!(gap.contains("removed/rest: `--force` dropped them"), "{gap}");
    shows(&opgate, "/healthy", true).await;
}

#[tokio::test]
async fn a_route_that_moves_to_another_source_goes_on_where_it_stopped() {
    let shop = Shop::open().await;
    let config = |sources: &[&str], moving: &str| {
        let (database, url) = (shop.database.name(), shop.hook.url());
        let route = |name: &str, source: &str| {
            let sinks = format!("[{{rest: {{url: '{url}/{name}'}}}}]");
            format!("  - {{name: {name}, source: {source}, match: {{namespace: {database}.orders}}, sinks: {sinks}}}\n")
        };
        let sources: String = sources.iter().map(|name| format!("  {name}: {{uri: '${{{name}}}'}}\n")).collect();
        format!("sources:\n{sources}routes:\n{}{}", route("stays", "ahead"), route("moves", moving))
    };
    let opgate = Opgate::new(&config(&["ahead", "behind"], "behind"));
    let uri = shop.mongo.uri();
    let opgate = opgate.env("ahead", uri).env("behind", uri).env("fresh", uri).env("typo", "nonsense").start().await;

    // The source cannot read, so its route falls behind the other.
    apply(&opgate, &config(&["ahead", "behind"], "behind").replace("${behind}", "${typo}"), &[]).await;
    shop.insert(0..5).await;
    arrive(&shop.hook, &[("/stays", 0..5)]).await;
    apply(&opgate, &config(&["ahead"], "ahead"), &[]).await.success();
    arrive(&shop.hook, &[("/stays", 0..5), ("/moves", 0..5)]).await;

    opgate.stop().await;
    shop.insert(5..10).await;
    opgate.write("opgate.yaml", &config(&["ahead", "fresh"], "fresh"));
    opgate.restart().await;
    arrive(&shop.hook, &[("/stays", 0..10), ("/moves", 0..10)]).await;
    assert_eq!(shop.hook.accepted().len(), 20, "a change was repeated");
}

#[tokio::test]
async fn a_replaced_file_comes_back_only_once_no_replica_has_the_newer_one() {
    let (shop, nats) = (Shop::open().await, Nats::start().await);
    let (old, new) = (shop.config(&[("a", "")]), shop.config(&[("a", ""), ("b", "")]));
    let first = Opgate::new(&old).nats(&nats).start().await;
    let second = Opgate::new(&new).nats(&nats).start().await;
    first.restart().await;
    assert_eq!(status(&first).await["routes"][1]["name"], "b");

    // An outage of NATS lets every claim expire, and the old replica may be the first to come back.
    second.freeze();
    let claims = async || status(&first).await["warnings"][0]["cause"].to_string();
    until("the claim to expire", async || claims().await.contains("no live replica")).await;
    first.process().restart();
    first.wait_for_log("the console and the API").await;
    second.thaw();
    first.ready().await;
    let seen = status(&first).await;
    assert_eq!(seen["routes"][1]["name"], "b", "{seen}");
    assert!(seen["warnings"][0]["cause"].as_str().unwrap().contains("disagree about the config file"), "{seen}");
    assert!(first.cli(&["status"]).await.stdout.contains("disagree about the config file"));

    second.write("opgate.yaml", &old);
    second.restart().await;
    assert_eq!(status(&first).await["routes"].as_array().unwrap().len(), 1);
    shows(&first, "/warnings", Value::Array(Vec::new())).await;

    second.write("opgate.yaml", &new);
    second.restart().await;
    assert_eq!(status(&first).await["routes"][1]["name"], "b");

    // A rollback that starts the next replica before it stops the last looks the same as an outage of the newer one.
    first.restart().await;
    second.stop().await;
    until("the old file", async || status(&first).await["routes"].as_array().unwrap().len() == 1).await;
}

#[tokio::test]
async fn a_route_that_an_older_file_removed_by_accident_misses_nothing() {
    let (shop, nats) = (Shop::open().await, Nats::start().await);
    let old = Opgate::new(&shop.config(&[("a", "")])).nats(&nats).start().await;
    let new = Opgate::new(&shop.config(&[("a", ""), ("b", "")])).nats(&nats).start().await;
    tokio::join!(old.stop(), new.stop());
    shop.insert(0..5).await;
    old.restart().await;
    arrive(&shop.hook, &[("/a", 0..5)]).await;
    new.restart().await;
    arrive(&shop.hook, &[("/a", 0..5), ("/b", 0..5)]).await;
}

#[tokio::test]
async fn an_edit_that_cures_a_failing_router_applies_to_its_backlog() {
    let (shop, down) = (Shop::open().await, Webhook::start().await);
    down.close();
    let state = down.url().replace("http", "mongodb") + "/?serverSelectionTimeoutMS=200";
    let plain = format!("state: {{uri: '{state}'}}\n{}", shop.config(&[("orders", "")]));
    let opgate = Opgate::run(&plain.replace(".orders}", ".orders, query: {_id: 1}, follow: true}")).await;
    shop.insert([1]).await;
    shows(&opgate, "/sources/0/router/state", "failing").await;
    apply(&opgate, &plain, &[]).await.success();
    arrive(&shop.hook, &[("/orders", 1..2)]).await;
}

#[tokio::test]
async fn a_source_and_a_route_that_change_in_every_way_still_go_on_from_the_checkpoint() {
    let shop = Shop::open().await;
    let opgate = Opgate::new(&shop.config(&[("old", "")])).env("SAME", shop.mongo.uri()).start().await;
    opgate.stop().await;
    shop.insert(0..3).await;
    let config = shop.config(&[("new", "")]).replace(shop.mongo.uri(), "${SAME}").replace("{shop:", "{store:");
    opgate.write("opgate.yaml", &config.replace(".orders}", ".*}"));
    opgate.restart().await;
    arrive(&shop.hook, &[("/new", 0..3)]).await;
}

#[tokio::test]
async fn a_dead_letter_of_the_match_is_replayed_where_its_route_has_moved() {
    let shop = Shop::open().await;
    let config = |source: &str, script: &str| {
        let second = format!("{{other: {{uri: '{}'}}, shop:", shop.mongo.uri());
        let route = format!(".orders, script: '{script}'}}, source: {source}");
        shop.config(&[("orders", "")]).replace("{shop:", &second).replace(".orders}", &route)
    };
    let opgate = Opgate::run(&config("shop", "e => e.no.such")).await;
    shop.insert([1]).await;
    shows(&opgate, "/routes/0/dead_letters", 1).await;
    apply(&opgate, &config("other", "e => true"), &[]).await.success();
    opgate.cli(&["dead-letters", "replay", "--route", "orders"]).await.success();
    arrive(&shop.hook, &[("/orders", 1..2)]).await;
}

#[tokio::test]
async fn a_route_that_replaces_two_starts_where_the_one_that_was_behind_stopped() {
    let shop = Shop::open().await;
    let config = |behind_uri: &str, routes: &[(&str, &str)]| {
        let (uri, database, url) = (shop.mongo.uri(), shop.database.name(), shop.hook.url());
        let route = |(name, source): &(&str, &str)| {
            let sinks = format!("[{{rest: {{url: '{url}/{name}'}}}}]");
            format!("  - {{name: {name}, source: {source}, match: {{namespace: {database}.orders}}, sinks: {sinks}}}\n")
        };
        let routes = String::from_iter(routes.iter().map(route));
        format!("sources: {{ahead: {{uri: '{uri}'}}, behind: {{uri: '{behind_uri}'}}}}\nroutes:\n{routes}")
    };
    let two = [("one", "ahead"), ("other", "behind")];
    let opgate = Opgate::run(&config(shop.mongo.uri(), &two)).await;
    apply(&opgate, &config(&format!("{}&noSuchOption=1", shop.mongo.uri()), &two), &[]).await;
    shop.insert(0..5).await;
    arrive(&shop.hook, &[("/one", 0..5)]).await;
    apply(&opgate, &config(shop.mongo.uri(), &[("both", "behind")]), &[]).await.success();
    arrive(&shop.hook, &[("/one", 0..5), ("/both", 0..5)]).await;
}

#[tokio::test]
async fn a_sink_that_is_replaced_and_put_back_keeps_the_order_of_its_backlog() {
    let (shop, nats) = (Shop::open().await, Nats::start().await);
    let [tailer, _router] = ["tailer", "router"].map(|stage| Opgate::stage(stage, &nats).spawn());
    let control = Opgate::control(&shop.config(&[("a", "")]), &nats).start().await;
    for (id, next) in [(0, "b"), (1, "a")] {
        shop.insert([id]).await;
        tailer_has_read(&tailer, id as u64 + 1).await;
        apply(&control, &shop.config(&[(next, "")]), &[]).await.success();
    }
    shop.insert([2]).await;
    shows(&control, "/routes/0/sinks/0/publisher/queue_batches", 2).await;
    let _publisher = Opgate::stage("publisher-rest", &nats).spawn();
    shop.hook.wait_events(3).await;
    assert_eq!(arrivals(&shop.hook), [("/a".into(), 0), ("/b".into(), 1), ("/a".into(), 2)]);
}
