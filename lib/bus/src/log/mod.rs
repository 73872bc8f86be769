//! A queue is one ordered log, with one writer and one reader.

pub(crate) mod batch;
mod consumer;
pub(crate) mod frame;
mod outlet;
mod position;
mod reader;
mod stream;
mod writer;

pub(crate) use outlet::{Advance, Outlet};
pub(crate) use position::Saved;
pub(crate) use reader::{Delivery, Reader, Receipt};
pub use stream::Depth;
