//! `unwind`: replaces the event of a document, the parent, by an event for each of its items.
//!
//! An item's event has the item's id as its key, so a sink treats it as any document, whichever parent it came from. The
//! state database remembers each parent's items, which gives the deletes.

#[cfg(test)]
mod model_tests;
mod moves;
mod owners;
mod spans;
mod split;
mod store;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, sync::Arc};

use opgate_bus::{Bus, Failure, Fault};
use opgate_config::{Plan, Route, Sink};
use opgate_event::{Doc, Event, Op, Purpose, Recipients};
use opgate_mongo::state::{
    Key,
    items::{Order, Pending, Span, table_name},
};
use opgate_script::Finder;
use xxhash_rust::xxh3::xxh3_64;

use self::{
    moves::{MOVED, SHARED},
    spans::{Delete, Effect, Kind, Visit},
    split::Item,
    store::{Parent, Store},
};
use super::runtime::{Running, Runtime};
use crate::{
    batch::{self, Slot},
    state::StateTable,
};

pub struct Unwind {
    options: opgate_config::Unwind,
    route: Route,
    /// No earlier step alters documents, so a pre-image shows which items its parent had.
    trusts_before: bool,
    store: Store,
    /// See [`Pending::run`].
    run: u64,
}

/// A parent's event on its way through the step.
struct Work<'s> {
    slot: &'s mut Slot,
    key: Key,
    items: Vec<Item>,
    /// The items of the pre-image, by id.
    before: HashMap<String, Doc>,
    effect: Effect,
}

impl Runtime for Unwind {
    fn applies_to(&self, _: &Route, event: &Event) -> bool {
        // A document that a filter only skips keeps its items.
        event.op.is_document() && !(event.excluded && is_skipped(event))
    }

    fn takes_excluded(&self) -> bool {
        true
    }

    fn takes_failed(&self, event: &Event) -> bool {
        event.op == Op::Delete
    }

    fn is_serial(&self) -> bool {
        true
    }

    fn run<'a>(&'a self, step: &'a str, _: &'a Arc<dyn Finder>, slots: Vec<&'a mut Slot>) -> Running<'a> {
        Box::pin(async move {
            let mut all = self.split(step, slots);
            match self.decide(step, &mut all).await {
                Ok(()) => all.into_iter().for_each(|work| self.emit(work)),
                Err(failure) => all.iter_mut().for_each(|work| work.slot.failure = Some(failure.clone())),
            }
        })
    }
}

impl Unwind {
    /// `at` is the step's index. With no servers, the records are kept in memory.
    pub fn new(
        options: &opgate_config::Unwind,
        route: &Route,
        at: usize,
        servers: Option<(&Bus, &Plan)>,
    ) -> Result<Self, Fault> {
        let store = match servers {
            Some((bus, plan)) => {
                Store::Database(Box::new(StateTable::new(plan, route, table_name(&route.id))?), Box::new(bus.clone()))
            }
            None => Store::Memory(Arc::default()),
        };
        let trusts_before = !route.steps[..at].iter().any(|step| step.shapes_documents());
        Ok(Self { options: options.clone(), route: route.clone(), trusts_before, store, run: fastrand::u64(..) })
    }

