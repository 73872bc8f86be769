//! Writes one queue. One publish is in flight and the next batch fills meanwhile, so there is no linger timer.

use bytes::Bytes;
use opgate_event::Event;
use tokio::{
    sync::{mpsc, watch},
    time::timeout_at,
};

use super::{appender::Appender, overflow::Overflow};
use crate::{Fault, Queue, owner::Session};

const BATCH_BYTES: usize = 256 << 10;
const WAITING_BATCHES: usize = 6;

/// Events for one message. An event that concerns no document goes alone, so a cursor can stop before or after it.
pub(crate) struct PendingBatch {
    events: Vec<Event>,
    bytes: usize,
}

pub(super) enum Outgoing {
    Events(PendingBatch),
    /// A message from another queue, forwarded unchanged.
    Stored(Bytes),
}

impl PendingBatch {
    /// Whether these events are large enough that merging them with others is not worthwhile.
    pub fn is_full(events: &[Event]) -> bool {
        events.iter().map(Event::size).sum::<usize>() > BATCH_BYTES / 2
    }

    pub fn cut(events: Vec<Event>) -> Vec<Self> {
        let mut batches: Vec<Self> = Vec::new();
        for event in events {
            let bytes = event.size();
            match batches.last_mut() {
                Some(last) if last.takes(&event, bytes) => {
                    last.bytes += bytes;
                    last.events.push(event);
                }
                _ => batches.push(Self { events: vec![event], bytes }),
            }
        }
        batches
    }

    pub fn into_events(self) -> Vec<Event> {
        self.events
    }

    fn takes(&self, first: &Event, bytes: usize) -> bool {
        self.bytes + bytes <= BATCH_BYTES && self.events[0].op.is_document() && first.op.is_document()
    }
}

/// Proof that batches are stored, or are on record as skipped. Only the writer can make it.
#[derive(Clone, Copy)]
pub(super) struct Confirmed {
    pub batches: u64,
    pub sequence: u64,
}

pub(super) struct Writer {
    appender: Appender,
    overflow: Option<Overflow>,
    batches: mpsc::Receiver<Outgoing>,
    /// Received, but too large to merge with the batch before it.
    left_over: Option<Outgoing>,
    /// How many batches have been written.
    written: u64,
    confirmed: watch::Sender<Confirmed>,
}

impl Writer {
    pub async fn open(
        session: &Session,
        queue: &Queue,
    ) -> Result<(Self, mpsc::Sender<Outgoing>, watch::Receiver<Confirmed>), Fault> {
        let appender = Appender::open(session, queue).await?;
        let overflow = Overflow::open(&appender).await?;
        let (sender, batches) = mpsc::channel(WAITING_BATCHES);
        let (confirmed, watcher) = watch::channel(Confirmed { batches: 0, sequence: appender.sequence });
        Ok((Self { appender, overflow, batches, left_over: None, written: 0, confirmed }, sender, watcher))
    }

    pub async fn run(mut self) -> Result<(), Fault> {
        loop {
            let received = match (self.left_over.take(), self.overflow.as_ref().and_then(Overflow::next_tick)) {
                (Some(left_over), _) => Ok(Some(left_over)),
                (None, Some(tick)) => timeout_at(tick, self.batches.recv()).await,
                (None, None) => Ok(self.batches.recv().await),
            };
            if let Ok(received) = received {
                let Some(first) = received else { return Ok(()) };
                self.write(first).await?;
            }
            if let Some(overflow) = &mut self.overflow
                && !overflow.tick(&mut self.appender).await?
            {
                continue;
            }
            self.confirmed.send_replace(Confirmed { batches: self.written, sequence: self.appender.sequence });
        }
    }

    /// Writes the batch, merged with those that wait behind it as far as they fit.
    async fn write(&mut self, first: Outgoing) -> Result<(), Fault> {
        self.written += 1;
        let messages = match first {
            Outgoing::Stored(message) => vec![message],
            Outgoing::Events(mut pending) => {
                while self.left_over.is_none() {
                    match self.batches.try_recv() {
                        Ok(Outgoing::Events(mut next)) if pending.takes(&next.events[0], next.bytes) => {
                            pending.bytes += next.bytes;
                            pending.events.append(&mut next.events);
                            self.written += 1;
                        }
                        Ok(other) => self.left_over = Some(other),
                        Err(_) => break,
                    }
                }
                self.appender.encode(pending.events)
            }
        };
        match &mut self.overflow {
            Some(overflow) => overflow.write(&mut self.appender, messages).await,
            None => self.appender.append(&messages).await,
        }
    }
}
