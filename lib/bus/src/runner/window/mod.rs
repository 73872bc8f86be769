//! The events in memory: which may run now, and which are settled. The caller passes in the time; no I/O.
//!
//! An event is settled once it has a final outcome. Events are numbered as they arrive. Each links to the next event of
//! its document, and only a document's first unsettled event, its head, may start a batch. So at most one batch per
//! document is in flight or awaiting a retry. Events leave in arrival order, whatever order they finish in. The events
//! of a parked document are outside that order. With `order_by`, `lanes` take the place of documents.

mod lanes;
mod parked;
mod progress;
mod settle;
mod skip;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, HashMap, VecDeque},
};

use lanes::Lanes;
use opgate_config::OrderBy;
use opgate_event::{Event, EventId};
pub(super) use parked::Taken;
pub(super) use progress::{Amount, Progress, Retrying};
use tokio::time::Instant;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    destination::{Destination, Group},
    retry::{Attempts, Sent},
};
use crate::{Fault, Outcome};

/// The number of the first event read from the queue. Parked events are older, and are read back under lower numbers.
const FIRST: u64 = 1 << 62;

/// How much the window holds, and how it is sent.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub capacity: usize,
    pub max_events: usize,
    pub max_bytes: usize,
    /// For each destination.
    pub concurrency: usize,
}

/// `M` is the boundary at the end of each message. `retire` returns it once all events before it have left.
pub(super) struct Window<M> {
    pub sizes: Sizes,
    may_park: bool,
    lanes: Option<Lanes>,
    slots: VecDeque<Slot>,
    /// The number of `slots[0]`.
    first: u64,
    /// For each message: one past its last event, when it was admitted, and its boundary.
    boundaries: VecDeque<(u64, Instant, End<M>)>,
    /// The events of parked documents that are in memory, and the number of the next one to be read back.
    parked: HashMap<u64, Slot>,
    next_parked: u64,
    /// What has become of them, in order, with the slot of each that has settled. It is `progress` once retired.
    leaving: VecDeque<(Progress, Option<Slot>)>,
    progress: Vec<Progress>,
    /// The newest unsettled event of each document.
    newest: HashMap<u64, u64, foldhash::fast::RandomState>,
    /// The documents whose head is in a retry queue.
    retrying: HashMap<u64, Retrying>,
    destinations: BTreeMap<u64, Destination>,
    /// The size of `slots`, and of all events in flight.
    bytes: usize,
    bytes_in_flight: usize,
    /// One past the highest event sent.
    started: u64,
    /// One past the last event of the last message that has fully left the window.
    whole: u64,
    /// Set when stopping: no event with this number or a higher one is sent.
    end: Option<u64>,
}

enum End<M> {
    Queue(M),
    /// A message that was parked for this destination.
    Parked(u64, Amount),
}

struct Slot {
    state: State,
    /// Kept while it waits, if it is a dead letter, and in flight if it may be parked then.
    event: Option<Event>,
    id: EventId,
    time: i64,
    bytes: usize,
    keys: Keys,
    next: Option<u64>,
    is_head: bool,
    /// It was read from the queue, and not taken back from a backlog.
    is_new: bool,
    /// It failed before it was parked.
    has_failed: bool,
}

enum State {
    Waiting,
    InFlight,
    Settled(Outcome),
    Parked,
}

/// What an event is ordered by, and where it goes. Both are stored with parked events, so they must never be computed in
/// another way.
#[derive(Clone, Copy)]
pub(super) struct Keys {
    /// Differs between the destinations of one document.
    pub document: u64,
    /// 0 for a sink that has only one.
    pub destination: u64,
}

impl Keys {
    pub fn of(event: &Event) -> Self {
        let Some(requests) = &event.requests else { return Self { document: event.document_hash(), destination: 0 } };
        let destination = xxh3_64(requests.host.as_bytes());
        Self { document: xxh3_64_with_seed(&event.document_hash().to_le_bytes(), destination), destination }
    }
}

pub(super) struct WorkBatch {
    pub events: Vec<Event>,
    group: Group,
    destination: u64,
    sent: Sent,
}

pub(super) enum Retired<M> {
    /// Done, skipped, forwarded or rejected.
    Event(Outcome, Option<Box<Event>>),
    Boundary(M),
}

impl<M> Window<M> {
    pub fn new(sizes: Sizes, may_park: bool) -> Self {
        Self {
            sizes,
            may_park,
            lanes: None,
            slots: VecDeque::new(),
            first: FIRST,
            boundaries: VecDeque::new(),
            parked: HashMap::new(),
            next_parked: 0,
            leaving: VecDeque::new(),
            progress: Vec::new(),
            newest: HashMap::default(),
            retrying: HashMap::new(),
            destinations: BTreeMap::new(),
            bytes: 0,
            bytes_in_flight: 0,
            started: FIRST,
            whole: FIRST,
            end: None,
        }
    }

