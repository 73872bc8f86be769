//! Reads MongoDB, and keeps the state database. Documents stay raw BSON, as slices of the server's reply.

mod batch_size;
mod catalog;
mod changes;
mod check;
mod client;
mod collection;
mod cursor;
mod deadline;
mod deployment;
pub mod document_key;
mod earlier;
mod error;
pub mod exactly_once;
mod finder;
mod hosted;
mod optional;
mod pipeline;
mod read_scale;
pub mod state;
pub mod statistics;
mod time_limit;
mod uri;

pub use batch_size::BatchSize;
pub use catalog::{CollectionInfo, CollectionKind, is_internal};
pub use changes::{Batch, Change, Changes, History, Position, PositionError, Watch, oldest_if_lost};
pub use check::{Survey, check_source, connect_source, first_position, survey};
pub use client::{Mongo, connect, connect_writer};
pub use collection::{Collection, Page, after_key, id_hash};
pub use cursor::Cursor;
pub use deployment::{Deployment, Identity, unless_refused};
pub use earlier::EarlierStates;
pub use error::{Error, ErrorKind, Finding, Result};
pub use finder::{finder, source_finder};
pub use pipeline::read_stages;
pub use read_scale::ReadScale;
pub use time_limit::allow_long_queries;
