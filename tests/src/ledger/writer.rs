//! Seeded, continuous writes that each take effect exactly once, whatever happens to MongoDB meanwhile.
//!
//! Every statement is conditional on the state before it, and a command is repeated until a majority has it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use bson::{Bson, Document, doc};
use mongodb::options::{Acknowledgment, WriteConcern};
use mongodb::{ClientSession, Database};
use tokio::sync::{Mutex, MutexGuard};
use tokio::task::JoinHandle;
use tokio::time::{Instant, MissedTickBehavior};

use super::{Ledger, Op};

const TICKS_A_SECOND: u32 = 20;
/// Few enough that a batch often holds several changes of one document.
const LIVE_DOCUMENTS: usize = 200;
/// A sweep inserts this many documents, or updates them all with one statement.
const COHORT: usize = 100;
const SWEEPS_A_COHORT: usize = 50;
const DUPLICATE_KEY: i32 = 11000;

/// How the changes of a tick are written. A statement costs MongoDB far more than a change.
#[derive(Clone, Copy)]
struct Mix {
    /// This many get a statement each.
    singly: u32,
    /// The share of the rest that comes in sweeps. They share a transaction: as a trickle, they would make many small
    /// batches that starve the writer of CPU. All others are inserts of documents that never change.
    swept_percent: usize,
}

impl Mix {
    const EVERY_KIND: Self = Self { singly: 50, swept_percent: 100 };
    const MOSTLY_INSERTS: Self = Self { singly: 5, swept_percent: 5 };
}

/// Writes to the collection `orders` until it is finished or dropped.
pub struct Writer {
    finishing: Arc<AtomicBool>,
    sweeping: Arc<Mutex<()>>,
    writing: Arc<Mutex<()>>,
    task: JoinHandle<()>,
}

impl Writer {
    /// About `rate` changes a second.
    pub fn start(ledger: &Ledger, database: Database, seed: u64, rate: u32) -> Self {
        Self::spawn(ledger, database, seed, rate, Mix::EVERY_KIND)
    }

    /// The same at far less cost to MongoDB.
    pub fn mostly_inserts(ledger: &Ledger, database: Database, seed: u64, rate: u32) -> Self {
        Self::spawn(ledger, database, seed, rate, Mix::MOSTLY_INSERTS)
    }

    fn spawn(ledger: &Ledger, database: Database, seed: u64, rate: u32, mix: Mix) -> Self {
        let finishing = Arc::new(AtomicBool::new(false));
        let mut dealer = Dealer {
            ledger: ledger.clone(),
            random: fastrand::Rng::with_seed(seed),
            live: Vec::new(),
            cohorts: Vec::new(),
        };
        let (sweeping, writing) = (Arc::new(Mutex::new(())), Arc::new(Mutex::new(())));
        let (finished, may_sweep, may_write) = (finishing.clone(), sweeping.clone(), writing.clone());
        let task = tokio::spawn(async move {
            let mut session = database.client().start_session().await.expect("a session");
            let mut ticks = tokio::time::interval(Duration::from_secs(1) / TICKS_A_SECOND);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            let mut last = ticks.tick().await;
            while !finished.load(Ordering::Relaxed) {
                ticks.tick().await;
                drop(may_write.lock().await);
                // Slow commits make larger commands, not a lower rate. An outage is not made up for.
                let since = std::mem::replace(&mut last, Instant::now()).elapsed().min(Duration::from_millis(500));
                let count = (f64::from(rate) * since.as_secs_f64()).round() as u32;
                let (updates, deletes) = dealer.deal(count.min(mix.singly));
                for (verb, field, statements) in [("update", "updates", updates), ("delete", "deletes", deletes)] {
                    if !statements.is_empty() {
                        commit(&database, doc! {verb: "orders", field: statements}, None).await;
                    }
                }
                let rest = if may_sweep.try_lock().is_ok() { count.saturating_sub(mix.singly) as usize } else { 0 };
                let swept = rest * mix.swept_percent / 100;
                if rest > swept {
                    let insert = doc! {"insert": "orders", "documents": dealer.fill(rest - swept), "ordered": false};
                    commit(&database, insert, None).await;
                }
                let cohorts = 0..swept / COHORT;
                let sweeps: Vec<_> = cohorts.flat_map(|cohort| dealer.sweep(cohort)).collect();
                if !sweeps.is_empty() {
                    commit(&database, doc! {"update": "orders", "updates": sweeps}, Some(&mut session)).await;
                }
            }
        });
        Self { finishing, sweeping, writing, task }
    }

