//! Tells an outage from a bad event, and paces requests during an outage. The caller passes in the time; no I/O.

use std::time::Duration;

use tokio::time::Instant;

use crate::{Fault, backoff};

/// How long an event that fails alone is tried, unless its fault says otherwise.
pub(super) const RETRY_FOR: Duration = Duration::from_secs(15);
/// However short that time, an event must fail alone this often to become a dead letter.
const MIN_SOLO_FAILURES: u32 = 3;
/// The pauses between an event's retries grow to a tenth of that time, within these bounds.
const LONGEST_PAUSE: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(300));
/// This many failures in a row are treated as an outage, though each might be its event's fault.
const STREAK: u32 = 3;
/// During an outage, an event whose failure is not explained yet is tried more often than this.
const UNEXPLAINED_FOR: Duration = Duration::from_secs(12);
/// A batch is taken apart after this many failures.
pub(super) const FIRST_PROBE: u32 = 3;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

/// How a group of events has failed so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Attempts {
    pub failures: u32,
    /// Whether it has failed in a request of its own.
    pub was_alone: bool,
    /// How often, and for how long, it has failed alone while the destination accepted others. An outage adds nothing.
    pub solo_failures: u32,
    pub solo_time: Duration,
    /// The pause before its next try, if that is to be added to `solo_time`.
    pub pause: Duration,
    /// The batch of its last failure, or 0 if that was in an earlier session.
    pub batch: u64,
}

impl Attempts {
    /// For the change that follows a dead letter of its document. Its failure is expected, and is no sign of an outage.
    pub const AFTER_DEAD_LETTER: Self = Self {
        failures: 1,
        was_alone: true,
        solo_failures: 1,
        solo_time: Duration::ZERO,
        pause: Duration::ZERO,
        batch: 0,
    };
}

/// What to do with a group of events that failed, perhaps through its own fault.
#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Retry(Duration),
    /// The destination works, so split the group in half to find the bad event.
    Halve(Duration),
    /// The destination may be down, so send one of the events alone to find out.
    Probe(Duration),
    GiveUp,
}

/// What a batch's outcomes show of its destination.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Answer {
    /// It accepted or refused something.
    Given,
    /// Every event was skipped or became a dead letter, perhaps without being sent.
    NotNeeded,
    None,
}

/// A batch as the breaker knows it. Batches are numbered as they are sent.
#[derive(Clone, Copy)]
pub(super) struct Sent {
    pub number: u64,
    pub at: Instant,
    pub is_retry: bool,
}

/// Tracks whether a destination works, and limits sending when it does not.
#[derive(Default)]
pub(super) struct CircuitBreaker {
    sent: u64,
    /// The latest batch of which anything was accepted.
    accepted: u64,
    /// The latest batch in which an event failed for the first time, or that was sent before an outage was detected.
    fresh_failure: u64,
    /// How many events have been accepted on a retry since then.
    recovered: usize,
    /// When an event last failed that has not been seen to fail while others were accepted.
    unexplained_at: Option<Instant>,
    /// Failures in a row, where all the batches in flight together count as one.
    streak: u32,
    streak_at: u64,
    /// Set when the breaker has tripped: one probe goes at a time, not before this time.
    tripped: Option<Instant>,
    /// The last failure was certainly an outage, and the last batch that had been sent by then.
    is_down: bool,
    down_at: u64,
    probe: Option<u64>,
    /// The last failure, while it may be an outage.
    trouble: Option<Fault>,
}

impl CircuitBreaker {
    pub fn is_tripped(&self) -> bool {
        self.tripped.is_some()
    }

    /// Tripped by a failure that cannot be an event's fault.
    pub fn is_down(&self) -> bool {
        self.is_tripped() && self.is_down
    }

    pub fn trouble(&self) -> Option<&Fault> {
        self.trouble.as_ref()
    }

    /// Assumes that the destination works until it fails again. Returns the failure that was in doubt.
    pub fn forget_trouble(&mut self) -> Option<Fault> {
        (self.streak, self.tripped) = (0, None);
        self.trouble.take()
    }

    /// When the next probe may go. None until the one in flight has ended.
    pub fn opens(&self, now: Instant) -> Option<Instant> {
        self.tripped.map_or(Some(now), |at| self.probe.is_none().then_some(at))
    }

    pub fn send(&mut self, is_retry: bool, now: Instant) -> Sent {
        self.sent += 1;
        if self.is_down() || (self.is_tripped() && is_retry) {
            self.probe = Some(self.sent);
        }
        Sent { number: self.sent, at: now, is_retry }
    }

    /// Whether the destination has accepted something that was sent after the last new failure.
    fn works(&self) -> bool {
        self.accepted > self.fresh_failure
    }

    /// Call this first for every batch that ends. `failing` is how many documents or groups are left to retry.
    pub fn ended(&mut self, sent: Sent, attempts: &Attempts, answer: Answer, failing: usize, outage: bool) {
        self.probe.take_if(|probe| *probe == sent.number);
        let all_clear = answer != Answer::None && failing == 0;
        if answer != Answer::Given && !all_clear {
            return;
        }
        // A destination that keeps crashing accepts a retry now and then. That says little about the other retries.
        self.recovered += usize::from(attempts.was_alone);
        if !attempts.was_alone || self.recovered >= failing {
            self.accepted = self.accepted.max(sent.number);
        }
        if !outage && sent.number > self.streak_at {
            (self.streak, self.tripped) = (0, None);
        }
        if !self.is_tripped() && (self.works() || all_clear) {
            self.trouble = None;
        }
    }

