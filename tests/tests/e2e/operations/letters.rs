//! Dead letters in numbers: each route's limit, and replaying and discarding while a route is full.

use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{Arc, Mutex},
    time::Instant,
};

use bson::{Document, doc};
use opgate_tests::{Nats, Opgate, Release, Reply, eventually, eventually_eq, until};
use serde_json::Value;

use super::{Shop, apply, shows, status};

const BROKEN: &str = "e => { throw new Error('broken') }";
/// With 20 KB each, three times the limit.
const ORDERS: i32 = 150;

impl Shop {
    /// The route `first` has this match script and these steps, and `second` has neither.
    fn limited(&self, script: Option<&str>, steps: &str) -> String {
        let script = script.map(|script| format!(", script: \"{script}\"")).unwrap_or_default();
        let config = self.config(&[("first", steps), ("second", "")]);
        config.replacen(".orders}", &format!(".orders{script}}}"), 1) + "bus: {max_dead_letter_size: 1MiB}\n"
    }

    /// Each has text that compression cannot shrink.
    pub(super) async fn insert_noise(&self, ids: Range<i32>, bytes: usize) {
        let mut random = fastrand::Rng::with_seed(ids.start as u64);
        let order = |id| doc! {"_id": id, "text": String::from_iter((0..bytes).map(|_| random.alphanumeric()))};
        let orders: Vec<_> = ids.map(order).collect();
        self.database.collection::<Document>("orders").insert_many(orders).await.unwrap();
    }

    /// The distinct ids that a route's endpoint has accepted.
    pub(super) fn delivered(&self, route: &str) -> BTreeSet<i64> {
        let requests = self.hook.accepted().into_iter().filter(|request| request.path[1..] == *route);
        requests.map(|request| request.json()["key"]["_id"].as_i64().unwrap()).collect()
    }

    pub(super) async fn expect_delivered(&self, route: &str, ids: Range<i32>) {
        eventually_eq(route, ids.map(i64::from).collect(), async || self.delivered(route)).await;
    }
}

async fn letters(opgate: &Opgate, route: &str) -> Vec<Value> {
    opgate.cli(&["dead-letters", "list", "--json", "--route", route]).await.success().json_lines()
}

/// `replay` or `discard`. Gives the count.
async fn all(opgate: &Opgate, verb: &str, route: &str) -> usize {
    let reply = opgate.cli(&["dead-letters", verb, "--json", "--route", route]).await.success().json();
    reply["count"].as_u64().unwrap() as usize
}

fn time(letter: &Value) -> jiff::Timestamp {
    letter["time"].as_str().unwrap().parse().unwrap()
}

fn ids(letters: &[Value]) -> BTreeSet<i64> {
    letters.iter().map(|letter| letter["key"]["_id"].as_i64().unwrap()).collect()
}

