//! `when`: through the first scan, crashes, edits and replays, and in a tail.

use std::collections::BTreeMap;

use bson::{Document, doc};
use mongodb::Collection;
use opgate_tests::{Mongo, Opgate, Process, Reply, Webhook, eventually, eventually_eq, opgate};
use serde_json::Value;

/// The events of each document, such as `enter update`.
type Summary = BTreeMap<i64, Vec<String>>;

struct Shop {
    orders: Collection<Document>,
    hook: Webhook,
    head: String,
}

impl Shop {
    async fn new() -> Self {
        let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
        let (orders, state) = (mongo.database().collection("orders"), mongo.database());
        let head = format!("sources: {{shop: {{uri: '{}'}}}}\nstate: {{database: {}}}\n", mongo.uri(), state.name());
        Self { orders, hook, head }
    }

    /// Each route is a name, the conditions beside its namespace, and its other keys. It posts to `/<name>`.
    fn config(&self, routes: &[(&str, &str, &str)]) -> String {
        let route = |(name, conditions, more): &(&str, &str, &str)| {
            let sink = format!("{{rest: {{url: '{}/{name}', batch: {{max_events: 500}}}}}}", self.hook.url());
            let namespace = self.orders.namespace();
            format!("  - {{name: {name}, match: {{namespace: {namespace}, {conditions}}}, sinks: [{sink}], {more}}}\n")
        };
        format!("{}routes:\n{}", self.head, String::from_iter(routes.iter().map(route)))
    }

    async fn set(&self, id: i32, fields: Document) {
        self.orders.update_one(doc! {"_id": id}, doc! {"$set": fields}).upsert(true).await.unwrap();
    }

    async fn delete(&self, id: i32) {
        self.orders.delete_one(doc! {"_id": id}).await.unwrap();
    }

    /// Without repeats, each of which must have its first transition.
    fn summary(&self, route: &str) -> Summary {
        let requests = self.hook.accepted().into_iter().filter(|request| request.path[1..] == *route);
        let mut seen = BTreeMap::new();
        let is_new = |event: &Value| {
            let first = seen.insert(event["id"].to_string(), event["transition"].clone());
            assert!(first.as_ref().is_none_or(|first| *first == event["transition"]), "{event} was {first:?}");
            first.is_none()
        };
        summary(requests.flat_map(|request| request.events()).filter(is_new))
    }

    async fn expect(&self, route: &str, expected: &[(i64, &str)]) {
        eventually_eq(route, lists(expected), async || self.summary(route)).await;
    }
}

fn summary(events: impl Iterator<Item = Value>) -> Summary {
    events.fold(Summary::new(), |mut all, event| {
        let name = format!("{} {}", event["transition"].as_str().unwrap_or("null"), event["op"].as_str().unwrap());
        all.entry(event["key"]["_id"].as_i64().unwrap()).or_default().push(name);
        all
    })
}

fn lists(expected: &[(i64, &str)]) -> Summary {
    expected.iter().map(|(id, events)| (*id, events.split(", ").map(String::from).collect())).collect()
}

