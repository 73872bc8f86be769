//! One sink's recent attempts. Failures are kept apart, so that a busy sink's successes do not push them out.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use opgate_event::{Doc, Event, EventId, Namespace, Op};
use opgate_proto::bus::{self as wire, Attempt};
use smallvec::SmallVec;

use crate::{Fault, Outcome};

const MAX_KEY_BYTES: usize = 256;
/// Enough for an `_id` that is an ObjectId or a number.
const INLINE_KEY_BYTES: usize = 24;
/// A log holds this many successes for each failure.
const SUCCESSES_PER_FAILURE: usize = 10;

/// The default belongs to no queue, so nothing reads it.
#[derive(Clone, Default)]
pub struct DeliveryLog(Arc<Mutex<Entries>>);

/// A request or a write that has begun.
#[derive(Clone, Copy)]
pub struct Sending {
    began: SystemTime,
    /// The HTTP status of the answer, or 0.
    pub status: u16,
}

#[derive(Default)]
struct Entries {
    capacity: usize,
    succeeded: VecDeque<Entry>,
    failed: VecDeque<Entry>,
    /// How often each request of an event has failed, until it succeeds.
    failures: HashMap<(EventId, u32), u32>,
}

struct Entry {
    sending: Sending,
    micros: u64,
    event: EventId,
    request: u32,
    number: u32,
    op: Op,
    namespace: Arc<Namespace>,
    /// A copy, since the event's own key would keep its whole batch in memory.
    key: SmallVec<[u8; INLINE_KEY_BYTES]>,
    fault: Option<Arc<Fault>>,
}

impl Sending {
    pub fn begin() -> Self {
        Self { began: SystemTime::now(), status: 0 }
    }
}

impl DeliveryLog {
    pub(super) fn new(capacity: usize) -> Self {
        Self(Arc::new(Mutex::new(Entries { capacity, ..Entries::default() })))
    }

    /// Records that one request or write has ended. Each event comes with its index among that event's requests.
    ///
    /// Once the log is full, a success allocates nothing: it reuses the memory of the entry that it replaces.
    pub fn record<'e>(
        &self,
        sending: Sending,
        outcome: &Outcome,
        events: impl IntoIterator<Item = (usize, &'e Event)>,
    ) {
        let micros = sending.began.elapsed().unwrap_or_default().as_micros() as u64;
        let fault = outcome.fault().cloned().map(Arc::new);
        let Entries { capacity, succeeded, failed, failures } = &mut *self.lock();
        let (entries, most) =
            if fault.is_some() { (failed, *capacity / SUCCESSES_PER_FAILURE) } else { (succeeded, *capacity) };
        for (request, event) in events {
            let request = request as u32;
            let number = if fault.is_some() {
                if failures.len() >= *capacity && !failures.contains_key(&(event.id, request)) {
                    failures.clear();
                }
                *failures.entry((event.id, request)).and_modify(|count| *count += 1).or_insert(1)
            } else if failures.is_empty() {
                1
            } else {
                failures.remove(&(event.id, request)).unwrap_or(0) + 1
            };
            let replaced = if entries.len() >= most { entries.pop_front() } else { None };
            let (mut key, namespace) = replaced.map(|entry| (entry.key, Some(entry.namespace))).unwrap_or_default();
            key.clear();
            let own_key = event.key.as_ref().map(Doc::as_bytes).filter(|key| key.len() <= MAX_KEY_BYTES);
            key.extend_from_slice(own_key.unwrap_or_default());
            let namespace = namespace.filter(|known| Arc::ptr_eq(known, &event.namespace));
            let namespace = namespace.unwrap_or_else(|| event.namespace.clone());
            let (event, op, fault) = (event.id, event.op, fault.clone());
            entries.push_back(Entry { sending, micros, event, request, number, op, namespace, key, fault });
        }
    }

    pub(super) fn resize(&self, capacity: usize) {
        let log = &mut *self.lock();
        log.capacity = capacity;
        for (entries, most) in [(&mut log.succeeded, capacity), (&mut log.failed, capacity / SUCCESSES_PER_FAILURE)] {
            entries.drain(..entries.len().saturating_sub(most));
            entries.shrink_to(most);
        }
    }

    /// Of the attempts that `is_wanted` takes by their event and key, the newest `limit` successes and `limit` failures.
    pub(super) fn newest(&self, queue: &str, limit: usize, is_wanted: impl Fn(EventId, &[u8]) -> bool) -> Vec<Attempt> {
        let (log, mut attempts) = (self.lock(), Vec::new());
        for entries in [&log.succeeded, &log.failed] {
            let wanted = entries.iter().rev().filter(|entry| is_wanted(entry.event, &entry.key));
            attempts.extend(wanted.take(limit).map(|entry| entry.attempt(queue)));
        }
        attempts
    }

    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entry {
    fn attempt(&self, queue: &str) -> Attempt {
        let of_fault = |part: fn(&Fault) -> &str| self.fault.as_deref().map_or("", part).to_owned();
        Attempt {
            queue: queue.to_owned(),
            time: self.sending.began.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64,
            micros: self.micros,
            event_id: self.event.to_string(),
            request: self.request,
            number: self.number,
            op: wire::Op::from(self.op).into(),
            namespace: self.namespace.to_string(),
            key: Bytes::copy_from_slice(&self.key),
            status: self.sending.status.into(),
            cause: of_fault(Fault::cause),
            response: of_fault(Fault::response),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Failure;

    #[test]
    fn the_log_is_bounded_and_successes_do_not_push_failures_out() {
        let log = DeliveryLog::new(100);
        let record = |id, outcome: &Outcome| {
            log.record(Sending::begin(), outcome, [(0, &Event::new(EventId(id), Op::Insert, Arc::default()))]);
        };
        (0..15).for_each(|_| record(0, &Failure::Retry(Fault::new("no")).into()));
        (0..1000).rev().for_each(|id| record(id, &Outcome::Done));
        assert_eq!(log.newest("", usize::MAX, |_, _| true).len(), 110);
        let numbers = log.newest("", 3, |event, _| event.0 == 0).into_iter().map(|attempt| attempt.number);
        assert_eq!(Vec::from_iter(numbers), [16, 15, 14, 13]);
    }
}