/// Fills `first`, and checks that `second` still delivers and can store a letter. Gives the number that `first` lists.
async fn fill(shop: &Shop, opgate: &Opgate) -> usize {
    shop.hook.reply_with(|request| Reply::status(if request.json()["key"]["_id"] == -1 { 422 } else { 200 }));
    shop.insert_noise(0..ORDERS, 20_000).await;
    until("the limit", async || status(opgate).await.to_string().contains(r#""dead_letters_full":true"#)).await;
    until("the letters", async || letters(opgate, "first").await.len() >= 50).await;
    shop.insert([-1, ORDERS]).await;
    shop.expect_delivered("second", 0..ORDERS + 1).await;
    eventually_eq("the other route's letter", 1, async || letters(opgate, "second").await.len()).await;
    let listed = letters(opgate, "first").await.len();
    assert!(listed < 55, "{listed} letters of 20 KB are over the limit");
    listed
}

#[tokio::test]
async fn a_broken_step_holds_up_only_its_route_and_a_fix_with_a_replay_delivers_everything() {
    let shop = Shop::open().await;
    let steps = |script| format!("{{transform: {{script: \"{script}\"}}}}");
    let opgate = Opgate::run(&shop.limited(None, &steps(BROKEN))).await;
    let listed = fill(&shop, &opgate).await;
    shows(&opgate, "/routes/0/steps/dead_letters_full", true).await;

    // The letters that had no room were only in memory.
    opgate.restart().await;
    shows(&opgate, "/routes/0/steps/dead_letters_full", true).await;
    let before = letters(&opgate, "first").await;
    assert_eq!(all(&opgate, "replay", "first").await, listed);
    let after = letters(&opgate, "first").await;
    assert_eq!(ids(&before), ids(&after));
    assert!(time(&after[0]) > time(&before[listed - 1]), "they were not tried again");

    apply(&opgate, &shop.limited(None, &steps("e => e")), &[]).await.success();
    // The first replays make room for the letter that the endpoint causes, which may then be replayed too.
    assert!((listed..=listed + 1).contains(&all(&opgate, "replay", "first").await));
    shop.expect_delivered("first", 0..ORDERS + 1).await;
    eventually_eq("what the endpoint refuses", [-1].into(), async || ids(&letters(&opgate, "first").await)).await;
}

#[tokio::test]
async fn a_full_route_that_starts_with_a_fix_replays_under_the_fix() {
    let shop = Shop::open().await;
    let config = |script| shop.limited(None, &format!("{{transform: {{script: \"{script}\"}}}}"));
    let opgate = Opgate::run(&config(BROKEN)).await;
    fill(&shop, &opgate).await;
    opgate.stop().await;
    // No report says that the route is full when this is applied, so it first fills again under the broken config.
    opgate.write("opgate.yaml", &config("e => e"));
    opgate.restart().await;
    all(&opgate, "replay", "first").await;
    shop.expect_delivered("first", 0..ORDERS + 1).await;
}

#[tokio::test]
async fn a_broken_match_holds_up_no_other_route_and_loses_nothing() {
    let shop = Shop::open().await;
    // With `stop`, the router must wait for the script.
    let config = |script| shop.limited(Some(script), "").replacen("steps:", "stop: true, steps:", 1);
    let opgate = Opgate::run(&config(BROKEN)).await;
    let listed = fill(&shop, &opgate).await;
    let warnings = status(&opgate).await["warnings"].to_string();
    assert!(warnings.contains("the dead letters of route `first` take 10"), "{warnings}");

    let discarded = ids(&letters(&opgate, "first").await);
    assert_eq!(all(&opgate, "discard", "first").await, listed);
    until("the next letters", async || letters(&opgate, "first").await.len() >= 50).await;
    assert!(ids(&letters(&opgate, "first").await).is_disjoint(&discarded));

    apply(&opgate, &config("e => true"), &[]).await.success();
    all(&opgate, "replay", "first").await;
    let rest: BTreeSet<_> = (0..=i64::from(ORDERS)).filter(|id| !discarded.contains(id)).collect();
    // The new config restarts the reader from its cursor, so some discarded events may come too.
    until("all that was not discarded", async || shop.delivered("first").is_superset(&rest)).await;
}

#[tokio::test]
async fn a_sink_that_waits_for_room_replays_the_letters_that_take_it_up() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&(shop.config(&[("first", "")]) + "bus: {max_dead_letter_size: 1MiB}")).await;
    shop.hook.reply_with(|_| Reply::status(422));
    // The first is larger than the limit, and than a message.
    shop.insert_noise(0..1, 1_200_000).await;
    shows(&opgate, "/routes/0/dead_letters", 1).await;
    shop.insert_noise(1..20, 100).await;
    shows(&opgate, "/routes/0/sinks/0/publisher/dead_letters_full", true).await;
    assert_eq!(all(&opgate, "replay", "first").await, 1);

    shop.hook.reply_with(|_| Reply::ok());
    assert_eq!(all(&opgate, "replay", "first").await, 1);
    assert_eq!(shop.hook.events()[0]["document"]["text"].as_str().unwrap().len(), 1_200_000);
    until("every order", async || all(&opgate, "replay", "first").await == 0 && shop.delivered("first").len() == 20)
        .await;
}

/// Prints the rates, for `--nocapture`.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn thousands_are_stored_listed_in_order_replayed_and_discarded() {
    const COUNT: usize = 2500;
    let shop = Shop::open().await;
    let config = |script| {
        let steps = format!("{{filter: {{script: \"{script}\"}}}}");
        shop.config(&[("first", &steps), ("second", &steps)]).replace("rest: {", "rest: {batch: {max_events: 500}, ")
    };
    let opgate = Opgate::run(&config(BROKEN)).await;
    let mut since = Instant::now();
    let mut report = |what: &str, count: usize| {
        eprintln!("{what}: {:.0} letters a second", count as f64 / since.elapsed().as_secs_f64());
        since = Instant::now();
    };
    let arrived = Arc::new(Mutex::new(BTreeSet::new()));
    let record = arrived.clone();
    shop.hook.reply_with(move |request| {
        record.lock().unwrap().extend(request.events().iter().map(|event| event["key"]["_id"].as_i64()));
        Reply::ok()
    });
    shop.insert_noise(0..COUNT as i32, 200).await;
    shows(&opgate, "/routes/0/steps/dead_letters", COUNT).await;
    shows(&opgate, "/routes/1/dead_letters", COUNT).await;
    report("stored", 2 * COUNT);
    let listed = letters(&opgate, "first").await;
    report("listed", COUNT);
    assert_eq!((listed.len(), ids(&listed).len()), (COUNT, COUNT));
    assert!(listed.is_sorted_by_key(time));
    assert_eq!(all(&opgate, "replay", "second").await, COUNT);
    report("failed again", COUNT);
    assert_eq!(all(&opgate, "discard", "second").await, COUNT);
    report("discarded", COUNT);

    apply(&opgate, &config("e => true"), &[]).await.success();
    report("(a new config)", 0);
    assert_eq!(all(&opgate, "replay", "first").await, COUNT);
    report("replayed", COUNT);
    eventually_eq("the replayed orders", COUNT, async || arrived.lock().unwrap().len()).await;
    assert_eq!(opgate.cli(&["dead-letters", "list", "--json"]).await.success().json_lines(), Vec::<Value>::new());
}

