//! The runner's promises, with no server.

mod order_by;
mod simulation;

use std::{ops::Range, time::Duration};

use opgate_event::Event;
use simulation::{Scenario, document, event, for_host, host, run};
use tokio::time::Instant;

use super::window::{Sizes, Window};
use crate::{Failure, Fault, Outcome};

const SEEDS: Range<u64> = 0..12;
const QUICK: Duration = Duration::from_millis(5);

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Changes to forty documents, in random order.
fn mixed(seed: u64, count: usize) -> Vec<Event> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|number| event(number, random.usize(..40))).collect()
}

/// The whole request fails if `fails`.
fn answer(events: &[Event], fails: bool, failure: impl Fn(Fault) -> Failure) -> (Vec<Outcome>, Duration) {
    (vec![if fails { failure(Fault::new("no")).into() } else { Outcome::Done }; events.len()], QUICK)
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_any_kind_is_waited_out_with_few_requests_and_no_dead_letter() {
    let misrouted = |fault: Fault| Failure::Retry(fault.retry_for(seconds(3)));
    for (seed, failure) in SEEDS.zip([Failure::Outage, Failure::Retry, misrouted].into_iter().cycle()) {
        let (down, mut refused) = (Duration::from_millis(200)..seconds(300), 0);
        let scenario = Scenario { interval: QUICK, ..Scenario::new(seed, mixed(seed, 400)) };
        let run = run(scenario, |events, time| {
            refused += usize::from(down.contains(&time));
            answer(events, down.contains(&time), failure)
        });
        let run = run.await;
        assert!(run.dead.is_empty() && run.is_in_order(), "seed {seed}: {:?}", run.dead);
        assert!(refused < 300, "seed {seed}: {refused} requests");
    }
}

#[tokio::test(start_paused = true)]
async fn one_accepted_retry_or_an_event_that_is_never_sent_does_not_end_an_outage() {
    for seed in SEEDS.step_by(2) {
        let (scenario, mut was_up) = (Scenario::new(seed, (0..40).map(|number| event(number, number))), false);
        let run = run(scenario, |events, time| match document(&events[0]) {
            39 => answer(events, true, Failure::DeadLetter),
            _ if time > seconds(20) && !std::mem::replace(&mut was_up, true) => answer(events, false, Failure::Retry),
            _ => answer(events, time < seconds(300), Failure::Retry),
        });
        assert!(run.await.dead.into_keys().eq([39]), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_event_becomes_a_dead_letter_though_nothing_is_accepted_after_a_restart_or_an_outage() {
    for seed in SEEDS.step_by(2) {
        let scenario = Scenario::new(seed, (0..4).map(|number| event(number, number)));
        let run = run(Scenario { crashes: Some(seconds(60)), ..scenario }, |events, time| {
            let is_down = (seconds(20)..seconds(30)).contains(&time);
            let failure = |fault: Fault| {
                if is_down { Failure::Outage(fault) } else { Failure::Retry(fault.retry_for(seconds(200))) }
            };
            answer(events, document(&events[0]) == 0, failure)
        });
        assert!(run.await.dead.into_keys().eq([0]), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_culprit_of_a_failing_request_becomes_a_dead_letter() {
    for (seed, failure) in SEEDS.zip([Failure::SplitBatch, Failure::Retry, Failure::Retry].into_iter().cycle()) {
        let is_culprit = |event: &Event| event.id.0 == u128::from(seed);
        let scenario = Scenario::new(seed, mixed(seed, 300));
        let run = run(scenario, |events, _| answer(events, events.iter().any(is_culprit), failure)).await;
        assert_eq!(Vec::from_iter(run.dead.keys().copied()), [seed as usize], "seed {seed}");
        assert!(run.is_in_order(), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn outcomes_that_differ_within_a_batch_lose_nothing_and_end_on_the_newest() {
    for seed in SEEDS {
        let outcome = |event: &Event| match fastrand::u8(..20) {
            _ if event.id.0 % 37 == 5 => Failure::DeadLetter(Fault::new("bad")).into(),
            0 => Failure::Outage(Fault::new("flaky")).into(),
            1 => Failure::Retry(Fault::new("flaky")).into(),
            _ => Outcome::Done,
        };
        let run = run(Scenario::new(seed, mixed(seed, 300)), |events, _| (events.iter().map(outcome).collect(), QUICK));
        assert!(run.await.dead.into_keys().eq((0..300).filter(|number| number % 37 == 5)), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_document_that_fills_the_window_holds_up_no_other_and_each_change_is_a_dead_letter() {
    for seed in SEEDS {
        let events = (0..700).map(|number| event(number, if number < 150 { 0 } else { number }));
        let is_bad = |event: &Event| document(event) == 0;
        let run =
            run(Scenario::new(seed, events), |events, _| answer(events, events.iter().any(is_bad), Failure::Retry));
        let run = run.await;
        assert!(run.last_of(|_| true).0 < seconds(10), "seed {seed}: {:?}", run.last_of(|_| true));
        assert!(run.dead.len() == 150 && run.dead.values().is_sorted(), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn good_documents_get_past_a_run_of_bad_ones() {
    for seed in SEEDS {
        let events = (0..800).map(|number| event(number, number));
        let scenario = Scenario { until: Some(seconds(30)), ..Scenario::new(seed, events) };
        let is_bad = |event: &Event| document(event) < 500;
        let run = run(scenario, |events, _| answer(events, events.iter().any(is_bad), Failure::Retry)).await;
        assert_eq!(run.accepted.len(), 300, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn good_documents_get_out_of_the_last_of_many_failing_batches() {
    let mut scenario =
        Scenario { until: Some(seconds(30)), ..Scenario::new(1, (0..510).map(|number| event(number, number))) };
    scenario.sizes = Sizes { capacity: usize::MAX / 4, max_events: 30, concurrency: 64, ..scenario.sizes };
    let is_bad = |event: &Event| document(event) < 500;
    let run = run(scenario, |events, _| answer(events, events.iter().any(is_bad), Failure::Retry)).await;
    assert_eq!(run.accepted.len(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_document_that_is_busy_or_hangs_holds_up_no_other() {
    for seed in SEEDS {
        let events = (0..900).map(|number| event(number, if number % 3 == 0 { 0 } else { number }));
        let mut scenario = Scenario { interval: QUICK * 4, ..Scenario::new(seed, events) };
        scenario.sizes = Sizes { max_events: 1, concurrency: scenario.sizes.concurrency + 1, ..scenario.sizes };
        let slow = if seed.is_multiple_of(2) { seconds(1) } else { seconds(30) };
        let run =
            run(scenario, |events, _| (vec![Outcome::Done], if document(&events[0]) == 0 { slow } else { QUICK }));
        let run = run.await;
        assert!(run.last_of(|event| document(event) != 0).0 < seconds(19) && run.is_in_order(), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_event_is_tried_for_as_long_as_its_fault_says_with_growing_pauses() {
    for limit in [15, 3600].map(seconds) {
        let scenario =
            Scenario { interval: seconds(1), ..Scenario::new(0, (0..3).map(|number| event(number, number))) };
        let failure = |fault: Fault| Failure::Retry(fault.retry_for(limit));
        let run = run(scenario, |events, _| answer(events, document(&events[0]) == 0, failure)).await;
        assert!((limit..limit + seconds(5)).contains(&run.dead[&0]), "{:?}", run.dead);
        assert!(run.requests < 45, "{} requests", run.requests);
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_that_is_down_or_slow_holds_up_no_other() {
    for seed in SEEDS {
        let events = (0..3000).map(|number| for_host(number % 2, event(number, number / 2 % 1400)));
        let scenario = Scenario { interval: QUICK * 4, ..Scenario::new(seed, events) };
        let run = run(scenario, |events, time| match (host(&events[0]) == 1 && time < seconds(200), seed % 3) {
            (true, 0) => (answer(events, false, Failure::Retry).0, seconds(10)),
            (fails, kind) => answer(events, fails, if kind == 1 { Failure::Outage } else { Failure::Retry }),
        });
        let run = run.await;
        assert!(run.last_of(|event| host(event) == 0).0 < seconds(62), "seed {seed}");
        assert!(run.dead.is_empty() && run.is_in_order() && run.most_parked > 0, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn crashes_lose_no_parked_event_and_let_none_be_overtaken() {
    for seed in 0..30 {
        let split = |(number, event)| if seed % 3 == 0 { event } else { for_host(number % 3, event) };
        let events = mixed(seed, 900).into_iter().enumerate().map(split);
        let scenario = Scenario { interval: QUICK * 20, crashes: Some(seconds(8)), ..Scenario::new(seed, events) };
        let run = run(scenario, |events, time| {
            let phase = time.as_secs() as usize / 20;
            let is_bad = |event: &Event| time < seconds(120) && document(event) % 10 == phase;
            let is_down = host(&events[0]) == 1 && phase % 3 == 1;
            let failure = |fault: Fault| {
                if is_down { Failure::Outage(fault) } else { Failure::Retry(fault.retry_for(seconds(999))) }
            };
            let takes = if fastrand::u8(..100) == 0 { seconds(4) } else { QUICK };
            (answer(events, is_down || events.iter().any(is_bad), failure).0, takes)
        });
        let run = run.await;
        assert_eq!((run.dead.len(), run.none_overtook(), run.most_parked > 0), (0, true, true), "seed {seed}");
    }
}

fn window<M>() -> Window<M> {
    Window::new(Sizes { capacity: usize::MAX / 4, max_events: 1, max_bytes: usize::MAX, concurrency: 8 }, true)
}

#[test]
fn a_closed_window_finishes_the_message_it_began_and_starts_no_other() {
    let (mut window, now) = (window(), Instant::now());
    window.admit(vec![event(0, 0), event(1, 1)], (), now);
    window.admit(vec![event(2, 2)], (), now);
    window.take(now).unwrap();
    window.close();
    window.sizes.max_events = 10;
    assert_eq!(window.take(now).unwrap().events, [event(1, 1)]);
    assert!(window.take(now).is_none());
}

#[test]
fn a_message_is_unfinished_until_its_last_event_settles() {
    let (mut window, now) = (window(), Instant::now());
    window.admit(vec![event(0, 0), event(1, 1)], "first", now);
    window.admit(vec![event(2, 2)], "second", now);
    for _ in 0..2 {
        assert_eq!(window.unfinished(), Some(&"first"));
        let work = window.take(now).unwrap();
        window.finish(work, vec![Outcome::Done], now);
    }
    assert_eq!(window.unfinished(), None);
    while window.retire().is_some() {}
    assert_eq!(window.unfinished(), Some(&"second"));
}
