//! Orders events by a sink's `order_by` as well as by document.
//!
//! The events with one value form a lane, which the window treats as it does a document. When a document's value
//! changes, its events are in two lanes. The later event is then blocked until the earlier one has settled. An event only
//! ever waits for older ones, so lanes cannot wait for each other in a circle.

use std::collections::{HashMap, HashSet};

use opgate_config::OrderBy;
use opgate_event::Event;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Keys;

pub(super) struct Lanes {
    order_by: OrderBy,
    /// The number and the lane of each document's newest unsettled event.
    newest: HashMap<u64, (u64, u64)>,
    /// The document of each unsettled event.
    documents: HashMap<u64, u64>,
    /// The events that are blocked, and the same by the event that each waits for.
    blocked: HashSet<u64>,
    blocks: HashMap<u64, u64>,
}

impl Lanes {
    pub fn new(order_by: OrderBy) -> Self {
        let (newest, documents, blocks, blocked) = Default::default();
        Self { order_by, newest, documents, blocks, blocked }
    }

    /// Returns the event's keys, with its lane in place of its document. An event with no value stays in the lane of its
    /// document's previous event, or else has one for its document.
    pub fn enter(&mut self, number: u64, event: &Event) -> Keys {
        let Keys { document, destination } = Keys::of(event);
        let previous = self.newest.get(&document).copied();
        let lane = match self.order_by.value(event) {
            Some(value) => xxh3_64_with_seed(value.as_bytes(), destination),
            None => previous.map_or(document, |(_, lane)| lane),
        };
        if let Some((earlier, _)) = previous.filter(|(_, its_lane)| *its_lane != lane) {
            self.blocks.insert(earlier, number);
            self.blocked.insert(number);
        }
        self.newest.insert(document, (number, lane));
        self.documents.insert(number, document);
        Keys { document: lane, destination }
    }

    pub fn is_blocked(&self, number: u64) -> bool {
        self.blocked.contains(&number)
    }

    /// Forgets an event that has settled, and returns the one that it blocked.
    pub fn leave(&mut self, number: u64) -> Option<u64> {
        let document = self.documents.remove(&number)?;
        if self.newest.get(&document).is_some_and(|(newest, _)| *newest == number) {
            self.newest.remove(&document);
        }
        self.blocks.remove(&number).inspect(|released| _ = self.blocked.remove(released))
    }
}