#[tokio::test]
async fn the_letters_of_each_release_are_listed_shown_replayed_and_discarded() {
    for release in Release::all() {
        let (shop, nats) = (Shop::open().await, Nats::start().await);
        let config = shop.config(&[("first", "")]);
        let old = Opgate::new(&config).nats(&nats).release(&release).start().await;
        shop.hook.reply_with(|_| Reply::status(422));
        shop.insert_noise(0..1, 1_200_000).await;
        shop.insert_noise(1..40, 100).await;
        let before = eventually("the letters", async || Some(letters(&old, "first").await).filter(|l| l.len() == 40));
        let before = before.await;
        shows(&old, "/routes/0/sinks/0/publisher/queue_batches", 0).await;
        old.stop().await;

        shop.hook.reply_with(|_| Reply::ok());
        let opgate = Opgate::new(&config).nats(&nats).start().await;
        let after = letters(&opgate, "first").await;
        assert_eq!(after.len(), before.len());
        // Today's build may list more fields.
        for (before, after) in before.iter().zip(&after) {
            before.as_object().unwrap().iter().for_each(|(field, value)| assert_eq!(&after[field], value, "{field}"));
        }
        shows(&opgate, "/routes/0/dead_letters", 40).await;
        let id_of =
            |key: i32| before.iter().find(|letter| letter["key"]["_id"] == key).unwrap()["id"].as_str().unwrap();
        let large = opgate.cli(&["dead-letters", "show", "--json", id_of(0)]).await.success().json();
        assert_eq!(large["event"]["document"]["text"].as_str().unwrap().len(), 1_200_000);
        opgate.cli(&["dead-letters", "discard", id_of(39)]).await.success();
        let rerun = opgate.cli(&["dead-letters", "replay", "--route", "first", "--rerun"]).await;
        assert!(
            rerun.code == 1 && rerun.stderr.contains("kept 39") && rerun.stderr.contains("without the original change")
        );
        assert_eq!(all(&opgate, "replay", "first").await, 39);
        shop.expect_delivered("first", 0..39).await;
        opgate.stop().await;

        old.restart().await;
        let refusal = old.cli(&["dead-letters", "list"]).await.stderr;
        assert!(refusal.contains("has format 2"), "{refusal}");
    }
}

#[tokio::test]
async fn a_full_route_replays_the_letters_of_a_document_that_is_still_parked() {
    let shop = Shop::open().await;
    let config = shop.limited(None, "").replacen("rest: {", "rest: {retry: {for: 1ms}, ", 1);
    let opgate = Opgate::run(&config).await;
    shop.hook.reply_with(|request| {
        Reply::status(if request.path == "/first" && request.body.len() > 9000 { 500 } else { 200 })
    });
    let (orders, mut random) = (shop.database.collection::<Document>("orders"), fastrand::Rng::with_seed(1));
    for n in 0..12 {
        let order = doc! {"n": n, "text": String::from_iter((0..400_000).map(|_| random.alphanumeric()))};
        orders.replace_one(doc! {"_id": 0}, order).upsert(true).await.unwrap();
    }
    shop.insert_noise(1..2, 1).await;
    shows(&opgate, "/routes/0/sinks/0/publisher/dead_letters_full", true).await;

    shop.hook.reply_with(|_| Reply::ok());
    let accepted = || shop.hook.accepted().into_iter().filter(|request| request.path == "/first");
    eventually_eq("every change", 13, async || {
        all(&opgate, "replay", "first").await;
        accepted().map(|request| request.header("webhook-id").unwrap().to_owned()).collect::<BTreeSet<_>>().len()
    })
    .await;
}