#[tokio::test]
async fn transitions_fire_once_through_a_crash_a_seek_an_edit_and_a_replay() {
    let shop = Shop::new().await;
    for (id, status) in [(1, "paid"), (2, "new"), (3, "paid"), (4, "shipped")] {
        shop.set(id, doc! {"status": status}).await;
    }
    // This script is slow enough to be deferred to the route's own queue.
    let slow = "when: [enter, leave], script: 'e => { const t = Date.now(); while (Date.now() - t < 30); \
                return e.document.status == \"paid\" }'";
    let config = |query| {
        shop.config(&[
            ("all", &format!("query: {query}, when: [enter, stay, leave]"), ""),
            ("filled", "query: {status: paid}, when: [enter, leave]", "backfill: true"),
            ("slow", slow, ""),
            ("plain", "ops: insert", ""),
        ])
    };
    let database = Mongo::shared().await.client().database(&shop.orders.namespace().db);
    database.run_command(doc! {"collMod": "orders", "changeStreamPreAndPostImages": {"enabled": true}}).await.unwrap();
    let opgate = Opgate::run(&config("{status: paid}")).await;
    let since = jiff::Timestamp::now().to_string();

    // The state is ahead of what the webhook has accepted when the process is killed.
    shop.hook.reply_with(|_| Reply::status(503));
    shop.set(1, doc! {"note": "a"}).await;
    shop.set(2, doc! {"note": "a"}).await;
    for status in ["paid", "new", "paid"] {
        shop.set(2, doc! {"status": status}).await;
    }
    shop.delete(3).await;
    shop.set(5, doc! {"status": "new"}).await;
    opgate.until("a refused request", async || shop.hook.requests().iter().any(|it| it.text().contains("leave"))).await;
    opgate.kill();
    shop.delete(5).await;
    shop.set(1, doc! {"status": "new"}).await;
    shop.hook.reply_with(|_| Reply::ok());
    opgate.restart().await;

    let flips = (2, "enter update, leave update, enter update");
    let mut all = vec![(1, "stay update, leave update"), flips, (3, "leave delete")];
    shop.expect("all", &all).await;
    shop.expect("filled", &[(1, "enter read, leave update"), flips, (3, "enter read, leave delete")]).await;
    shop.expect("slow", &[(1, "leave update"), flips, (3, "leave delete")]).await;
    shop.expect("plain", &[(5, "null insert")]).await;

    let sent = || shop.hook.accepted().iter().filter(|it| it.path == "/all").map(|it| it.events().len()).sum::<usize>();
    for command in [&["seek", "shop", &since][..], &["replay", "all", "--since", &since]] {
        let before = sent();
        opgate.cli(command).await.success();
        opgate.until("the repeats", async || sent() >= before + 6).await;
        assert_eq!(shop.summary("all"), lists(&all), "{command:?}");
    }

    // 2 is no longer a member and 4 is one, but the edit itself fires nothing.
    opgate.write("next.yaml", &config("{status: shipped}"));
    opgate.cli(&["apply", "-c", "next.yaml"]).await.success();
    shop.set(4, doc! {"note": "b"}).await;
    shop.set(2, doc! {"status": "shipped"}).await;
    shop.delete(4).await;
    all[1].1 = "enter update, leave update, enter update, enter update";
    all.push((4, "stay update, leave delete"));
    shop.expect("all", &all).await;

    // A drop forgets the members, and a rename brings new ones.
    shop.orders.drop().await.unwrap();
    database.collection("next").insert_one(doc! {"_id": 6, "status": "shipped"}).await.unwrap();
    let rename =
        doc! {"renameCollection": format!("{}.next", database.name()), "to": shop.orders.namespace().to_string()};
    database.client().database("admin").run_command(rename).await.unwrap();
    shop.set(2, doc! {"status": "new"}).await;
    shop.delete(2).await;
    shop.delete(6).await;
    all.push((6, "leave delete"));
    shop.expect("all", &all).await;
    assert_eq!(opgate.cli(&["dead-letters", "list", "--json"]).await.success().stdout, "");
}

#[tokio::test]
async fn changes_during_the_first_scan_are_judged_as_if_it_had_finished() {
    const COUNT: i32 = 6000;
    let shop = Shop::new().await;
    shop.orders.insert_many((0..COUNT).map(|id| doc! {"_id": id, "paid": id % 2 == 0})).await.unwrap();
    let conditions = "query: {paid: true}, when: [enter, stay, leave]";
    let _opgate =
        Opgate::run(&shop.config(&[("quiet", conditions, ""), ("filled", conditions, "backfill: true")])).await;

    // From the end, so that the writes and the scan cross. The collection keeps no images.
    let flip = vec![doc! {"$set": {"paid": {"$not": "$paid"}}}];
    for first in (0..COUNT).step_by(200).rev() {
        let some = doc! {"_id": {"$gte": first, "$lt": first + 20}};
        shop.orders.update_many(some.clone(), doc! {"$set": {"note": 1}}).await.unwrap();
        shop.orders.update_many(some.clone(), flip.clone()).await.unwrap();
        shop.orders.delete_many(some).await.unwrap();
    }

    for (route, first) in [("quiet", None), ("filled", Some("enter"))] {
        let of = |id: i32| {
            let changes: &[&str] = match (id % 200 < 20, id % 2 == 0) {
                (true, true) => &["stay", "leave"],
                (true, false) => &["enter", "leave"],
                (false, _) => &[],
            };
            let first = first.filter(|_| id % 2 == 0);
            (i64::from(id), first.iter().chain(changes).map(|name| name.to_string()).collect::<Vec<_>>())
        };
        let expected: Summary = (0..COUNT).map(of).filter(|(_, events)| !events.is_empty()).collect();
        let differences = async || {
            let mut got = shop.summary(route);
            got.values_mut().flatten().for_each(|name| name.truncate(name.find(' ').unwrap()));
            let differs = |id: &i64| got.get(id) != expected.get(id);
            Vec::from_iter((0..COUNT.into()).filter(differs).take(5).map(|id| (id, got.get(&id).cloned())))
        };
        eventually_eq(route, Vec::new(), differences).await;
    }
}

