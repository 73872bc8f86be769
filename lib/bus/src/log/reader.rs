//! Reads one queue, in order, from the saved cursor.
//!
//! Only a new consumer redelivers in order, so each reader creates its own, and fails if a delivery may be missing.

use std::time::Duration;

use async_nats::{Message, StatusCode, Subject, Subscriber, jetstream};
use futures::{StreamExt, stream::BoxStream};
use opgate_proto::bus::Batch;
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::{
    Delivery, PendingBatch, Receipt, Saved, batch,
    consumer::ConsumerSlot,
    direct::{Offered, ReaderLink},
    frame::{self, Joiner},
    requeued,
};
use crate::{Bus, Fault, Queue, nats::failed, owner::Session};

const PULL_MESSAGES: u64 = 8;
const PULL_EXPIRY: Duration = Duration::from_secs(2);
/// A live consumer answers each pull by its expiry.
const SILENCE: Duration = Duration::from_secs(5);

pub(crate) struct Reader {
    context: jetstream::Context,
    pull: Subject,
    inbox: Subject,
    messages: Subscriber,
    outstanding: u64,
    silent_at: Instant,
    /// The consumer's count of deliveries. A jump in it means that a message was lost in transit.
    delivered: u64,
    cursor: u64,
    /// The highest sequence read.
    read: u64,
    joiner: Joiner,
    unfinished: Vec<Subject>,
    /// The unfinished frames hold only events that were taken from memory already.
    is_repeat: bool,
    link: ReaderLink,
    requeued: Option<BoxStream<'static, Result<Delivery, Fault>>>,
}

