//! Keeps a document or a destination that fails or is slow from holding up the rest of its queue.
//!
//! Its events move to a backlog in side storage, so that the cursor can pass them. Its later events join them there, and
//! the window takes them back in order as they are due. The list of backlogs is saved with the cursor, and only that list
//! says which stored messages count. So a crash loses none, and brings none back after a later change.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use futures::{StreamExt, TryStreamExt, stream};
use opgate_event::{Event, EventId};
use opgate_proto::bus as wire;
use tokio::time::Instant;

use super::{
    backlog::Backlog,
    window::{Amount, Keys, Progress, Taken, Window},
};
use crate::{
    Fault,
    log::{ParkedChanges, PendingBatch},
    store::ParkedStore,
};

/// The list of backlogs must fit in one NATS message.
pub(super) const MAX_BACKLOGS: usize = 10_000;
/// The most calls to the store that run at once, and the most messages that are read between two rounds of sending.
const CALLS: usize = 32;

/// A backlog's key, a message's number, and the message's events and place in the store, unless it is missing.
type ReadMessage = (u64, u64, Option<(Vec<Event>, Vec<u64>)>);

pub(super) struct Parking<S> {
    store: S,
    max_bytes: u64,
    /// By document key, or for a whole destination by its key.
    backlogs: HashMap<u64, Backlog>,
    /// For each [`Backlog::class`], the documents that have messages to load, by when.
    due: BTreeMap<(u64, bool), BTreeSet<(Instant, u64)>>,
    /// The destinations whose own backlog has messages to load.
    waiting_destinations: BTreeSet<u64>,
    oldest: BTreeSet<(i64, u64)>,
    totals: Totals,
    unwritten: HashSet<u64>,
    changes: ParkedChanges,
    replayed: Vec<EventId>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub events: u64,
    pub bytes: u64,
    /// Documents whose first event has failed.
    pub failing: u64,
}

impl<S: ParkedStore> Parking<S> {
    pub fn open<M>(
        store: S,
        max_bytes: u64,
        saved: &HashMap<u64, wire::Backlog>,
        window: &mut Window<M>,
        now: Instant,
    ) -> Self {
        let mut parking = Self {
            store,
            max_bytes,
            backlogs: HashMap::new(),
            due: BTreeMap::new(),
            waiting_destinations: BTreeSet::new(),
            oldest: BTreeSet::new(),
            totals: Totals::default(),
            unwritten: HashSet::new(),
            changes: ParkedChanges::default(),
            replayed: Vec::new(),
        };
        saved.iter().for_each(|(key, saved)| parking.insert(*key, Backlog::restore(*saved, now), window));
        parking
    }

    pub fn is_empty(&self) -> bool {
        self.backlogs.is_empty()
    }

    /// When it is full, the queue must not be read.
    pub fn is_full(&self) -> bool {
        self.totals.bytes >= self.max_bytes
    }

