//! How many times larger reads are for a distant MongoDB, so that round trips take a small part of the time.

use std::time::Duration;

use bson::rawdoc;
use tokio::time::Instant;

use crate::{Error, Mongo, Result, deployment::unless_refused};

/// A read is about 1 MiB for each such part of the round trip.
const ROUND_TRIP_STEP: Duration = Duration::from_millis(2);
/// MongoDB puts at most 16 MiB in a reply.
const MAX_SCALE: usize = 16;
const PINGS: usize = 3;
/// A read that takes this long has used half of its deadline, and the round trip is no longer what limits it.
const SLOW: Duration = Duration::from_secs(6);
const QUICK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadScale {
    now: usize,
    max: usize,
}

impl Mongo {
    /// Measures the round trip: to the primary, or else to the kind of server that the URI prefers.
    pub async fn read_scale(&self, primary: bool) -> Result<ReadScale> {
        // A busy machine delays some pings, so the quickest counts.
        let mut quickest = Duration::MAX;
        for _ in 0..PINGS {
            let began = Instant::now();
            let reply = self.run("admin", rawdoc! {"ping": 1}, self.preference().filter(|_| !primary)).await;
            // A refusal has made the round trip too.
            unless_refused(reply.map_err(Error::from))?;
            quickest = quickest.min(began.elapsed());
            if ReadScale::of(quickest) == ReadScale::NEAR {
                break;
            }
        }
        Ok(ReadScale::of(quickest))
    }
}

impl ReadScale {
    pub const NEAR: Self = Self { now: 1, max: 1 };

    pub(crate) fn of(round_trip: Duration) -> Self {
        let max = (round_trip.as_micros() / ROUND_TRIP_STEP.as_micros()).clamp(1, MAX_SCALE as u128) as usize;
        Self { now: max, max }
    }

    pub fn get(self) -> usize {
        self.now
    }

    /// Goes back to 1, from where [`Self::observe`] raises it again.
    pub fn reset(&mut self) {
        self.now = 1;
    }

    /// Lowers the scale after a slow read, as on a link with little bandwidth. Raises it after a quick one, if a larger
    /// read would have helped.
    pub fn observe(&mut self, took: Duration, wants_more: bool) {
        if took > SLOW {
            self.now = self.now.div_ceil(4);
        } else if wants_more && took < QUICK {
            self.now = self.max.min(self.now * 4);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scale_follows_the_round_trip() {
        for (micros, scale) in [(0, 1), (3900, 1), (10_000, 5), (30_000, 15), (900_000, 16)] {
            assert_eq!(ReadScale::of(Duration::from_micros(micros)).get(), scale);
        }
    }

    #[test]
    fn slow_reads_lower_it_and_only_quick_full_ones_raise_it() {
        let mut scale = ReadScale::of(Duration::from_millis(30));
        let reads =
            [(9, true, 4), (9, true, 1), (9, true, 1), (2, true, 1), (0, false, 1), (0, true, 4), (0, true, 15)];
        for (seconds, wants_more, expected) in reads {
            scale.observe(Duration::from_secs(seconds), wants_more);
            assert_eq!(scale.get(), expected);
        }
    }
}
