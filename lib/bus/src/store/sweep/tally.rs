//! Counts what a sweep would remove. No I/O.

use std::collections::HashMap;

use opgate_config::MaxSweep;
use opgate_proto::bus::SweepPart;

const SAMPLE: usize = 5;

/// For each index or collection of the mirror: how many documents would go, and its size.
#[derive(Default)]
pub(super) struct Shares(HashMap<String, (u64, u64)>);

impl Shares {
    /// States how many documents a place holds.
    pub fn measure(&mut self, place: &str, total: u64) {
        self.0.entry(place.to_owned()).or_default().1 = total;
    }

    pub fn add(&mut self, place: &str) {
        self.0.entry(place.to_owned()).or_default().0 += 1;
    }

    pub fn whole(&self) -> (u64, u64) {
        self.0.values().fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1))
    }

    /// The largest share that `max_sweep` limits. The whole counts too, or many small indexes would have no limit.
    pub fn worst(&self) -> (u64, u64) {
        let shares = self.0.values().copied().chain([self.whole()]);
        shares.filter(|(count, _)| *count >= MaxSweep::ALWAYS_ALLOWED).max_by_key(millionths).unwrap_or_default()
    }
}

pub(super) fn millionths((count, total): &(u64, u64)) -> u128 {
    u128::from(*count) * 1_000_000 / u128::from(*total).max(1)
}

/// Counts the document that users know as `id`.
pub(super) fn count(part: &mut SweepPart, id: &str) {
    part.count += 1;
    if part.sample.len() < SAMPLE {
        part.sample.push(id.chars().take(80).collect());
    }
}
