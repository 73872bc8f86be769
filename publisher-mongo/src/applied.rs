//! Which events an `insert` or `update` sink has applied.
//!
//! The ledger holds every change that was handled, applied or not. Two kinds of event also get a record of their own,
//! which overrules it. One is an event that was refused, since it must be tried whenever it comes again and then be applied
//! only once. The other is an event that has no fixed place in the order of changes: a backfill's read, or a timer's event.

use std::collections::{HashMap, HashSet};

use bson::{Binary, Bson, DateTime, doc, raw::cstr, rawdoc, spec::BinarySubtype};
use opgate_event::{Event, Value};
use opgate_mongo::exactly_once::{
    Attempt, RECORDS, SinkStore,
    head::{Head, SourceName},
    ledger::{self, Entry},
};
use opgate_mongo::state::RETIRED_FOR;

use crate::{
    store::Session,
    writer::{Position, Written},
};

/// How a route's events reach its sinks.
#[derive(Clone, Copy, PartialEq)]
pub enum Arrival {
    InOrder,
    /// After a `debounce` or a `timer`.
    Delayed,
}

pub struct Applied {
    arrival: Arrival,
    source: SourceName,
    /// The open transaction's head.
    head: Option<Head>,
    /// For its events that have a record, whether they have been applied.
    records: HashMap<u128, bool>,
}

impl Applied {
    pub fn new(source: SourceName, arrival: Arrival) -> Self {
        Self { arrival, source, head: None, records: HashMap::new() }
    }
}

impl Position for Applied {
    async fn begin(&mut self, session: &mut Session, events: &[Event]) -> Attempt<Vec<bool>> {
        let arrival = self.arrival;
        let head = self.head.insert(Head::take(session, &self.source).await?);
        let entries: Vec<_> =
            events.iter().filter(|event| arrival.is_change(event)).map(|event| Entry::of(event, false)).collect();
        let mut is_new = ledger::enter(session, &mut head.coverage, &entries).await?.into_iter();
        let is_new: Vec<_> =
            events.iter().map(|event| !arrival.is_change(event) || is_new.next() == Some(true)).collect();

        let doubtful = events
            .iter()
            .zip(&is_new)
            .filter(|(event, is_new)| !**is_new || event.replayed || !arrival.is_change(event));
        let ids: Vec<_> = doubtful.map(|(event, _)| Bson::from(binary(arrival.id(event)))).collect();
        self.records.clear();
        if !ids.is_empty() {
            let (name, records) = (session.store.collection(RECORDS), &mut self.records);
            let note = |record: Value| {
                let id = record.get("_id").and_then(Value::as_binary).and_then(|id| id.1.try_into().ok());
                let is_applied = record.get("applied").and_then(Value::as_bool) == Some(true);
                records.extend(id.map(|id| (u128::from_be_bytes(id), is_applied)));
                Ok(())
            };
            session.each(&name, doc! {"_id": {"$in": ids}}, doc! {}, note).await?;
        }
        // A batch may hold an event twice.
        let mut met = HashSet::new();
        let is_due = |(event, is_new): (&Event, bool)| match self.records.get(&arrival.id(event)) {
            Some(is_applied) => !is_applied && met.insert(arrival.id(event)),
            None => is_new && (arrival.is_change(event) || met.insert(arrival.id(event))),
        };
        Ok(events.iter().zip(is_new).map(is_due).collect())
    }

    async fn commit(&mut self, session: &mut Session, batch: Written<'_>) -> Attempt<()> {
        let (arrival, mut old, mut new) = (self.arrival, Vec::new(), Vec::new());
        for (at, event) in batch.events.iter().enumerate().filter(|(at, _)| batch.is_due[*at]) {
            let was_refused = self.records.contains_key(&arrival.id(event));
            let is_applied = batch.plans[at].is_ok();
            if is_applied && !was_refused && arrival.is_change(event) {
                continue;
            }
            let mut record = rawdoc! {"_id": binary(arrival.id(event)), "applied": is_applied};
            // A dead letter can be replayed at any time, so its record stays.
            if is_applied && !was_refused {
                record.append(cstr!("expires"), ledger::expiry());
            }
            old.push(Bson::from(binary(arrival.id(event))));
            new.push(record);
        }
        session.exchange(&session.store.collection(RECORDS), old, new).await?;
        let mut head = self.head.take().expect("`begin` took the head");
        // With the ids, a replay applies exactly the changes that the sink never got, as after a gap or a wider match.
        let floor = head.coverage.raise_floor_every(RETIRED_FOR.as_millis() as i64, DateTime::now().timestamp_millis());
        head.commit(session).await?;
        if floor.is_some() {
            // The writes are committed, and the next pruning makes up for this one.
            drop(ledger::prune(session, head.coverage).await);
        }
        Ok(())
    }
}

impl Arrival {
    /// Whether the event has a fixed place in the source's history, and comes in that order.
    fn is_change(self, event: &Event) -> bool {
        self == Self::InOrder && event.ordinal > 0
    }

    fn id(self, event: &Event) -> u128 {
        event.change_id().filter(|_| self == Self::InOrder).unwrap_or(event.id).0
    }
}

fn binary(id: u128) -> Binary {
    Binary { subtype: BinarySubtype::Generic, bytes: id.to_be_bytes().into() }
}