    /// Leaves out the slots that fail, or that have no key.
    fn split<'s>(&self, step: &str, slots: Vec<&'s mut Slot>) -> Vec<Work<'s>> {
        let (mut all, mut bytes) = (Vec::with_capacity(slots.len()), 0);
        for slot in slots {
            let event = &slot.event;
            let is_gone = event.excluded || event.op == Op::Delete;
            let Some(key) = Key::of(event) else {
                slot.replace_with(Vec::new());
                continue;
            };
            if bytes > split::MAX_BYTES {
                slot.failure = Some(too_large(step));
                continue;
            }
            let of = |document: &Doc| split::items(&self.options, event, document);
            let items = match event.document.as_ref().filter(|_| !is_gone).map(of).transpose() {
                Ok(items) => items.unwrap_or_default(),
                Err((cause, fix)) => {
                    slot.failure = Some(Failure::DeadLetter(batch::step_fault(step, cause, fix)));
                    continue;
                }
            };
            let before = event.before.as_ref().and_then(|before| of(before).ok()).unwrap_or_default();
            bytes +=
                items.iter().chain(&before).map(|it| size_of::<Event>() + it.document.as_bytes().len()).sum::<usize>();
            let before = before.into_iter().map(|item| (item.id, item.document)).collect();
            all.push(Work { slot, key, items, before, effect: Effect::default() });
        }
        all
    }

    /// Works out each event's deletes, and saves the records.
    async fn decide(&self, step: &str, all: &mut Vec<Work<'_>>) -> Result<(), Failure> {
        let keys: Vec<Key> = all.iter().map(|work| work.key.clone()).collect();
        let mut parents = self.store.load(&keys).await?;
        let mut room = split::MAX_BYTES / size_of::<Event>();
        all.retain_mut(|work| {
            let failure = if room == 0 { Some(too_large(step)) } else { self.visit(step, work, &mut parents).err() };
            room = room.saturating_sub(work.effect.deletes.len());
            let is_kept = failure.is_none();
            work.slot.failure = failure.or(work.slot.failure.take());
            is_kept
        });
        // Before the records are saved, since a repeat of the events would not find their items new.
        self.follow_moves(step, all, &parents).await?;
        self.store.save(parents).await
    }

    /// Applies the event to its parent's record.
    fn visit(&self, step: &str, work: &mut Work<'_>, parents: &mut HashMap<Key, Parent>) -> Result<(), Failure> {
        let event = &work.slot.event;
        if note(event) == SHARED {
            return Ok(());
        }
        let parent = parents.entry(work.key.clone()).or_insert_with(|| {
            // A document from before the route began has no record, but its pre-image may do.
            let mut ids: Vec<_> = work.before.keys().filter(|_| self.trusts_before && !event.excluded).collect();
            ids.sort();
            let spans = ids.into_iter().map(|id| Span { id: id.clone(), start: Order::default(), end: None });
            let spans: Vec<_> = spans.collect();
            Parent { is_changed: !spans.is_empty(), spans, version: 0, is_stored: false }
        });
        let is_for_all = self.route.sinks.iter().all(|sink| event.is_for(&self.route.id, &sink.id));
        let sinks = if is_for_all { 0 } else { xxh3_64(self.addresses(event, |_| true).join("\0").as_bytes()) | 1 };
        let visit = Visit {
            kind: kind(event),
            event: event.id,
            order: Order::of(event),
            audience: Pending { sinks, run: self.run },
            is_repeatable: self.route.holding_step().is_none(),
            now: opgate_bus::now_ms() / 1000,
        };
        let ids: Vec<&str> = work.items.iter().map(|item| item.id.as_str()).collect();
        work.effect = spans::apply(&mut parent.spans, &visit, &ids).ok_or_else(|| {
            let cause = "the document has had more items within a minute than can be remembered";
            Failure::DeadLetter(batch::step_fault(step, cause, "choose an `id` that stays the same, or a shorter one"))
        })?;
        parent.is_changed |= work.effect.is_changed;
        parent.version = parent.version.max(event.version);
        Ok(())
    }

    fn emit(&self, Work { slot, items, mut before, effect, .. }: Work<'_>) {
        let (parent, mut events) = (&slot.event, Vec::with_capacity(items.len() + effect.deletes.len()));
        // With `when`, a change that is no delivered transition only updates the record.
        let matcher = &self.route.matcher;
        let sends_deletes = matcher.has_op(Op::Delete) && (parent.transition.is_some() || !matcher.has_transitions());
        for Delete { id, cause, .. } in effect.deletes.iter().filter(|_| sends_deletes) {
            let mut delete = split::delete(parent, id, *cause, before.remove(id));
            if parent.op == Op::Read {
                // Mirrors take this for a document that was turned away, so that a scan leaves it to the sweep.
                events.push(Event { op: Op::Read, excluded: true, ..delete.clone() });
                let sinks = self.addresses(parent, |sink| !sink.mirrors());
                if sinks.is_empty() || parent.purpose() != Purpose::Deliver {
                    continue;
                }
                let earlier = parent.recipients.as_deref().cloned().unwrap_or_default();
                delete.recipients = Some(Arc::new(Recipients { sinks, ..earlier }));
            }
            events.push(delete);
        }
        for item in items {
            let before = before.remove(&item.id);
            events.push(split::put(&self.options, parent, item, before));
        }
        slot.replace_with(events);
    }

    /// The chosen sinks among those that the event is for.
    fn addresses(&self, event: &Event, is_chosen: impl Fn(&Sink) -> bool) -> Vec<String> {
        let sinks = self.route.sinks.iter().filter(|sink| is_chosen(sink) && event.is_for(&self.route.id, &sink.id));
        sinks.map(|sink| self.route.address(sink)).collect()
    }
}

fn kind(event: &Event) -> Kind {
    if event.purpose() == Purpose::Verify || is_skipped(event) {
        Kind::Look
    } else if event.document.is_none() && event.op != Op::Delete && !event.excluded {
        Kind::NoDocument
    } else if event.replayed {
        Kind::Replay
    } else if note(event) != MOVED && (event.is_requested() || !note(event).is_empty()) {
        Kind::Repair
    } else {
        Kind::Current
    }
}

fn note(event: &Event) -> &str {
    event.recipients.as_ref().map_or("", |recipients| &recipients.note)
}

fn is_skipped(event: &Event) -> bool {
    event.location.as_ref().is_some_and(|location| location.skip)
}

/// The first event of a batch never fails so.
fn too_large(step: &str) -> Failure {
    Failure::SplitBatch(batch::step_fault(step, "the batch has too many items", "none is needed: it is split"))
}
