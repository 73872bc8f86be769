//! Appends messages to a queue's stream, and keeps the stream at its size limit.

use std::time::Duration;

use bytes::Bytes;
use opgate_event::Event;
use opgate_proto::bus::Frame;
use prost::Message;

use super::{batch, frame};
use crate::{
    Fault, Queue, backoff,
    nats::{Expect, OVERHEAD_BYTES, Published},
    owner::Session,
};

pub(super) struct Appender {
    pub session: Session,
    pub queue: Queue,
    /// Of the last message stored.
    pub sequence: u64,
    pub limit: u64,
    /// The stream can take at least this many more bytes. The writer does not leave it to NATS to refuse a message: 2.9
    /// takes one that fits only without its overhead, and then deletes the oldest messages to make up for it.
    room: u64,
    /// The stream holds more than its limit, which was lowered.
    is_oversized: bool,
    /// An empty batch must go first. A NATS 2.9 cluster that was frozen can store a former writer's last message on one
    /// node only, and then give its sequence to this writer's first. A reader would get just one of the two.
    needs_spacer: bool,
}

impl Appender {
    pub async fn open(session: &Session, queue: &Queue) -> Result<Self, Fault> {
        let sequence = session.bus.last_sequence(queue, 0).await?.state.last_sequence;
        let limit = session.deployed.queue_limit(queue);
        let is_oversized = session.bus.resize_queue(queue, limit, 0).await? > limit;
        let needs_spacer = session.deployed.plan.bus.replicas > 1;
        Ok(Self {
            session: session.clone(),
            queue: queue.clone(),
            sequence,
            limit,
            room: 0,
            is_oversized,
            needs_spacer,
        })
    }

    /// The messages of one batch.
    pub fn encode(&self, events: Vec<Event>) -> Vec<Bytes> {
        messages(&frame::cut(&batch::pack(self.session.revision, events), self.session.bus.nats.max_data()))
    }

    /// The messages for a batch that another queue had in one, perhaps under a higher `max_payload`.
    pub fn refit(&self, message: Bytes) -> Result<Vec<Bytes>, Fault> {
        let max_data = self.session.bus.nats.max_data();
        if message.len() <= max_data {
            return Ok(vec![message]);
        }
        Ok(messages(&frame::refit(vec![frame::read(message)?], max_data)))
    }

    /// Stores a batch, waiting for room.
    pub async fn append(&mut self, messages: &[Bytes]) -> Result<(), Fault> {
        // The reader acks no frame until it has them all, so a batch larger than the queue would wait for ever.
        if stored_size(messages) > self.limit {
            let cause = format!("an event of {} bytes cannot fit in the queue {}", stored_size(messages), self.queue);
            return Err(Fault::new(cause).fix("raise `bus.max_queue_size`, or the sink's own `max_queue_size`"));
        }
        for message in messages {
            let (mut waiting, mut refusals) = (None, 0);
            while !self.try_append(message).await? {
                refusals += 1;
                let full = Fault::new(format!("the queue {} is full", self.queue)).fix("see why its reader is behind");
                waiting.get_or_insert_with(|| self.session.reporter.wait(&full));
                tokio::time::sleep(backoff::after(refusals, Duration::from_millis(500))).await;
            }
        }
        Ok(())
    }

    /// False if the queue is full.
    pub async fn try_append(&mut self, message: &Bytes) -> Result<bool, Fault> {
        if self.needs_spacer {
            self.needs_spacer = !self.publish(&self.encode(Vec::new())[0]).await?;
        }
        Ok(!self.needs_spacer && self.publish(message).await?)
    }

    /// States the expected last sequence, which fences off a former owner and this writer's own late messages.
    async fn publish(&mut self, message: &Bytes) -> Result<bool, Fault> {
        let Self { session: Session { bus, .. }, queue, sequence, limit, room, is_oversized, .. } = self;
        if *is_oversized {
            *is_oversized = bus.resize_queue(queue, *limit, 0).await? > *limit;
            *room = 0;
        }
        let size = stored_size(std::slice::from_ref(message));
        if *room < size {
            *room = bus.room_in(queue).await?;
        }
        let Some(rest) = room.checked_sub(size) else { return Ok(false) };
        *room = rest;
        match bus.nats.publish(queue.subject(&bus.nats.prefix), message.clone(), Expect::Stream(*sequence)).await? {
            Published::At(stored) => {
                *sequence = stored;
                Ok(true)
            }
            Published::Conflict => Err(Fault::new(format!("another replica wrote to the queue {queue}"))),
            Published::Full => Ok(false),
        }
    }
}

fn messages(frames: &[Frame]) -> Vec<Bytes> {
    frames.iter().map(|frame| frame.encode_to_vec().into()).collect()
}

pub(super) fn stored_size(messages: &[Bytes]) -> u64 {
    messages.iter().map(|message| message.len() as u64 + OVERHEAD_BYTES).sum()
}
