//! `rate_limit`: spaces requests evenly, so that no burst follows a quiet spell.

use std::{
    sync::{Mutex, PoisonError},
    time::Duration,
};

use opgate_config::Rate;
use tokio::time::{Instant, sleep_until};

pub struct Pace {
    interval: Duration,
    next: Mutex<Instant>,
}

impl Pace {
    pub fn new(rate: Rate) -> Self {
        Self { interval: rate.per / rate.requests.get(), next: Mutex::new(Instant::now()) }
    }

    /// Reserves the next free time slot and waits for it.
    pub async fn turn(&self) {
        sleep_until(self.reserve(Instant::now())).await;
    }

    fn reserve(&self, now: Instant) -> Instant {
        let mut next = self.next.lock().unwrap_or_else(PoisonError::into_inner);
        let turn = now.max(*next);
        *next = turn + self.interval;
        turn
    }
}

/// The number of requests allowed in two seconds. More calls would only wait, and delay a pause or a shutdown.
pub fn useful_concurrency(rate: Rate) -> usize {
    (2.0 * f64::from(rate.requests.get()) / rate.per.as_secs_f64()).ceil() as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_are_evenly_spaced_and_idle_time_earns_none() {
        let pace = Pace::new(Rate { requests: 10.try_into().unwrap(), per: Duration::from_secs(1) });
        let start = Instant::now();
        let turn = |asked| (pace.reserve(start + Duration::from_millis(asked)) - start).as_millis();
        assert_eq!([0, 0, 10, 5000, 5000].map(turn), [0, 100, 200, 5000, 5100]);
    }
}
