//! A sink whose queue is full, and one whose route has no room for dead letters. Neither holds up another route.

use std::{collections::BTreeSet, ops::Range};

use bson::{Bson, Document, doc};
use mongodb::Collection;
use opgate_tests::{Mongo, Opgate, Webhook, eventually_eq, until};
use serde_json::Value;

use super::Subject;

/// Epoch milliseconds.
const AT: i64 = 1_772_323_200_000;
/// A hundred documents are twice either limit.
const TEXT_BYTES: usize = 20_000;

struct Run<S> {
    subject: S,
    opgate: Opgate,
    items: Collection<Document>,
    /// The endpoint of the source's other route.
    other: Webhook,
    changes: usize,
}

pub async fn run<S: Subject>() {
    let (mongo, other) = (Mongo::shared().await, Webhook::start().await);
    let database = mongo.database();
    let subject = S::open(&mongo, &database).await;
    let (db, (sink, target), uri, url) = (database.name(), subject.config(), mongo.uri(), other.url());
    let state = if S::WRITES_TO_STATE { "uri: '${TARGET}'" } else { "" };
    let config = format!(
        "sources: {{shop: {{uri: '{uri}'}}}}\nstate: {{database: {db}_state, {state}}}\n\
         bus: {{max_dead_letter_size: 1MiB}}\nroutes:\n\
         - {{name: r, match: {{namespace: {db}.items}}, sinks: [{{max_queue_size: 1MiB, when_full: skip, {sink}}}]}}\n\
         - {{name: other, match: {{namespace: {db}.items}}, sinks: [rest: {{url: '{url}'}}]}}"
    );
    let opgate = Opgate::new(&config).env("TARGET", &target).start().await;
    let mut run = Run { subject, opgate, items: database.collection("items"), other, changes: 0 };
    run.full_queue().await;
    if S::REFUSES {
        run.full_dead_letters().await;
    }
    run.subject.clean_up().await;
}

impl<S: Subject> Run<S> {
    /// The gap is exact across a crash. A mirror ends equal to its route.
    async fn full_queue(&mut self) {
        self.insert(0..5, AT).await;
        eventually_eq("the first documents", (0..5).collect(), async || self.held().await).await;
        // A sink that cannot fail falls behind while its route is paused.
        if !self.subject.set_reachable(false) {
            self.opgate.cli(&["pause", "r"]).await.success();
        }
        self.insert(5..105, AT).await;
        until("a gap", async || self.sink().await["gap_events"] != 0).await;
        self.items.delete_one(doc! {"_id": 0}).await.unwrap();
        self.changes += 1;
        self.insert(105..110, AT).await;
        self.routed().await;
        self.opgate.restart().await;
        self.insert(110..115, AT).await;
        self.routed().await;

        if !self.subject.set_reachable(true) {
            self.opgate.cli(&["resume", "r"]).await.success();
        }
        self.shows("skipping", false).await;
        self.insert(115..116, AT).await;
        let sink = self.sink().await;
        let skipped = sink["gap_events"].as_u64().unwrap() as usize;
        // There may be several gaps, since parking a webhook's events makes room in its queue.
        let causes = Vec::from_iter(sink["gaps"].as_array().unwrap().iter().map(|gap| gap["cause"].as_str().unwrap()));
        let count = |cause: &&str| cause.split(' ').nth(2).unwrap().parse::<usize>().unwrap();
        assert!(skipped > 0 && causes.iter().map(count).sum::<usize>() == skipped, "{sink}");
        self.opgate.wait_for_log(causes[0]).await;
        let metric = async || self.opgate.metric("opgate_gap_events", &["sink.r."]).await as usize;
        eventually_eq("the metric", skipped, metric).await;
        if S::MIRRORS {
            eventually_eq("the rescan", (1..116).collect(), async || self.held().await).await;
        } else {
            // The other route shows how many events came twice. One that was queued and then skipped counts as skipped.
            let is_exact = async || {
                let events = self.subject.events(&self.opgate).await;
                let distinct = BTreeSet::from_iter(events.iter().map(|event| event["id"].to_string()));
                let (missed, repeats) = (self.changes - distinct.len(), self.other.accepted().len() - self.changes);
                (missed..=missed + repeats).contains(&skipped)
            };
            until("all that was not skipped", is_exact).await;
            until("the last document", async || self.held().await.contains(&115)).await;
        }
        self.shows("queue_batches", 0).await;
    }

    /// The sink waits, and goes on when there is room.
    async fn full_dead_letters(&mut self) {
        for first in (200..260).step_by(10) {
            self.shows("queue_batches", 0).await;
            self.insert(first..first + 10, "yesterday").await;
        }
        self.shows("dead_letters_full", true).await;
        let listed = self.sink().await["dead_letters"].as_u64().unwrap();
        assert!((45..55).contains(&listed), "{listed} letters of 20 KB");
        self.insert(260..261, AT).await;
        self.opgate.cli(&["dead-letters", "discard", "--route", "r"]).await.success();
        until("the next document", async || self.held().await.contains(&260)).await;
        self.shows("dead_letters", 60 - listed).await;
    }

    /// Returns once the other route has them.
    async fn insert(&mut self, ids: Range<i64>, at: impl Into<Bson>) {
        let (mut random, at) = (fastrand::Rng::with_seed(ids.start as u64), at.into());
        let mut text = || String::from_iter((0..TEXT_BYTES).map(|_| random.alphanumeric()));
        let items: Vec<_> = ids.map(|id| doc! {"_id": id, "id": id, "n": 0, "at": &at, "text": text()}).collect();
        self.changes += self.items.insert_many(items).await.unwrap().inserted_ids.len();
        let distinct = async || {
            let requests = self.other.accepted();
            BTreeSet::from_iter(requests.iter().map(|request| request.header("webhook-id").map(str::to_owned))).len()
        };
        eventually_eq("the other route's events", self.changes, distinct).await;
    }

    /// The ids of the documents that the sink has.
    async fn held(&self) -> BTreeSet<i64> {
        self.subject.events(&self.opgate).await.iter().filter_map(|event| event["document"]["id"].as_i64()).collect()
    }

    /// Waits for the router to save its cursor.
    async fn routed(&self) {
        until("the router", async || self.status().await["sources"][0]["router"]["queue_batches"] == 0).await;
    }

    async fn shows(&self, field: &str, value: impl Into<Value>) {
        eventually_eq(field, value.into(), async || self.sink().await[field].take()).await;
    }

    async fn sink(&self) -> Value {
        self.status().await["routes"][0]["sinks"][0]["publisher"].take()
    }

    async fn status(&self) -> Value {
        self.opgate.cli(&["status", "--json"]).await.json()
    }
}