#[tokio::test]
async fn every_member_enters_though_a_crash_interrupts_the_backfill() {
    const COUNT: i64 = 500;
    let shop = Shop::new().await;
    shop.orders.insert_many((0..COUNT).map(|id| doc! {"_id": id, "paid": true})).await.unwrap();
    shop.hook.reply_with(|_| Reply::status(503));
    let config = shop.config(&[("filled", "query: {paid: true}, when: [enter, leave]", "backfill: true")]);
    let opgate = Opgate::new(&config).spawn();

    // The state database has members whose events the webhook has not accepted.
    opgate.until("a refused request", async || !shop.hook.requests().is_empty()).await;
    opgate.kill();
    shop.hook.reply_with(|_| Reply::ok());
    opgate.restart().await;
    eventually_eq("the members", COUNT as usize, async || shop.summary("filled").len()).await;
}

#[tokio::test]
async fn members_are_found_again_in_a_new_state_database() {
    let shop = Shop::new().await;
    let config = shop.config(&[("paid", "query: {status: paid}, when: [enter, leave]", "")]);
    let opgate = Opgate::run(&config).await;
    shop.set(1, doc! {"status": "paid"}).await;
    shop.expect("paid", &[(1, "enter insert")]).await;
    opgate.write("next.yaml", &config.replace("database: ", "database: next_"));
    opgate.cli(&["apply", "-c", "next.yaml"]).await.success();
    shop.delete(1).await;
    shop.expect("paid", &[(1, "enter insert, leave delete")]).await;
}

#[tokio::test]
async fn a_dropped_or_restored_state_database_is_a_gap_and_members_are_found_again() {
    let mut shop = Shop::new().await;
    let mongo = Mongo::shared().await;
    let state = mongo.database();
    shop.head = format!("sources: {{shop: {{uri: '{}'}}}}\nstate: {{database: {}}}\n", mongo.uri(), state.name());
    let opgate = Opgate::run(&shop.config(&[("paid", "query: {status: paid}, when: [enter, leave]", "")])).await;
    shop.set(1, doc! {"status": "paid"}).await;
    shop.expect("paid", &[(1, "enter insert")]).await;
    let gaps = async || {
        let status = opgate.cli(&["status", "--json"]).await.json();
        status["sources"][0]["tailer"]["gaps"].to_string().matches("was dropped or restored").count()
    };
    let marks = state.collection::<Document>("marks");
    opgate.kill();
    let killed = bson::DateTime::now().timestamp_millis();
    let mark = async || marks.find_one(doc! {"number": {"$gt": killed}}).await.unwrap();
    opgate.restart().await;
    eventually("the mark", mark).await;
    assert_eq!(gaps().await, 0);

    state.drop().await.unwrap();
    eventually_eq("a gap for the drop", 1, gaps).await;
    let members = state.collection::<Document>("follow.paid");
    eventually("the member", async || members.find_one(doc! {}).await.unwrap()).await;
    shop.delete(1).await;
    shop.expect("paid", &[(1, "enter insert, leave delete")]).await;

    // An older copy of the database has a lower mark.
    eventually("a new mark", mark).await;
    marks.update_many(doc! {}, doc! {"$set": {"number": 1_i64}}).await.unwrap();
    eventually_eq("a gap for the restore", 2, gaps).await;
}