    /// How many more documents can be parked.
    pub fn room(&self) -> usize {
        if self.is_full() { 0 } else { MAX_BACKLOGS.saturating_sub(self.backlogs.len()) }
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn oldest(&self) -> Option<i64> {
        self.oldest.first().map(|(time, _)| *time)
    }

    /// What must be saved before the cursor moves again.
    pub fn take_changes(&mut self) -> Option<ParkedChanges> {
        (!self.changes.backlogs.is_empty()).then(|| std::mem::take(&mut self.changes))
    }

    /// The replayed events that were parked since the last call.
    pub fn take_replayed(&mut self) -> Vec<EventId> {
        std::mem::take(&mut self.replayed)
    }

    /// Gives the window a message of the queue, without the events that must join a backlog. Call `write` before the
    /// window next retires anything.
    pub fn admit<M>(&mut self, window: &mut Window<M>, mut events: Vec<Event>, boundary: M, now: Instant) {
        if !self.backlogs.is_empty() {
            let mut kept = HashSet::new();
            let divert = |event: Event| {
                let keys = Keys::of(&event);
                // After a crash, a destination's backlog is sent before what is read again from the queue. So an event
                // may join it only if no earlier change of its document is still in the queue alone.
                let may_join =
                    keys.destination != 0 && !window.has_new(keys.document) && !kept.contains(&keys.document);
                let joins = may_join && self.is_behind(window, keys.destination, event.time, now);
                let event = self.divert(if joins { keys.destination } else { keys.document }, event)?;
                kept.extend((keys.destination != 0).then_some(keys.document));
                Some(event)
            };
            events = events.into_iter().filter_map(divert).collect();
        }
        window.admit(events, boundary, now);
    }

    /// Whether the destination's new events must join a backlog of its own, which is then made if need be.
    fn is_behind<M>(&mut self, window: &mut Window<M>, destination: u64, time: i64, now: Instant) -> bool {
        let (parked, is_down) = window.backlog_of(destination);
        let is_behind = (is_down && parked > 0) || parked > self.share();
        if is_behind && !self.backlogs.contains_key(&destination) && self.backlogs.len() < MAX_BACKLOGS {
            self.insert(destination, Backlog::new(destination, time, now), window);
        }
        let backlog = self.backlogs.get(&destination);
        backlog.is_some_and(|backlog| is_behind || backlog.unloaded() > 0 || !backlog.unwritten.is_empty())
    }

    /// Adds the event to the backlog with that key, or returns it if there is none.
    fn divert(&mut self, key: u64, event: Event) -> Option<Event> {
        let Some(backlog) = self.backlogs.get_mut(&key) else { return Some(event) };
        backlog.unwritten.push(event);
        self.unwritten.insert(key);
        None
    }

    /// How many documents one of several destinations may park before its events wait in one backlog of its own.
    fn share(&self) -> usize {
        MAX_BACKLOGS.saturating_sub(self.backlogs.len()) / 8
    }

    /// Parks the documents that hold the window up, and stores all events that have joined a backlog.
    pub async fn write<M>(&mut self, window: &mut Window<M>, now: Instant) -> Result<(), Fault> {
        let mut messages = Vec::new();
        if window.is_open_to_parking() && window.next_park().is_some_and(|due| due <= now) {
            for Taken { keys, in_flight, waiting, retrying } in window.park(self.room(), now) {
                let oldest = in_flight.first().or(waiting.first()).map_or(0, |event| event.time);
                let mut backlog = Backlog::new(keys.destination, oldest, now);
                if let Some(retrying) = retrying {
                    backlog.unload(retrying, now);
                }
                for events in PendingBatch::cut(in_flight).into_iter().map(PendingBatch::into_events) {
                    messages.push((backlog.append(&events), events, Some(keys.document)));
                }
                backlog.unwritten = waiting;
                self.changes.backlogs.insert(keys.document, backlog.saved);
                self.unwritten.insert(keys.document);
                self.insert(keys.document, backlog, window);
            }
        }
        for key in std::mem::take(&mut self.unwritten) {
            self.edit(key, window, |backlog| {
                let cut = PendingBatch::cut(std::mem::take(&mut backlog.unwritten));
                let cut = cut.into_iter().map(PendingBatch::into_events);
                messages.extend(cut.map(|events| (backlog.append(&events), events, None)));
            });
        }
        if messages.is_empty() {
            return Ok(());
        }
        let events = messages.iter().flat_map(|(_, events, _)| events);
        self.replayed.extend(events.filter(|event| event.replayed).map(|event| event.id));
        let store = &self.store;
        let write = |(number, events, in_flight): (u64, Vec<Event>, Option<u64>)| async move {
            Ok::<_, Fault>((in_flight, events.len(), store.write(number, events).await?))
        };
        let written: Vec<_> = stream::iter(messages).map(write).buffered(CALLS).try_collect().await?;
        for (in_flight, events, stored_at) in written {
            if let Some(key) = in_flight {
                self.edit(key, window, |backlog| backlog.load(events, stored_at));
            }
        }
        Ok(())
    }

    /// Takes note of the parked events that the window has retired. Call it once their results are written. True if
    /// there were any, and the window may then have more to retire.
    pub fn record<M>(&mut self, window: &mut Window<M>, now: Instant) -> bool {
        let progress = window.take_progress();
        let any = !progress.is_empty();
        for progress in progress {
            match progress {
                Progress::Document(key, amount) | Progress::Destination(key, amount) => {
                    let done = self.edit(key, window, |backlog| backlog.advance(amount, now));
                    self.changes.done.extend(done.unwrap_or_default());
                }
                Progress::Unloaded(key, retrying) => {
                    _ = self.edit(key, window, |backlog| backlog.unload(retrying, now))
                }
            }
        }
        any
    }

    /// When `write` or `load` next has something to do, unless something else happens first.
    pub fn next_due<M>(&self, window: &Window<M>, now: Instant) -> Option<Instant> {
        let documents = self
            .due
            .iter()
            .filter_map(|(class, due)| Some(window.room_for_documents(*class, now)?.1.max(due.first()?.0)));
        let destinations = self.loadable_destinations(window).next().map(|_| now);
        let parks = window.next_park().filter(|_| self.room() > 0);
        documents.chain(destinations).chain(parks).min().filter(|_| window.is_open_to_parking())
    }

    fn loadable_destinations<M>(&self, window: &Window<M>) -> impl Iterator<Item = u64> {
        let is_loadable = |key: &u64| window.has_room_for(*key) && window.backlog_of(*key).0 <= 8 * self.share();
        self.waiting_destinations.iter().copied().filter(is_loadable)
    }

    /// Gives the window the parked events that are due, as far as it has room. Call `write` before it retires anything.
    pub async fn load<M>(&mut self, window: &mut Window<M>, now: Instant) -> Result<(), Fault> {
        if self.backlogs.is_empty() || !window.is_open_to_parking() {
            return Ok(());
        }
        let store = &self.store;
        let read = |(key, number): (u64, u64)| async move { Ok::<_, Fault>((key, number, store.read(number).await?)) };
        let read: Vec<_> = stream::iter(self.wanted(window, now)).map(read).buffered(CALLS).try_collect().await?;
        self.hand_over(window, read, now);
        Ok(())
    }

    /// Gives the window each parked document whose next event is this one, whether or not it is due.
    pub async fn load_event<M>(&mut self, window: &mut Window<M>, event: EventId, now: Instant) -> Result<(), Fault> {
        let unloaded = self.backlogs.iter().filter(|(key, it)| **key != it.saved.destination && it.loaded == 0);
        let firsts: Vec<_> = unloaded.map(|(key, backlog)| (*key, backlog.saved)).collect();
        let store = &self.store;
        let read = |(key, saved): (u64, wire::Backlog)| async move {
            let is_next = |events: &[Event]| events.get(saved.done as usize).is_some_and(|next| next.id == event);
            let message = store.read(saved.first).await?.filter(|(events, _)| is_next(events));
            Ok::<_, Fault>(message.map(|message| (key, saved.first, Some(message))))
        };
        let read: Vec<_> = stream::iter(firsts).map(read).buffered(CALLS).try_collect().await?;
        self.hand_over(window, read.into_iter().flatten().collect(), now);
        Ok(())
    }

    fn hand_over<M>(&mut self, window: &mut Window<M>, read: Vec<ReadMessage>, now: Instant) {
        for (key, number, message) in read {
            let Some(backlog) = self.backlogs.get(&key).filter(|backlog| backlog.next_to_load() == number) else {
                continue;
            };
            let (attempts, is_destination, is_first) =
                (backlog.attempts, backlog.saved.destination == key, backlog.loaded == 0);
            let Some((mut events, stored_at)) = message else {
                // A later message that is missing is looked for again when it is the first.
                self.changes.is_lost |= is_first;
                self.edit(
                    key,
                    window,
                    |backlog| if is_first { backlog.lose_first() } else { backlog.is_blocked = true },
                );
                continue;
            };
            self.edit(key, window, |backlog| {
                events.drain(..backlog.load(events.len(), stored_at));
                if is_first {
                    backlog.saved.oldest = events[0].time;
                }
            });
            if is_destination {
                let whole = Amount::of(&events);
                let events =
                    events.into_iter().filter_map(|event| self.divert(Keys::of(&event).document, event)).collect();
                window.load_destination(key, whole, events, now);
            } else {
                window.load_document(events, attempts, now);
            }
        }
    }

    /// The backlogs' keys and message numbers to read next. Sizes are estimated from each backlog's average.
    fn wanted<M>(&self, window: &Window<M>, now: Instant) -> Vec<(u64, u64)> {
        let mut wanted = Vec::new();
        let mut want = |key: u64, most: usize, room: &mut usize| {
            let backlog = &self.backlogs[&key];
            let each = (backlog.saved.bytes / backlog.saved.messages).max(1) as usize;
            let count = backlog.unloaded().min(most).min(room.div_ceil(each));
            wanted.extend((backlog.next_to_load()..).take(count).map(|number| (key, number)));
            *room = room.saturating_sub(count * each);
        };
        for key in self.loadable_destinations(window).take(CALLS) {
            want(key, CALLS, &mut (window.sizes.capacity / 8));
        }
        let rooms = self.due.iter().filter_map(|(class, due)| {
            let (room, from) = window.room_for_documents(*class, now)?;
            (from.max(due.first()?.0) <= now).then_some((due, room))
        });
        for (due, mut room) in rooms.take(CALLS) {
            for (_, key) in due.iter().take_while(|(due, _)| *due <= now).take(CALLS) {
                let fails = self.backlogs[key].attempts.was_alone;
                want(*key, if fails { 1 } else { window.sizes.max_events.min(CALLS) }, &mut room);
            }
        }
        wanted
    }

    /// The one way to change a backlog, which keeps the indexes and the list to be saved up to date.
    fn edit<M, T>(&mut self, key: u64, window: &mut Window<M>, change: impl FnOnce(&mut Backlog) -> T) -> Option<T> {
        let mut backlog = self.backlogs.remove(&key)?;
        let wire::Backlog { destination, events, bytes, oldest, .. } = backlog.saved;
        let (before, was_failing) = (backlog.saved, backlog.attempts.was_alone);
        self.totals.events -= events;
        self.totals.bytes -= bytes;
        self.totals.failing -= u64::from(was_failing);
        self.oldest.remove(&(oldest, key));
        self.waiting_destinations.remove(&key);
        if let Some(due) = self.due.get_mut(&backlog.class())
            && due.remove(&(backlog.due, key))
            && due.is_empty()
        {
            self.due.remove(&backlog.class());
        }
        let result = change(&mut backlog);
        if backlog.saved != before {
            self.changes.backlogs.insert(key, backlog.saved);
        }
        if !backlog.is_finished() {
            self.insert(key, backlog, window);
        }
        // Subtracted last, so that the window does not forget the destination in between.
        if key != destination {
            window.count_parked(destination, -1, -isize::from(was_failing));
        }
        Some(result)
    }

    fn insert<M>(&mut self, key: u64, backlog: Backlog, window: &mut Window<M>) {
        let wire::Backlog { destination, events, bytes, oldest, .. } = backlog.saved;
        let fails = backlog.attempts.was_alone;
        self.totals.events += events;
        self.totals.bytes += bytes;
        self.totals.failing += u64::from(fails);
        self.oldest.insert((oldest, key));
        if key == destination {
            self.waiting_destinations.extend(backlog.can_load().then_some(key));
        } else {
            window.count_parked(destination, 1, isize::from(fails));
            // While a batch is in flight, the next one is read. An event that fails is tried alone.
            let enough = if fails { 1 } else { window.sizes.max_events.saturating_mul(2) };
            if backlog.can_load() && backlog.in_window < enough {
                self.due.entry(backlog.class()).or_default().insert((backlog.due, key));
            }
        }
        self.backlogs.insert(key, backlog);
    }
}
