//! What one event does to its parent's record, and which items it deletes. No I/O.
//!
//! The record is saved before the event's results are, so after a crash it is ahead of the queue. That is why a removed
//! item's span is kept: an event that is repeated finds the deletes that it sent the first time, and no others.

use std::collections::{HashMap, HashSet};

use opgate_event::EventId;
use opgate_mongo::state::{
    RETIRED_FOR,
    items::{End, Order, Pending, Span},
};

/// Past this many ended spans in a record, they are kept only for [`SHORT_RETENTION_SECS`].
const MANY_ENDED: usize = 256;
const SHORT_RETENTION_SECS: i64 = 60;
/// Leaves room in MongoDB's 16 MB for the other records of a write.
const MAX_RECORD_BYTES: usize = 11 << 20;
/// The most that a span takes beside its id.
const SPAN_BYTES: usize = 160;

/// An event of a parent, as far as its record is concerned.
pub struct Visit {
    pub kind: Kind,
    pub event: EventId,
    pub order: Order,
    /// Who gets the event's results.
    pub audience: Pending,
    /// Whether a crash repeats a change as it was. `debounce` may merge it into a later one.
    pub is_repeatable: bool,
    /// Epoch seconds.
    pub now: i64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A change or a read, in the order of the stream.
    Current,
    /// A read for a sink that has lost a write, which may have been any of the parent's deletes.
    Repair,
    /// An old event. Its sinks get its deletes, but the parent may have those items again.
    Replay,
    /// It deletes nothing: a verify, or a document that a script tells the mirrors to skip.
    Look,
    /// An update whose document was not found, so the parent's delete follows. Before a crash it may have been found,
    /// and the deletes of that time are then sent again.
    NoDocument,
}

#[derive(Default)]
pub struct Effect {
    /// The items that are new to the parent.
    pub added: Vec<String>,
    pub deletes: Vec<Delete>,
    pub is_changed: bool,
}

pub struct Delete {
    pub id: String,
    /// See [`End::event`].
    pub cause: EventId,
    /// It is sent only because of [`Kind::Repair`].
    pub is_precaution: bool,
}

/// `ids` are the parent's items as of the event. None, with nothing changed, if the record would be too large.
pub fn apply(spans: &mut Vec<Span>, visit: &Visit, ids: &[&str]) -> Option<Effect> {
    let known: HashSet<&str> = spans.iter().filter(|span| covers(span, visit)).map(|span| span.id.as_str()).collect();
    let added: Vec<String> = ids.iter().filter(|id| !known.contains(*id)).map(|id| (*id).to_owned()).collect();
    if !added.is_empty() {
        let is_expired = expiry(spans, visit);
        let kept = spans.iter().filter(|span| !is_expired(span)).map(|span| &span.id);
        if kept.chain(&added).map(|id| id.len() + SPAN_BYTES).sum::<usize>() > MAX_RECORD_BYTES {
            return None;
        }
    }
    let mut effect = Effect { is_changed: !added.is_empty(), added, deletes: Vec::new() };
    if visit.kind != Kind::Look {
        remove_others(spans, visit, ids, &mut effect);
    }
    spans.extend(effect.added.iter().map(|id| Span { id: id.clone(), start: visit.order, end: None }));
    if effect.is_changed {
        let is_expired = expiry(spans, visit);
        spans.retain(|span| !is_expired(span));
    }
    Some(effect)
}

/// Whether some later event will delete the item, if it has to be.
fn covers(span: &Span, visit: &Visit) -> bool {
    span.end.is_none_or(|end| {
        end.pending.is_none() && !visit.order.is_before(span.start) && visit.order.is_before(end.order)
    })
}

fn remove_others(spans: &mut [Span], visit: &Visit, ids: &[&str], effect: &mut Effect) {
    let (present, mut deleted) = (HashSet::<&str>::from_iter(ids.iter().copied()), HashMap::new());
    let is_change = visit.order.ordinal > 0 && visit.audience.sinks == 0;
    let pending = (!is_change || !visit.is_repeatable).then_some(visit.audience);
    // A change repeats a read's delete, which a mirror may have left to a sweep.
    let is_owed = |end: End| {
        end.pending.is_some_and(|sent| (is_change && end.order.ordinal == 0) || !includes(sent, visit.audience))
    };
    let ended = End { order: visit.order, event: visit.event, pending, sent_at: visit.now };
    // Backwards, so that an item's latest span gives the delete its id.
    for span in spans.iter_mut().rev().filter(|span| !present.contains(span.id.as_str())) {
        let (end, is_precaution) = match span.end {
            Some(end) if end.event == visit.event || (visit.order.ordinal > 0 && end.order == visit.order) => {
                (End { sent_at: visit.now, ..end }, false)
            }
            _ if visit.kind == Kind::NoDocument || visit.order.is_before(span.start) => continue,
            None => (ended, false),
            Some(end) if visit.kind == Kind::Replay || visit.order.is_before(end.order) => continue,
            Some(end) if is_owed(end) => (End { event: end.event, ..ended }, false),
            Some(end) if visit.kind == Kind::Repair => (end, true),
            Some(_) => continue,
        };
        if visit.kind != Kind::Replay && span.end != Some(end) {
            span.end = Some(end);
            effect.is_changed = true;
        }
        let at = *deleted.entry(span.id.clone()).or_insert_with(|| {
            effect.deletes.push(Delete { id: span.id.clone(), cause: end.event, is_precaution });
            effect.deletes.len() - 1
        });
        effect.deletes[at].is_precaution &= is_precaution;
    }
    effect.deletes.reverse();
}

fn includes(sent: Pending, audience: Pending) -> bool {
    sent.run == audience.run && (sent.sinks == 0 || sent.sinks == audience.sinks)
}

/// Says which spans may be forgotten. None may while events are being repeated, since those still need them.
fn expiry(spans: &[Span], visit: &Visit) -> impl Fn(&Span) -> bool + use<> {
    let ends = || spans.iter().filter_map(|span| span.end);
    let is_newest = matches!(visit.kind, Kind::Current) && !ends().any(|end| visit.order.is_before(end.order));
    let is_crowded = visit.audience.sinks == 0 && ends().count() > MANY_ENDED;
    let cutoff = visit.now - if is_crowded { SHORT_RETENTION_SECS } else { RETIRED_FOR.as_secs() as i64 };
    move |span| is_newest && span.end.is_some_and(|end| end.sent_at < cutoff)
}
