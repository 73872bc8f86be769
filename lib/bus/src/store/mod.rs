//! What the bus keeps beside its queues.

mod bucket;
mod dead;
mod inbox;
mod records;

pub(crate) use bucket::Put;
pub use dead::DeadLetters;
pub(crate) use inbox::Inbox;
pub use records::{Record, Records};
