//! Which events an `insert` or `update` sink has applied.
//!
//! The ledger holds every change that was handled, applied or not. Two kinds of event also get a record of their own,
//! which overrules it. One is an event that was refused, since it must be tried whenever it comes again and then be applied
//! only once. The other is an event that is not a change, such as a backfill's read, since it has no fixed version.

use std::collections::{HashMap, HashSet};

use bson::{Binary, Bson, DateTime, doc, raw::cstr, rawdoc, spec::BinarySubtype};
use opgate_event::{Event, Value};
use opgate_mongo::exactly_once::{
    Attempt, RECORDS, SinkStore,
    head::{Head, SourceName},
    ledger::{self, Entry},
};

use crate::{
    store::Session,
    writer::{Position, Written},
};

pub struct Applied {
    source: SourceName,
    /// The open transaction's head.
    head: Option<Head>,
    /// For its events that have a record, whether they have been applied.
    records: HashMap<u128, bool>,
}

impl Applied {
    pub fn new(source: SourceName) -> Self {
        Self { source, head: None, records: HashMap::new() }
    }
}

impl Position for Applied {
    async fn begin(&mut self, session: &mut Session, events: &[Event]) -> Attempt<Vec<bool>> {
        let head = self.head.insert(Head::take(session, &self.source).await?);
        let entries: Vec<_> =
            events.iter().filter(|event| is_change(event)).map(|event| Entry::of(event, false)).collect();
        let mut is_new = ledger::enter(session, &mut head.coverage, &entries).await?.into_iter();
        let is_new: Vec<_> = events.iter().map(|event| !is_change(event) || is_new.next() == Some(true)).collect();

        let doubtful =
            events.iter().zip(&is_new).filter(|(event, is_new)| !**is_new || event.replayed || !is_change(event));
        let ids: Vec<_> = doubtful.map(|(event, _)| Bson::from(binary(id(event)))).collect();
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
        let is_due = |(event, is_new): (&Event, bool)| match self.records.get(&id(event)) {
            Some(is_applied) => !is_applied && met.insert(id(event)),
            None => is_new && (is_change(event) || met.insert(id(event))),
        };
        Ok(events.iter().zip(is_new).map(is_due).collect())
    }

    async fn commit(&mut self, session: &mut Session, batch: Written<'_>) -> Attempt<()> {
        let (mut old, mut new) = (Vec::new(), Vec::new());
        for (at, event) in batch.events.iter().enumerate().filter(|(at, _)| batch.is_due[*at]) {
            let was_refused = self.records.contains_key(&id(event));
            let is_applied = batch.plans[at].is_ok();
            if is_applied && !was_refused && is_change(event) {
                continue;
            }
            let mut record = rawdoc! {"_id": binary(id(event)), "applied": is_applied};
            // A dead letter can be replayed at any time, so its record stays.
            if is_applied && !was_refused {
                record.append(cstr!("expires"), ledger::expiry());
            }
            old.push(Bson::from(binary(id(event))));
            new.push(record);
        }
        session.exchange(&session.store.collection(RECORDS), old, new).await?;
        let mut head = self.head.take().expect("`begin` took the head");
        let floor = head.coverage.raise_floor(DateTime::now().timestamp_millis());
        head.commit(session).await?;
        if floor.is_some() {
            // The writes are committed, and the next pruning makes up for this one.
            drop(ledger::prune(session, head.coverage).await);
        }
        Ok(())
    }
}

/// Whether the event has a fixed place in the source's history, and comes in that order.
fn is_change(event: &Event) -> bool {
    event.ordinal > 0
}

fn id(event: &Event) -> u128 {
    event.change_id().unwrap_or(event.id).0
}

fn binary(id: u128) -> Binary {
    Binary { subtype: BinarySubtype::Generic, bytes: id.to_be_bytes().into() }
}
