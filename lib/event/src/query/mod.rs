//! MongoDB's query language, on raw BSON.

mod matcher;
mod parse;
mod pattern;
mod sieve;

use std::{fmt, sync::Arc};

use bson::{Document, RawDocument, RawDocumentBuf};

use self::matcher::Condition;
pub(crate) use self::matcher::Operand;
pub use self::{parse::type_name, sieve::Sieve};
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

/// What a query matches is tested against a real server, in the end-to-end suite.
#[cfg(test)]
mod tests {
    use bson::{doc, rawdoc};

    use super::*;

    #[test]
    fn an_unsupported_operator_is_named() {
        for (query, name) in [
            (doc! {"$where": "true"}, "$where"),
            (doc! {"$or": [{"a": {"$elemMatch": {"b": {"$near": 1}}}}]}, "$near"),
            (doc! {"a": {"$gt": 1, "b": 2}}, "b"),
        ] {
            assert_eq!(Query::from_document(&query), Err(QueryError::Operator(name.into())));
        }
    }

    #[test]
    fn deep_nesting_is_refused() {
        let deep = (0..2000).fold(rawdoc! {"$gt": 1}, |inner, _| rawdoc! {"$not": inner});
        assert_eq!(Query::compile(&rawdoc! {"a": deep}), Err(QueryError::TooDeep));
    }

    #[test]
    fn a_pattern_is_found_at_the_end_of_a_long_string() {
        let document = rawdoc! {"a": "x ".repeat(600_000) + "cat"};
        for pattern in [r"\bcat\b", "(cat$|dog$)"] {
            assert!(Query::from_document(&doc! {"a": {"$regex": pattern}}).unwrap().matches(&document), "{pattern}");
        }
    }
}
