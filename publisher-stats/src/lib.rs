//! Counts events, or documents, and adds up their fields, in time buckets.
//!
//! Counts are exact because each batch is one MongoDB transaction that holds the counts, the ids of the events that
//! made them, and a write to the sink's head. Two transactions cannot both write the head, and the later one sees the
//! ids of the earlier. So an event that comes again, from a replay upstream or from a former owner, adds nothing.
//!
//! Counting documents needs no ids. Each document has a record of the newest change applied, and older ones are ignored.

mod batch_counts;
mod counter;
mod edit;
mod measure;
mod member;
mod preview;
mod transaction;

use std::{sync::Arc, time::Duration};

use opgate_bus::{Bus, Failure, Fault, Limits, Outcome, Queue, Role, Serving, Stage, Worker};
use opgate_config::{Plan, SinkKind};
use opgate_event::Event;
use opgate_mongo::exactly_once::{head, ledger};
use opgate_mongo::statistics::Store;
use tokio::{sync::Mutex, time::Instant};

pub use preview::client;

use crate::{counter::Counter, head::SourceName};

/// A batch smaller than this takes at least [`PACE`], while the next one fills. Otherwise a trickle of events would
/// keep the state database busy with one transaction after another.
const SMALL_BATCH: usize = 256 << 10;
const PACE: Duration = Duration::from_millis(100);

pub fn serve(bus: Bus) -> Serving {
    Box::pin(async move { bus.serve(opgate_match::Matching(Publisher)).await })
}

struct Publisher;

struct SinkWorker(Mutex<Counter>);

impl Stage for Publisher {
    const ROLE: Role = Role::Stats;
    type Worker = SinkWorker;

    async fn open(&self, _: &Bus, plan: &Arc<Plan>, queue: &Queue) -> Result<SinkWorker, Fault> {
        let unknown = || Fault::new("the config has no `stats` sink for this queue");
        let (route, sink) = queue.sink_in(plan).ok_or_else(unknown)?;
        let SinkKind::Stats(options) = &sink.kind else { return Err(unknown()) };
        let store = Store::open(plan, route, &sink.id, options).await.map_err(fault)?;
        let source = plan.source(&route.source).ok_or_else(unknown)?;
        let name = SourceName { name: source.id.clone(), origin: source.uri.origin() };
        let by_changes = route.has_only_changes(source);
        let counter = Counter::open(store, name, options.clone(), by_changes, route.unwinds()).await.map_err(fault)?;
        Ok(SinkWorker(Mutex::new(counter)))
    }
}

impl Worker for SinkWorker {
    fn limits(&self) -> Limits {
        Limits { max_events: 10_000, max_bytes: 8 << 20, concurrency: 1, shareable: false }
    }

    async fn handle(&self, events: &[Event]) -> Vec<Outcome> {
        let began = Instant::now();
        // Whatever is wrong with one event is found before anything is written, so an error is never an event's fault.
        let outcomes = self.0.lock().await.count(events).await;
        if events.iter().any(|event| event.op.is_document())
            && events.iter().map(Event::size).sum::<usize>() < SMALL_BATCH
        {
            tokio::time::sleep_until(began + PACE).await;
        }
        outcomes.unwrap_or_else(|error| {
            events.iter().map(|_| Outcome::Failed(Failure::Outage(fault(error.clone())))).collect()
        })
    }
}

fn fault(error: opgate_mongo::Error) -> Fault {
    Fault::new(format!("the state database: {}", error.cause)).fix(error.fix)
}