    /// Keeps the events with one value in order too. Parked events are stored by document, so there must be none.
    pub fn order_by(&mut self, order_by: Option<&OrderBy>) {
        self.lanes = order_by.cloned().map(Lanes::new);
        self.may_park &= self.lanes.is_none();
    }

    /// Whether every message of the queue has left. Parked events do not count.
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.boundaries.is_empty()
    }

    pub fn has_room(&self) -> bool {
        // Telling a bad event from an outage needs other events to succeed. Where parking cannot make room for them,
        // read further.
        let needs_others = |to: &Destination| to.ready.is_empty() && to.breaker.trouble().is_some();
        self.bytes < self.sizes.capacity
            || (!self.may_park && self.bytes < 2 * self.sizes.capacity && self.destinations.values().any(needs_others))
    }

    /// The failure of a destination that may be down.
    pub fn trouble(&self) -> Option<&Fault> {
        self.destinations.values().find_map(|destination| destination.breaker.trouble())
    }

    pub fn ready(&self) -> usize {
        self.destinations.values().map(|destination| destination.ready.len()).sum()
    }

    /// The time of the oldest change that is not parked.
    pub fn oldest(&self) -> Option<i64> {
        self.slots.front().map(|slot| slot.time)
    }

    pub fn admit(&mut self, events: Vec<Event>, boundary: M, now: Instant) {
        self.push(events, End::Queue(boundary), now);
    }

    fn push(&mut self, events: Vec<Event>, end: End<M>, now: Instant) {
        for event in events {
            let number = self.first + self.slots.len() as u64;
            let slot = Slot { is_new: matches!(end, End::Queue(_)), ..self.link(number, event) };
            self.bytes += slot.bytes;
            self.destination(slot.keys).queued_bytes += slot.bytes;
            self.slots.push_back(slot);
        }
        self.boundaries.push_back((self.first + self.slots.len() as u64, now, end));
    }

    /// Puts the event behind the earlier ones of its document, or else makes it ready.
    fn link(&mut self, number: u64, event: Event) -> Slot {
        let keys = self.lanes.as_mut().map_or_else(|| Keys::of(&event), |lanes| lanes.enter(number, &event));
        let previous = self.newest.insert(keys.document, number);
        match previous {
            Some(previous) => self.slot(previous).next = Some(number),
            None if self.is_blocked(number) => {}
            None => _ = self.destination(keys).ready.insert(number),
        }
        let (time, bytes, is_head) = (event.time, event.size(), previous.is_none());
        Slot {
            state: State::Waiting,
            id: event.id,
            event: Some(event),
            time,
            bytes,
            keys,
            next: None,
            is_head,
            is_new: false,
            has_failed: false,
        }
    }

    /// From now on, sends only the events that complete messages already begun, so that a clean stop repeats nothing.
    pub fn close(&mut self) {
        let end = self.boundaries.iter().map(|(end, ..)| *end).find(|end| *end >= self.started);
        self.end = Some(end.filter(|_| self.started > self.whole).unwrap_or(self.first));
    }

    /// When `take` may next return a batch. None if waiting alone will not produce one.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let due = self.destinations.values().filter_map(|to| to.next_due(self.sizes.concurrency, now));
        due.min().filter(|_| self.end.is_none())
    }

    /// A batch for the least busy destination that has one due.
    pub fn take(&mut self, now: Instant) -> Option<WorkBatch> {
        let (Sizes { concurrency, .. }, end) = (self.sizes, self.end);
        let is_due = |to: &Destination| {
            let may_finish = |end| !to.breaker.is_tripped() && to.ready.range(FIRST..end).next().is_some();
            to.next_due(concurrency, now).is_some_and(|due| due <= now) && end.is_none_or(may_finish)
        };
        let due = self.destinations.iter_mut().filter(|(_, to)| is_due(to));
        let (&destination, to) = due.min_by_key(|(_, to)| to.in_flight)?;
        let (sent, retry) = to.start(concurrency, end.is_none(), now);
        let group = retry.unwrap_or_else(|| self.fresh(destination));
        let events = group.numbers.iter().map(|&number| self.start(number)).collect();
        Some(WorkBatch { events, group, destination, sent })
    }

    /// The oldest ready heads, and the events that follow them in their documents, in order.
    fn fresh(&mut self, destination: u64) -> Group {
        let mut ready = std::mem::take(&mut self.destinations.entry(destination).or_default().ready);
        let (mut numbers, mut bytes, mut followers) = (Vec::new(), 0, BinaryHeap::new());
        while numbers.len() < self.sizes.max_events {
            let head = if self.end.is_some() { ready.range(FIRST..).next() } else { ready.first() }.copied();
            let follower = followers.peek().map(|&Reverse(number)| number);
            let Some(number) = head.into_iter().chain(follower).min() else { break };
            let (size, next) = (self.slot(number).bytes, self.slot(number).next);
            bytes += size;
            if (bytes > self.sizes.max_bytes && !numbers.is_empty()) || self.end.is_some_and(|end| number >= end) {
                break;
            }
            if Some(number) == head {
                ready.remove(&number);
            } else {
                followers.pop();
            }
            numbers.push(number);
            followers.extend(next.filter(|next| !self.is_blocked(*next)).map(Reverse));
        }
        self.destinations.entry(destination).or_default().ready = ready;
        // Events that have failed before are no new sign of an outage if they fail again.
        let failures = u32::from(numbers.iter().all(|number| self.slot(*number).has_failed));
        Group { numbers, attempts: Attempts { failures, ..Attempts::default() } }
    }

    fn start(&mut self, number: u64) -> Event {
        self.started = self.started.max(number + 1);
        let may_park = self.may_park;
        let slot = self.slot(number);
        assert!(matches!(slot.state, State::Waiting), "an event is in one batch at a time");
        slot.state = State::InFlight;
        let event = if may_park { slot.event.clone() } else { slot.event.take() };
        let (bytes, document) = (slot.bytes, slot.keys.document);
        self.bytes_in_flight += bytes;
        if !self.retrying.is_empty() {
            self.retrying.remove(&document);
        }
        event.expect("a waiting slot has its event")
    }

    /// The boundary of the oldest message, unless all its events are settled.
    pub fn unfinished(&self) -> Option<&M> {
        let (end, _, End::Queue(boundary)) = self.boundaries.front()? else { return None };
        let mut own = self.slots.range(..(end - self.first) as usize);
        own.any(|slot| !slot.is_over()).then_some(boundary)
    }

    /// Removes the oldest boundary or event, or else a parked event that has settled. None if there is no such thing.
    pub fn retire(&mut self) -> Option<Retired<M>> {
        // A parked message must be recorded as done before the cursor passes a later change of one of its documents.
        while !matches!(self.progress.last(), Some(Progress::Destination(..))) {
            if let Some((.., end)) = self.boundaries.pop_front_if(|(end, ..)| *end == self.first) {
                self.whole = self.first;
                match end {
                    End::Queue(boundary) => return Some(Retired::Boundary(boundary)),
                    End::Parked(destination, amount) => {
                        self.progress.push(Progress::Destination(destination, amount));
                        return None;
                    }
                }
            }
            let slot = match self.slots.pop_front_if(|slot| slot.is_over()) {
                Some(slot) => {
                    (self.first, self.bytes) = (self.first + 1, self.bytes - slot.bytes);
                    Some(slot)
                }
                None => {
                    let (progress, slot) = self.leaving.pop_front()?;
                    self.progress.push(progress);
                    slot
                }
            };
            if let Some(Slot { state: State::Settled(outcome), event, .. }) = slot {
                return Some(Retired::Event(outcome, event.map(Box::new)));
            }
        }
        None
    }

    fn slot(&mut self, number: u64) -> &mut Slot {
        if self.is_parked(number) {
            return self.parked.get_mut(&number).expect("it was just found");
        }
        &mut self.slots[(number - self.first) as usize]
    }

    /// Whether it waits for an earlier event of its document in another lane.
    fn is_blocked(&self, number: u64) -> bool {
        self.lanes.as_ref().is_some_and(|lanes| lanes.is_blocked(number))
    }

    fn is_parked(&self, number: u64) -> bool {
        !self.parked.is_empty() && self.parked.contains_key(&number)
    }

    fn destination(&mut self, keys: Keys) -> &mut Destination {
        self.destinations.entry(keys.destination).or_default()
    }

    /// Keeps the one destination of an ordinary sink, whose breaker knows that it has worked.
    fn forget_if_unused(&mut self, destination: u64) {
        if destination != 0 && self.destinations.get(&destination).is_some_and(Destination::is_unused) {
            self.destinations.remove(&destination);
        }
    }
}

impl Slot {
    /// Whether the queue's cursor may pass it.
    fn is_over(&self) -> bool {
        matches!(self.state, State::Settled(_) | State::Parked)
    }
}