    /// Writes only single changes until the result is dropped.
    pub async fn pause_sweeps(&self) -> MutexGuard<'_, ()> {
        self.sweeping.lock().await
    }

    /// Begins no write until the result is dropped.
    pub async fn pause(&self) -> MutexGuard<'_, ()> {
        self.writing.lock().await
    }

    /// Returns once everything in the ledger is committed.
    pub async fn finish(mut self) {
        self.finishing.store(true, Ordering::Relaxed);
        (&mut self.task).await.expect("the writer");
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Dealer {
    ledger: Ledger,
    random: fastrand::Rng,
    live: Vec<usize>,
    /// The first id of each run of documents that sweeps now update.
    cohorts: Vec<usize>,
}

impl Dealer {
    /// Enters `count` changes in the ledger, and gives their update and delete statements.
    fn deal(&mut self, count: u32) -> (Vec<Document>, Vec<Document>) {
        let (mut updates, mut deletes) = (Vec::new(), Vec::new());
        let mut books = self.ledger.books();
        books.changes += u64::from(count);
        for _ in 0..count {
            let roll = self.random.u32(..100);
            if self.live.is_empty() || roll < 15 {
                let id = books.written.len();
                books.written.push(vec![Op::Insert]);
                self.live.push(id);
                updates.push(insert(id));
                if self.live.len() > LIVE_DOCUMENTS {
                    // Left as it is for good: no later change can hide what happened to its last one.
                    self.live.swap_remove(self.random.usize(..self.live.len()));
                }
                continue;
            }
            let slot = self.random.usize(..self.live.len());
            let (id, ops) = (self.live[slot] as i64, &mut books.written[self.live[slot]]);
            let n = ops.len() as i32;
            let current = doc! {"_id": id, "n": n - 1};
            if roll < 25 {
                ops.push(Op::Delete);
                self.live.swap_remove(slot);
                deletes.push(doc! {"q": current, "limit": 1});
            } else if roll < 40 {
                ops.push(Op::Replace);
                updates.push(doc! {"q": current, "u": {"n": n}});
            } else {
                ops.push(Op::Update);
                updates.push(doc! {"q": current, "u": {"$set": {"n": n}}});
            }
        }
        (updates, deletes)
    }

    /// Enters `count` inserts in the ledger, and gives their documents.
    fn fill(&mut self, count: usize) -> Vec<Document> {
        let mut books = self.ledger.books();
        let first = books.written.len();
        books.written.resize(first + count, vec![Op::Insert]);
        books.changes += count as u64;
        (first..first + count).map(|id| doc! {"_id": id as i64, "n": 0}).collect()
    }

    fn sweep(&mut self, cohort: usize) -> Vec<Document> {
        let mut books = self.ledger.books();
        books.changes += COHORT as u64;
        let Some(&first) = self.cohorts.get(cohort).filter(|&&first| books.written[first].len() < SWEEPS_A_COHORT)
        else {
            let first = books.written.len();
            books.written.resize(first + COHORT, vec![Op::Insert]);
            self.cohorts.resize(self.cohorts.len().max(cohort + 1), first);
            self.cohorts[cohort] = first;
            return (first..first + COHORT).map(insert).collect();
        };
        let (n, end) = (books.written[first].len() as i32, first + COHORT);
        books.written[first..end].iter_mut().for_each(|ops| ops.push(Op::Update));
        let current = doc! {"_id": {"$gte": first as i64, "$lt": end as i64}, "n": n - 1};
        vec![doc! {"q": current, "u": {"$set": {"n": n}}, "multi": true, "hint": "_id_"}]
    }
}

fn insert(id: usize) -> Document {
    doc! {"q": {"_id": id as i64}, "u": {"$setOnInsert": {"n": 0}}, "upsert": true}
}

/// With a session, in a transaction.
async fn commit(database: &Database, command: Document, mut session: Option<&mut ClientSession>) {
    let mut last = String::new();
    for _ in 0..600 {
        match attempt(database, command.clone(), session.as_deref_mut()).await {
            Ok(reply) if is_committed(&reply) => return,
            failure => last = format!("{failure:?}"),
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    panic!("MongoDB keeps refusing writes: {last}");
}

/// A repeated insert finds the documents that an earlier attempt wrote.
fn is_committed(reply: &Document) -> bool {
    let is_repeat = |error: &Bson| error.as_document().is_some_and(|it| it.get_i32("code").ok() == Some(DUPLICATE_KEY));
    reply.get_array("writeErrors").into_iter().flatten().all(is_repeat) && !reply.contains_key("writeConcernError")
}

async fn attempt(database: &Database, mut command: Document, session: Option<&mut ClientSession>) -> Result<Document> {
    let majority = WriteConcern::builder().w(Acknowledgment::Majority).w_timeout(Duration::from_secs(5)).build();
    let Some(session) = session else {
        command.insert("writeConcern", bson::serialize_to_document(&majority)?);
        return Ok(database.run_command(command).await?);
    };
    // Refused unless an earlier attempt left one open.
    session.abort_transaction().await.ok();
    session.start_transaction().write_concern(majority).await?;
    let reply = database.run_command(command).session(&mut *session).await?;
    session.commit_transaction().await?;
    Ok(reply)
}
