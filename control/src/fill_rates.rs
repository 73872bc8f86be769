//! How soon each queue will be full.

use std::{
    collections::{HashMap, VecDeque},
    sync::Mutex,
    time::{Duration, Instant},
};

use opgate_bus::Queue;

/// The fill rate is the average over this long, or since the queue was last empty.
const RATE_SPAN: Duration = Duration::from_secs(60);
const SAMPLE_PAUSE: Duration = Duration::from_secs(1);

/// Each queue's recent sizes, as this replica saw them.
#[derive(Default)]
pub(crate) struct FillRates(pub Mutex<HashMap<Queue, Samples>>);

#[derive(Default)]
pub(crate) struct Samples(VecDeque<(Instant, u64)>);

impl Samples {
    /// Adds a sample. None unless the queue is growing.
    pub fn seconds_left(&mut self, now: Instant, bytes: u64, limit: u64) -> Option<u64> {
        self.0.retain(|(time, _)| bytes > 0 && now - *time <= RATE_SPAN);
        if self.0.back().is_none_or(|(time, _)| now - *time >= SAMPLE_PAUSE) {
            self.0.push_back((now, bytes));
        }
        let &(then, before) = self.0.front().filter(|(then, before)| *then < now && *before < bytes)?;
        let rate = (bytes - before) as f64 / (now - then).as_secs_f64();
        Some((limit.saturating_sub(bytes) as f64 / rate) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sample is a second and a size, in a queue of 1000 bytes.
    fn check(sizes: &[(u64, u64)], expected: Option<u64>) {
        let (mut samples, start) = (Samples::default(), Instant::now());
        let mut left = None;
        for &(second, bytes) in sizes {
            left = samples.seconds_left(start + Duration::from_secs(second), bytes, 1000);
        }
        assert_eq!(left, expected, "{sizes:?}");
    }

    #[test]
    fn the_time_left_follows_the_recent_rate() {
        check(&[(0, 100), (10, 200)], Some(80));
        check(&[(0, 0), (30, 0), (40, 500)], Some(10));
        check(&[(0, 0), (50, 500), (100, 550)], Some(450));
        check(&[(0, 500)], None);
        check(&[(0, 500), (10, 400)], None);
    }
}
