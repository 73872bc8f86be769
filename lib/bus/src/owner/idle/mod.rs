//! In a stage with many queues, a queue with nothing to do is idle: it has no lease, session, consumer or poll.
//!
//! One replica watches it, which gives that replica no right to it. When there is work, the replica takes the queue's
//! lease like any other owner. So a mistake here can delay events, but cannot lose or reorder them.
//!
//! - `queue` is the life of one such queue.
//! - `poll` looks for work in all of a stage's queues at once.
//! - `reports` tells control about all of a replica's idle queues at once.
//! - `empty_streams` lets control confirm that they hold nothing.

mod empty_streams;
mod poll;
mod queue;
mod reports;

use tokio::sync::{Semaphore, watch};

use self::{poll::Found, reports::IdleReports};
use super::{Member, Role};
use crate::Bus;
pub use empty_streams::EmptyStreams;
pub(super) use queue::WatchedQueue;

/// A stage with no more queues than this keeps them all open, which costs little.
pub(super) const ALWAYS_OPEN: usize = 16;
/// How many queues are checked at once, so that a start does not hold up other work.
const CHECKS: usize = 16;

/// What the queues that one replica watches have in common.
pub(super) struct Watcher {
    found: watch::Sender<Found>,
    reports: IdleReports,
    checks: Semaphore,
}

impl Watcher {
    pub fn new() -> Self {
        Self { found: watch::Sender::default(), reports: IdleReports::default(), checks: Semaphore::new(CHECKS) }
    }

    /// Never returns.
    pub async fn run(&self, bus: &Bus, role: Role, member: &Member) {
        tokio::join!(
            poll::streams(bus, role, &self.found),
            poll::inboxes(bus, &self.found),
            self.reports.publish(bus, role, member)
        );
    }
}
