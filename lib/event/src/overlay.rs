//! Writes an update's changes into a document: the one from just before the update, or one that was read later.

use std::collections::HashMap;

use bson::{RawDocument, spec::ElementType as Kind};

use crate::{
    Doc, DocBuilder, MAX_DEPTH, Value,
    changes::{Edit, Step, edits, position, shows, steps},
};

/// MongoDB itself pads an array with no more nulls than this.
const MAX_PADDING: usize = 1_500_000;

/// Applies an update's changes to a document that was read later, so that it shows what the update wrote.
///
/// An edit inside an array is left out, because the elements may have moved since. So is one whose parent is no longer
/// a document. Every array in the result is thus one that MongoDB held: the stored one, or one that the update set.
///
/// When nothing has overwritten the changes, which is usual, the document is shared and not copied.
pub fn overlay(document: &Doc, changes: &RawDocument) -> Doc {
    if shows(document, changes) {
        return document.clone();
    }
    let mut root = Node::of(changes.into());
    root.keep_fields_of(document.value());
    root.applied_to(document, changes)
}

/// Applies every edit, and creates missing parents. Given the document before an update, it returns the one after.
pub fn apply_changes(document: &Doc, changes: &RawDocument) -> Doc {
    Node::of(changes.into()).applied_to(document, changes)
}

/// The edits at and below one path.
#[derive(Default)]
struct Node<'a> {
    /// New fields are added in the order of the update.
    order: usize,
    edit: Option<Edit<'a>>,
    /// Something below is set, so this path must exist.
    writes: bool,
    is_position: bool,
    children: HashMap<&'a [u8], Node<'a>>,
}

impl<'a> Node<'a> {
    fn of(changes: Value<'a>) -> Self {
        let mut root = Self::default();
        for (order, (path, edit)) in edits(changes).enumerate() {
            let node = steps(path, changes).take(MAX_DEPTH).fold(&mut root, |node, Step { name, is_position }| {
                node.writes |= matches!(edit, Edit::Set(_));
                node.children.entry(name).or_insert_with(|| Self { order, is_position, ..Self::default() })
            });
            node.edit = Some(edit);
        }
        root
    }

    /// Drops the edits whose parent is not a document in `current`: it is an array, has another type now, or is gone.
    fn keep_fields_of(&mut self, current: Value<'_>) {
        let stored: HashMap<_, _> = current.fields().filter(|(name, _)| self.children.contains_key(name)).collect();
        self.children.retain(|name, child| match (child.edit, stored.get(name)) {
            // The name looks like an array index. Keep the edit only if the parent now has a field of that name.
            (_, None) if child.is_position => false,
            (Some(Edit::Set(_) | Edit::Remove), _) => true,
            (None, Some(&inner)) if inner.is_document() => {
                child.keep_fields_of(inner);
                true
            }
            _ => false,
        });
    }

    fn applied_to(&self, document: &Doc, changes: &RawDocument) -> Doc {
        let mut out = DocBuilder::with_capacity(document.as_bytes().len() + changes.as_bytes().len());
        self.write_fields(&mut out, document.value());
        out.finish().into()
    }

    fn write(&self, out: &mut DocBuilder, key: &[u8], current: Option<Value<'_>>) {
        match (self.edit, current) {
            (Some(Edit::Set(value)), _) => out.push(key, value),
            (Some(Edit::Remove), _) => {}
            (_, Some(document)) if document.is_document() => out.document(key, |out| self.write_fields(out, document)),
            (_, Some(array)) if array.is_array() && (self.is_positional() || !self.writes) => {
                out.nest(Kind::Array, key, |out| self.write_items(out, array));
            }
            // The parent is missing, or has another type.
            _ if self.writes && self.is_positional() => {
                out.nest(Kind::Array, key, |out| self.write_items(out, Value::NULL));
            }
            _ if self.writes => out.document(key, |out| self.write_fields(out, Value::NULL)),
            (_, Some(other)) => out.push(key, other),
            (_, None) => {}
        }
    }

