//! Waiting for a condition. The deadline is far beyond what any passing test needs; it only ends a failing one.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// `OPGATE_TEST_PATIENCE` sets it, in seconds.
pub(crate) fn patience() -> Duration {
    Duration::from_secs(std::env::var("OPGATE_TEST_PATIENCE").ok().and_then(|text| text.parse().ok()).unwrap_or(90))
}

/// Polls until `probe` gives a value.
pub async fn eventually<T>(what: &str, probe: impl AsyncFnMut() -> Option<T>) -> T {
    within(patience(), what, probe).await
}

/// Polls until `holds`.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await;
}

/// Polls until `probe` gives `expected`, and shows the last value if it never does.
pub async fn eventually_eq<T: PartialEq + Debug>(what: &str, expected: T, mut probe: impl AsyncFnMut() -> T) {
    if poll(patience(), async || (probe().await == expected).then_some(())).await.is_none() {
        assert_eq!(probe().await, expected, "gave up waiting for {what}");
    }
}

/// [`eventually`], for work that needs a deadline of its own.
pub async fn within<T>(limit: Duration, what: &str, probe: impl AsyncFnMut() -> Option<T>) -> T {
    poll(limit, probe).await.unwrap_or_else(|| panic!("gave up waiting for {what} after {limit:?}"))
}

pub(crate) async fn poll<T>(limit: Duration, mut probe: impl AsyncFnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    while started.elapsed() < limit {
        if let Some(value) = probe().await {
            return Some(value);
        }
        tokio::time::sleep((started.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(250))).await;
    }
    None
}
