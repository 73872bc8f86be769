//! `debounce` and `timer`. A wait that must not end is an hour long, and a test ends it by changing the config or a date.

mod edits;

use bson::{DateTime, Document, doc};
use opgate_tests::ledger::{Ledger, Writer};
use opgate_tests::{Nats, Opgate, Process, Reply, Webhook, eventually_eq, opgate, output, repository};
use serde_json::{Value, json};

use super::{Shop, dead_letters};

const HOUR: i64 = 3_600_000;

fn from_now(millis: i64) -> DateTime {
    DateTime::from_millis(DateTime::now().timestamp_millis() + millis)
}

async fn steps_status(opgate: &Opgate, route: usize) -> Value {
    opgate.cli(&["status", "--json"]).await.json()["routes"][route]["steps"].take()
}

async fn await_waiting(opgate: &Opgate, route: usize, count: u64) {
    let waiting = async || steps_status(opgate, route).await["waiting_documents"].take();
    eventually_eq("the documents that wait", json!(count), waiting).await;
}

async fn apply(opgate: &Opgate, config: &str) {
    opgate.write("opgate.yaml", config);
    opgate.cli(&["apply", "-c", "opgate.yaml"]).await.success();
}

impl Shop {
    async fn set(&self, collection: &str, id: i32, fields: Document) {
        self.collection(collection).update_one(doc! {"_id": id}, doc! {"$set": fields}).await.unwrap();
    }

    /// The events at a path, without repeats.
    fn distinct(&self, path: &str) -> Vec<Value> {
        let mut events: Vec<Value> = Vec::new();
        for event in self.hook.accepted().iter().filter(|request| request.path == path).map(|request| request.json()) {
            if events.iter().all(|earlier| earlier["id"] != event["id"]) {
                events.push(event);
            }
        }
        events
    }

    /// Waits until these are the `_id`s of [`Self::distinct`], in any order.
    async fn await_ids(&self, path: &str, expected: &[i64]) {
        eventually_eq(&format!("the events at {path}"), expected.to_vec(), async || {
            let mut ids: Vec<_> = self.distinct(path).iter().filter_map(|event| event["key"]["_id"].as_i64()).collect();
            ids.sort_unstable();
            ids
        })
        .await;
    }
}

