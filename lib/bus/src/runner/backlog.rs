//! The parked events of one document or destination: which of its messages are stored, read and done. No I/O.

use std::{collections::VecDeque, time::Duration};

use opgate_event::Event;
use opgate_proto::bus as wire;
use tokio::time::Instant;

use super::{
    retry::Attempts,
    window::{Amount, Retrying},
};

pub(super) struct Backlog {
    /// What is saved with the queue's cursor.
    pub saved: wire::Backlog,
    /// Events that are to be appended.
    pub unwritten: Vec<Event>,
    /// The first messages, as far as they have been read: how many events each has, and where it is stored.
    known: VecDeque<(usize, Vec<u64>)>,
    /// How many messages the window has been given, and how many of their events it still has.
    pub loaded: usize,
    pub in_window: usize,
    /// The next message to load is missing from the store.
    pub is_blocked: bool,
    /// Of the first event.
    pub attempts: Attempts,
    pub due: Instant,
}

impl Backlog {
    pub fn new(destination: u64, oldest: i64, now: Instant) -> Self {
        // Messages are numbered from a random start, so that a late write or removal never meets a later backlog's.
        let first = fastrand::u64(..u64::MAX / 2);
        Self::restore(wire::Backlog { first, destination, oldest, ..wire::Backlog::default() }, now)
    }

    pub fn restore(saved: wire::Backlog, now: Instant) -> Self {
        let attempts = Attempts {
            failures: saved.failures,
            was_alone: saved.failures > 0,
            solo_failures: saved.solo_failures,
            solo_time: Duration::from_millis(saved.solo_ms),
            ..Attempts::default()
        };
        Self {
            saved,
            unwritten: Vec::new(),
            known: VecDeque::new(),
            loaded: 0,
            in_window: 0,
            is_blocked: false,
            attempts,
            due: now,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.saved.messages == 0 && self.unwritten.is_empty()
    }

    /// How many stored messages the window has not been given.
    pub fn unloaded(&self) -> usize {
        self.saved.messages as usize - self.loaded
    }

    pub fn can_load(&self) -> bool {
        self.unloaded() > 0 && (self.loaded == 0 || !self.is_blocked)
    }

    /// Its destination, and whether its first event has failed.
    pub fn class(&self) -> (u64, bool) {
        (self.saved.destination, self.attempts.failures > 0)
    }

    pub fn next_to_load(&self) -> u64 {
        self.saved.first + self.loaded as u64
    }

    /// Counts a new last message, and returns its number.
    pub fn append(&mut self, events: &[Event]) -> u64 {
        let amount = Amount::of(events);
        self.saved.events += amount.events as u64;
        self.saved.bytes += amount.bytes as u64;
        self.saved.messages += 1;
        self.saved.first + self.saved.messages - 1
    }

    /// Notes that the window gets the next message, and returns how many of its events are done already.
    pub fn load(&mut self, events: usize, stored_at: Vec<u64>) -> usize {
        if self.known.len() == self.loaded {
            self.known.push_back((events, stored_at));
        }
        let done = if self.loaded == 0 { self.saved.done as usize } else { 0 };
        self.loaded += 1;
        self.in_window += events - done;
        done
    }

    /// Notes that the first events have left the window. Returns where their message is stored, if it is now done.
    pub fn advance(&mut self, amount: Amount, now: Instant) -> Vec<u64> {
        self.in_window -= amount.events;
        self.set_retry(Attempts::default(), now);
        let saved = &mut self.saved;
        saved.events = saved.events.saturating_sub(amount.events as u64);
        saved.bytes = saved.bytes.saturating_sub(amount.bytes as u64);
        (saved.oldest, saved.done) = (amount.time, saved.done + amount.events as u32);
        let Some((_, stored_at)) = self.known.pop_front_if(|(events, _)| *events == saved.done as usize) else {
            return Vec::new();
        };
        self.loaded -= 1;
        self.drop_first();
        stored_at
    }

    fn drop_first(&mut self) {
        (self.saved.first, self.saved.messages, self.saved.done) = (self.saved.first + 1, self.saved.messages - 1, 0);
    }

    /// Goes on without the first message, which the store has lost.
    pub fn lose_first(&mut self) {
        self.known.pop_front();
        self.is_blocked = false;
        self.drop_first();
    }

    /// Notes that the window has dropped the events until their retry.
    pub fn unload(&mut self, Retrying { key: (due, _), attempts }: Retrying, now: Instant) {
        (self.loaded, self.in_window) = (0, 0);
        self.set_retry(attempts, due.unwrap_or(now));
    }

    fn set_retry(&mut self, attempts: Attempts, due: Instant) {
        (self.attempts, self.due) = (attempts, due);
        self.saved.failures = if attempts.was_alone { attempts.failures } else { 0 };
        self.saved.solo_failures = attempts.solo_failures;
        self.saved.solo_ms = attempts.solo_time.as_millis() as u64;
    }
}
