//! `order_by` keeps each value's events in order, and each document's, whatever fails.

use std::time::Duration;

use opgate_config::OrderBy;
use opgate_event::{Event, Template};
use tokio::time::Instant;

use super::simulation::{document, event};
use crate::{
    Failure, Fault, Outcome,
    runner::window::{Sizes, Window, WorkBatch},
};

const EVENTS: usize = 200;

fn ordered(max_events: usize) -> Window<()> {
    let mut window =
        Window::new(Sizes { capacity: usize::MAX / 4, max_events, max_bytes: usize::MAX, concurrency: 8 }, true);
    window.order_by(Some(&OrderBy(Template::parse("{document.v}").unwrap())));
    window
}

fn change(number: usize, document: usize, value: Option<&str>) -> Event {
    let fields = value.map(|value| bson::rawdoc! {"v": value}.into());
    Event { document: fields, ..event(number, document) }
}

#[test]
fn other_values_go_on_while_one_waits_and_a_delete_follows_its_documents_value() {
    let (mut window, now) = (ordered(1), Instant::now());
    let changes = [(0, Some("a")), (1, Some("a")), (0, None), (2, Some("b")), (1, Some("c")), (3, Some("c"))];
    window.admit(changes.iter().enumerate().map(|(at, (id, value))| change(at, *id, *value)).collect(), (), now);
    for expected in [&[0, 3][..], &[1], &[2, 4], &[5]] {
        let batches = Vec::from_iter(std::iter::from_fn(|| window.take(now)));
        assert_eq!(Vec::from_iter(batches.iter().map(|batch| batch.events[0].id.0)), expected);
        batches.into_iter().for_each(|batch| _ = window.finish(batch, vec![Outcome::Done], now));
    }
}

#[test]
fn no_event_is_sent_before_an_earlier_one_of_its_value_or_its_document_is_over() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let values = [None, Some("a"), Some("b"), Some("c"), Some("d"), Some("e")];
        let events = Vec::from_iter((0..EVENTS).map(|at| change(at, random.usize(..25), values[random.usize(..6)])));
        let must_follow =
            |a: &Event, b: &Event| document(a) == document(b) || (a.document.is_some() && a.document == b.document);
        let (mut window, mut now) = (ordered(random.usize(1..12)), Instant::now());
        let (mut flying, mut read, mut retired) = (Vec::<WorkBatch>::new(), 0, 0);
        let (mut is_over, mut has_failed) = ([false; EVENTS], [false; EVENTS]);
        for _ in 0..100_000 {
            let end = EVENTS.min(read + random.usize(..10));
            window.admit(events[read..end].to_vec(), (), now);
            read = end;
            while let Some(work) = window.take(now) {
                for (at, sent) in work.events.iter().enumerate() {
                    for earlier in events[..sent.id.0 as usize].iter().filter(|earlier| must_follow(earlier, sent)) {
                        let goes_first = work.events[..at].contains(earlier);
                        assert!(
                            is_over[earlier.id.0 as usize] || goes_first,
                            "seed {seed}: {} overtook {}",
                            sent.id,
                            earlier.id
                        );
                    }
                }
                flying.push(work);
            }
            if !flying.is_empty() {
                let work = flying.swap_remove(random.usize(..flying.len()));
                let numbers = Vec::from_iter(work.events.iter().map(|event| event.id.0 as usize));
                // Each fails for at most one retry, so the runner never gives up.
                let outcome = match random.u8(..8) {
                    0 => Failure::Outage(Fault::new("down")).into(),
                    1 if !numbers.iter().any(|at| has_failed[*at]) => Failure::Retry(Fault::new("busy")).into(),
                    2 => Failure::SplitBatch(Fault::new("bad")).into(),
                    _ => Outcome::Done,
                };
                let is_refused = matches!(outcome, Outcome::Failed(Failure::SplitBatch(_))) && numbers.len() == 1;
                let marks = if outcome == Outcome::Done || is_refused { &mut is_over } else { &mut has_failed };
                numbers.iter().for_each(|at| marks[*at] = true);
                window.finish(work, vec![outcome; numbers.len()], now);
            }
            let left = std::iter::from_fn(|| window.retire());
            retired += left.filter(|left| matches!(left, crate::runner::window::Retired::Event(..))).count();
            now += Duration::from_millis(200);
            if retired == EVENTS {
                break;
            }
        }
        assert_eq!(retired, EVENTS, "seed {seed}: it stalled");
    }
}

/// A `kafka` sink has no lanes. It takes one batch at a time, and counts on the queue's order.
#[test]
fn a_skip_in_an_outage_keeps_the_queues_order() {
    let sizes = Sizes { capacity: usize::MAX / 4, max_events: 3, max_bytes: usize::MAX, concurrency: 1 };
    for documents in [[0, 0, 1, 0, 2], [0, 1, 2, 0, 3]] {
        let (mut window, mut now, mut sent) = (Window::new(sizes, false), Instant::now(), Vec::new());
        window.admit(documents.iter().enumerate().map(|(at, id)| event(at, *id)).collect(), (), now);
        let batch = window.take(now).unwrap();
        let first = batch.events[0].id;
        let mut handled = window.finish(batch, vec![Failure::Outage(Fault::new("down")).into(); 3], now);
        assert!(window.skip(first, &mut handled, now));
        now += Duration::from_secs(600);
        while let Some(batch) = window.take(now) {
            sent.extend(batch.events.iter().map(|event| event.id.0));
            let outcomes = vec![Outcome::Done; batch.events.len()];
            window.finish(batch, outcomes, now);
        }
        assert_eq!(sent, [1, 2, 3, 4]);
    }
}
