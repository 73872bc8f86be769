//! Keeps an API's outage from making dead letters. The caller passes in the time; no I/O.
//!
//! The runner gives up on a failing event while other events succeed. In a step they can succeed with no request, as
//! deletes and cached ones do. So an event's time is extended until the API itself has accepted another request.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

/// Beyond this many events the record starts again, which only gives them more time.
const MAX_FAILING: usize = 100_000;

#[derive(Default)]
pub struct Evidence {
    accepted: u64,
    /// For each failing request, when it first failed and how many had been accepted by then.
    failing: HashMap<u128, (Instant, u64)>,
}

impl Evidence {
    pub fn note_accepted(&mut self, request: u128) {
        self.accepted += 1;
        self.failing.remove(&request);
    }

    /// How long the request has been failing, unless the API has accepted another meanwhile.
    pub fn note_failed(&mut self, request: u128, now: Instant) -> Option<Duration> {
        if self.failing.len() >= MAX_FAILING {
            self.failing.clear();
        }
        let (since, accepted) = *self.failing.entry(request).or_insert((now, self.accepted));
        (accepted == self.accepted).then(|| now - since)
    }
}
