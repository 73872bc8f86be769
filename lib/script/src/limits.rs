//! What one script may use.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// CPU time for one call. Waiting for MongoDB or for a core does not count, so a busy machine fails no script.
    pub timeout: Duration,
    /// Bytes for one engine, the documents that it holds included.
    pub max_memory: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(1), max_memory: 128 << 20 }
    }
}
