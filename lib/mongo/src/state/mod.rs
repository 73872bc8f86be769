//! The state database: what Opgate must remember about single documents.
//!
//! Every write carries the version of the event that caused it, and is ignored if the record has a higher one. Writes
//! are therefore safe to repeat, and a late one from a former owner does no harm.

mod held;
pub mod items;
mod joined;
mod key;
mod mark;
mod table;

use std::time::Duration;

use bson::RawDocumentBuf;
pub use held::{HeldTables, Removed};
pub use joined::{JoinRecords, Link, Links, last_search_time};
pub use key::Key;
pub use mark::raise_mark;
pub use table::Table;

/// The layout of a record. It is stored in each, and a higher one stops the reader. Only a marked record has this one,
/// and any other has format 1.
const FORMAT: i32 = 2;

/// How long a retired record can still be read: far longer than any replay reaches back.
pub const RETIRED_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// The version of the event that wrote it.
    pub version: u64,
    pub value: RawDocumentBuf,
    /// Written by [`Write::Retire`].
    pub retired: bool,
    /// Written by [`Write::Mark`].
    pub mark: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Write {
    Put {
        key: Key,
        version: u64,
        value: RawDocumentBuf,
    },
    /// Like `Put`, but MongoDB removes the record after [`RETIRED_FOR`]. For what only a replay could still need.
    Retire {
        key: Key,
        version: u64,
        value: RawDocumentBuf,
    },
    Remove {
        key: Key,
        version: u64,
    },
    /// Sets or replaces the record's mark whatever its version, and keeps it from expiring. See [`Table::with_marks`].
    Mark {
        key: Key,
        mark: String,
        /// The value of the record if there is none yet.
        first_value: RawDocumentBuf,
    },
    /// Removes the mark if it is still this one, and a record that was made only to hold it.
    Unmark {
        key: Key,
        mark: String,
    },
}

/// No variant holds a document's contents or a URI.
#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("the user may not write to the state database `{database}`")]
    Forbidden { database: String },
    #[error("the state database cannot be used: {0}")]
    Unavailable(String),
    #[error("`{table}` in the state database has format {found}, and this build reads only up to {FORMAT}")]
    Newer { table: String, found: i32 },
    #[error("`{table}` in the state database holds a record that Opgate did not write")]
    Damaged { table: String },
    #[error(
        "MongoDB answered BadValue for `{table}` in the state database, as it does if that was dropped while in use"
    )]
    Dropped { table: String },
}

impl StateError {
    pub fn fix(&self) -> &'static str {
        match self {
            Self::Forbidden { .. } => {
                "grant it `readWrite` there, or point `state.uri` at a deployment it can write to"
            }
            Self::Unavailable(_) => "check that the deployment of `state.uri` (by default the source) has a primary",
            Self::Dropped { .. } => "if it was, what it held is lost; run `opgate backfill` for the route",
            Self::Newer { .. } => "upgrade Opgate",
            Self::Damaged { .. } => "give Opgate a database of its own with `state.database`",
        }
    }
}

impl From<StateError> for opgate_fault::Failure {
    fn from(error: StateError) -> Self {
        Self::Outage(opgate_fault::Fault::new(&error).fix(error.fix()))
    }
}
