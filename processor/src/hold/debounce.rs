//! `debounce`: what an event does to the one that waits for its document. No I/O.

use opgate_bus::HoldOutput;
use opgate_config::Debounce;
use opgate_event::{Event, Op, Purpose, Transition, apply_changes, merge_changes};

use super::held::Held;

/// A larger event is not held, so that a record always fits in a document.
const MAX_HELD_BYTES: usize = 4 << 20;

/// True if the event that waited had to be released first. `now` is when the event arrived.
pub fn take(options: &Debounce, held: &mut Option<Held>, event: &Event, now: i64, output: &mut HoldOutput) -> bool {
    // A replay is late anyway, and must not be merged into newer changes.
    if event.replayed {
        output.events.push(event.clone());
        return false;
    }
    // A scan's events must reach the sinks before its end does.
    let is_of_job = event.purpose() != Purpose::Deliver || event.is_from_job();
    if !is_of_job && held.as_ref().is_some_and(|held| held.includes(event)) {
        // A repeat that is too large to hold may never have been merged, so it is sent. The held event is newer, and still waits.
        output.events.extend((event.size() > MAX_HELD_BYTES).then(|| event.clone()));
        return false;
    }
    let hold = |event: Event, since: i64| {
        let latest = options.max_wait.map_or(i64::MAX, |max_wait| since + max_wait.as_millis() as i64);
        let due = latest.min(now + options.period.as_millis() as i64);
        (!is_of_job && event.size() <= MAX_HELD_BYTES)
            .then(|| Held { since: Some(since), ..Held::new(event, Some(due)) })
    };
    let earlier = held.take();
    *held = earlier.as_ref().and_then(|earlier| hold(merge(&earlier.event, event)?, earlier.since.unwrap_or(now)));
    if held.is_some() {
        return false;
    }
    let has_released = earlier.is_some();
    output.events.extend(earlier.map(|earlier| earlier.event));
    *held = hold(event.clone(), now);
    output.events.extend(held.is_none().then(|| event.clone()));
    has_released
}

/// Sends an event of a released batch again. If a crash left its document's record as it was, that is now in the batch.
pub fn recover(held: &mut Option<Held>, event: &Event, output: &mut HoldOutput) {
    let released = Held::new(event.clone(), None);
    held.take_if(|held| !event.replayed && released.includes(&held.event));
    output.events.push(released.event);
}

/// One event that says what both do. None if there is no such event.
fn merge(first: &Event, last: &Event) -> Option<Event> {
    if (first.excluded, &first.recipients, &first.key) != (last.excluded, &last.recipients, &last.key) {
        return None;
    }
    let transition = match (first.transition, last.transition) {
        (Some(Transition::Enter), Some(Transition::Stay)) => first.transition,
        (Some(Transition::Stay), Some(Transition::Leave)) => last.transition,
        (first, last) if first == last => last,
        _ => return None,
    };
    let op = match (first.op, last.op) {
        (Op::Insert, Op::Update | Op::Replace) => Op::Insert,
        (Op::Update, Op::Update) => Op::Update,
        (Op::Update | Op::Replace, Op::Update | Op::Replace) => Op::Replace,
        (Op::Read, Op::Read) => Op::Read,
        (Op::Insert | Op::Update | Op::Replace | Op::Read, Op::Delete) => Op::Delete,
        _ => return None,
    };
    // An update has no document if the source looks none up, or if it was gone by then.
    let updated = || first.document.as_ref().zip(last.changes.as_ref()).map(|(old, new)| apply_changes(old, new));
    let document = last.document.clone().or_else(updated);
    if document.is_none() && matches!(op, Op::Insert | Op::Replace) {
        return None;
    }
    let changes = first.changes.as_ref().zip(last.changes.as_ref()).map(|(first, last)| merge_changes(first, last));
    // A document that came and went had no earlier state. Its delete keeps its own, which says what was deleted.
    let has_earlier_state = matches!(first.op, Op::Update | Op::Replace);
    let before = if op == Op::Delete && !has_earlier_state { &last.before } else { &first.before };
    Some(Event { op, transition, document, changes, before: before.clone(), ..last.clone() })
}
