//! The events in memory: which may run now, and which are settled. The caller passes in the time; no I/O.
//!
//! An event is settled once it has a final outcome. Events are numbered as they arrive. Each links to the next event of
//! its document, and only a document's first unsettled event, its head, may start a batch. So at most one batch per
//! document is in flight or awaiting a retry. Events leave in arrival order, whatever order they finish in.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, HashMap, HashSet, VecDeque},
    time::Duration,
};

use opgate_event::Event;
use tokio::time::Instant;

use super::retry::{Attempts, CircuitBreaker, Verdict};
use crate::{Failure, Fault, Outcome, owner::EventCounts};

/// `M` is the boundary at the end of each message. `retire` returns it once all events before it have left.
pub(super) struct Window<M> {
    slots: VecDeque<Slot>,
    /// The number of `slots[0]`.
    first: u64,
    boundaries: VecDeque<(u64, M)>,
    /// The newest unsettled event of each document.
    newest: HashMap<u64, u64>,
    /// Heads that can be sent now.
    ready: BinaryHeap<Reverse<u64>>,
    /// Groups that failed in an outage, keyed by their first event. They are sent before anything else.
    interrupted: BTreeMap<u64, Group>,
    /// Groups that may hold a bad event, keyed by when their retry is due.
    retry_queue: BTreeMap<(Instant, u64), Group>,
    breaker: CircuitBreaker,
    bytes: usize,
    /// Telling a bad event from an outage needs other events to succeed, so read one more message even when full.
    needs_other_events: bool,
    /// One past the highest event sent.
    started: u64,
    /// One past the last event of the last message that has fully left the window.
    whole: u64,
    /// Set when stopping: no event with this number or a higher one is sent.
    end: Option<u64>,
}

struct Slot {
    state: State,
    time: i64,
    bytes: usize,
    document: u64,
    next: Option<u64>,
    is_head: bool,
}

#[expect(clippy::large_enum_variant, reason = "boxing would cost every event an allocation")]
enum State {
    Waiting(Event),
    InFlight,
    /// The event is kept only if it is a dead letter.
    Settled(Outcome, Option<Box<Event>>),
}

/// Events that are retried together, so that the request is the same.
struct Group {
    numbers: Vec<u64>,
    attempts: Attempts,
}

pub(super) struct WorkBatch {
    pub events: Vec<Event>,
    group: Group,
    id: u64,
}

pub(super) enum Retired<M> {
    /// Done, skipped, forwarded or rejected.
    Event(Outcome, Option<Box<Event>>),
    Boundary(M),
}

impl<M> Window<M> {
    pub fn new() -> Self {
        Self {
            slots: VecDeque::new(),
            first: 0,
            boundaries: VecDeque::new(),
            newest: HashMap::new(),
            ready: BinaryHeap::new(),
            interrupted: BTreeMap::new(),
            retry_queue: BTreeMap::new(),
            breaker: CircuitBreaker::default(),
            bytes: 0,
            needs_other_events: false,
            started: 0,
            whole: 0,
            end: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.boundaries.is_empty()
    }

    pub fn has_room(&self, capacity: usize) -> bool {
        self.bytes < capacity || (self.needs_other_events && self.bytes < 2 * capacity)
    }

    pub fn is_retrying(&self) -> bool {
        self.breaker.is_tripped() || !self.retry_queue.is_empty()
    }

    pub fn ready(&self) -> usize {
        self.ready.len()
    }

    /// The time of the oldest change in memory.
    pub fn oldest(&self) -> Option<i64> {
        self.slots.front().map(|slot| slot.time)
    }

    pub fn admit(&mut self, events: Vec<Event>, boundary: M) {
        for event in events {
            let (number, document, bytes) = (self.first + self.slots.len() as u64, event.document_hash(), event.size());
            let previous = self.newest.insert(document, number);
            match previous {
                Some(previous) => self.slot(previous).next = Some(number),
                None => self.ready.push(Reverse(number)),
            }
            let (time, is_head) = (event.time, previous.is_none());
            self.slots.push_back(Slot { state: State::Waiting(event), time, bytes, document, next: None, is_head });
            self.bytes += bytes;
        }
        self.boundaries.push_back((self.first + self.slots.len() as u64, boundary));
        self.needs_other_events = false;
    }

    /// From now on, sends only the events that complete messages already begun, so that a clean stop repeats nothing.
    pub fn close(&mut self) {
        let end = self.boundaries.iter().map(|(end, _)| *end).find(|end| *end >= self.started);
        self.end = Some(end.filter(|_| self.started > self.whole).unwrap_or(self.first));
    }

    /// When `take` may next return a batch. None if waiting alone will not produce one.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let opens = self.breaker.opens(now).filter(|_| self.end.is_none())?;
        if self.ready.is_empty() && self.interrupted.is_empty() {
            return self.retry_queue.first_key_value().map(|((due, _), _)| opens.max(*due));
        }
        Some(opens)
    }

