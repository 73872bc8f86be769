//! Writes one queue. One publish is in flight and the next batch fills meanwhile, so there is no linger timer.

use std::time::Duration;

use bytes::Bytes;
use opgate_event::Event;
use prost::Message;
use tokio::sync::{mpsc, watch};

use super::{batch, frame};
use crate::{
    Fault, Queue, backoff,
    nats::{Expect, Published},
    owner::Session,
};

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

/// Proof of storage, which only the writer can make.
#[derive(Clone, Copy)]
pub(super) struct Confirmed {
    pub batches: u64,
    pub sequence: u64,
}

pub(super) struct Writer {
    session: Session,
    queue: Queue,
    batches: mpsc::Receiver<Outgoing>,
    confirmed: watch::Sender<Confirmed>,
    sequence: u64,
}

impl Writer {
    pub async fn open(
        session: &Session,
        queue: &Queue,
    ) -> Result<(Self, mpsc::Sender<Outgoing>, watch::Receiver<Confirmed>), Fault> {
        let sequence = session.bus.last_sequence(queue, 0).await?.state.last_sequence;
        let (sender, batches) = mpsc::channel(WAITING_BATCHES);
        let (confirmed, watcher) = watch::channel(Confirmed { batches: 0, sequence });
        Ok((Self { session: session.clone(), queue: queue.clone(), batches, confirmed, sequence }, sender, watcher))
    }

    pub async fn run(mut self) -> Result<(), Fault> {
        let (mut left_over, mut batches) = (None, 0);
        loop {
            let first = if left_over.is_some() { left_over.take() } else { self.batches.recv().await };
            batches += 1;
            match first {
                None => return Ok(()),
                Some(Outgoing::Stored(message)) => self.publish(message).await?,
                Some(Outgoing::Events(mut pending)) => {
                    while left_over.is_none() {
                        match self.batches.try_recv() {
                            Ok(Outgoing::Events(mut next)) if pending.takes(&next.events[0], next.bytes) => {
                                pending.bytes += next.bytes;
                                pending.events.append(&mut next.events);
                                batches += 1;
                            }
                            Ok(other) => left_over = Some(other),
                            Err(_) => break,
                        }
                    }
                    self.write(pending.events).await?;
                }
            }
            self.confirmed.send_replace(Confirmed { batches, sequence: self.sequence });
        }
    }

    async fn write(&mut self, events: Vec<Event>) -> Result<(), Fault> {
        let frames = frame::cut(&batch::pack(self.session.revision, events));
        // The reader acks no frame until it has them all, so a batch larger than the queue would wait for ever.
        let size: u64 = frames.iter().map(|frame| frame.data.len() as u64 + 256).sum();
        if size > self.session.deployed.plan.bus.max_queue_size {
            let cause = format!("an event of {size} bytes cannot fit in the queue {}", self.queue);
            return Err(Fault::new(cause).fix("raise `bus.max_queue_size`"));
        }
        for frame in frames {
            self.publish(frame.encode_to_vec().into()).await?;
        }
        Ok(())
    }

    /// Publishes with the expected last sequence, which fences off a former owner and this writer's own late messages.
    async fn publish(&mut self, payload: Bytes) -> Result<(), Fault> {
        let Self { session, queue, sequence, .. } = self;
        let (mut waiting, mut refusals) = (None, 0);
        loop {
            match session.bus.nats.publish(queue.subject(), payload.clone(), Expect::Stream(*sequence)).await? {
                Published::At(stored) => {
                    *sequence = stored;
                    return Ok(());
                }
                Published::Conflict => return Err(Fault::new(format!("another replica wrote to the queue {queue}"))),
                Published::Full => refusals += 1,
            }
            let full = || Fault::new(format!("the queue {queue} is full")).fix("see why its reader is behind");
            waiting.get_or_insert_with(|| session.reporter.wait(&full()));
            tokio::time::sleep(backoff::after(refusals, Duration::from_millis(500))).await;
        }
    }
}
