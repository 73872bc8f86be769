//! Makes a process's periodic loops run at the same moments.
//!
//! Most of an idle process's CPU goes to waking its threads and those of NATS, so ten NATS requests that are sent together
//! cost little more than one. Do not align a loop that runs for each queue, since a thousand requests at once would
//! delay events.

use std::{sync::LazyLock, time::Duration};

use tokio::time::Instant;

/// The time until the next multiple of `period`, counted from a moment that the whole process shares.
pub fn aligned(period: Duration) -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    until_multiple(START.elapsed(), period)
}

fn until_multiple(elapsed: Duration, period: Duration) -> Duration {
    period - Duration::from_nanos_u128(elapsed.as_nanos() % period.as_nanos())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_never_zero_and_at_most_the_period() {
        let pause = |elapsed| until_multiple(Duration::from_millis(elapsed), Duration::from_millis(500)).as_millis();
        assert_eq!([0, 1, 499, 500, 1730].map(pause), [500, 499, 1, 500, 270]);
    }
}