    pub fn outage(&mut self, sent: Sent, fault: &Fault, now: Instant) {
        self.lengthen_streak(sent);
        (self.fresh_failure, self.down_at) = (self.sent, self.sent);
        self.recovered = 0;
        (self.is_down, self.trouble) = (true, Some(fault.clone()));
        self.trip(fault.wait(), now);
    }

    /// A collection event is sent alone, so nothing can show that the destination works. If its fault has a limit, it is
    /// given up on after that long.
    pub fn judge_collection_event(
        &mut self,
        sent: Sent,
        attempts: &mut Attempts,
        fault: &Fault,
        now: Instant,
    ) -> Verdict {
        if fault.retry_limit().is_none() {
            return self.judge(sent, attempts, 1, fault, now);
        }
        attempts.was_alone = true;
        attempts.fail_alone(true, now - sent.at, fault.wait().unwrap_or_default().min(LONGEST_RETRY_AFTER), fault)
    }

    pub fn judge(
        &mut self,
        sent: Sent,
        attempts: &mut Attempts,
        events: usize,
        fault: &Fault,
        now: Instant,
    ) -> Verdict {
        attempts.failures += 1;
        attempts.was_alone |= events == 1;
        if attempts.failures == 1 {
            (self.fresh_failure, self.recovered) = (self.fresh_failure.max(sent.number), 0);
        }
        // Among many bad events there is always a new failure, so what was accepted since the last try counts too.
        let previous = std::mem::replace(&mut attempts.batch, sent.number);
        let mut works = self.works() || (previous > 0 && self.accepted > previous && self.streak == 0);
        // If only events that are known to be bad fail, this is no outage. Nothing else may be left to show that, for
        // example after a restart, when a drop waits for them.
        if !works && attempts.solo_failures > 0 && self.unexplained_at.is_none_or(|at| now > at + UNEXPLAINED_FOR) {
            (works, self.streak, self.tripped, self.trouble) = (true, 0, None, None);
        }
        if !works {
            if attempts.solo_failures == 0 {
                self.unexplained_at = Some(now);
                self.lengthen_streak(sent);
            }
            if self.streak >= STREAK || self.is_tripped() {
                self.trip(None, now);
            }
            // A batch that was in flight when the destination went down says nothing new.
            self.is_down &= sent.number <= self.down_at;
            if attempts.solo_failures == 0 || self.is_tripped() {
                self.trouble = Some(fault.clone());
            }
        }
        let asked = fault.wait().unwrap_or_default().min(LONGEST_RETRY_AFTER);
        let pause =
            backoff::after(attempts.failures, if works { LONGEST_PAUSE.0 } else { backoff::LONGEST }).max(asked);
        match events {
            1 if works || attempts.solo_failures > 0 => attempts.fail_alone(works, now - sent.at, asked, fault),
            2.. if attempts.failures >= FIRST_PROBE && works => Verdict::Halve(asked),
            2.. if attempts.failures >= FIRST_PROBE => Verdict::Probe(pause),
            _ => Verdict::Retry(pause),
        }
    }

    fn lengthen_streak(&mut self, sent: Sent) {
        if sent.number > self.streak_at {
            (self.streak, self.streak_at) = (self.streak + 1, self.sent);
        }
    }

    fn trip(&mut self, at_least: Option<Duration>, now: Instant) {
        let asked = at_least.unwrap_or_default().min(LONGEST_RETRY_AFTER);
        self.tripped = self.tripped.max(Some(now + backoff::after(self.streak, backoff::LONGEST).max(asked)));
    }
}

impl Attempts {
    /// Whether it is a batch, or the first probe taken from one, that has failed no more often than it takes to get there.
    pub fn is_unprobed(&self) -> bool {
        !self.was_alone && (1..=FIRST_PROBE).contains(&self.failures)
    }

    /// `counts` is false if the destination may be down. `took` is how long the request lasted.
    fn fail_alone(&mut self, counts: bool, took: Duration, asked: Duration, fault: &Fault) -> Verdict {
        let limit = fault.retry_limit().unwrap_or(RETRY_FOR);
        let pause = backoff::after(self.solo_failures + 1, (limit / 10).clamp(LONGEST_PAUSE.0, LONGEST_PAUSE.1));
        if !counts {
            self.pause = Duration::ZERO;
            return Verdict::Retry(pause.max(asked));
        }
        self.solo_failures += 1;
        self.solo_time += self.pause + took;
        let left = limit.saturating_sub(self.solo_time);
        if left.is_zero() && self.solo_failures >= MIN_SOLO_FAILURES {
            return Verdict::GiveUp;
        }
        self.pause = if left.is_zero() { pause } else { pause.min(left) }.max(asked);
        Verdict::Retry(self.pause)
    }
}
