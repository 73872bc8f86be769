//! The QuickJS sandbox and its value conversions.
//!
//! A [`Script`] is checked source. Running it sends a batch of [`Call`]s to one of a few threads, each of which keeps
//! an engine for the script. A script has no files, network or environment: only a [`Finder`] reaches outside.

mod call;
mod engine;
mod error;
mod finder;
mod forms;
mod helpers;
mod meter;
mod script;
#[cfg(test)]
mod tests;
mod threads;
mod values;

pub use call::Call;
pub use error::{CompileError, ScriptError};
pub use finder::{FindError, Finder, Found, Search};
pub use script::{Limits, Script};
