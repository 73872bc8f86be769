//! Passes batches from a queue's writer to its reader in memory, when both are in one process and the reader keeps up.
//!
//! Such a batch is confirmed when the reader has finished it, or else when it is stored, which happens after a short
//! time. Until then the writer's position stays behind it, so a crash repeats it like any other unconfirmed batch.

mod compact;
mod link;
mod offers;
mod policy;
#[cfg(test)]
mod tests;

pub(crate) use link::Links;
pub(super) use link::{Offered, ReaderLink, Ticket};
pub(crate) use offers::MAX_OPEN_BYTES;
pub(super) use offers::{Choice, Offers};
pub(super) use policy::MustStore;
