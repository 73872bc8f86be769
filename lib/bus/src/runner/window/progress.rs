//! What the window tells its parking about the parked events that it holds.

use opgate_event::Event;

use crate::runner::{destination::RetryKey, retry::Attempts};

/// A head's place in its destination's retry queue.
#[derive(Clone, Copy)]
pub struct Retrying {
    pub key: RetryKey,
    pub attempts: Attempts,
}

/// What has happened to parked events in memory.
pub enum Progress {
    /// The document's first event has left the window.
    Document(u64, Amount),
    /// The destination's first message has left the window.
    Destination(u64, Amount),
    /// The document's unsettled events were dropped from memory until its retry.
    Unloaded(u64, Retrying),
}

#[derive(Clone, Copy)]
pub struct Amount {
    pub events: usize,
    pub bytes: usize,
    /// Of the last change.
    pub time: i64,
}

impl Amount {
    pub fn of(events: &[Event]) -> Self {
        let time = events.last().map_or(0, |event| event.time);
        Self { events: events.len(), bytes: events.iter().map(Event::size).sum(), time }
    }
}