    pub fn take(&mut self, max_events: usize, max_bytes: usize, now: Instant) -> Option<WorkBatch> {
        self.breaker.opens(now).filter(|opens| *opens <= now)?;
        let group = if self.end.is_some() {
            (!self.breaker.is_tripped()).then(|| self.fresh(max_events, max_bytes))?
        } else if let Some((_, group)) = self.interrupted.pop_first() {
            Some(group)
        } else if self.breaker.is_tripped() {
            // An event that has not failed yet is a better test of whether the sink works.
            self.fresh(max_events, max_bytes).or_else(|| self.due(now))
        } else {
            self.due(now).or_else(|| self.fresh(max_events, max_bytes))
        }?;
        let events = group.numbers.iter().map(|&number| self.start(number)).collect();
        Some(WorkBatch { events, group, id: self.breaker.send() })
    }

    fn due(&mut self, now: Instant) -> Option<Group> {
        self.retry_queue.first_entry().filter(|entry| entry.key().0 <= now).map(|entry| entry.remove())
    }

    /// The oldest heads, and the events that follow them in their documents, in order.
    fn fresh(&mut self, max_events: usize, max_bytes: usize) -> Option<Group> {
        let (mut numbers, mut bytes, mut followers) = (Vec::new(), 0, BinaryHeap::new());
        while numbers.len() < max_events {
            let from = if followers.peek() > self.ready.peek() { &mut followers } else { &mut self.ready };
            let Some(&Reverse(number)) = from.peek() else { break };
            let slot = &self.slots[(number - self.first) as usize];
            bytes += slot.bytes;
            if (bytes > max_bytes && !numbers.is_empty()) || self.end.is_some_and(|end| number >= end) {
                break;
            }
            from.pop();
            numbers.push(number);
            followers.extend(slot.next.map(Reverse));
        }
        (!numbers.is_empty()).then(|| Group { numbers, attempts: Attempts::default() })
    }

    fn start(&mut self, number: u64) -> Event {
        self.started = self.started.max(number + 1);
        match std::mem::replace(&mut self.slot(number).state, State::InFlight) {
            State::Waiting(event) => event,
            State::InFlight | State::Settled(..) => unreachable!("an event is in one batch at a time"),
        }
    }

    /// Records a batch's outcomes. Returns the counts, and the failure if any event is to be retried.
    pub fn finish(&mut self, work: WorkBatch, outcomes: Vec<Outcome>, now: Instant) -> (EventCounts, Option<Fault>) {
        let (mut counts, mut failed, alone) = (EventCounts::default(), Failed::default(), work.events.len() == 1);
        for ((&number, event), outcome) in work.group.numbers.iter().zip(work.events).zip(outcomes) {
            let slot = self.slot(number);
            let outcome = match outcome {
                // An earlier event of its document failed, so it must be sent again after that one.
                _ if !slot.is_head => Err(None),
                Outcome::Failed(Failure::Outage(fault) | Failure::Denied(fault)) => Err(Some((Kind::Outage, fault))),
                Outcome::Failed(Failure::Retry(fault)) => Err(Some((Kind::Retry, fault))),
                Outcome::Failed(Failure::SplitBatch(fault)) if !alone => Err(Some((Kind::SplitBatch, fault))),
                Outcome::Failed(Failure::SplitBatch(fault)) => Ok(Outcome::Failed(Failure::DeadLetter(fault))),
                Outcome::Done | Outcome::Skipped | Outcome::Forward(_) | Outcome::Failed(Failure::DeadLetter(_)) => {
                    Ok(outcome)
                }
            };
            match outcome {
                Ok(outcome) => self.settle(number, event, outcome, &mut counts),
                Err(failure) => {
                    failed.add(number, slot.document, failure);
                    slot.state = State::Waiting(event);
                    counts.retried += 1;
                }
            }
        }
        let Failed { groups: [outage, retry, refused], .. } = failed;
        // A skipped event never reached the sink, so it counts as a success only if no failure is outstanding.
        let answered = counts.done + counts.dead > 0 || refused.is_some();
        let all_clear = counts.retried == 0 && self.interrupted.is_empty() && self.retry_queue.is_empty();
        self.breaker.ended(work.id, answered || all_clear, outage.is_some());
        let (attempts, mut failure) = (work.group.attempts, None);
        if let Some((numbers, _)) = refused {
            self.hold_apart(&numbers, numbers.len() / 2, attempts, now);
        }
        if let Some((numbers, fault)) = retry {
            failure = self.judge(work.id, Group { numbers, attempts }, fault, &mut counts, now);
        }
        if let Some((numbers, fault)) = outage {
            self.breaker.outage(work.id, fault.wait(), now);
            self.interrupted.insert(numbers[0], Group { numbers, attempts });
            failure = Some(fault);
        }
        (counts, failure)
    }

