//! Starts and follows the jobs that check or rebuild a route's indexes.
//!
//! A job is a record that each `elastic` sink reads, and a scan that the tailer runs. The sinks do the work and write
//! the result to their records, so control holds nothing that a crash could lose.

mod job;
mod reindex;
mod reshape;
mod sweep;
mod verify;

pub(crate) use reindex::{begin_reindex, reindex};
pub(crate) use reshape::Reindexing;
pub(crate) use sweep::{report_held, sweep};
pub(crate) use verify::verify;
