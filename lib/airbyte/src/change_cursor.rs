//! `_ab_cdc_cursor`: the number by which a destination picks the newest record of a key.
//!
//! Each change gets the first number of its cluster time, or one more than the change before it if that is higher.
//! The last number is part of the state, so a sync that resumes from a state numbers its changes as the first try did.
//! Following the cluster time keeps the numbers rising when a stream is refreshed and has no state.

use serde_json::Value as Json;

use crate::{failure::Failure, input::damaged};

/// A second has 2^31 numbers, and a cluster time 2^13. A larger transaction uses the numbers of later times.
const SECOND_BITS: u32 = 31;
const INCREMENT_BITS: u32 = 13;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct ChangeCursor(pub i64);

impl ChangeCursor {
    /// The last number of a cluster time, which a snapshot as of that time gives all its records.
    pub fn end_of(time: u64) -> Self {
        Self(first_of(time).saturating_add((1 << INCREMENT_BITS) - 1))
    }

    /// The number of the next change, whose cluster time is `time`.
    pub fn next(self, time: u64) -> Self {
        Self(first_of(time).max(self.0.saturating_add(1)))
    }

    /// Stores the number as a string, because Airbyte does not keep every digit of a number in a state.
    pub fn to_state(self) -> Json {
        self.0.to_string().into()
    }

    /// None if the state has no number.
    pub fn from_state(saved: &Json) -> Result<Option<Self>, Failure> {
        let parsed = || saved.as_str()?.parse().ok().map(Self);
        if saved.is_null() { Ok(None) } else { parsed().map(Some).ok_or_else(damaged) }
    }
}

fn first_of(time: u64) -> i64 {
    let (seconds, increment) = ((time >> 32) as i64, i64::from(time as u32));
    (seconds << SECOND_BITS).saturating_add(increment << INCREMENT_BITS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_rise_through_large_transactions_and_busy_seconds() {
        let time = |seconds: u64, increment: u64| seconds << 32 | increment;
        let mut cursor = ChangeCursor::end_of(time(1_800_000_000, 1));
        for (time, changes) in [
            (time(1_800_000_000, 2), 20_000),
            (time(1_800_000_000, 3), 1),
            (time(1_800_000_000, 900_000), 2),
            (time(1_800_000_001, 1), 2),
            (time(u32::MAX.into(), 1), 2),
        ] {
            for _ in 0..changes {
                assert!(cursor.next(time) > cursor);
                cursor = cursor.next(time);
            }
        }
    }
}
