//! Takes a document that holds the others up out of the window's order, and takes its events back as they are due.

use std::{collections::HashSet, time::Duration};

use opgate_event::Event;
use tokio::time::Instant;

use super::{Amount, End, Keys, Progress, Retrying, Slot, State, Window};
use crate::runner::{destination::Destination, retry::Attempts};

/// A document that is only slow is parked once it has been in a full window for this long.
const SLOW: Duration = Duration::from_secs(1);
/// One that fails alone is parked after this long even if there is room, so that the cursor moves on.
const FAILING: Duration = Duration::from_secs(5);
/// How much of its parked documents one destination may have in memory, and all of them together.
const LOADED_BYTES: (usize, usize) = (1 << 20, 8 << 20);

/// A document's unsettled events, in order.
pub struct Taken {
    pub keys: Keys,
    /// These stay in memory until their batch ends.
    pub in_flight: Vec<Event>,
    pub waiting: Vec<Event>,
    pub retrying: Option<Retrying>,
}

impl<M> Window<M> {
    /// When the oldest unsettled event's document should be parked. None if it holds nothing up that could be sent.
    /// `freed` is the size of the events before it that are about to leave.
    fn parks_at(&self, at: usize, freed: usize) -> Option<Instant> {
        let (slot, number) = (self.slots.get(at)?, self.first + at as u64);
        let is_document = slot.event.as_ref().is_some_and(|event| event.op.is_document());
        let to = self.destinations.get(&slot.keys.destination).filter(|_| self.may_park && is_document)?;
        let is_one_of_many = slot.keys.destination != 0;
        if to.breaker.is_down() && !is_one_of_many {
            return None;
        }
        let admitted = self.boundaries[self.boundaries.partition_point(|(end, ..)| *end <= number)].1;
        let fails_alone = self.retrying.get(&slot.keys.document).is_some_and(|retrying| retrying.attempts.was_alone);
        let has_failed = fails_alone || to.breaker.is_down();
        let is_idle = to.in_flight < self.sizes.concurrency && to.ready.is_empty();
        let bytes = self.bytes - freed;
        // Parking stops when there is some room, so that it is not needed again for each message.
        let is_full = self.bytes >= self.sizes.capacity && bytes >= self.sizes.capacity * 3 / 4;
        match is_full && (is_one_of_many || is_idle) {
            true if has_failed => Some(admitted),
            // If most events are in flight, the destination is just slow.
            true if self.bytes_in_flight < bytes / 2 || is_one_of_many => Some(admitted + SLOW),
            _ => (fails_alone || (has_failed && is_one_of_many)).then_some(admitted + FAILING),
        }
    }

    /// When [`Self::park`] may next return something.
    pub fn next_park(&self) -> Option<Instant> {
        self.slots.front().filter(|slot| !slot.is_over()).and_then(|_| self.parks_at(0, 0))
    }

    /// Takes out up to `most` of the documents that hold the window up. Their events must be stored before the next
    /// call of `finish` or `retire`.
    pub fn park(&mut self, most: usize, now: Instant) -> Vec<Taken> {
        let (mut taken, mut freed) = (Vec::new(), 0);
        for at in 0..self.slots.len() {
            if !self.slots[at].is_over() {
                if taken.len() == most || self.parks_at(at, freed).is_none_or(|due| due > now) {
                    break;
                }
                taken.push(self.take_out(self.first + at as u64));
            }
            freed += self.slots[at].bytes;
        }
        taken
    }

    /// Drops the parked documents among these heads from memory.
    pub(super) fn unload(&mut self, heads: &[u64]) {
        for &head in heads {
            if self.is_parked(head)
                && let Taken { keys, retrying: Some(retrying), .. } = self.take_out(head)
            {
                self.leaving.push_back((Progress::Unloaded(keys.document, retrying), None));
            }
        }
    }

    fn take_out(&mut self, head: u64) -> Taken {
        let keys = self.slot(head).keys;
        let retrying = self.retrying.remove(&keys.document);
        let mut taken = Taken { keys, in_flight: Vec::new(), waiting: Vec::new(), retrying };
        let (mut next, mut numbers) = (Some(head), HashSet::new());
        self.newest.remove(&keys.document);
        while let Some(number) = next {
            numbers.insert(number);
            let slot = match self.parked.remove(&number) {
                Some(slot) => {
                    self.destination(keys).parked_bytes -= slot.bytes;
                    slot
                }
                None => {
                    let queued = self.slot(number);
                    let state = std::mem::replace(&mut queued.state, State::Parked);
                    let slot = Slot { state, event: queued.event.take(), ..*queued };
                    self.destination(keys).queued_bytes -= slot.bytes;
                    slot
                }
            };
            next = slot.next;
            if matches!(slot.state, State::InFlight) {
                taken.in_flight.extend(slot.event.clone());
                self.keep_in_flight(number, slot);
            } else {
                taken.waiting.extend(slot.event);
            }
        }
        self.withdraw(head, keys, retrying, &numbers);
        taken
    }