#[tokio::test]
async fn debounced_changes_survive_a_crash_and_the_removal_of_the_step() {
    let shop = Shop::open().await;
    let config = |steps: &str| {
        let routes = format!(
            "
  - {{name: slow, match: {{namespace: $DB.drafts}}, steps: [{steps}], sinks: [rest: {{url: $HOOK/slow}}]}}
  - name: quick
    match: {{namespace: $DB.notes, ops: [insert, drop]}}
    steps: [debounce: {{period: 100ms}}]
    sinks: [rest: {{url: $HOOK/quick}}]"
        );
        shop.config("", &routes)
    };
    let drafts = shop.collection("drafts");
    drafts.insert_many([2, 3].map(|id| doc! {"_id": id, "box": {"a": 0}})).await.unwrap();
    let opgate = Opgate::run(&config("debounce: {period: 1h}")).await;

    drafts.insert_one(doc! {"_id": 1, "n": 0}).await.unwrap();
    shop.set("drafts", 2, doc! {"box.a": 1, "n": 1}).await;
    drafts.delete_one(doc! {"_id": 3}).await.unwrap();
    await_waiting(&opgate, 0, 3).await;
    shop.collection("notes").insert_one(doc! {"_id": 1}).await.unwrap();
    shop.await_ids("/quick", &[1]).await;
    opgate.restart().await;

    shop.set("drafts", 1, doc! {"n": 5}).await;
    shop.set("drafts", 2, doc! {"box.b": 2, "n": 2}).await;
    drafts.insert_one(doc! {"_id": 3}).await.unwrap();
    // The insert cannot be merged into the delete, and so releases it. Nothing else has been sent.
    shop.await_ids("/slow", &[3]).await;
    await_waiting(&opgate, 0, 3).await;

    apply(&opgate, &config("")).await;
    shop.set("drafts", 1, doc! {"n": 6}).await;
    shop.await_ids("/slow", &[1, 1, 2, 3, 3]).await;
    let of = |id: i32, part: &str| {
        let own = shop.distinct("/slow").into_iter().filter(|event| event["key"]["_id"] == id);
        Value::from_iter(own.map(|event| json!([event["op"], event.pointer(part)])))
    };
    assert_eq!(of(1, "/document/n"), json!([["insert", 5], ["update", 6]]));
    assert_eq!(of(2, "/changes/updated"), json!([["update", {"box.a": 1, "box.b": 2, "n": 2}]]));
    assert_eq!(of(3, "/document/_id"), json!([["delete", null], ["insert", 3]]));

    // Put back, the step sends nothing a second time. A backfill does not wait, and comes after what does.
    shop.hook.take();
    apply(&opgate, &config("debounce: {period: 1h}")).await;
    shop.set("drafts", 1, doc! {"n": 7}).await;
    await_waiting(&opgate, 0, 1).await;
    opgate.cli(&["backfill", "slow"]).await.success();
    shop.await_ids("/slow", &[1, 1, 2, 3]).await;
    assert_eq!(of(1, "/document/n"), json!([["update", 7], ["read", 7]]));

    // The same where another step stays.
    shop.hook.take();
    shop.set("drafts", 2, doc! {"n": 8}).await;
    await_waiting(&opgate, 0, 1).await;
    apply(&opgate, &config("filter: {script: 'd => true'}")).await;
    shop.set("drafts", 2, doc! {"n": 9}).await;
    shop.await_ids("/slow", &[2, 2]).await;
    assert_eq!(of(2, "/document/n"), json!([["update", 8], ["update", 9]]));
}

#[tokio::test]
async fn timers_are_set_moved_and_cancelled_and_survive_a_crash() {
    let shop = Shop::open().await;
    let config = |offset: &str| {
        let routes = format!(
            "
  - name: bookings
    match: {{namespace: $DB.bookings, query: {{open: true}}, script: 'e => !e.document?.muted'}}
    backfill: true
    steps: [timer: {{at: at, offset: {offset}}}]
    sinks: [rest: {{url: $HOOK/due}}]"
        );
        shop.config("", &routes)
    };
    let (bookings, later) = (shop.collection("bookings"), from_now(2 * HOUR));
    let booking = |id: i32, at: DateTime| doc! {"_id": id, "open": true, "at": at};
    bookings.insert_many([booking(1, later), booking(2, from_now(-HOUR))]).await.unwrap();
    let opgate = Opgate::run(&config("-1h")).await;
    await_waiting(&opgate, 0, 1).await;

    bookings.insert_many((3..9).map(|id| booking(id, later))).await.unwrap();
    await_waiting(&opgate, 0, 7).await;
    assert_eq!(steps_status(&opgate, 0).await["next_due"], later.timestamp_millis() - HOUR);
    let soon = from_now(HOUR + 300);
    shop.set("bookings", 2, doc! {"note": "an edit of an old booking"}).await;
    shop.set("bookings", 3, doc! {"at": soon}).await;
    shop.set("bookings", 4, doc! {"open": false}).await;
    shop.set("bookings", 5, doc! {"muted": true}).await;
    shop.set("bookings", 6, doc! {"at": "tomorrow"}).await;
    bookings.delete_one(doc! {"_id": 7}).await.unwrap();
    shop.await_ids("/due", &[3]).await;
    let event = shop.distinct("/due").remove(0);
    let due = DateTime::parse_rfc3339_str(event["details"]["due"].as_str().unwrap()).unwrap();
    assert_eq!((&event["op"], due.timestamp_millis()), (&json!("read"), soon.timestamp_millis() - HOUR));
    assert!(dead_letters(&opgate, 1).await[0].to_string().contains("`at` is not a date"));
    await_waiting(&opgate, 0, 2).await;

    opgate.restart().await;
    shop.set("bookings", 3, doc! {"note": "an edit after it has fired"}).await;
    shop.set("bookings", 8, doc! {"note": "as it is then"}).await;
    apply(&opgate, &config("-3h")).await;
    shop.await_ids("/due", &[1, 3, 8]).await;
    assert!(shop.distinct("/due").iter().any(|event| event["document"]["note"] == "as it is then"));
    await_waiting(&opgate, 0, 0).await;

    bookings.insert_one(booking(9, from_now(9 * HOUR))).await.unwrap();
    await_waiting(&opgate, 0, 1).await;
    bookings.drop().await.unwrap();
    await_waiting(&opgate, 0, 0).await;
    shop.await_ids("/due", &[1, 3, 8]).await;
}

