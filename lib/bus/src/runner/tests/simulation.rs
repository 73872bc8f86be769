//! The runner's loop around a simulated queue, store and sink, on a paused clock. It checks what must hold whatever
//! the sink does.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use opgate_event::{DocBuilder, Event, EventId, Namespace, Op, Requests};
use opgate_proto::bus::Backlog;
use tokio::time::Instant;

use crate::{
    Fault, Outcome,
    runner::{
        parking::Parking,
        window::{Retired, Sizes, Window, WorkBatch},
    },
    store::ParkedStore,
};

/// An event's id is its index in the queue, and its collection name stands for its document.
pub fn event(number: usize, document: usize) -> Event {
    let namespace = Arc::new(Namespace { collection: document.to_string(), ..Namespace::default() });
    Event { key: Some(DocBuilder::new().finish().into()), ..Event::new(EventId(number as u128), Op::Update, namespace) }
}

pub fn for_host(host: usize, event: Event) -> Event {
    Event { requests: Some(Arc::new(Requests { host: host.to_string(), ..Requests::default() })), ..event }
}

pub fn document(event: &Event) -> usize {
    event.namespace.collection.parse().unwrap()
}

pub fn host(event: &Event) -> usize {
    event.requests.as_ref().map_or(0, |requests| requests.host.parse().unwrap())
}

pub struct Scenario {
    pub seed: u64,
    pub events: Vec<Event>,
    /// The time between two events' arrivals in the queue.
    pub interval: Duration,
    pub sizes: Sizes,
    /// The average time between crashes.
    pub crashes: Option<Duration>,
    /// Stop then, though events are left.
    pub until: Option<Duration>,
}

impl Scenario {
    /// With random sizes, and a window of about a hundred events.
    pub fn new(seed: u64, events: impl IntoIterator<Item = Event>) -> Self {
        fastrand::seed(seed);
        let max_events = if seed.is_multiple_of(2) { 1 } else { fastrand::usize(2..40) };
        let (capacity, concurrency) = (100 * event(0, 0).size(), fastrand::usize(1..9));
        let sizes = Sizes { capacity, max_events, max_bytes: usize::MAX, concurrency };
        Self { seed, events: events.into_iter().collect(), interval: Duration::ZERO, sizes, crashes: None, until: None }
    }
}

#[derive(Default)]
pub struct Run {
    /// With their times, in the order that the sink took them.
    pub accepted: Vec<(Duration, Event)>,
    pub dead: BTreeMap<usize, Duration>,
    pub requests: usize,
    pub most_parked: u64,
}

#[derive(Clone, Default)]
struct Store(Arc<Mutex<HashMap<u64, Vec<Event>>>>);

impl ParkedStore for Store {
    async fn write(&self, number: u64, events: Vec<Event>) -> Result<Vec<u64>, Fault> {
        self.0.lock().unwrap().insert(number, events);
        Ok(vec![number])
    }

    async fn read(&self, number: u64) -> Result<Option<(Vec<Event>, Vec<u64>)>, Fault> {
        Ok(Some((self.0.lock().unwrap()[&number].clone(), vec![number])))
    }
}

#[derive(Clone, Default)]
struct Position {
    cursor: usize,
    parked: HashMap<u64, Backlog>,
}

