//! The window against a simulated sink, on a simulated clock.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use opgate_event::{DocBuilder, Event, EventId, Namespace, Op};
use tokio::time::Instant;

use super::window::{Retired, Window, WorkBatch};
use crate::{Failure, Fault, Outcome};

const STEP: Duration = Duration::from_millis(50);

/// An event's id is its index in the queue, and its collection name stands for its document.
fn event(number: usize, document: usize) -> Event {
    let namespace = Arc::new(Namespace { collection: document.to_string(), ..Namespace::default() });
    Event { key: Some(DocBuilder::new().finish().into()), ..Event::new(EventId(number as u128), Op::Update, namespace) }
}

#[derive(Default)]
struct Run {
    /// In the order that the sink took them.
    accepted: Vec<Event>,
    dead: BTreeSet<u128>,
    requests: usize,
}

/// Runs `count` events to the end, and checks what must hold whatever the sink does.
fn run(seed: u64, count: usize, mut sink: impl FnMut(&[Event], Duration) -> Vec<Outcome>) -> Run {
    let mut random = fastrand::Rng::with_seed(seed);
    let (documents, max_events, concurrency) = (random.usize(20..60), random.usize(1..20), random.usize(1..8));
    let (start, mut window, mut run) = (Instant::now(), Window::new(), Run::default());
    let (mut now, mut admitted, mut left, mut flying) = (start, 0, 0, Vec::<WorkBatch>::new());
    while left < count || !window.is_empty() {
        now += STEP;
        assert!(now - start < Duration::from_secs(7200), "seed {seed}: stuck at event {left}");
        if admitted < count {
            let end = count.min(admitted + random.usize(1..30));
            window.admit((admitted..end).map(|number| event(number, random.usize(..documents))).collect(), end);
            admitted = end;
        }
        while flying.len() < concurrency
            && let Some(work) = window.take(max_events, usize::MAX, now)
        {
            let mut others = flying.iter().flat_map(|other| &other.events);
            let shared = others.any(|other| work.events.iter().any(|event| event.namespace == other.namespace));
            assert!(!shared, "seed {seed}: a document is in two batches");
            flying.push(work);
        }
        if !flying.is_empty() {
            let work = flying.swap_remove(random.usize(..flying.len()));
            let outcomes = sink(&work.events, now - start);
            let done = work.events.iter().zip(&outcomes).filter(|(_, outcome)| **outcome == Outcome::Done);
            run.accepted.extend(done.map(|(event, _)| event.clone()));
            run.requests += 1;
            window.finish(work, outcomes, now);
        }
        while let Some(retired) = window.retire() {
            match retired {
                Retired::Boundary(end) => assert_eq!(end, left, "seed {seed}: the cursor passed an unsettled event"),
                Retired::Event(_, dead) => {
                    run.dead.extend(dead.map(|event| event.id.0));
                    left += 1;
                }
            }
        }
    }
    let mut ended: BTreeSet<_> = run.accepted.iter().map(|event| event.id.0).collect();
    ended.extend(&run.dead);
    assert_eq!(ended.len(), count, "seed {seed}: an event was lost");
    let (mut last, mut newest) = (BTreeMap::new(), BTreeMap::new());
    for event in run.accepted.iter().filter(|event| !run.dead.contains(&event.id.0)) {
        last.insert(&event.namespace.collection, event.id);
        newest.entry(&event.namespace.collection).and_modify(|id| *id = event.id.max(*id)).or_insert(event.id);
    }
    assert_eq!(last, newest, "seed {seed}: a document did not end on its newest state");
    run
}

fn all(events: &[Event], outcome: Outcome) -> Vec<Outcome> {
    vec![outcome; events.len()]
}

fn is_in_order(run: &Run) -> bool {
    let mut last = BTreeMap::new();
    run.accepted.iter().all(|event| last.insert(&event.namespace.collection, event.id) < Some(event.id))
}

const SEEDS: Range<u64> = 0..60;

#[test]
fn an_outage_of_any_kind_is_waited_out_with_few_requests_and_no_dead_letter() {
    for (seed, failure) in SEEDS.zip([Failure::Outage, Failure::Retry].into_iter().cycle()) {
        let down = Duration::from_millis(200)..Duration::from_secs(300);
        let run = run(seed, 200, |events, time| {
            all(events, if down.contains(&time) { failure(Fault::new("down")).into() } else { Outcome::Done })
        });
        assert!(run.dead.is_empty() && is_in_order(&run), "seed {seed}");
        assert!(run.requests < 500, "seed {seed}: {} requests", run.requests);
    }
}

#[test]
fn only_the_culprit_of_a_failing_request_becomes_a_dead_letter() {
    for (seed, failure) in SEEDS.zip([Failure::SplitBatch, Failure::Retry].into_iter().cycle()) {
        let culprit = u128::from(seed);
        let run = run(seed, 200, |events, _| match events.iter().any(|event| event.id.0 == culprit) {
            true => all(events, failure(Fault::new("bad")).into()),
            false => all(events, Outcome::Done),
        });
        assert_eq!(run.dead, [culprit].into(), "seed {seed}");
        assert!(is_in_order(&run), "seed {seed}");
    }
}

#[test]
fn outcomes_that_differ_within_a_batch_lose_nothing_and_end_on_the_newest() {
    for seed in SEEDS {
        let (mut random, fault) = (fastrand::Rng::with_seed(seed), Fault::new("flaky"));
        let mut outcome = |event: &Event| match random.u8(..20) {
            _ if event.id.0 % 37 == 5 => Outcome::Failed(Failure::DeadLetter(fault.clone())),
            0 => Outcome::Failed(Failure::Outage(fault.clone())),
            1 => Outcome::Failed(Failure::Retry(fault.clone())),
            _ => Outcome::Done,
        };
        let run = run(seed, 300, |events, _| events.iter().map(&mut outcome).collect());
        assert_eq!(run.dead, (0..300).filter(|number| number % 37 == 5).collect(), "seed {seed}");
    }
}

#[test]
fn a_closed_window_finishes_the_message_it_began_and_starts_no_other() {
    let (mut window, now) = (Window::new(), Instant::now());
    window.admit(vec![event(0, 0), event(1, 1)], ());
    window.admit(vec![event(2, 2)], ());
    window.take(1, usize::MAX, now).unwrap();
    window.close();
    assert_eq!(window.take(10, usize::MAX, now).unwrap().events, [event(1, 1)]);
    assert!(window.take(10, usize::MAX, now).is_none());
}

#[test]
fn a_message_is_unfinished_until_its_last_event_settles() {
    let (mut window, now) = (Window::new(), Instant::now());
    window.admit(vec![event(0, 0), event(1, 1)], "first");
    window.admit(vec![event(2, 2)], "second");
    for _ in 0..2 {
        assert_eq!(window.unfinished(), Some(&"first"));
        let work = window.take(1, usize::MAX, now).unwrap();
        window.finish(work, vec![Outcome::Done], now);
    }
    assert_eq!(window.unfinished(), None);
    while window.retire().is_some() {}
    assert_eq!(window.unfinished(), Some(&"second"));
}
