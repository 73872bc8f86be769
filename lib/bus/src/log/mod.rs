//! A queue is one ordered log, with one writer and one reader.

mod appender;
pub(crate) mod batch;
mod commit_writer;
mod consumer;
pub(crate) mod frame;
#[cfg(test)]
mod fuzz_tests;
mod listing;
mod overflow;
mod position;
mod reader;
mod skips;
mod stream;
mod writer;

pub(crate) use commit_writer::{Advance, CommitWriter};
pub(crate) use listing::ListedQueue;
pub(crate) use position::{ParkedChanges, Saved};
pub(crate) use reader::{Delivery, Reader, Receipt};
pub use stream::Depth;
pub(crate) use writer::PendingBatch;
