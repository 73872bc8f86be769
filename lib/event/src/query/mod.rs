//! MongoDB's query language, on raw BSON.

mod matcher;
mod parse;
mod pattern;

use std::{fmt, sync::Arc};

use bson::{Document, RawDocument, RawDocumentBuf};

use self::matcher::Condition;
pub use self::parse::type_name;
use crate::Doc;

/// A compiled query. It matches the documents that `find` would return, without a collation.
#[derive(Clone)]
pub struct Query {
    source: Doc,
    condition: Arc<Condition>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueryError {
    #[error(
        "the operator `{0}` is not supported here; a query may use $and, $or and $nor, and on a field $eq, $ne, $in, \
         $nin, $gt, $gte, $lt, $lte, $not, $all, $size, $elemMatch, $exists, $type, $mod and $regex"
    )]
    Operator(String),
    #[error("`{operator}` needs {needs}")]
    Operand { operator: String, needs: &'static str },
    #[error("invalid regular expression: {0}")]
    Regex(String),
    #[error("the query is nested more than {} levels deep", parse::MAX_NESTING)]
    TooDeep,
    #[error("the query is not a valid Extended JSON object: {0}")]
    Syntax(String),
}

impl Query {
    pub fn compile(query: &RawDocument) -> Result<Self, QueryError> {
        Ok(Self { condition: Arc::new(parse::query(query.into(), 0)?), source: query.to_owned().into() })
    }

    pub fn from_document(query: &Document) -> Result<Self, QueryError> {
        Self::compile(&RawDocumentBuf::try_from(query).map_err(|error| QueryError::Syntax(error.to_string()))?)
    }

    /// Compiles a query that is written in Extended JSON.
    pub fn from_json(query: serde_json::Value) -> Result<Self, QueryError> {
        match bson::Bson::try_from(query) {
            Ok(bson::Bson::Document(query)) => Self::from_document(&query),
            Ok(_) => Err(QueryError::Syntax(r#"write it as {"field": value}"#.into())),
            Err(error) => Err(QueryError::Syntax(error.to_string())),
        }
    }

    pub fn matches(&self, document: &RawDocument) -> bool {
        self.condition.holds(document.into())
    }

    /// The query as it was given.
    pub fn source(&self) -> &RawDocument {
        &self.source
    }
}

impl PartialEq for Query {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

impl Eq for Query {}

impl fmt::Debug for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.value().fmt(f)
    }
}
