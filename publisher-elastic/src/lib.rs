//! Keeps Elasticsearch and OpenSearch indexes equal to their routes.
//!
//! [`layout`] decides what an event means, [`write`] carries that out, and [`repair`] holds the jobs that work on a
//! whole index. Those jobs touch only what [`scope`] shows to be this sink's own.

mod cluster;
mod index_state;
mod items;
mod layout;
mod locations;
mod names;
mod ownership;
mod preview;
mod records;
mod repair;
mod scope;
mod sink;
mod tree;
mod write;

use std::{
    borrow::Cow,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use opgate_bus::{Bus, Failure, Fault, Limits, Outcome, Queue, Role, Serving, Stage, Worker};
use opgate_config::Plan;
use opgate_event::{Event, Op, Purpose};
use opgate_proto::bus::IndexJobs;
pub use preview::client;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    repair::{Verifier, placement, rebuild, recount, removal, reshape, sweep},
    sink::Sink,
};

pub fn serve(bus: Bus) -> Serving {
    Box::pin(async move { bus.serve(opgate_match::Matching(Indexing)).await })
}

struct Indexing;

struct Publisher {
    sink: Arc<Sink>,
    verifier: Verifier,
    /// How many batches this replica has written.
    writes: Arc<AtomicU64>,
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl Stage for Indexing {
    const ROLE: Role = Role::Elastic;
    type Worker = Publisher;

    async fn open(&self, bus: &Bus, plan: &Arc<Plan>, queue: &Queue) -> Result<Publisher, Fault> {
        let sink = Arc::new(Sink::open(bus, plan, queue).await?);
        let writes = Arc::<AtomicU64>::default();
        let tasks =
            [tokio::spawn(tidy(sink.clone())), tokio::spawn(recount::keep_counting(sink.clone(), writes.clone()))];
        Ok(Publisher { sink, verifier: Verifier::default(), writes, _tasks: tasks.map(AbortOnDropHandle::new) })
    }
}

impl Worker for Publisher {
    fn limits(&self) -> Limits {
        // A verify must see every write, so none goes to another replica while it runs.
        Limits { max_events: 4000, max_bytes: 4 << 20, concurrency: 4, shareable: !self.verifier.is_running() }
    }

    async fn handle(&self, events: &[Event]) -> Vec<Outcome> {
        let outcomes = match events {
            [event] if !event.op.is_document() => self.alone(event).await.map(|outcome| vec![outcome]),
            _ => self.documents(events).await,
        };
        // A failure of the whole call is never one event's fault.
        outcomes.unwrap_or_else(|failure| {
            events.iter().map(|_| Outcome::Failed(Failure::Outage(failure.fault().clone()))).collect()
        })
    }
}

impl Publisher {
    async fn documents(&self, events: &[Event]) -> Result<Vec<Outcome>, Failure> {
        let jobs = self.sink.jobs().await?;
        self.verifier.follow(&jobs);
        let mut outcomes = Vec::with_capacity(events.len());
        sweep::note_turned_away(&self.sink, &jobs, events).await?;
        let compares = |event: &Event| event.purpose() == Purpose::Verify;
        for run in events.chunk_by(|a, b| compares(a) == compares(b)) {
            if compares(&run[0]) {
                self.verifier.compare(&self.sink, &jobs, run).await?;
                outcomes.extend(run.iter().map(|_| Outcome::Skipped));
            } else {
                let written = self.write(&jobs, run).await?;
                self.verifier.saw_writes(&self.sink, run, &written);
                outcomes.extend(written);
            }
        }
        Ok(outcomes)
    }

    /// Writes the events, except those that a scan has turned away.
    async fn write(&self, jobs: &IndexJobs, events: &[Event]) -> Result<Vec<Outcome>, Failure> {
        let is_due = |event: &Event| !sweep::is_turned_away(jobs, event);
        let mut due = Cow::Borrowed(events);
        if !events.iter().all(is_due) {
            due.to_mut().retain(is_due);
        }
        let mut written = write::write(&self.sink, jobs, &due).await?.into_iter();
        self.writes.fetch_add(1, Relaxed);
        // The writes are done whatever becomes of this, and the next check makes up for it.
        self.sink.inspect_created().await.ok();
        Ok(events
            .iter()
            .map(|event| if is_due(event) { written.next() } else { None }.unwrap_or(Outcome::Skipped))
            .collect())
    }

    async fn alone(&self, event: &Event) -> Result<Outcome, Failure> {
        let sink = &self.sink;
        match (event.op, event.purpose()) {
            (Op::ScanStarted, Purpose::Deliver) => sweep::start(sink, event).await?,
            (Op::ScanFinished, Purpose::Deliver) => return sweep::finish(sink, event).await,
            (Op::ScanStarted, Purpose::Verify) => self.verifier.start(sink, event).await?,
            (Op::ScanFinished, Purpose::Verify) => self.verifier.finish(sink, event).await?,
            (Op::ScanStarted, Purpose::Reindex) => rebuild::start(sink, event).await?,
            (Op::ScanFinished, Purpose::Reindex) => rebuild::finish(sink, event).await?,
            (Op::Rename, _) if sink.options().ignores_renames => return Ok(Outcome::Skipped),
            // MongoDB reports each collection of a dropped database by itself.
            (Op::Drop | Op::Rename, _) => return repair::collection_gone(sink, event).await,
            _ => return Ok(Outcome::Skipped),
        }
        Ok(Outcome::Done)
    }
}

/// Does on a timer what no event announces, such as a cancelled reindex, a confirmed sweep or a deleted index.
async fn tidy(sink: Arc<Sink>) {
    scope::named_by(&sink.route).iter().filter_map(|it| sink.layout.index_of(it)).for_each(|it| sink.watched.add(&it));
    while let Err(failure) = placement::follow(&sink).await {
        tracing::debug!(sink = %sink.label, cause = %failure.fault(), "cannot compare the variables yet");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let jobs = async {
            let jobs = sink.jobs().await?;
            reshape::tidy(&sink, &jobs).await?;
            rebuild::tidy(&sink, &jobs).await
        };
        for result in [jobs.await, sink.inspect_due().await, removal::carry_out(&sink).await] {
            if let Err(failure) = result {
                tracing::debug!(sink = %sink.label, cause = %failure.fault(), "cannot tidy up yet");
            }
        }
    }
}