#[tokio::test]
async fn timers_wait_for_the_source_and_what_was_released_comes_again_after_a_crash() {
    let (shop, nats, endpoint) = (Shop::open().await, Nats::start().await, Webhook::start().await);
    let config = |after: &str| {
        let routes = format!(
            "
  - name: carts
    match: {{namespace: $DB.carts, script: 'e => !e.document?.paid'}}
    steps: [timer: {{after: {after}}}, call_once: {{url: '{}'}}]
    sinks: [rest: {{url: $HOOK/left}}]",
            endpoint.url()
        );
        shop.config("", &routes)
    };
    let [tailer, _router, processor, _publisher] =
        ["tailer", "router", "processor", "publisher-rest"].map(|stage| Opgate::stage(stage, &nats).spawn());
    let control = Opgate::control(&config("1h"), &nats).start().await;
    shop.collection("carts").insert_many([1, 2].map(|id| doc! {"_id": id})).await.unwrap();
    await_waiting(&control, 0, 2).await;

    // Only the stream can tell that a script no longer matches.
    tailer.stop().await;
    processor.stop().await;
    shop.set("carts", 2, doc! {"paid": true}).await;
    control.write("opgate.yaml", &config("1ms"));
    let _applying = Process::spawn("apply", control.cli_command(&["apply", "-c", "opgate.yaml"]));
    control.until("the new config", async || control.cli(&["status", "--json"]).await.json()["revision"] == 2).await;
    processor.process().restart();
    let is_overdue = |status: Value| {
        status["revision"] == 2
            && status["next_due"].as_i64().is_some_and(|due| due > 0 && due < from_now(0).timestamp_millis())
    };
    control.until("timers that are due", async || is_overdue(steps_status(&control, 0).await)).await;
    assert!(endpoint.requests().is_empty());

    // The released event waits in the next step, so only the state database has it.
    endpoint.reply_with(|_| Reply::status(503));
    tailer.process().restart();
    control.until("the timer to fire", async || !endpoint.requests().is_empty()).await;
    processor.process().restart();
    endpoint.reply_with(|_| Reply::ok());
    shop.await_ids("/left", &[1]).await;
    await_waiting(&control, 0, 0).await;
    shop.await_ids("/left", &[1]).await;
}

