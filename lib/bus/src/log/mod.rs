//! A queue is one ordered log, with one writer and one reader.

mod appender;
pub(crate) mod batch;
mod commit_writer;
mod consumer;
mod count;
mod direct;
pub(crate) mod frame;
#[cfg(test)]
mod fuzz_tests;
mod listing;
mod overflow;
mod pending;
mod position;
mod reader;
mod receipt;
mod requeued;
mod skips;
mod stream;
mod unfinished;
mod writer;

pub(crate) use commit_writer::{Advance, CommitWriter};
pub(crate) use direct::{Links, MAX_OPEN_BYTES};
pub(crate) use listing::ListedQueue;
pub(crate) use pending::PendingBatch;
pub(crate) use position::{ParkedChanges, Saved};
pub(crate) use reader::Reader;
pub(crate) use receipt::{Delivery, Receipt};
pub use stream::Depth;
pub use unfinished::Unfinished;
