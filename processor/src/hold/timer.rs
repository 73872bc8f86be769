//! `timer`: what an event does to its document's timer, and what happens when that is due. No I/O.

use std::sync::Arc;

use bson::{DateTime, rawdoc};
use opgate_bus::{Fault, HoldOutput};
use opgate_config::{Plan, Route, Timer};
use opgate_event::{Doc, Event, EventId, Namespace, Op, Query, Selection, Transition, Verdict, touches, type_name};
use xxhash_rust::xxh3::xxh3_128;

use super::held::Held;
use crate::batch::step_fault;

const STEP: &str = "step 1 (timer)";

pub struct Timers {
    pub options: Timer,
    route: Route,
    selection: Selection,
    /// The date's path and those of the query.
    deciding_paths: Vec<String>,
}

impl Timers {
    pub fn new(plan: &Plan, route: &Route, options: Timer) -> Self {
        let queried = route.matcher.query.iter().flat_map(Query::paths).map(|path| path.join("."));
        let deciding_paths = queried.chain(options.at.clone()).collect();
        Self { options, route: route.clone(), selection: plan.selection(route), deciding_paths }
    }

    /// Sets, moves or cancels the timer.
    pub fn take(&self, held: &mut Option<Held>, event: &Event, output: &mut HoldOutput) {
        // The dead letter of a timer that has fired.
        if event.replayed && has_fired(event) {
            return output.events.push(event.clone());
        }
        // The delete of a move between shards cancels nothing. The mark tells the move's insert that it is the same document.
        if event.has_moved && event.op == Op::Delete {
            return held.iter_mut().for_each(|held| held.event.has_moved = true);
        }
        // Its document was not found. A delete follows, or else the shard key has changed again and the timer must stay.
        if event.op == Op::Update && event.document.is_none() && event.transition != Some(Transition::Leave) {
            return;
        }
        let document =
            event.document.as_ref().filter(|_| !event.excluded && event.transition != Some(Transition::Leave));
        // This comes before the check for a repeat, since a crash may have kept the letter from being stored.
        let time = document.map_or(Ok(None), |document| self.start_of(document, event.time)).unwrap_or_else(|fault| {
            output.rejected.push((event.clone(), fault));
            None
        });
        let is_replayed_again = |held: &Held| event.replayed && held.event.id == event.id;
        if held.as_ref().is_some_and(|held| held.includes(event) && !is_replayed_again(held)) {
            return;
        }
        let old = held.as_ref();
        let cause =
            Event { document: None, before: None, changes: None, details: None, recipients: None, ..event.clone() };
        let mut new = Held { is_retired: time.is_none(), ..Held::new(cause, time) };
        if let Some(old) = old.filter(|old| is_same_document(&old.event, event)) {
            // A scan may have read the document just before its insert arrives.
            let is_new = (old.event.op, event.op) == (Op::Read, Op::Insert);
            (new.fired, new.skipped) = (old.fired, old.skipped.filter(|_| !is_new));
        }
        let waits = old.and_then(|old| old.time);
        if self.options.at.is_none() {
            // A backfill is no change, so it starts only the timers that are missing.
            let is_scanned = event.op == Op::Read && event.recipients.is_some();
            if is_scanned && time.is_some() && waits.or(new.fired).is_some() {
                return;
            }
            new.fired = None;
        } else if let Some(date) = time.filter(|date| waits != Some(*date)) {
            let is_overdue = self.due(date) < event.time && !self.options.fires_overdue;
            if new.fired == Some(date) {
                new.time = None;
            } else if is_overdue && !self.sets(event, date, new.skipped) {
                (new.time, new.skipped) = (None, Some(date));
            }
        }
        let state = |Held { time, fired, skipped, is_retired, event, .. }: &Held| {
            (*time, *fired, *skipped, *is_retired, event.key.clone(), event.op == Op::Delete)
        };
        // With `after`, a change at the same time as the last is recorded too, or its repeat would set the timer again.
        let is_restarted = self.options.at.is_none() && time.is_some();
        if is_restarted || old.map_or(time.is_some(), |old| state(old) != state(&new)) {
            *held = Some(new);
        }
    }

    /// Whether the event may have given the document this date, or made it match. If not, the date was there already.
    fn sets(&self, event: &Event, date: i64, skipped: Option<i64>) -> bool {
        let had_date = |before: &Doc| self.start_of(before, 0) == Ok(Some(date));
        match (event.op, &event.changes) {
            (Op::Read, _) => false,
            (Op::Update, Some(changes)) => self.deciding_paths.iter().any(|path| touches(changes, path)),
            _ => {
                skipped != Some(date)
                    && (self.route.matcher.query.is_some() || !event.before.as_ref().is_some_and(had_date))
            }
        }
    }

