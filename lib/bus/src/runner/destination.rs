//! What is ready for one destination, and what it is sent next. A sink has one destination, unless a script chooses
//! its hosts. Events are known here only by their numbers in the window. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use super::retry::{Attempts, CircuitBreaker, Sent};

/// Events that are retried together, so that the request is the same.
pub(super) struct Group {
    pub numbers: Vec<u64>,
    pub attempts: Attempts,
}

/// When a group's retry is due, and its first event. A group that an outage interrupted has no time, and goes first.
pub(super) type RetryKey = (Option<Instant>, u64);

#[derive(Default)]
pub(super) struct Destination {
    /// The first unsettled events of their documents, which can be sent now.
    pub ready: BTreeSet<u64>,
    pub retry_queue: BTreeMap<RetryKey, Group>,
    /// The batches among them whose last event has yet to be tried alone. Like new events, they go even while the
    /// destination may be down.
    unprobed: BTreeSet<RetryKey>,
    pub breaker: CircuitBreaker,
    /// The size of its unsettled events in memory: those in the queue's order, and those of parked documents.
    pub queued_bytes: usize,
    pub parked_bytes: usize,
    /// How many of its documents are parked, and how many of those because they fail.
    pub parked: usize,
    pub parked_failing: usize,
    pub in_flight: usize,
    retries_in_flight: usize,
    last_was_retry: bool,
}

impl Destination {
    pub fn is_unused(&self) -> bool {
        self.queued_bytes + self.parked_bytes + self.parked + self.in_flight == 0
    }

    /// When it can next be sent a batch. None if waiting alone will not produce one.
    pub fn next_due(&self, concurrency: usize, now: Instant) -> Option<Instant> {
        let retry = self.next_retry(concurrency, now).map(|(due, _)| due);
        self.fresh_due(concurrency, now).into_iter().chain(retry).min()
    }

    pub fn add_retry(&mut self, key: RetryKey, group: Group) {
        self.unprobed.extend(group.attempts.is_unprobed().then_some(key));
        self.retry_queue.insert(key, group);
    }

    pub fn remove_retry(&mut self, key: RetryKey) -> Option<Group> {
        self.unprobed.remove(&key);
        self.retry_queue.remove(&key)
    }

    /// Failures that may be the events' own do not stop others from being tried once. Otherwise a run of bad events
    /// would hold up the good ones behind it, since it looks just like an outage.
    fn fresh_due(&self, concurrency: usize, now: Instant) -> Option<Instant> {
        let most = if self.breaker.is_tripped() { concurrency.div_ceil(2) } else { concurrency };
        let opens = if self.breaker.is_down() { self.breaker.opens(now) } else { Some(now) };
        opens.filter(|_| self.in_flight < most && !self.ready.is_empty())
    }

    /// Bad events get at most half of the calls, since each may last until its timeout.
    fn next_retry(&self, concurrency: usize, now: Instant) -> Option<(Instant, RetryKey)> {
        let has_room = self.retries_in_flight < concurrency.div_ceil(2);
        let due = |key: &RetryKey, opens: Instant| match key.0 {
            Some(due) => has_room.then_some((due.max(opens), *key)),
            None => Some((opens, *key)),
        };
        let first =
            self.retry_queue.keys().next().zip(self.breaker.opens(now)).and_then(|(key, opens)| due(key, opens));
        let unprobed = self.unprobed.first().filter(|_| !self.breaker.is_down()).and_then(|key| due(key, now));
        first.into_iter().chain(unprobed).min().filter(|_| self.in_flight < concurrency)
    }

    /// Starts a batch that is due. Returns its events if it is a retry.
    pub fn start(&mut self, concurrency: usize, may_retry: bool, now: Instant) -> (Sent, Option<Group>) {
        let is_due = |due: Option<Instant>| due.is_some_and(|due| due <= now);
        let retry = self.next_retry(concurrency, now).filter(|(due, _)| may_retry && *due <= now).map(|(_, key)| key);
        let was_interrupted = retry.is_some_and(|(due, _)| due.is_none());
        // Retries and new events take turns.
        let gives_way = !was_interrupted && self.last_was_retry && is_due(self.fresh_due(concurrency, now));
        self.last_was_retry = retry.is_some() && !gives_way;
        self.in_flight += 1;
        self.retries_in_flight += usize::from(self.last_was_retry);
        let group = retry.filter(|_| !gives_way).and_then(|key| self.remove_retry(key));
        (self.breaker.send(group.is_some(), now), group)
    }

    pub fn ended(&mut self, sent: Sent) {
        self.in_flight -= 1;
        self.retries_in_flight -= usize::from(sent.is_retry);
    }
}
