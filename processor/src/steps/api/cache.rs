//! The `http` step's answers, in memory. The caller passes in the time; no I/O.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use opgate_event::Payload;

const MAX_BYTES: usize = 32 << 20;
/// What an entry takes beside its answer.
const ENTRY_BYTES: usize = 200;

/// The SHA-256 of a request.
pub type RequestHash = [u8; 32];

pub struct Cache {
    life: Duration,
    answers: HashMap<RequestHash, Payload>,
    /// Oldest first, which is also the order in which they expire.
    order: VecDeque<(Instant, RequestHash)>,
    bytes: usize,
}

impl Cache {
    pub fn new(life: Duration) -> Self {
        Self { life, answers: HashMap::new(), order: VecDeque::new(), bytes: 0 }
    }

    pub fn get(&mut self, request: &RequestHash, now: Instant) -> Option<Payload> {
        self.trim(now);
        self.answers.get(request).cloned()
    }

    pub fn put(&mut self, request: RequestHash, answer: Payload, now: Instant) {
        if self.get(&request, now).is_none() {
            self.bytes += size(&answer);
            self.answers.insert(request, answer);
            self.order.push_back((now, request));
            self.trim(now);
        }
    }

    fn trim(&mut self, now: Instant) {
        while let Some((_, oldest)) =
            self.order.pop_front_if(|(at, _)| self.bytes > MAX_BYTES || *at + self.life <= now)
        {
            self.bytes -= self.answers.remove(&oldest).map_or(0, |answer| size(&answer));
        }
    }
}

fn size(answer: &Payload) -> usize {
    answer.0.as_bytes().len() + ENTRY_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_goes_when_it_is_too_old_or_its_room_is_needed() {
        let (mut cache, start) = (Cache::new(Duration::from_secs(60)), Instant::now());
        let answer = Payload::new("x".repeat(10 << 20).as_str().into());
        let at = |seconds: u8| start + Duration::from_secs(seconds.into());
        for n in 0..4 {
            cache.put([n; 32], answer.clone(), at(n));
        }
        let mut held = |seconds| [0, 1, 2, 3].map(|n| cache.get(&[n; 32], at(seconds)).is_some());
        assert_eq!(held(60), [false, true, true, true]);
        assert_eq!(held(62), [false, false, false, true]);
    }
}