/// The other routes make the processor close its idle queues, which one with timers must never be.
#[tokio::test]
async fn under_writes_both_steps_end_on_the_newest_state_through_edits_a_pause_and_a_crash() {
    let (shop, ledger) = (Shop::open().await, Ledger::default());
    let config = |debounce: &str, after: &str| {
        let route = |name: &str, collection: &str, step: &str| {
            let sink = format!("rest: {{url: $HOOK/{name}, batch: {{max_events: 100}}}}");
            format!("\n  - {{name: {name}, match: {{namespace: $DB.{collection}}}, steps: [{step}], sinks: [{sink}]}}")
        };
        let others: String = (0..16).map(|at| route(&format!("idle{at}"), "idle", "full_document")).collect();
        let timed = route("timed", "orders", &format!("timer: {{after: {after}}}"));
        shop.config("", &(route("debounced", "orders", debounce) + &timed + &others))
    };
    ledger.open_for_last_words("debounced", 1, true);
    ledger.open_for_last_words("timed", 1, false);
    ledger.watch(&shop.hook);
    let opgate = Opgate::run(&config("debounce: {period: 1h}", "300ms")).await;
    let writer = Writer::start(&ledger, shop.database.clone(), 1, 100);
    let write_more = async || {
        let written = ledger.written();
        opgate.until("more writes", async || ledger.written() > written + 50).await;
    };
    for debounce in ["", "debounce: {period: 200ms, max_wait: 500ms}"] {
        write_more().await;
        apply(&opgate, &config(debounce, "300ms")).await;
    }
    write_more().await;
    opgate.restart().await;
    apply(&opgate, &config("debounce: {period: 1h}", "1h")).await;
    write_more().await;
    opgate.cli(&["pause", "debounced"]).await.success();
    write_more().await;
    writer.finish().await;
    apply(&opgate, &config("full_document", "1s")).await;
    opgate.restart().await;
    opgate.cli(&["resume", "debounced"]).await.success();
    ledger.last_words_arrived().await;
}

#[tokio::test]
async fn large_documents_pass_a_fired_timer_can_be_replayed_and_a_removed_route_sends_what_waits() {
    let shop = Shop::open().await;
    let timed = |script: &str| {
        let steps = format!("timer: {{after: 1ms}}, transform: {{script: '{script}'}}");
        format!(
            "\n  - {{name: timed, match: {{namespace: $DB.files}}, steps: [{steps}], sinks: [rest: {{url: $HOOK/timed}}]}}"
        )
    };
    let debounced = "
  - name: debounced
    match: {namespace: $DB.files}
    steps: [debounce: {period: 1h}, transform: {script: 'e => ({id: e.id, key: e.key})'}]
    sinks: [rest: {url: $HOOK/debounced}]";
    let failing = timed("e => ({id: e.id, key: e.key, size: e.document.data.length})");
    let opgate = Opgate::run(&shop.config("", &(failing + debounced))).await;
    shop.collection("files")
        .insert_many([doc! {"_id": 1, "data": "x".repeat(9 << 20)}, doc! {"_id": 2}])
        .await
        .unwrap();
    shop.await_ids("/timed", &[1]).await;
    shop.await_ids("/debounced", &[1]).await;
    dead_letters(&opgate, 1).await;
    await_waiting(&opgate, 1, 1).await;

    apply(&opgate, &shop.config("", &timed("e => ({id: e.id, key: e.key})"))).await;
    shop.await_ids("/debounced", &[1, 2]).await;
    opgate.cli(&["dead-letters", "replay", "--route", "timed"]).await.success();
    shop.await_ids("/timed", &[1, 2]).await;
}

/// Runs an example's own tests, and gives its routes with this shop's names.
async fn example(shop: &Shop, name: &str) -> String {
    let path = repository().join("examples").join(name);
    output(opgate(&["test", "-c", path.to_str().unwrap()])).await.success();
    let (text, page) = (std::fs::read_to_string(path).unwrap(), repository().join("docs/timers.md"));
    let config = &text[text.find("sources:").unwrap()..text.find("\ntests:").unwrap()];
    assert!(std::fs::read_to_string(page).unwrap().contains(config), "the manual shows another {name}");
    config.split("routes:").nth(1).unwrap().replace("shop", shop.database.name())
}

