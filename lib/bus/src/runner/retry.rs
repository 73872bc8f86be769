//! Tells an outage from a bad event, and paces requests during an outage. The caller passes in the time; no I/O.

use std::time::Duration;

use tokio::time::Instant;

use crate::backoff;

/// An event that fails alone this many times, while the sink accepts others, is a dead letter. That takes about 15 s.
pub(super) const MAX_SOLO_FAILURES: u32 = 12;
/// This many failures in a row are treated as an outage, though each might be its event's fault.
const STREAK: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

/// How often a group of events has failed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Attempts {
    pub failures: u32,
    solo_failures: u32,
}

/// What to do with a group of events that failed, perhaps through its own fault.
#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Retry(Duration),
    /// The sink works, so split the group in half to find the bad event.
    Halve,
    /// The sink may be down, so send the first event alone to find out.
    Probe(Duration),
    GiveUp,
}

/// Tracks whether the sink works, and limits sending when it does not. Batches are numbered as they are sent.
#[derive(Default)]
pub(super) struct CircuitBreaker {
    sent: u64,
    /// The latest batch of which anything was accepted.
    accepted: u64,
    /// The latest batch in which an event failed for the first time, or that was sent before an outage was detected.
    fresh_failure: u64,
    /// Failures in a row, where all the batches in flight together count as one.
    streak: u32,
    streak_at: u64,
    /// Set when the breaker has tripped: one batch goes at a time, not before this time.
    tripped: Option<Instant>,
    probe: Option<u64>,
}

impl CircuitBreaker {
    pub fn is_tripped(&self) -> bool {
        self.tripped.is_some()
    }

    /// When the next batch may go. None until the probe in flight has ended.
    pub fn opens(&self, now: Instant) -> Option<Instant> {
        self.tripped.map_or(Some(now), |at| self.probe.is_none().then_some(at))
    }

    pub fn send(&mut self) -> u64 {
        self.sent += 1;
        if self.is_tripped() {
            self.probe = Some(self.sent);
        }
        self.sent
    }

    /// Whether the sink has accepted something that was sent after the last new failure.
    pub fn sink_works(&self) -> bool {
        self.accepted > self.fresh_failure
    }

    /// Call this first for every batch that ends.
    pub fn ended(&mut self, work: u64, accepted: bool, outage: bool) {
        self.probe.take_if(|probe| *probe == work);
        if accepted {
            self.accepted = self.accepted.max(work);
        }
        if accepted && !outage && work > self.streak_at {
            (self.streak, self.tripped) = (0, None);
        }
    }

    pub fn outage(&mut self, work: u64, retry_after: Option<Duration>, now: Instant) {
        self.lengthen_streak(work);
        self.fresh_failure = self.sent;
        self.trip(retry_after, now);
    }

    pub fn judge(&mut self, work: u64, attempts: &mut Attempts, events: usize, now: Instant) -> Verdict {
        attempts.failures += 1;
        if attempts.failures == 1 {
            self.fresh_failure = self.fresh_failure.max(work);
        }
        let works = self.sink_works();
        if !works && (attempts.failures == 1 || events > 1) {
            self.lengthen_streak(work);
        }
        if !works && self.streak >= STREAK {
            self.trip(None, now);
        }
        attempts.solo_failures += u32::from(works && events == 1);
        let pause = backoff::after(attempts.failures, if works { RETRY_PAUSE } else { backoff::LONGEST });
        match events {
            1 if attempts.solo_failures >= MAX_SOLO_FAILURES => Verdict::GiveUp,
            2.. if attempts.failures > 2 && works => Verdict::Halve,
            2.. if attempts.failures > 2 => Verdict::Probe(pause),
            _ => Verdict::Retry(pause),
        }
    }

    fn lengthen_streak(&mut self, work: u64) {
        if work > self.streak_at {
            (self.streak, self.streak_at) = (self.streak + 1, self.sent);
        }
    }

    fn trip(&mut self, at_least: Option<Duration>, now: Instant) {
        let asked = at_least.unwrap_or_default().min(LONGEST_RETRY_AFTER);
        self.tripped = self.tripped.max(Some(now + backoff::after(self.streak, backoff::LONGEST).max(asked)));
    }
}