/// The sink gives a batch's outcomes, and how long they take.
pub async fn run(scenario: Scenario, mut sink: impl FnMut(&[Event], Duration) -> (Vec<Outcome>, Duration)) -> Run {
    let Scenario { seed, events, interval, sizes, crashes, until } = scenario;
    let (start, store, mut run) = (Instant::now(), Store::default(), Run::default());
    // A crash goes back to any of the positions since the last one that was surely saved.
    let mut positions = vec![Position::default()];
    'sessions: loop {
        let mut position = positions.swap_remove(fastrand::usize(..positions.len()));
        positions = vec![position.clone()];
        let mut window = Window::new(sizes, true);
        let mut parking = Parking::open(store.clone(), u64::MAX, &position.parked, &mut window, Instant::now());
        let (mut read, mut flying) = (position.cursor, Vec::<(Instant, WorkBatch, Vec<Outcome>)>::new());
        let (crash, mut idle_rounds) = (crashes.map(|mean| Instant::now() + mean.mul_f64(2.0 * fastrand::f64())), 0);
        loop {
            let now = Instant::now();
            for (_, work, outcomes) in flying.extract_if(.., |(end, ..)| *end <= now) {
                window.finish(work, outcomes, now);
            }
            let arrived = (now - start).as_nanos().checked_div(interval.as_nanos());
            let arrived = arrived.map_or(events.len(), |last| events.len().min(last as usize + 1));
            while read < arrived && window.has_room() {
                let end = arrived.min(read + fastrand::usize(1..30));
                parking.admit(&mut window, events[read..end].to_vec(), end, now);
                read = end;
            }
            parking.load(&mut window, now).await.unwrap();
            while let Some(work) = window.take(now) {
                let key = |event: &Event| (document(event), host(event));
                let others: HashSet<_> = flying.iter().flat_map(|(_, other, _)| &other.events).map(key).collect();
                assert!(!work.events.iter().any(|event| others.contains(&key(event))), "seed {seed}: two batches");
                assert!(work.events.iter().all(|event| host(event) == host(&work.events[0])), "seed {seed}");
                let (outcomes, takes) = sink(&work.events, now - start);
                let done = work.events.iter().zip(&outcomes).filter(|(_, outcome)| **outcome == Outcome::Done);
                run.accepted.extend(done.map(|(event, _)| (now - start, event.clone())));
                run.requests += 1;
                flying.push((now + takes, work, outcomes));
            }
            loop {
                parking.write(&mut window, now).await.unwrap();
                if let Some(changes) = parking.take_changes() {
                    position.parked.extend(changes.backlogs);
                    position.parked.retain(|_, backlog| backlog.messages > 0);
                    positions.push(position.clone());
                }
                while let Some(retired) = window.retire() {
                    match retired {
                        Retired::Event(_, dead) => run.dead.extend(dead.map(|dead| (dead.id.0 as usize, now - start))),
                        Retired::Boundary(end) => {
                            position.cursor = end;
                            positions.push(position.clone());
                        }
                    }
                }
                if !parking.record(&mut window, now) {
                    break;
                }
            }
            positions.drain(..positions.len().saturating_sub(4));
            run.most_parked = run.most_parked.max(parking.totals().events);
            if (position.cursor == events.len() && position.parked.is_empty())
                || until.is_some_and(|end| now - start >= end)
            {
                break 'sessions;
            }
            let arrival = (read < events.len() && window.has_room()).then(|| start + interval * read as u32);
            let ends = flying.iter().map(|(end, ..)| *end).chain(arrival);
            let next = ends.chain(window.next_due(now)).chain(parking.next_due(&window, now)).min();
            let next = next.unwrap_or_else(|| panic!("seed {seed}: nothing is due, at event {}", position.cursor));
            idle_rounds = if next <= now { idle_rounds + 1 } else { 0 };
            assert!(idle_rounds < 1000, "seed {seed}: the loop spins");
            assert!(next - start < Duration::from_secs(20_000), "seed {seed}: stuck at event {}", position.cursor);
            tokio::time::advance(next.saturating_duration_since(now)).await;
            if crash.is_some_and(|crash| next > crash) {
                continue 'sessions;
            }
        }
    }
    if until.is_none() {
        run.check_nothing_is_lost(seed, &events);
    }
    run
}

impl Run {
    fn check_nothing_is_lost(&self, seed: u64, events: &[Event]) {
        let accepted = || self.accepted.iter().map(|(_, event)| event);
        let ended: HashSet<_> = accepted().map(|event| event.id.0 as usize).chain(self.dead.keys().copied()).collect();
        assert_eq!(ended.len(), events.len(), "seed {seed}: an event was lost");
        let is_alive = |event: &&Event| !self.dead.contains_key(&(event.id.0 as usize));
        let last = |event: &Event| ((document(event), host(event)), event.id);
        let newest: BTreeMap<_, _> = events.iter().filter(is_alive).map(last).collect();
        assert_eq!(
            accepted().filter(is_alive).map(last).collect::<BTreeMap<_, _>>(),
            newest,
            "seed {seed}: a stale end"
        );
    }

    /// Whether each document's events came once, and in order.
    pub fn is_in_order(&self) -> bool {
        let mut last = BTreeMap::new();
        self.accepted.iter().all(|(_, event)| last.insert((document(event), host(event)), event.id) < Some(event.id))
    }

    /// Whether no event first came after a later one of its document.
    pub fn none_overtook(&self) -> bool {
        let (mut seen, mut last) = (HashSet::new(), BTreeMap::new());
        let mut firsts = self.accepted.iter().filter(|(_, event)| seen.insert(event.id));
        firsts.all(|(_, event)| last.insert((document(event), host(event)), event.id) < Some(event.id))
    }

    /// When the last of these events was accepted, and how many there were.
    pub fn last_of(&self, is_meant: impl Fn(&Event) -> bool) -> (Duration, usize) {
        let times = self.accepted.iter().filter(|(_, event)| is_meant(event)).map(|(time, _)| *time);
        times.fold((Duration::ZERO, 0), |(last, count), time| (last.max(time), count + 1))
    }
}
