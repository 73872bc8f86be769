//! Keeps Elasticsearch and OpenSearch indexes equal to their routes.
//!
//! [`layout`] decides what an event means, [`write`] carries that out, and [`repair`] holds the jobs that work on a
//! whole index. Those jobs touch only what [`scope`] shows to be this sink's own.

mod cluster;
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

use std::{sync::Arc, time::Duration};

use opgate_bus::{Bus, Failure, Fault, Limits, Outcome, Queue, Role, Serving, Stage, Worker};
use opgate_config::Plan;
use opgate_event::{Event, Op, Purpose};
pub use preview::client;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    repair::{Verifier, rebuild, sweep},
    sink::Sink,
};

pub fn serve(bus: Bus) -> Serving {
    Box::pin(async move { bus.serve(opgate_match::Matching(Indexing)).await })
}

struct Indexing;

struct Publisher {
    sink: Arc<Sink>,
    verifier: Verifier,
    _tidying: AbortOnDropHandle<()>,
}

impl Stage for Indexing {
    const ROLE: Role = Role::Elastic;
    type Worker = Publisher;

    async fn open(&self, bus: &Bus, plan: &Arc<Plan>, queue: &Queue) -> Result<Publisher, Fault> {
        let sink = Arc::new(Sink::open(bus, plan, queue).await?);
        let tidying = AbortOnDropHandle::new(tokio::spawn(tidy(sink.clone())));
        Ok(Publisher { sink, verifier: Verifier::default(), _tidying: tidying })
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
        let compares = |event: &Event| event.purpose() == Purpose::Verify;
        for run in events.chunk_by(|a, b| compares(a) == compares(b)) {
            if compares(&run[0]) {
                self.verifier.compare(&self.sink, &jobs, run).await?;
                outcomes.extend(run.iter().map(|_| Outcome::Skipped));
            } else {
                let written = write::write(&self.sink, &jobs, run).await?;
                self.verifier.saw_writes(&self.sink, run, &written);
                outcomes.extend(written);
            }
        }
        Ok(outcomes)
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
            // MongoDB reports each collection of a dropped database by itself.
            (Op::Drop | Op::Rename, _) => return repair::collection_gone(sink, event).await,
            _ => return Ok(Outcome::Skipped),
        }
        Ok(Outcome::Done)
    }
}

/// A cancelled reindex sends no event, so its indexes are cleaned up on a timer.
async fn tidy(sink: Arc<Sink>) {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if let Err(failure) = rebuild::tidy(&sink).await {
            tracing::debug!(sink = %sink.label, cause = %failure.fault(), "cannot tidy up after a reindex yet");
        }
    }
}
