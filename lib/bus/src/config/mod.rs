//! The stored config, and how a new one takes effect.
//!
//! A tailer switches to a new config between two batches, and stamps each batch with its revision. Every later stage
//! handles a batch under that revision. So the change takes effect at one position of each source, however far behind
//! the queues are. An earlier revision, with the queues that only it has, is kept until no queue holds its batches.

mod deployed;
mod environment;
mod files;
mod handover;
mod revision;
mod storage;
mod transition;

pub use deployed::Deployed;
pub use files::FileClaim;
pub use handover::Handover;
pub use revision::Revision;
