//! Tells apart documents that share an `_id`, as they may on different shards.

use bson::RawDocument;
use opgate_event::{Doc, Value, compare};

/// The one document among those with a key's `_id` that has the rest of the key too.
///
/// `changes` are those of the update that the key is from. An update can change the shard key, and its key then holds
/// the old values.
pub fn select<'d>(documents: &'d [Doc], key: &RawDocument, changes: Option<&RawDocument>) -> Option<&'d Doc> {
    let mut matching = documents.iter().filter(|document| has_key(document, key, changes));
    matching.next().filter(|_| matching.next().is_none())
}

fn has_key(document: &Doc, key: &RawDocument, changes: Option<&RawDocument>) -> bool {
    Value::from(key).fields().filter(|(path, _)| *path != b"_id").all(|(path, old)| {
        let path = String::from_utf8_lossy(path);
        // A shard key's missing field counts as null.
        let stored = document.value().at(&path).unwrap_or(Value::NULL);
        let expected = changes.map_or(Some(old), |changes| value_after(changes.into(), &path, old));
        expected.is_none_or(|expected| compare(stored, expected).is_eq())
    })
}

/// A field's value after an update. None if the update changed only a part of it.
fn value_after<'v>(changes: Value<'v>, path: &str, old: Value<'v>) -> Option<Value<'v>> {
    let updated = changes.get("updated").into_iter().flat_map(Value::fields);
    let removed = changes.get("removed").into_iter().flat_map(Value::items);
    for (changed, new) in updated.chain(removed.map(|name| (name.string_bytes(), Value::NULL))) {
        let changed = String::from_utf8_lossy(changed);
        if changed == path {
            return Some(new);
        }
        if let Some(rest) = inside(path, &changed) {
            return Some(new.at(rest).unwrap_or(Value::NULL));
        }
        if inside(&changed, path).is_some() {
            return None;
        }
    }
    Some(old)
}

/// The rest of `path`, if it lies inside `parent`.
fn inside<'p>(path: &'p str, parent: &str) -> Option<&'p str> {
    path.strip_prefix(parent)?.strip_prefix('.')
}

#[cfg(test)]
mod tests {
    use bson::{RawDocumentBuf, rawdoc};

    use super::*;

    fn check(key: RawDocumentBuf, changes: Option<RawDocumentBuf>, expected: Option<usize>) {
        let documents: Vec<Doc> =
            [rawdoc! {"_id": 1, "to": {"zone": 1}}, rawdoc! {"_id": 1, "to": {"zone": 2}}, rawdoc! {"_id": 1}]
                .map(Into::into)
                .into();
        assert_eq!(select(&documents, &key, changes.as_deref()), expected.map(|index| &documents[index]), "{key:?}");
    }

    #[test]
    fn the_shard_key_decides() {
        check(rawdoc! {"to.zone": 2.0, "_id": 1}, None, Some(1));
        check(rawdoc! {"to.zone": null, "_id": 1}, None, Some(2));
        check(rawdoc! {"to.zone": 3, "_id": 1}, None, None);
        check(rawdoc! {"_id": 1}, None, None);
    }

    #[test]
    fn an_update_of_the_shard_key_finds_the_new_one() {
        let key = || rawdoc! {"to.zone": 1, "_id": 1};
        check(key(), Some(rawdoc! {"updated": {"to.zone": 2}}), Some(1));
        check(key(), Some(rawdoc! {"updated": {"to": {"zone": 2}}}), Some(1));
        check(key(), Some(rawdoc! {"updated": {}, "removed": ["to"]}), Some(2));
        check(key(), Some(rawdoc! {"updated": {"to.zones": 2, "total": 2}}), Some(0));
    }
}
