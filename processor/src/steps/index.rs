//! Documents fetched with one query, and found again by the value of a field, as MongoDB compares values.

use std::sync::Arc;

use bson::spec::ElementType;
use opgate_event::{Doc, DocBuilder, Value, compare};
use opgate_script::{FindError, Finder, Search};

/// What one batch may fetch. A batch that needs more is split.
pub const MAX_BYTES: usize = 32 << 20;

/// The documents whose `field` has one of the values, in the order of their ids.
pub async fn fetch(
    finder: &Arc<dyn Finder>,
    (db, collection): (&str, &str),
    field: &str,
    mut values: Vec<Value<'_>>,
) -> Result<Vec<Doc>, FindError> {
    values.retain(|value| is_literal(*value));
    values.sort_unstable_by(|a, b| compare(*a, *b));
    values.dedup();
    if values.is_empty() {
        return Ok(Vec::new());
    }
    let mut stage = DocBuilder::new();
    stage.document("$match", |filter| filter.document(field, |condition| condition.array("$in", values)));
    let (db, collection) = (db.to_owned(), collection.to_owned());
    let mut found =
        finder.aggregate(Search { db, collection, pipeline: vec![stage.finish()], max_bytes: MAX_BYTES }).await?;
    found.sort_by(|a, b| compare(id(a), id(b)));
    Ok(found)
}

fn id(document: &Doc) -> Value<'_> {
    document.value().get("_id").unwrap_or(Value::NULL)
}

/// Inside `$in`, MongoDB would run a regex and refuse an operator. Null would match every document without the field.
fn is_literal(value: Value) -> bool {
    let is_operator = value.fields().next().is_some_and(|(name, _)| name.starts_with(b"$") && name != b"$ref");
    !is_operator && !matches!(value.kind(), ElementType::Null | ElementType::Undefined | ElementType::RegularExpression)
}

/// Every value at a dotted path, which passes through arrays. An array at its end gives its items.
pub fn values_at<'a>(value: Value<'a>, path: &str, out: &mut Vec<Value<'a>>) {
    let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
    match (value.get(name), rest) {
        (Some(inner), Some(rest)) => values_at(inner, rest, out),
        (Some(inner), None) if inner.is_array() => out.extend(inner.items()),
        (Some(inner), None) => out.push(inner),
        (None, _) if value.is_array() => {
            value.items().filter(|item| item.is_document()).for_each(|item| values_at(item, path, out));
        }
        (None, _) => {}
    }
}

/// Each value of the field with the index of its document, sorted by value.
pub struct Index<'a>(Vec<(Value<'a>, usize)>);

impl<'a> Index<'a> {
    pub fn new(documents: &'a [Doc], field: &str) -> Self {
        let (mut entries, mut values) = (Vec::new(), Vec::new());
        for (at, document) in documents.iter().enumerate() {
            values_at(document.value(), field, &mut values);
            entries.extend(values.drain(..).filter(|value| is_literal(*value)).map(|value| (value, at)));
        }
        entries.sort_by(|a, b| compare(a.0, b.0));
        Self(entries)
    }

    /// The indexes of the documents that have this value, ascending.
    pub fn find(&self, value: Value) -> impl Iterator<Item = usize> {
        let start = self.0.partition_point(|entry| compare(entry.0, value).is_lt());
        let end = self.0.partition_point(|entry| compare(entry.0, value).is_le());
        self.0[start..end].iter().map(|entry| entry.1)
    }
}
