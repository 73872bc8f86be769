//! The QuickJS sandbox and its value conversions.
//!
//! A [`Script`] is checked source. Running it sends a batch of [`Call`]s to a worker, which keeps an engine for the
//! script. A worker is a child process, because only a process can be stopped whatever it is doing. A script has no
//! files, network or environment: only a [`Finder`] reaches outside.

mod call;
mod channel;
mod child;
mod error;
mod finder;
mod limits;
mod pool;
mod script;
mod share;
mod system;
#[cfg(test)]
mod tests;
mod wire;
mod worker;

pub use call::{Call, event_document};
pub use child::host_workers;
pub use error::{CompileError, ScriptError};
pub use finder::{FindError, Finder, Found, Search};
pub use limits::Limits;
pub use script::Script;
#[cfg(unix)]
pub use system::low_priority;
pub use system::thread_cpu_time;

/// See [`Script::evaluate_query`].
pub const DATA: &[u8] = b"\x01data";