    /// Takes a document's events, which have these `numbers`, out of what its destination is to be sent.
    pub(super) fn withdraw(&mut self, head: u64, keys: Keys, retrying: Option<Retrying>, numbers: &HashSet<u64>) {
        let to = self.destination(keys);
        to.ready.remove(&head);
        if let Some(Retrying { key, .. }) = retrying
            && let Some(group) = to.retry_queue.get_mut(&key)
        {
            group.numbers.retain(|number| !numbers.contains(number));
            if group.numbers.is_empty() {
                to.remove_retry(key);
            }
        }
    }

    fn keep_in_flight(&mut self, number: u64, slot: Slot) {
        if let Some(previous) = self.newest.insert(slot.keys.document, number) {
            self.slot(previous).next = Some(number);
        }
        self.destination(slot.keys).parked_bytes += slot.bytes;
        self.parked.insert(number, Slot { next: None, ..slot });
    }

    /// Takes back a parked document's next events. `attempts` are those of the first.
    pub fn load_document(&mut self, events: Vec<Event>, attempts: Attempts, now: Instant) {
        for event in events {
            let number = self.next_parked;
            self.next_parked += 1;
            let slot = Slot { has_failed: attempts.failures > 0, ..self.link(number, event) };
            let (keys, is_head) = (slot.keys, slot.is_head);
            self.destination(keys).parked_bytes += slot.bytes;
            self.parked.insert(number, slot);
            if is_head && attempts.was_alone {
                self.destination(keys).ready.remove(&number);
                self.retry_later(&[number], attempts, Some(now));
            }
        }
    }

    /// Takes back a destination's next message. It held `whole`, of which `events` are not of parked documents.
    pub fn load_destination(&mut self, destination: u64, whole: Amount, events: Vec<Event>, now: Instant) {
        self.push(events, End::Parked(destination, whole), now);
    }

    /// Whether the document has an unsettled event that is stored only in the queue.
    pub fn has_new(&self, document: u64) -> bool {
        let newest = self.newest.get(&document).filter(|number| !self.is_parked(**number));
        newest.is_some_and(|number| self.slots[(number - self.first) as usize].is_new)
    }

    /// How many bytes of parked documents, failed or untried, the destination can take back, and from when.
    pub fn room_for_documents(
        &self,
        (destination, have_failed): (u64, bool),
        now: Instant,
    ) -> Option<(usize, Instant)> {
        let to = self.destinations.get(&destination)?;
        if to.breaker.is_down() || (to.breaker.is_tripped() && have_failed) {
            let needs_probe = to.parked_bytes == 0 && to.retry_queue.keys().all(|(due, _)| due.is_some());
            return Some((1, to.breaker.opens(now).filter(|_| needs_probe)?));
        }
        let all: usize = self.destinations.values().map(|to| to.parked_bytes).sum();
        let room = LOADED_BYTES.0.saturating_sub(to.parked_bytes).min(LOADED_BYTES.1.saturating_sub(all));
        Some((room.max(usize::from(to.parked_bytes == 0)), now)).filter(|(room, _)| *room > 0)
    }

    /// Whether the destination can take back another of its own parked messages.
    pub fn has_room_for(&self, destination: u64) -> bool {
        let wanted = self.sizes.max_events.saturating_mul(self.sizes.concurrency);
        let has_room = |to: &Destination| {
            to.is_unused()
                || (!to.breaker.is_down() && to.ready.len() < wanted && to.queued_bytes < self.sizes.capacity / 4)
        };
        self.bytes < 2 * self.sizes.capacity && self.destinations.get(&destination).is_none_or(has_room)
    }

    /// How many of the destination's documents are parked, and whether it is down.
    pub fn backlog_of(&self, destination: u64) -> (usize, bool) {
        self.destinations.get(&destination).map_or((0, false), |to| (to.parked, to.breaker.is_down()))
    }

    /// Changes the destination's counts of parked documents, and of those that fail.
    pub fn count_parked(&mut self, destination: u64, all: isize, failing: isize) {
        let to = self.destinations.entry(destination).or_default();
        to.parked = to.parked.saturating_add_signed(all);
        to.parked_failing = to.parked_failing.saturating_add_signed(failing);
        self.forget_if_unused(destination);
    }

    /// Whether events may be parked or taken back. Not while stopping, nor before all progress has been taken.
    pub fn is_open_to_parking(&self) -> bool {
        self.end.is_none() && self.leaving.is_empty() && self.progress.is_empty()
    }

    pub fn take_progress(&mut self) -> Vec<Progress> {
        std::mem::take(&mut self.progress)
    }
}
