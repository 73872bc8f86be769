//! What a batch's outcomes do to the window: events settle, or wait for a retry.

use std::collections::{HashMap, HashSet};

use opgate_event::Event;
use tokio::time::Instant;

use super::{Amount, Progress, Retrying, State, Window, WorkBatch};
use crate::{
    Failure, Fault, Outcome,
    owner::Handled,
    runner::{
        destination::Group,
        retry::{Answer, Attempts, FIRST_PROBE, Sent, Verdict},
    },
};

impl<M> Window<M> {
    /// Records a batch's outcomes.
    pub fn finish(&mut self, work: WorkBatch, mut outcomes: Vec<Outcome>, now: Instant) -> Handled {
        let WorkBatch { mut events, group: Group { numbers, attempts }, destination, sent } = work;
        let (mut handled, mut failed, alone) = (Handled::default(), Failed::default(), events.len() == 1);
        for (event, outcome) in events.iter_mut().zip(&mut outcomes) {
            if let Outcome::FailedAfterMatch { excluded, failure } = outcome {
                (event.deferred, event.excluded) = (false, *excluded);
                *outcome = failure.clone().into();
            }
        }
        let was_refused = outcomes.iter().any(|outcome| matches!(outcome, Outcome::Failed(Failure::SplitBatch(_))));
        for ((number, event), outcome) in numbers.into_iter().zip(events).zip(outcomes) {
            self.bytes_in_flight -= self.slot(number).bytes;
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
                Outcome::FailedAfterMatch { .. } => unreachable!("it was taken apart above"),
            };
            match outcome {
                Ok(outcome) => {
                    handled.failures.extend(outcome.fault().cloned());
                    self.settle(number, event, outcome, &mut handled);
                }
                Err(failure) => {
                    failed.add(number, slot.keys.document, failure);
                    (slot.state, slot.event) = (State::Waiting, Some(event));
                    handled.counts.retried += 1;
                }
            }
        }
        let Failed { groups: [outage, retry, refused], .. } = failed;
        let to = self.destinations.entry(destination).or_default();
        let answer = match handled.counts {
            counts if counts.done > 0 || was_refused => Answer::Given,
            counts if counts.retried == 0 => Answer::NotNeeded,
            _ => Answer::None,
        };
        let failing = to.retry_queue.len() + to.parked_failing + usize::from(handled.counts.retried > 0);
        to.breaker.ended(sent, &attempts, answer, failing, outage.is_some());
        if let Some((numbers, _)) = refused {
            self.halve(&numbers, attempts, now);
        }
        if let Some((numbers, fault)) = retry {
            self.judge(destination, sent, Group { numbers, attempts }, fault, &mut handled, now);
        }
        if let Some((numbers, fault)) = outage {
            self.destinations.entry(destination).or_default().breaker.outage(sent, &fault, now);
            let heads = self.retry_later(&numbers, attempts, None);
            self.unload(&heads);
            handled.retried = Some(fault);
        }
        self.destinations.entry(destination).or_default().ended(sent);
        self.forget_if_unused(destination);
        handled
    }

    fn judge(&mut self, destination: u64, sent: Sent, group: Group, fault: Fault, handled: &mut Handled, now: Instant) {
        let Group { mut numbers, mut attempts } = group;
        // For health, an event fails once: when it first fails alone.
        if numbers.len() == 1 && !attempts.was_alone {
            handled.failures.push(fault.clone());
        }
        let is_document = self.slot(numbers[0]).event.as_ref().is_some_and(|event| event.op.is_document());
        let breaker = &mut self.destinations.entry(destination).or_default().breaker;
        let verdict = match is_document {
            true => breaker.judge(sent, &mut attempts, numbers.len(), &fault, now),
            false => breaker.judge_collection_event(sent, &mut attempts, &fault, now),
        };
        match verdict {
            Verdict::Retry(pause) => {
                let heads = self.retry_later(&numbers, attempts, Some(now + pause));
                // A group stays in memory, since it must be kept together until it is halved.
                self.unload(if numbers.len() == 1 { &heads } else { &[] });
            }
            Verdict::Probe(pause) => {
                // Bad events often come in a run, so the first probe is the one furthest from the oldest.
                let heads: Vec<_> = (0..numbers.len()).filter(|at| self.slot(numbers[*at]).is_head).collect();
                let chosen =
                    if attempts.failures == FIRST_PROBE { heads.len() - 1 } else { fastrand::usize(..heads.len()) };
                let probe = numbers.remove(heads[chosen]);
                self.retry_later(&[probe], attempts, Some(now + pause));
                self.retry_later(&numbers, attempts, Some(now + pause + pause / 8));
            }
            Verdict::Halve(pause) => self.halve(&numbers, attempts, now + pause),
            Verdict::GiveUp => {
                handled.counts.retried -= 1;
                return self.give_up(numbers[0], fault, handled, now);
            }
        }
        handled.retried = Some(fault);
    }

    pub(super) fn give_up(&mut self, number: u64, fault: Fault, handled: &mut Handled, now: Instant) {
        let (is_parked, slot) = (self.is_parked(number), self.slot(number));
        let (event, next, keys) = (slot.event.take().expect("a failed event is kept"), slot.next, slot.keys);
        self.settle(number, event, Outcome::Failed(Failure::DeadLetter(fault)), handled);
        match next {
            Some(next) if self.is_blocked(next) => {}
            Some(next) => {
                self.destination(keys).ready.remove(&next);
                self.retry_later(&[next], Attempts::AFTER_DEAD_LETTER, Some(now));
            }
            None if is_parked => {
                let retrying = Retrying { key: (Some(now), number), attempts: Attempts::AFTER_DEAD_LETTER };
                self.leaving.push_back((Progress::Unloaded(keys.document, retrying), None));
            }
            None => {}
        }
    }

    fn halve(&mut self, numbers: &[u64], attempts: Attempts, due: Instant) {
        let (first, second) = numbers.split_at(numbers.len() / 2);
        self.retry_later(first, attempts, Some(due));
        self.retry_later(second, attempts, Some(due));
    }

    /// Queues the events for a retry as one group, and returns its heads. An event whose document's head is not among
    /// them is left out, and becomes ready when that head has settled.
    pub(super) fn retry_later(&mut self, numbers: &[u64], attempts: Attempts, due: Option<Instant>) -> Vec<u64> {
        let (mut kept, mut heads, mut following) = (Vec::new(), Vec::new(), HashSet::new());
        for &number in numbers {
            let slot = self.slot(number);
            if slot.is_head || following.contains(&number) {
                following.extend(slot.next);
                heads.extend(slot.is_head.then_some(number));
                kept.push(number);
            }
        }
        let Some(&first) = kept.first() else { return heads };
        for &head in &heads {
            let document = self.slot(head).keys.document;
            self.retrying.insert(document, Retrying { key: (due, first), attempts });
        }
        let keys = self.slot(first).keys;
        self.destination(keys).add_retry((due, first), Group { numbers: kept, attempts });
        heads
    }

    pub(super) fn settle(&mut self, number: u64, event: Event, outcome: Outcome, handled: &mut Handled) {
        let counts = &mut handled.counts;
        let (count, is_dead) = match &outcome {
            Outcome::Forward(forward) if !forward.rejected.is_empty() => (&mut counts.dead, true),
            Outcome::Forward(forward) if forward.to.is_empty() => (&mut counts.skipped, false),
            Outcome::Failed(Failure::DeadLetter(_)) => (&mut counts.dead, true),
            Outcome::Skipped => (&mut counts.skipped, false),
            _ => (&mut counts.done, false),
        };
        *count += 1;
        let slot = self.slot(number);
        // A replay chooses the requests again.
        (slot.state, slot.event) = (State::Settled(outcome), is_dead.then(|| Event { requests: None, ..event }));
        let (next, keys, bytes, time) = (slot.next, slot.keys, slot.bytes, slot.time);
        if self.is_parked(number) {
            let progress = Progress::Document(keys.document, Amount { events: 1, bytes, time });
            self.leaving.push_back((progress, self.parked.remove(&number)));
            self.destination(keys).parked_bytes -= bytes;
        } else {
            self.destination(keys).queued_bytes -= bytes;
        }
        if let Some(released) = self.lanes.as_mut().and_then(|lanes| lanes.leave(number))
            && self.slot(released).is_head
        {
            self.destination(keys).ready.insert(released);
        }
        let Some(next) = next else {
            self.newest.remove(&keys.document);
            return;
        };
        let follower = self.slot(next);
        follower.is_head = true;
        if matches!(follower.state, State::Waiting) && !self.is_blocked(next) {
            self.destination(keys).ready.insert(next);
        }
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