    fn is_positional(&self) -> bool {
        self.children.keys().all(|key| position(key).is_some_and(|index| index < MAX_PADDING))
    }

    fn creates(&self) -> bool {
        self.writes || matches!(self.edit, Some(Edit::Set(_)))
    }

    fn write_fields(&self, out: &mut DocBuilder, current: Value<'_>) {
        let mut left: HashMap<_, _> = self.children.iter().map(|(&key, child)| (key, child)).collect();
        for (key, value) in current.fields() {
            match left.remove(key) {
                Some(child) => child.write(out, key, Some(value)),
                None => out.push(key, value),
            }
        }
        let mut new: Vec<_> = left.into_iter().collect();
        new.sort_unstable_by_key(|(_, child)| child.order);
        for (key, child) in new {
            child.write(out, key, None);
        }
    }

    fn write_items(&self, out: &mut DocBuilder, current: Value<'_>) {
        let kept = if let Some(Edit::Truncate(size)) = self.edit { size } else { usize::MAX };
        let mut items = current.items().take(kept);
        let written = self.children.iter().filter(|(_, child)| child.creates());
        let needed = written.filter_map(|(key, _)| position(key)).max().map_or(0, |last| last + 1);
        let mut digits = itoa::Buffer::new();
        for index in 0.. {
            let Some(item) = items.next().or((index < needed).then_some(Value::NULL)) else { break };
            let key = digits.format(index).as_bytes();
            match self.children.get(key) {
                Some(Node { edit: Some(Edit::Remove), .. }) => out.push(key, Value::NULL),
                Some(child) => child.write(out, key, Some(item)),
                None => out.push(key, item),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use bson::{RawDocumentBuf, rawdoc};

    use super::*;

    #[track_caller]
    fn check(stored: RawDocumentBuf, changes: RawDocumentBuf, expected: RawDocumentBuf) {
        assert_eq!(overlay(&stored.into(), &changes), expected.into());
    }

    #[test]
    fn the_update_wins_over_what_came_later() {
        check(
            rawdoc! {"status": "shipped", "box": {"open": false, "size": 2}, "note": "back", "tags": [1]},
            rawdoc! {"updated": {"status": "paid", "box.open": true, "z": 1, "tags": [2]}, "removed": ["note", "q.r"]},
            rawdoc! {"status": "paid", "box": {"open": true, "size": 2}, "tags": [2], "z": 1},
        );
    }

    #[test]
    fn an_array_or_a_parent_of_another_type_stays_as_it_is_stored() {
        let stored = rawdoc! {"a": [1, {"n": 2}, 3], "b": [], "c": 5, "d": {"x": 1}};
        let updated = rawdoc! {"a.1.n": 9, "b.3": 3, "c.x": 1, "d.0": 1, "gone.x": 1};
        check(stored.clone(), rawdoc! {"updated": updated, "truncated": [{"field": "a", "newSize": 2}]}, stored);
    }

    #[test]
    fn a_name_may_hold_a_dot_or_be_a_number() {
        let paths = rawdoc! {"a.b.c": ["a.b", "c"], "years.2026": ["years", "2026"]};
        let changes = rawdoc! {"updated": {"a.b.c": 2, "years.2026": 2}, "disambiguatedPaths": paths};
        check(rawdoc! {"a.b": {"c": 1}, "years": {}}, changes, rawdoc! {"a.b": {"c": 2}, "years": {"2026": 2}});
    }

    #[test]
    fn a_current_document_is_not_copied() {
        let stored = Doc::from(rawdoc! {"a": [{"b": 1}]});
        let laid = overlay(&stored, &rawdoc! {"updated": {"a.0.b": 1}, "removed": ["c"]});
        assert!(std::ptr::eq(stored.as_bytes(), laid.as_bytes()));
    }

    #[test]
    fn applying_creates_missing_parents() {
        let applied = apply_changes(&rawdoc! {"a": 5}.into(), &rawdoc! {"updated": {"a.x": 1, "b.1": 1}});
        assert_eq!(applied, rawdoc! {"a": {"x": 1}, "b": [null, 1]}.into());
    }
}
