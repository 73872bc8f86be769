//! What went wrong. A [`Fault`] is a cause with its fix, and a [`Failure`] says what a fault means for an event.

mod failure;
mod fault;

pub use failure::Failure;
pub use fault::Fault;
