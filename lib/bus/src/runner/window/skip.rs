//! Gives up on an event because an operator says so.

use std::collections::HashSet;

use opgate_event::EventId;
use tokio::time::Instant;

use super::{Slot, State, Window};
use crate::{Failure, Fault, owner::Handled, runner::destination::Group};

impl<M> Window<M> {
    pub fn is_in_flight(&self, event: EventId) -> bool {
        self.copies(event).any(|(_, slot)| matches!(slot.state, State::InFlight))
    }

    /// Makes the event a dead letter at each destination where it is next for its document. False if there is none.
    pub fn skip(&mut self, event: EventId, handled: &mut Handled, now: Instant) -> bool {
        let heads = self.copies(event).filter(|(_, slot)| slot.is_head && matches!(slot.state, State::Waiting));
        let heads = heads.filter(|(number, _)| !self.is_blocked(*number));
        let heads: Vec<_> = heads.map(|(number, slot)| (number, slot.keys)).collect();
        for &(head, keys) in &heads {
            let numbers: HashSet<_> = std::iter::successors(Some(head), |number| self.slot(*number).next).collect();
            let retrying = self.retrying.remove(&keys.document);
            // Where no event may overtake another, the rest of a batch that an outage interrupted still goes first.
            let is_ordered = !self.may_park && !self.is_parked(head);
            let interrupted = retrying.map(|retrying| retrying.key).filter(|(due, _)| is_ordered && due.is_none());
            let interrupted = interrupted.and_then(|key| self.destination(keys).remove_retry(key));
            self.withdraw(head, keys, retrying, &numbers);
            // The event may have been the only reason to think that the destination is down.
            let fault = match self.destination(keys).breaker.forget_trouble() {
                Some(last) => Fault::new(format!("skipped with `opgate skip`: {}", last.cause())).fix(last.remedy()),
                None => Fault::new("skipped with `opgate skip`").fix("replay it once it can be delivered"),
            };
            match interrupted {
                Some(batch) => self.skip_in(batch, head, fault, handled),
                None => self.give_up(head, fault, handled, now),
            }
            self.forget_if_unused(keys.destination);
        }
        !heads.is_empty()
    }

    /// Makes one event of the batch a dead letter, and queues the others again as they were.
    fn skip_in(&mut self, mut batch: Group, head: u64, fault: Fault, handled: &mut Handled) {
        let slot = self.slot(head);
        let (event, keys) = (slot.event.take().expect("a failed event is kept"), slot.keys);
        self.settle(head, event, Failure::DeadLetter(fault).into(), handled);
        batch.numbers.retain(|number| *number != head);
        for number in self.retry_later(&batch.numbers, batch.attempts, None) {
            self.destination(keys).ready.remove(&number);
        }
    }

    /// The slots that hold the event, with their numbers.
    fn copies(&self, event: EventId) -> impl Iterator<Item = (u64, &Slot)> {
        let parked = self.parked.iter().map(|(number, slot)| (*number, slot));
        (self.first..).zip(&self.slots).chain(parked).filter(move |(_, slot)| slot.id == event)
    }
}
