//! An independent judge for fault tests: a record of every write, and of what each sink was sent.
//!
//! It knows nothing of Opgate but the event's public shape. A document's changes are numbered from 0 in its field `n`,
//! and an id is never used again after its delete, so each delivered event names exactly one write.

mod audit;
mod last_words;
mod mirrors;
mod writer;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use serde_json::Value;

pub use writer::Writer;

use crate::wait::{patience, poll};
use crate::{Reply, Webhook};
use audit::{Audit, Pauses};

const LATE: Duration = Duration::from_secs(3);

#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<Books>>);

#[derive(Default)]
struct Books {
    /// The changes of the document whose `_id` is the index, entered before they are sent to MongoDB.
    written: Vec<Vec<Op>>,
    changes: u64,
    last_words: BTreeMap<String, last_words::LastWords>,
    sinks: BTreeMap<String, Audit>,
    late_until: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Op {
    Insert,
    Update,
    Replace,
    Delete,
}

impl Ledger {
    /// Expects every write from now on at this sink.
    pub fn open(&self, sink: &str) {
        self.books().sinks.insert(sink.to_owned(), Audit::default());
    }

    /// The same for a sink that an operator may make skip changes, or read them through another source, which gives
    /// them other ids. The caller judges what it has [`Self::missed`].
    pub fn open_with_gaps(&self, sink: &str) {
        self.open(sink);
        self.books().sinks.entry(sink.to_owned()).or_default().overtaken = Some(Vec::new());
    }

    /// The document and the number of each change that has not reached the sink, or came after a later one.
    pub fn missed(&self, sink: &str) -> Vec<((usize, usize), &'static str)> {
        let books = self.books();
        books.sinks[sink].missed(&books.written)
    }

    /// The document and the number of the change that an event reports.
    pub fn identify(&self, event: &Value) -> Option<(usize, usize)> {
        audit::identify(&self.books().written, event)
    }

    pub fn is_delete(&self, document: usize, change: usize) -> bool {
        self.books().written[document][change] == Op::Delete
    }

    /// Judges whatever this webhook accepts. The path of a request, without its slash, names the sink.
    pub fn watch(&self, webhook: &Webhook) {
        let ledger = self.clone();
        webhook.stop_recording();
        webhook.reply_with(move |request| {
            request.events().iter().for_each(|event| ledger.receive(&request.path[1..], event));
            Reply::ok()
        });
    }

    /// Judges one event. A sink that was never opened may be sent anything.
    pub fn receive(&self, sink: &str, event: &Value) {
        let books = &mut *self.books();
        let may_be_late = books.late_until.is_some_and(|until| Instant::now() < until);
        if let Some(words) = books.last_words.get_mut(sink) {
            words.receive(&books.written, event, may_be_late);
        }
        if let Some(audit) = books.sinks.get_mut(sink) {
            audit.receive(&books.written, event, may_be_late);
        }
    }

    /// Call before thawing a publisher. What it had begun to send has timed out, and the guarantee lets that come late.
    /// For a moment a repeat then does not count as its document's last word; nothing else is excused.
    pub fn expect_late_requests(&self) {
        self.books().late_until = Some(Instant::now() + LATE);
    }

    /// The same for a publisher that was off the network, until this returns. Its kernel sends again what it had begun
    /// to send, after a pause that can have grown as long as the cut.
    pub async fn await_late_requests(&self, cut_for: Duration) {
        self.books().late_until = Some(Instant::now() + cut_for + LATE);
        tokio::time::sleep(cut_for + LATE).await;
    }

    /// How many repeats were excused so, though a newer change had come before them.
    pub fn late(&self) -> u64 {
        self.books().sinks.values().map(|audit| audit.late).sum()
    }

    /// How many changes were written, or are being written.
    pub fn written(&self) -> u64 {
        self.books().changes
    }

    /// How many of them were deletes.
    pub fn deletes(&self) -> u64 {
        self.books().written.iter().filter(|ops| ops.last() == Some(&Op::Delete)).count() as u64
    }

    /// How many changes have reached the sink that is furthest behind.
    pub fn delivered(&self) -> u64 {
        self.books().sinks.values().map(|audit| audit.first_arrivals).min().unwrap_or(0)
    }

    /// How many events came again, over all sinks.
    pub fn repeats(&self) -> u64 {
        self.books().sinks.values().map(|audit| audit.repeats).sum()
    }

    /// The `n` of every document that should exist now, by its id as text.
    pub fn documents(&self) -> BTreeMap<String, u64> {
        let books = self.books();
        let alive = books.written.iter().enumerate().filter(|(_, ops)| ops.last() != Some(&Op::Delete));
        alive.map(|(id, ops)| (id.to_string(), ops.len() as u64 - 1)).collect()
    }

    /// Waits until changes written after this call, and at least as many as all before it, have reached every sink.
    pub async fn flowing(&self, after: &str) {
        let written = self.written();
        self.wait(&format!("new writes to arrive after {after}"), |_| self.delivered() > written).await;
    }

    /// Waits as [`Self::flowing`] does, and gives the moment that ended the longest pause at any sink meanwhile.
    pub async fn resumed(&self, after: &str) -> Instant {
        let since = Instant::now();
        self.books().sinks.values_mut().for_each(|audit| audit.pauses = Some(Pauses::since(since)));
        self.flowing(after).await;
        let mut books = self.books();
        let pauses = books.sinks.values_mut().filter_map(|audit| Some(audit.pauses.take()?.longest));
        pauses.max_by_key(|pause| pause.end - pause.start).map_or(since, |pause| pause.end)
    }

    /// Once the writer has finished: waits until each sink has had every change, and ends on each document's newest.
    pub async fn settled(&self) {
        let all_there = |books: &Books| books.sinks.values().all(|audit| audit.unfinished(&books.written).is_none());
        self.wait("every sink to end on the newest changes", |ledger| all_there(&ledger.books())).await;
    }

    /// Inserts a document, and waits until every sink has had it.
    pub async fn write_one(&self, database: &mongodb::Database) {
        let id = {
            let mut books = self.books();
            books.written.push(vec![Op::Insert]);
            books.changes += 1;
            books.written.len() - 1
        };
        database.collection("orders").insert_one(bson::doc! {"_id": id as i64, "n": 0}).await.expect("a write");
        self.wait("one write", |ledger| ledger.books().sinks.values().all(|audit| audit.has(id))).await;
    }

    /// Fails at the first broken promise, and otherwise only when deliveries have stopped.
    async fn wait(&self, what: &str, done: impl Fn(&Self) -> bool) {
        loop {
            let before = self.delivered();
            let finished = poll(patience(), async || {
                self.assert_sound(what);
                done(self).then_some(())
            });
            if finished.await.is_some() {
                return;
            }
            if self.delivered() == before {
                panic!("gave up waiting for {what}:\n{}", self.shortfall());
            }
        }
    }

    fn assert_sound(&self, what: &str) {
        let books = self.books();
        let broken =
            books.sinks.iter().flat_map(|(sink, audit)| audit.broken.iter().map(move |how| format!("{sink}: {how}")));
        let broken: Vec<_> = broken.collect();
        drop(books);
        assert!(broken.is_empty(), "while waiting for {what}:\n{}", broken.join("\n"));
    }

    fn shortfall(&self) -> String {
        let books = self.books();
        let line = |(sink, audit): (&String, &Audit)| {
            let example = audit.unfinished(&books.written).unwrap_or_default();
            format!("{sink}: {} of {} changes. {example}\n", audit.first_arrivals, books.changes)
        };
        books.sinks.iter().map(line).collect()
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap()
    }
}