    /// Ends a timer that is due. The document as it is `now` decides, since the route's match or `at` may have been edited,
    /// and a change may be on its way or be one that `ops` leave out.
    pub fn fire(&self, held: &mut Held, document: Option<Doc>, now: i64, output: &mut HoldOutput) {
        let Some(time) = held.time else { return };
        let namespace =
            Arc::new(Namespace { source: self.route.source.clone(), ..Namespace::clone(&held.event.namespace) });
        let (key, version) = (held.event.key.clone(), held.event.version);
        let event = Event { key, version, document, time: now, ..Event::new(id_of(held), Op::Read, namespace) };
        let current = self.current(&event, time).unwrap_or_else(|fault| {
            output.rejected.push((event.clone(), fault));
            None
        });
        if current == Some(time) {
            let details = rawdoc! {"due": DateTime::from_millis(self.due(time))};
            held.fired = held.time.take();
            output.events.push(Event { details: Some(details.into()), ..event });
        } else {
            (held.time, held.is_retired) = (current.filter(|date| held.fired != Some(*date)), current.is_none());
        }
    }

    /// Sends an event of a released batch again, and brings its record up to date if a crash came before that.
    pub fn recover(&self, held: &mut Option<Held>, event: &Event, output: &mut HoldOutput) {
        let own = held.as_mut().filter(|held| held.time.is_some() && id_of(held) == event.id);
        if has_fired(event) {
            own.into_iter().for_each(|held| held.fired = held.time.take());
            output.events.push(event.clone());
        } else if let Err(fault) = self.current(event, event.time) {
            own.into_iter().for_each(|held| (held.time, held.is_retired) = (None, true));
            output.rejected.push((event.clone(), fault));
        } else {
            // It failed when it was due, and the config has been corrected since.
            self.take(held, event, output);
        }
    }

    pub fn due(&self, time: i64) -> i64 {
        time.saturating_add(self.options.delay)
    }

    /// The time that the timer of a document which was just read should count from.
    fn current(&self, read: &Event, time: i64) -> Result<Option<i64>, Fault> {
        let (matcher, Namespace { db, collection, .. }) = (&self.route.matcher, &*read.namespace);
        let Some(document) = read.document.as_ref().filter(|_| matcher.covers(db, collection)) else { return Ok(None) };
        match if matcher.follow { Verdict::Selected } else { self.selection.judge(read) } {
            Verdict::Selected | Verdict::NoDocument => self.start_of(document, time),
            Verdict::Excluded => Ok(None),
            Verdict::Undecided(reason) => Err(step_fault(STEP, reason, reason.fix())),
        }
    }

    /// None if the document's date is missing or null.
    fn start_of(&self, document: &Doc, changed_at: i64) -> Result<Option<i64>, Fault> {
        let Some(path) = &self.options.at else { return Ok(Some(changed_at)) };
        if document.value().at(path).is_none() && document.value().is_in_items(path) {
            let fix = "name one item, as in `dates.0.at`, or store the next date in a field of its own";
            return Err(step_fault(STEP, format!("`{path}` is inside an array, and a document has one timer"), fix));
        }
        let Some(value) = document.value().at(path).filter(|value| !value.is_null()) else { return Ok(None) };
        let cause = || format!("`{path}` is not a date: its type is {}", type_name(value.kind()));
        let fix = "store a BSON date there, or null for no timer; the document's next change then sets it";
        value.as_date().map(Some).ok_or_else(|| step_fault(STEP, cause(), fix))
    }
}

fn has_fired(event: &Event) -> bool {
    event.details.as_ref().is_some_and(|details| details.value().get("due").is_some())
}

/// False if the `_id` was deleted, or its collection dropped, and then used again.
fn is_same_document(last: &Event, event: &Event) -> bool {
    match (last.op, event.op) {
        (Op::Delete, _) => false,
        (_, Op::Insert) => last.has_moved || event.has_moved || last.key != event.key,
        _ => true,
    }
}

/// The same for a repeat, and different for each change that sets a timer.
fn id_of(held: &Held) -> EventId {
    let parts = [&held.event.id.0.to_le_bytes()[..], &held.time.unwrap_or_default().to_le_bytes()];
    EventId(xxh3_128(&parts.concat()))
}
