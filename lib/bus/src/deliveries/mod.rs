//! Recent attempts to deliver events. Each process keeps its own in memory, so recording one does no I/O.
//!
//! - `log`: one sink's attempts in one process.
//! - `query`: asks the publishers for theirs, and answers.

mod log;
mod query;

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

pub use log::{DeliveryLog, Sending};

use crate::{Bus, Queue};

/// The attempts that a process keeps are shared evenly among the config's sinks, within the bounds for each.
const KEPT: usize = 100_000;
const KEPT_FOR_EACH: (usize, usize) = (100, 10_000);

/// A process's logs, by the id of their queue.
#[derive(Clone, Default)]
pub(crate) struct DeliveryLogs(Arc<Mutex<Logs>>);

#[derive(Default)]
struct Logs {
    by_queue: HashMap<String, DeliveryLog>,
    /// The config revision that `capacity` was computed for.
    revision: u64,
    capacity: usize,
}

impl DeliveryLogs {
    fn lock(&self) -> MutexGuard<'_, Logs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Bus {
    /// The log of a sink's queue. It outlasts the sink's workers, until the config no longer has the sink.
    pub fn delivery_log(&self, queue: &Queue) -> DeliveryLog {
        let mut logs = self.delivery_logs.lock();
        if let Some(deployed) = self.deployed().ok().filter(|deployed| deployed.revision() != logs.revision) {
            let sinks = deployed.queues().filter(|queue| matches!(queue, Queue::Sink(..)));
            let sinks: HashSet<_> = sinks.map(Queue::id).collect();
            let capacity = (KEPT / sinks.len().max(1)).clamp(KEPT_FOR_EACH.0, KEPT_FOR_EACH.1);
            logs.by_queue.retain(|queue, _| sinks.contains(queue));
            logs.by_queue.values().for_each(|log| log.resize(capacity));
            (logs.revision, logs.capacity) = (deployed.revision(), capacity);
        }
        let capacity = logs.capacity.max(KEPT_FOR_EACH.0);
        logs.by_queue.entry(queue.id()).or_insert_with(|| DeliveryLog::new(capacity)).clone()
    }
}
