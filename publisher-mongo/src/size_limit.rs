//! How many events a transaction may hold. The caller passes in the time; no I/O.
//!
//! Other writers of a document wait until the transaction that has written it ends, and MongoDB aborts one that lasts a
//! minute. So slow writes, such as those whose filter has no index, go in small transactions.

use std::time::Duration;

const LONG: Duration = Duration::from_secs(2);
/// Nothing is known of the writes' speed yet.
const AT_FIRST: usize = 32;

pub struct SizeLimit(usize);

impl Default for SizeLimit {
    fn default() -> Self {
        Self(AT_FIRST)
    }
}

impl SizeLimit {
    pub fn events(&self) -> usize {
        self.0
    }

    /// After this many events took so long. The limit at most doubles.
    pub fn note(&mut self, events: usize, took: Duration) {
        let fitting = (events as u128 * LONG.as_micros() / took.as_micros().max(1)).min(events as u128 * 2) as usize;
        self.0 = if took > LONG { fitting.clamp(1, self.0) } else { fitting.max(self.0) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_settles_on_what_fits_in_two_seconds() {
        let mut limit = SizeLimit::default();
        for (micros_each, settled) in [(10, 8000), (62_500, 32), (5_000_000, 1), (15_625, 128)] {
            for _ in 0..12 {
                let events = limit.events().min(4000);
                limit.note(events, Duration::from_micros(micros_each * events as u64));
            }
            assert_eq!(limit.events(), settled);
        }
    }
}
