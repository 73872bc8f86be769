//! A batch as a reader hands it out, and the receipt that moves the reader's position past it.

use std::sync::Arc;

use async_nats::Subject;
use bytes::Bytes;
use opgate_event::Event;

use super::direct::Ticket;
use crate::Bus;

pub(crate) struct Delivery {
    pub events: Vec<Event>,
    pub revision: u64,
    pub receipt: Receipt,
    /// The message as it was stored, if it is a full batch in one frame.
    pub stored: Option<Bytes>,
}

/// It is acked once, by value. If it is dropped instead, the next reader gets the batch again.
pub(crate) enum Receipt {
    /// The sequence of the batch's last message, and where to ack each.
    Stored(u64, Vec<Subject>),
    Direct(Arc<Ticket>),
    /// The first message of the requeued backlogs, by where it is stored. None if the store has lost it.
    Requeued(Option<Vec<u64>>),
}

impl Delivery {
    pub(super) fn empty(receipt: Receipt) -> Self {
        Self { events: Vec::new(), revision: 0, receipt, stored: None }
    }
}

impl Receipt {
    /// A lost ack is harmless: the message stays in the queue until the next reader skips it.
    pub(super) async fn ack(self, bus: &Bus) {
        match self {
            Self::Stored(_, acks) => {
                for subject in acks {
                    drop(bus.nats.client.publish(subject, Bytes::new()).await);
                }
            }
            Self::Direct(ticket) => ticket.finish(),
            Self::Requeued(_) => {}
        }
    }
}
