//! How long to wait after failures in a row.

use std::time::Duration;

pub(crate) const LONGEST: Duration = Duration::from_secs(5);

/// 100 ms, doubling up to `cap`, minus up to half at random so that replicas do not all retry at once.
pub(crate) fn after(failures: u32, cap: Duration) -> Duration {
    let full = Duration::from_millis(100 << failures.saturating_sub(1).min(16)).min(cap);
    full.mul_f64(1.0 - fastrand::f64() / 2.0)
}
