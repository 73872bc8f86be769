//! The connection between a process and one of its workers. The parent's end is asynchronous, and the worker's blocks.

#[cfg(any(windows, test))]
#[cfg_attr(unix, allow(dead_code))] // Built on Unix only to be tested.
mod pipes;
#[cfg(unix)]
mod socket;

#[cfg(windows)]
pub use pipes::{ParentEnd, WorkerEnd, pair};
#[cfg(unix)]
pub use socket::{ParentEnd, WorkerEnd, pair};