impl Reader {
    /// `host_script` identifies the script that chooses the events' hosts, or is 0.
    pub async fn open(session: &Session, queue: &Queue, host_script: u64) -> Result<(Self, Saved), Fault> {
        let (nats, stream) = (&session.bus.nats, queue.stream(&session.bus.nats.prefix));
        // Delete consumers first, so that a former owner can ack nothing beyond the cursor that is loaded next.
        let slot = ConsumerSlot::delete_consumers(nats, &stream).await?;
        let mut saved = Saved::load(session).await?;
        if let Some(cursor) = beyond_loss(&session.bus, queue, saved.position.sequence).await? {
            saved.position.sequence = cursor;
            saved.record_gap(session, queue);
        }
        requeued::requeue(&mut saved.position, host_script);
        let name = slot.create_consumer().await?;
        let inbox = Subject::from(nats.client.new_inbox());
        let reader = Self {
            context: jetstream::new(nats.client.clone()),
            pull: format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}").into(),
            messages: nats.client.subscribe(inbox.clone()).await.map_err(failed)?,
            inbox,
            outstanding: 0,
            silent_at: Instant::now(),
            delivered: 0,
            cursor: saved.position.sequence,
            read: saved.position.sequence,
            joiner: Joiner::default(),
            unfinished: Vec::new(),
            is_repeat: false,
            link: session.bus.links.open(queue, saved.position.sequence),
            requeued: requeued::read(&saved.position, session.bus.parked_events(queue)),
        };
        Ok((reader, saved))
    }

    /// Safe to cancel. It pulls more messages only when called, which bounds memory.
    pub async fn next(&mut self) -> Result<Delivery, Fault> {
        if let Some(requeued) = &mut self.requeued {
            match requeued.next().await {
                Some(delivery) => return delivery,
                None => self.requeued = None,
            }
        }
        loop {
            if let Some(Offered { events, revision, ticket, .. }) = self.link.take() {
                return Ok(Delivery { events, revision, receipt: Receipt::Direct(ticket), stored: None });
            }
            if self.outstanding == 0 {
                let pull = json!({"batch": PULL_MESSAGES, "expires": PULL_EXPIRY.as_nanos() as u64}).to_string();
                let client = self.context.client();
                client.publish_with_reply(self.pull.clone(), self.inbox.clone(), pull.into()).await.map_err(failed)?;
                (self.outstanding, self.silent_at) = (PULL_MESSAGES, Instant::now() + SILENCE);
            }
            let message = tokio::select! {
                biased;
                message = timeout_at(self.silent_at, self.messages.next()) => message.ok().flatten(),
                () = self.link.offered() => continue,
            };
            let message = message.ok_or_else(|| failed("the queue's consumer does not answer"))?;
            self.silent_at = Instant::now() + SILENCE;
            match message.status {
                None => self.outstanding -= 1,
                Some(StatusCode::TIMEOUT) => {
                    self.expired(&message)?;
                    continue;
                }
                Some(status) => return Err(failed(message.description.unwrap_or(status.to_string()))),
            }
            if let Some(delivery) = self.accept(message)? {
                return Ok(delivery);
            }
        }
    }

    fn expired(&mut self, status: &Message) -> Result<(), Fault> {
        let unsent = status.headers.as_ref().and_then(|headers| headers.get("Nats-Pending-Messages"));
        let expected = std::mem::take(&mut self.outstanding);
        match unsent.and_then(|count| count.as_str().parse::<u64>().ok()) {
            Some(unsent) if unsent != expected => Err(lost_on_the_way()),
            _ => Ok(()),
        }
    }

    fn accept(&mut self, message: Message) -> Result<Option<Delivery>, Fault> {
        let message = jetstream::Message { message, context: self.context.clone() };
        let info = message.info().map_err(failed)?;
        let (sequence, count) = (info.stream_sequence, info.consumer_sequence);
        self.delivered += 1;
        if count != self.delivered || sequence > self.read + 1 {
            return Err(lost_on_the_way());
        }
        let Message { reply, payload, .. } = message.message;
        let only_ack = |sequence, acks| Delivery::empty(Receipt::Stored(sequence, acks));
        if sequence <= self.read {
            // A crashed server brings acked messages back.
            return Ok((sequence <= self.cursor).then(|| only_ack(sequence, reply.into_iter().collect())));
        }
        self.read = sequence;
        let frame = frame::read(payload.clone())?;
        self.is_repeat = self.link.note_read(sequence, &payload) && (frame.part == 0 || self.is_repeat);
        let stored = (frame.parts == 1).then_some(payload);
        // Ack the frames of a batch that its writer never finished, since the resent batch may need their space.
        let restarts = frame.part == 0 && frame.parts > 1 && !self.unfinished.is_empty();
        let orphans = restarts.then(|| only_ack(sequence - 1, std::mem::take(&mut self.unfinished)));
        self.unfinished.extend(reply);
        let Some(whole) = self.joiner.push::<Batch>(frame)? else { return Ok(orphans) };
        let receipt = Receipt::Stored(sequence, std::mem::take(&mut self.unfinished));
        if self.is_repeat {
            return Ok(Some(Delivery::empty(receipt)));
        }
        let (revision, events) = (whole.revision, batch::unpack(whole)?);
        Ok(Some(Delivery { stored: stored.filter(|_| PendingBatch::is_full(&events)), revision, events, receipt }))
    }
}

fn lost_on_the_way() -> Fault {
    Fault::new("NATS delivered out of order, so the queue is read again from its cursor")
}

/// The cursor to resume from, if the queue has lost the message after `cursor`.
async fn beyond_loss(bus: &Bus, queue: &Queue, cursor: u64) -> Result<Option<u64>, Fault> {
    let extent = bus.last_sequence(queue, cursor).await?;
    let (first, last) = (extent.state.first_sequence, extent.state.last_sequence);
    if extent.lost_data {
        return Ok(Some(first.saturating_sub(1)));
    }
    if last == cursor || first == cursor + 1 {
        return Ok(None);
    }
    let query = json!({"seq": cursor + 1, "next_by_subj": queue.subject(&bus.nats.prefix)});
    let next = bus.nats.message(&queue.stream(&bus.nats.prefix), query).await?;
    Ok(Some(next.map_or(last, |next| next.sequence - 1)).filter(|&resumed| resumed != cursor))
}