/// A new source with a `start` repeats changes under the new query, as a restart with an edited file does after a crash.
#[tokio::test]
async fn a_new_query_overrules_what_the_old_one_found_in_changes_that_are_repeated() {
    let shop = Shop::new().await;
    let config = |status| shop.config(&[("all", &format!("query: {{status: {status}}}, when: [enter, stay]"), "")]);
    shop.set(1, doc! {"status": "new"}).await;
    let opgate = Opgate::run(&config("paid")).await;
    let since = jiff::Timestamp::now();
    shop.set(1, doc! {"status": "paid"}).await;
    shop.expect("all", &[(1, "enter update")]).await;

    opgate.write("next.yaml", &config("shipped").replace("{shop: {", &format!("{{next: {{start: '{since}', ")));
    opgate.cli(&["apply", "-c", "next.yaml"]).await.success();
    shop.set(2, doc! {"status": "shipped"}).await;
    opgate.until("the repeats", async || shop.summary("all").contains_key(&2)).await;
    shop.hook.take();
    shop.set(1, doc! {"status": "shipped"}).await;
    let own = async || shop.summary("all").remove(&1).and_then(|mut events| events.pop());
    assert_eq!(eventually("the last change", own).await, "enter update");
}

#[tokio::test]
async fn a_replace_that_changes_the_type_of_an_id_keeps_its_member() {
    let shop = Shop::new().await;
    let _opgate = Opgate::run(&shop.config(&[("all", "query: {status: paid}, when: [enter, stay, leave]", "")])).await;
    shop.set(1, doc! {"status": "paid"}).await;
    shop.expect("all", &[(1, "enter insert")]).await;
    shop.orders.replace_one(doc! {"_id": 1}, doc! {"_id": 1_i64, "status": "paid"}).await.unwrap();
    shop.expect("all", &[(1, "enter insert, stay replace")]).await;
    shop.delete(1).await;
    shop.expect("all", &[(1, "enter insert, stay replace, leave delete")]).await;
}

#[tokio::test]
async fn an_earlier_stop_applies_to_the_backfill_of_members() {
    let shop = Shop::new().await;
    for id in [1, 2] {
        shop.set(id, doc! {"status": "paid"}).await;
    }
    let routes =
        [("first", "ids: [1]", "stop: true"), ("paid", "query: {status: paid}, when: enter", "backfill: true")];
    let _opgate = Opgate::run(&shop.config(&routes)).await;
    shop.expect("paid", &[(2, "enter read")]).await;
}

#[tokio::test]
async fn a_tail_shows_transitions_of_documents_that_it_has_not_seen() {
    let (shop, mongo) = (Shop::new().await, Mongo::shared().await);
    for (id, status) in [(1, "paid"), (2, "new"), (3, "paid"), (4, "new")] {
        shop.set(id, doc! {"status": status}).await;
    }
    let namespace = shop.orders.namespace().to_string();
    let command =
        |when| opgate(&["tail", &namespace, "--uri", mongo.uri(), "--query", "{status: 'paid'}", "--when", when]);
    let tail = Process::spawn("tail", command("enter,leave"));
    tail.wait_for_log("listening").await;

    shop.set(1, doc! {"status": "paid", "note": "a"}).await;
    shop.set(2, doc! {"note": "a"}).await;
    shop.set(2, doc! {"status": "paid"}).await;
    shop.set(2, doc! {"status": "new"}).await;
    shop.delete(4).await;
    shop.delete(3).await;

    tail.until("the last event", async || tail.stdout().contains("delete") && tail.stdout().ends_with('\n')).await;
    let shown = summary(tail.stdout().lines().map(|line| serde_json::from_str(line).unwrap()));
    assert_eq!(shown, lists(&[(2, "enter update, leave update"), (3, "leave delete")]));
    let refused = opgate_tests::output(command("arrive")).await;
    assert!(refused.code != 0 && refused.stderr.contains("enter, stay and leave"), "{}", refused.stderr);
}