    fn judge(
        &mut self,
        work: u64,
        mut group: Group,
        fault: Fault,
        counts: &mut EventCounts,
        now: Instant,
    ) -> Option<Fault> {
        let Group { numbers, attempts } = &mut group;
        let verdict = self.breaker.judge(work, attempts, numbers.len(), now);
        self.needs_other_events = !self.breaker.sink_works() && self.ready.is_empty();
        let asked = fault.wait().unwrap_or_default().min(Duration::from_secs(3600));
        match verdict {
            Verdict::Retry(pause) => self.hold_apart(numbers, 0, *attempts, now + pause.max(asked)),
            Verdict::Probe(pause) => self.hold_apart(numbers, 1, *attempts, now + pause.max(asked)),
            Verdict::Halve => self.hold_apart(numbers, numbers.len() / 2, *attempts, now + asked),
            Verdict::GiveUp => {
                let event = self.start(numbers[0]);
                counts.retried -= 1;
                self.settle(numbers[0], event, Outcome::Failed(Failure::DeadLetter(fault)), counts);
                return None;
            }
        }
        Some(fault)
    }

    /// Queues the events before `split` and the rest for retry, as two groups. An event whose document's head is not in
    /// its group is left out, and becomes ready when that head has settled.
    fn hold_apart(&mut self, numbers: &[u64], split: usize, attempts: Attempts, due: Instant) {
        for part in [&numbers[..split], &numbers[split..]] {
            let mut following = HashSet::new();
            let mut belongs = |number: &u64| {
                let slot = self.slot(*number);
                let belongs = slot.is_head || following.contains(number);
                following.extend(slot.next.filter(|_| belongs));
                belongs
            };
            let numbers: Vec<u64> = part.iter().copied().filter(&mut belongs).collect();
            if let Some(&first) = numbers.first() {
                self.retry_queue.insert((due, first), Group { numbers, attempts });
            }
        }
    }

    fn settle(&mut self, number: u64, event: Event, outcome: Outcome, counts: &mut EventCounts) {
        let (count, is_dead) = match &outcome {
            Outcome::Forward(forward) if !forward.rejected.is_empty() => (&mut counts.dead, true),
            Outcome::Forward(forward) if forward.to.is_empty() => (&mut counts.skipped, false),
            Outcome::Failed(Failure::DeadLetter(_)) => (&mut counts.dead, true),
            Outcome::Skipped => (&mut counts.skipped, false),
            _ => (&mut counts.done, false),
        };
        *count += 1;
        let slot = self.slot(number);
        slot.state = State::Settled(outcome, is_dead.then(|| Box::new(event)));
        let Some(next) = slot.next else {
            let document = slot.document;
            self.newest.remove(&document);
            return;
        };
        let follower = self.slot(next);
        follower.is_head = true;
        if matches!(follower.state, State::Waiting(_)) {
            self.ready.push(Reverse(next));
        }
    }

    /// The boundary of the oldest message, unless all its events are settled.
    pub fn unfinished(&self) -> Option<&M> {
        let (end, boundary) = self.boundaries.front()?;
        let mut own = self.slots.range(..(end - self.first) as usize);
        own.any(|slot| !matches!(slot.state, State::Settled(..))).then_some(boundary)
    }

    /// Removes the oldest boundary or event. None if the oldest event is not settled yet.
    pub fn retire(&mut self) -> Option<Retired<M>> {
        if let Some((_, boundary)) = self.boundaries.pop_front_if(|(end, _)| *end == self.first) {
            self.whole = self.first;
            return Some(Retired::Boundary(boundary));
        }
        let slot = self.slots.pop_front_if(|slot| matches!(slot.state, State::Settled(..)))?;
        let State::Settled(outcome, event) = slot.state else { return None };
        self.first += 1;
        self.bytes -= slot.bytes;
        Some(Retired::Event(outcome, event))
    }

    fn slot(&mut self, number: u64) -> &mut Slot {
        &mut self.slots[(number - self.first) as usize]
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Outage,
    Retry,
    SplitBatch,
}

/// A batch's failed events, grouped by the kind of failure of their document's head.
#[derive(Default)]
struct Failed {
    groups: [Option<(Vec<u64>, Fault)>; 3],
    kinds: HashMap<u64, Kind>,
}

impl Failed {
    fn add(&mut self, number: u64, document: u64, failure: Option<(Kind, Fault)>) {
        if let Some((kind, fault)) = failure {
            self.kinds.insert(document, kind);
            self.groups[kind as usize].get_or_insert((Vec::new(), fault));
        }
        let group = self.groups[self.kinds[&document] as usize].as_mut();
        group.expect("its head failed before it").0.push(number);
    }
}
