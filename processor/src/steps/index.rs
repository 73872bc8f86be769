//! Documents fetched with one query, and found again by the value of a field, as MongoDB compares values.

use std::sync::Arc;

use bson::RawDocumentBuf;
use opgate_event::{Doc, DocBuilder, Value, compare, is_literal, join_values};
use opgate_script::{FindError, Finder, Search};

/// What one batch may fetch. A batch that needs more is split.
pub const MAX_BYTES: usize = 32 << 20;

/// The documents whose `field` has one of the values, passed through the stages.
pub async fn fetch(
    finder: &Arc<dyn Finder>,
    (db, collection): (&str, &str),
    field: &str,
    mut values: Vec<Value<'_>>,
    stages: Vec<RawDocumentBuf>,
) -> Result<Vec<Doc>, FindError> {
    values.retain(|value| is_literal(*value));
    values.sort_unstable_by(|a, b| compare(*a, *b));
    values.dedup();
    if values.is_empty() {
        return Ok(Vec::new());
    }
    let mut stage = DocBuilder::new();
    stage.document("$match", |filter| filter.document(field, |condition| condition.array("$in", values)));
    let pipeline = std::iter::once(stage.finish()).chain(stages).collect();
    finder
        .aggregate(Search { db: db.to_owned(), collection: collection.to_owned(), pipeline, max_bytes: MAX_BYTES })
        .await
}

pub fn id(document: &Doc) -> Value<'_> {
    document.value().get("_id").unwrap_or(Value::NULL)
}

/// Each value of the field with the index of its document, sorted by value.
pub struct Index<'a>(Vec<(Value<'a>, usize)>);

impl<'a> Index<'a> {
    pub fn new(documents: &'a [Doc], field: &str) -> Self {
        Self::by(documents, |document| join_values(document.value(), field))
    }

    pub fn by(documents: &'a [Doc], values: impl Fn(&'a Doc) -> Vec<Value<'a>>) -> Self {
        let mut entries = Vec::new();
        for (at, document) in documents.iter().enumerate() {
            entries.extend(values(document).into_iter().map(|value| (value, at)));
        }
        entries.sort_by(|a, b| compare(a.0, b.0));
        Self(entries)
    }

    /// The indexes of the documents that have any of these values, ascending.
    pub fn find<'v>(&self, values: impl IntoIterator<Item = Value<'v>>) -> Vec<usize> {
        let mut found = Vec::new();
        for value in values {
            let start = self.0.partition_point(|entry| compare(entry.0, value).is_lt());
            let end = self.0.partition_point(|entry| compare(entry.0, value).is_le());
            found.extend(self.0[start..end].iter().map(|entry| entry.1));
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}
