//! Reads MongoDB, and keeps the state database. Documents stay raw BSON, as slices of the server's reply.

mod batch_size;
mod catalog;
mod client;
mod collection;
mod cursor;
mod deployment;
mod error;
pub mod state;
pub mod statistics;

pub use batch_size::BatchSize;
pub use catalog::{CollectionInfo, CollectionKind};
pub use client::{Mongo, connect};
pub use collection::{Collection, Page};
pub use cursor::Cursor;
pub use deployment::{Deployment, Identity};
pub use error::{Error, ErrorKind, Result};
