//! How long the router waits for one route's script or regular expressions before it defers the events.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use opgate_bus::Fault;
use tokio::time::{Instant, timeout};

const FOR_EACH_BATCH: Duration = Duration::from_millis(20);
const FOR_EACH_EVENT: Duration = Duration::from_micros(100);
/// After a miss, the route's events are deferred without a try for a time that doubles between these bounds.
const PAUSE: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(2));
/// A miss this long after the last pause begins with the shortest pause again.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(10);

pub(crate) struct Budget {
    route: String,
    pause: Mutex<Option<Pause>>,
}

#[derive(Clone, Copy)]
struct Pause {
    until: Instant,
    length: Duration,
}

impl Budget {
    pub fn new(route: &str) -> Self {
        Self { route: route.to_owned(), pause: Mutex::new(None) }
    }

    /// Runs the match of this many events until it ends or the budget does. During a pause it does not run at all.
    pub async fn spend(&self, events: usize, matching: impl Future<Output = Result<(), Fault>>) {
        let began = Instant::now();
        if self.pause().is_some_and(|pause| began < pause.until) {
            return;
        }
        if let Ok(Ok(())) = timeout(FOR_EACH_BATCH + FOR_EACH_EVENT * events as u32, matching).await {
            return;
        }
        let mut pause = self.pause();
        let before = pause.filter(|pause| began < pause.until + FORGOTTEN_AFTER).map(|pause| pause.length);
        let length = before.map_or(PAUSE.0, |before| PAUSE.1.min(2 * before));
        if length == PAUSE.1 && before != Some(PAUSE.1) {
            tracing::warn!(
                route = self.route,
                fix = "make its script or its regular expression faster",
                "the route's match keeps being slow, so its events are matched in the route's own queues"
            );
        }
        *pause = Some(Pause { until: Instant::now() + length, length });
    }

    fn pause(&self) -> MutexGuard<'_, Option<Pause>> {
        self.pause.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    /// How long a batch every 2 ms waits in all, over ten seconds.
    async fn waited(budget: &Budget, each: Duration) -> Duration {
        let (end, mut waited) = (Instant::now() + Duration::from_secs(10), Duration::ZERO);
        while Instant::now() < end {
            let began = Instant::now();
            let matching = async {
                sleep(each).await;
                Ok(())
            };
            budget.spend(1, matching).await;
            waited += began.elapsed();
            sleep(Duration::from_millis(2)).await;
        }
        waited
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_match_takes_little_of_the_routers_time_and_is_tried_again_once_it_is_quick() {
        let budget = Budget::new("r");
        assert!(waited(&budget, Duration::from_secs(1)).await < Duration::from_millis(300));
        assert!(waited(&budget, Duration::from_millis(2)).await > Duration::from_secs(3));
    }
}
