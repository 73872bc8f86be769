//! How users' slow code is noticed, and kept from delaying everything else on the machine.

use std::time::Duration;

use rustix::{
    process::getpriority_process,
    time::{ClockId, clock_gettime},
};

pub fn thread_cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

/// The nice value for slow work, which then gets about a tenth of a busy core. At the lowest priority it would get so
/// little that its route could stall for minutes.
pub fn low_priority() -> i32 {
    getpriority_process(None).unwrap_or_default() + 10
}
