//! What the bus keeps beside its queues.

mod bucket;
mod dead;
mod inbox;
mod large;
mod parked;
mod records;
mod sweep;
mod write_sessions;

pub(crate) use bucket::Put;
pub use dead::DeadLetters;
pub(crate) use dead::{LetterStream, NewLetter};
pub(crate) use inbox::Inbox;
pub(crate) use large::KnownPointers;
pub(crate) use parked::{ParkedEvents, ParkedStore};
pub use records::{Record, Records};
pub use sweep::{Authorship, SweepDraft, SweepRecount, Sweeps};
