//! Lets a sink apply each change once, in transactions that also hold the sink's position.
//!
//! Every transaction first writes the sink's [`head`], so no two overlap. It then enters its changes in the [`ledger`],
//! which says which of them an earlier transaction has applied.

pub mod head;
pub mod ledger;
mod session;

use bson::{Document, doc};
pub use session::{Attempt, POSITION, RECORDS, Session, TransactionError, is_contention, session_id};

use crate::{Mongo, statistics};

/// Where a sink keeps its position.
pub trait SinkStore: Send + Sync {
    fn mongo(&self) -> &Mongo;

    fn database(&self) -> &str;

    /// The name of one of the sink's collections.
    fn collection(&self, part: &str) -> String;

    /// The sink's other collections, each with at least one index.
    fn indexes(&self) -> Vec<(String, Vec<Document>)>;
}

impl SinkStore for statistics::Store {
    fn mongo(&self) -> &Mongo {
        &self.mongo
    }

    fn database(&self) -> &str {
        &self.database
    }

    fn collection(&self, part: &str) -> String {
        Self::collection(self, part)
    }

    fn indexes(&self) -> Vec<(String, Vec<Document>)> {
        vec![(self.counts(), vec![doc! {"key": {"size": 1, "start": 1, "bytes": 1, "_id": 1}, "name": "pages"}])]
    }
}
