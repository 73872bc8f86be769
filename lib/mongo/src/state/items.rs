//! Which items an `unwind` step has made of each document, their parent. There is one record for each parent.
//!
//! The processor keeps the records. A sink reads them to get from an item to its parent, and back.

use std::{collections::HashSet, pin::pin};

use bson::{RawArrayBuf, RawBsonRef, RawDocument, RawDocumentBuf, raw::cstr, rawdoc};
use futures::{Stream, TryStreamExt};
use opgate_event::{Doc, Event, EventId, Op, Value, text};

use super::{Key, Record, StateError, Table};

/// More parents than this share an item only if the step's `id` is wrong.
const MAX_PARENTS_PER_ITEM: usize = 8;

/// A stretch of time during which a parent had an item. An item that leaves and comes back has two.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub id: String,
    pub start: Order,
    /// None while the parent has the item. An ended span is kept for a time, so that its delete can be sent again.
    pub end: Option<End>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct End {
    pub order: Order,
    /// The parent's event from which the id of the item's delete is made.
    pub event: EventId,
    /// None if a change ended it, for every sink. A change is repeated after a crash, and a read may not be.
    pub pending: Option<Pending>,
    /// When its delete was last sent, in epoch seconds.
    pub sent_at: i64,
}

/// Who has been sent a delete that no change has confirmed yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pending {
    /// A hash of the sinks, or 0 for all.
    pub sinks: u64,
    /// The run of the processor that sent it. Another run cannot know that it arrived.
    pub run: u64,
}

/// An event's place among those of its document. `ordinal` is 0 for a read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Order {
    pub version: u64,
    pub ordinal: u32,
}

impl Order {
    pub fn of(event: &Event) -> Self {
        Self { version: event.version, ordinal: event.ordinal }
    }

    /// False if that is not certain, as between a read and a change with one version.
    pub fn is_before(self, other: Self) -> bool {
        self.version < other.version || (self.version == other.version && (1..other.ordinal).contains(&self.ordinal))
    }
}

/// The name of a route's table.
pub fn table_name(route_id: &str) -> String {
    format!("unwind.{route_id}")
}

pub fn encode(spans: &[Span]) -> RawDocumentBuf {
    let encoded = |Span { id, start, end }: &Span| {
        let mut span = rawdoc! {"id": id.as_str(), "v": start.version as i64, "n": start.ordinal as i32};
        if let Some(End { order, event, pending, sent_at }) = *end {
            let mut end = rawdoc! {
                "v": order.version as i64, "n": order.ordinal as i32, "event": event.to_string(), "sent": sent_at,
            };
            if let Some(Pending { sinks, run }) = pending {
                end.append(cstr!("sinks"), sinks as i64);
                end.append(cstr!("run"), run as i64);
            }
            span.append(cstr!("end"), end);
        }
        span
    };
    rawdoc! {"items": spans.iter().map(encoded).collect::<RawArrayBuf>()}
}

pub fn decode(value: &RawDocument) -> Result<Vec<Span>, StateError> {
    let number = |of: Value, name: &str| of.get(name)?.as_i64();
    let order = |of: Value| Some(Order { version: number(of, "v")? as u64, ordinal: number(of, "n")? as u32 });
    let end = |end: Value| {
        let event = EventId(u128::from_str_radix(&end.get("event")?.as_str()?, 16).ok()?);
        let pending = number(end, "sinks").zip(number(end, "run"));
        let pending = pending.map(|(sinks, run)| Pending { sinks: sinks as u64, run: run as u64 });
        Some(End { order: order(end)?, event, pending, sent_at: number(end, "sent")? })
    };
    let span = |span: Value| {
        let end = match span.get("end") {
            Some(stored) => Some(end(stored)?),
            None => None,
        };
        Some(Span { id: span.get("id")?.as_str()?.into_owned(), start: order(span)?, end })
    };
    let spans = Value::from(value).get("items").and_then(|items| items.items().map(span).collect());
    spans.ok_or_else(|| StateError::Damaged { table: table_name("*") })
}

/// The records of the parents that have or recently had one of these items, in any collection.
pub async fn with_ids<'t>(
    table: &'t Table,
    ids: &[&str],
) -> Result<impl Stream<Item = Result<(Key, Record), StateError>> + use<'t>, StateError> {
    table.with_value("items.id", ids.iter().copied().map(RawBsonRef::String).collect()).await
}

/// `{_id: …}` for the item with this id.
pub fn item_key(id: &str) -> Doc {
    rawdoc! {"_id": id}.into()
}

/// Each of these items that some parent has, with that parent. With `or_had`, also the parents that it has left.
pub async fn parents(table: &Table, items: &[Key], or_had: bool) -> Result<Vec<(Key, Key)>, StateError> {
    let mut found = Vec::new();
    for items in items.chunks(5000) {
        let id = |item: &Key| Some(text(Value::from(item.parts()?.2).get("_id")?));
        let ids: Vec<String> = items.iter().filter_map(id).collect();
        let (wanted, most) = (HashSet::<&Key>::from_iter(items), found.len() + items.len() * MAX_PARENTS_PER_ITEM);
        let mut seen = HashSet::new();
        let mut records = pin!(with_ids(table, &Vec::from_iter(ids.iter().map(String::as_str))).await?);
        while let Some((parent, record)) = records.try_next().await? {
            let Some((db, collection, _)) = parent.parts() else { continue };
            for span in decode(&record.value)?.iter().filter(|span| or_had || span.end.is_none()) {
                let item = Key::new(db, collection, &item_key(&span.id));
                // Past the limit, still find each item a parent that has it.
                if wanted.contains(&item) && (seen.insert((item.clone(), span.end.is_none())) || found.len() < most) {
                    found.push((item, parent.clone()));
                }
            }
        }
    }
    Ok(found)
}

/// For a parent's event that did not get through the steps, an event with no document for each item that it has. These
/// tell a sink which copies to leave alone.
pub async fn stand_ins(table: &Table, parent: &Event) -> Result<Vec<Event>, StateError> {
    let mut events = Vec::new();
    for record in table.get(Key::of(parent).as_slice()).await?.values() {
        for Span { id, .. } in decode(&record.value)?.iter().filter(|span| span.end.is_none()) {
            let item = Event::new(parent.id, Op::Read, parent.namespace.clone());
            events.push(Event { key: Some(item_key(id)), version: parent.version, ..item });
        }
    }
    Ok(events)
}
