//! A script's only access to the outside: queries on its source.

use std::pin::Pin;

use bson::RawDocumentBuf;
use opgate_event::Doc;

/// Answers `findId`, `findOne`, `find` and `pipe`, which all become aggregations.
pub trait Finder: Send + Sync {
    fn aggregate(&self, search: Search) -> Found<'_>;
}

pub type Found<'a> = Pin<Box<dyn Future<Output = Result<Vec<Doc>, FindError>> + Send + 'a>>;

#[derive(Clone, Debug, PartialEq)]
pub struct Search {
    pub db: String,
    pub collection: String,
    pub pipeline: Vec<RawDocumentBuf>,
    /// A larger answer is [`FindError::TooLarge`].
    pub max_bytes: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum FindError {
    /// The same search may succeed later.
    #[error("{0}")]
    Outage(String),
    /// The search itself is wrong.
    #[error("{0}")]
    Refused(String),
    #[error("the documents that were found are too large to hold")]
    TooLarge,
}
