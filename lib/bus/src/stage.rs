//! What a stage supplies to the runner: one function from events to outcomes.

use std::sync::Arc;

use opgate_config::Plan;
use opgate_event::Event;

use crate::{Bus, Failure, Fault, HoldTask, Queue, Role};

pub trait Stage: Send + Sync + 'static {
    /// Decides which queues it reads.
    const ROLE: Role;

    /// Whether a sink's worker uses no route of the plan but its own. A busy one is then kept through a config change
    /// that leaves that route alone.
    const IGNORES_OTHER_ROUTES: bool = false;

    type Worker: Worker;

    /// Called when a replica takes a queue or helps with it, and again after each config change or lost connection.
    /// An error shows in status, and is tried again.
    fn open(
        &self,
        bus: &Bus,
        plan: &Arc<Plan>,
        queue: &Queue,
    ) -> impl Future<Output = Result<Self::Worker, Fault>> + Send;

    /// Opens the holding step with this name, for a queue's owner. If the route no longer has that step, the task is
    /// only closed.
    fn open_hold(
        &self,
        _bus: &Bus,
        _plan: &Arc<Plan>,
        _queue: &Queue,
        step: &str,
    ) -> impl Future<Output = Result<HoldTask, Fault>> + Send {
        std::future::ready(Err(Fault::new(format!("this service cannot run the step `{step}`"))))
    }
}

pub trait Worker: Send + Sync + 'static {
    fn limits(&self) -> Limits;

    /// Returns one outcome for each event.
    ///
    /// Calls run concurrently on all cores, but never two with the same document. One call may hold several events of a
    /// document, in order: if one is retried, so are those after it, whatever their outcome. An event that concerns no
    /// document comes alone, after all earlier events. With a concurrency of 1 and no failures but outages, events come
    /// in the queue's order. The call must end by itself, since a change of owner waits for it.
    fn handle(&self, events: &[Event]) -> impl Future<Output = Vec<Outcome>> + Send;

    /// Whether a sink records each of its requests in [`Bus::delivery_log`]. Otherwise each call is recorded for it.
    fn records_attempts(&self) -> bool {
        false
    }

    /// Set if events go to several hosts, each of which may be down by itself: the most calls in flight for one host.
    fn concurrency_per_host(&self) -> Option<usize> {
        None
    }

    /// For such a worker, a copy of each event for each of its hosts, with `requests` set, in order. A call of `handle`
    /// then holds the copies for one host, and a document's order is kept at each host. An error is an outage.
    fn split(&self, events: &[Event]) -> impl Future<Output = Result<Vec<Event>, Fault>> + Send {
        std::future::ready(Ok(events.to_vec()))
    }
}

/// How much one call of [`Worker::handle`] takes, and how many run at once.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_events: usize,
    /// A single event larger than this is still sent, alone.
    pub max_bytes: usize,
    /// For a sink, over all replicas together. For the router and the processor, on each.
    pub concurrency: usize,
    /// Whether other replicas may take calls. Must be false if the worker keeps state between calls.
    pub shareable: bool,
}

impl Limits {
    /// For work that only needs the CPU.
    pub fn computing() -> Self {
        let concurrency = tokio::runtime::Handle::current().metrics().num_workers();
        Self { max_events: 512, max_bytes: 512 << 10, concurrency, shareable: true }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Done,
    Skipped,
    Forward(Forward),
    Failed(Failure),
    /// A deferred event failed after its match was finished. It is kept as that left it, so it is not matched again.
    FailedAfterMatch {
        excluded: bool,
        failure: Failure,
    },
}

impl From<Failure> for Outcome {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// The router's or the processor's result for one event.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Forward {
    pub to: Vec<(Target, Event)>,
    /// The ids of the routes for which it is a dead letter.
    pub rejected: Vec<(String, Fault)>,
}

/// A queue, by indexes into the plan's routes and that route's sinks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Steps { route: usize },
    Sink { route: usize, sink: usize },
}