#[tokio::test]
async fn the_abandoned_cart_and_the_reminder_work_as_the_manual_says() {
    let shop = Shop::open().await;
    let routes = example(&shop, "abandoned-cart.yaml").await + &example(&shop, "reminder.yaml").await;
    let booking =
        |id: i32, starts_in| doc! {"_id": id, "status": "confirmed", "guest": id, "startsAt": from_now(starts_in)};
    shop.collection("bookings").insert_many([booking(1, -HOUR), booking(2, 5 * HOUR)]).await.unwrap();
    let opgate = Opgate::new(&shop.config("", &routes)).env("WEBHOOK_URL", &shop.hook.url()).start().await;

    let cart = |id: i32| doc! {"_id": id, "status": "open", "email": "ada@example.com", "items": id};
    shop.collection("carts").insert_many([cart(1), cart(2)]).await.unwrap();
    await_waiting(&opgate, 0, 2).await;
    shop.set("carts", 1, doc! {"status": "paid"}).await;
    shop.collection("bookings").insert_one(booking(3, HOUR + 500)).await.unwrap();
    assert_eq!(shop.bodies("/remind", 1).await[0]["guest"], 3);
    await_waiting(&opgate, 1, 1).await;
    await_waiting(&opgate, 0, 1).await;

    apply(&opgate, &shop.config("", &routes.replace("30m", "1s"))).await;
    assert_eq!(shop.bodies("/abandoned", 1).await[0], json!({"email": "ada@example.com", "items": 2}));
}

#[tokio::test]
async fn both_steps_follow_transitions() {
    let set =
        |fields| format!("{{op: update, db: a, collection: b, key: {{_id: 1}}, changes: {{updated: {{{fields}}}}}}}");
    let (edit, close, open) = (set("n: 1"), set("open: false"), set("open: true"));
    let config = format!(
        "sources: {{s: {{uri: 'mongodb://localhost'}}}}
routes:
  - name: quiet
    match: {{namespace: a.b, query: {{open: true}}, when: [enter, stay, leave]}}
    steps: [debounce: {{period: 1h}}, transform: {{script: 'e => e.transition'}}]
    sinks: [log]
  - name: stuck
    match: {{namespace: a.b, query: {{open: true}}, when: [enter]}}
    steps: [timer: {{after: 10m}}, transform: {{script: 'e => e.details.due'}}]
    sinks: [log]
tests:
  - name: it counts from the last time that the document entered
    events:
      [{{op: insert, db: a, collection: b, document: {{_id: 1, open: true}}}}, {edit}, wait: 5m, {close}, wait: 15m, {open},
       wait: 5m, {edit}, wait: 2h]
    expect:
      quiet/log: [body: enter, body: leave, body: enter]
      stuck/log: [body: '1970-01-01T00:30:00.000Z']"
    );
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("opgate.yaml"), config).unwrap();
    let mut command = opgate(&["test"]);
    command.current_dir(&directory);
    output(command).await.success();
}

#[tokio::test]
async fn a_test_lets_time_pass_and_wrong_steps_are_refused() {
    let page = std::fs::read_to_string(repository().join("docs/trying.md")).unwrap();
    let blocks = page.split("```yaml\n").filter_map(|rest| rest.split("```").next());
    let config = blocks.skip(1).find(|block| block.contains("debounce")).unwrap().to_owned();
    let directory = tempfile::tempdir().unwrap();
    for (old, new, code, said) in [
        ("", "", 0, "1 passed"),
        ("wait: 5s", "wait: 4999ms", 1, "1 failed"),
        ("wait: 4s", "wait: 5s", 1, "1 failed"),
        ("wait: 4s", "wait: soon", 2, "not a valid duration"),
        ("key: {_id: 1}", "key: {_id: 1}, time: 1969-01-01T00:00:00Z", 2, "before the test's clock"),
        ("period: 5s", "period: 5s, max_wait: 1s", 2, "shorter than `period`"),
        ("- debounce", "- full_document\n      - debounce", 2, "must be the route's first step"),
        ("- transform", "- timer: {after: 1s}\n      - transform", 2, "at most one"),
        ("debounce: {period: 5s}", "timer: {offset: 1h}", 2, "needs `at`"),
        ("[log]", "[log, stats]", 2, "needs all changes in their order"),
    ] {
        std::fs::write(directory.path().join("opgate.yaml"), config.replacen(old, new, 1)).unwrap();
        let mut command = opgate(&["test"]);
        command.current_dir(&directory);
        let ran = output(command).await;
        assert!(ran.code == code && (ran.stdout.contains(said) || ran.stderr.contains(said)), "{new}: {ran:?}");
    }
}
