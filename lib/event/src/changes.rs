//! What an update's `changes` say: which paths they touch, and what they make of a document.

use std::collections::HashMap;

use bson::{RawDocument, spec::ElementType as Kind};

use crate::{Doc, DocBuilder, MAX_DEPTH, Value};

/// MongoDB itself pads an array with no more nulls than this.
const MAX_PADDING: usize = 1_500_000;

/// Whether the update set, removed or truncated this dotted path, a parent of it or a child.
///
/// As in a query, the path may leave out array positions: `lines.price` is touched by `lines.2.price`.
pub fn touches(changes: &RawDocument, path: &str) -> bool {
    edits(changes.into()).any(|(changed, _)| {
        let mut wanted = path.as_bytes().split(|&byte| byte == b'.').peekable();
        changed.split(|&byte| byte == b'.').enumerate().all(|(depth, part)| match wanted.peek() {
            None => true,
            Some(&next) if next == part => wanted.next().is_some(),
            Some(next) => depth > 0 && position(part).is_some() && position(next).is_none(),
        })
    })
}

/// Lays an update's changes over a document that was read later, so that it shows what the update wrote.
///
/// When nothing has overwritten them, which is usual, the document is shared and not copied.
pub fn overlay(document: &Doc, changes: &RawDocument) -> Doc {
    let (current, changes) = (document.value(), Value::from(changes));
    // Each look-up scans the document, so a long list of edits is cheaper to apply than to check.
    let in_place = edits(changes)
        .enumerate()
        .all(|(count, (path, edit))| count < 64 && edit.holds_for(parts(path, changes).try_fold(current, Value::get)));
    if in_place {
        return document.clone();
    }
    let mut root = Node::default();
    for (order, (path, edit)) in edits(changes).enumerate() {
        let node = parts(path, changes).take(MAX_DEPTH).fold(&mut root, |node, part| {
            node.writes |= matches!(edit, Edit::Set(_));
            node.children.entry(part).or_insert_with(|| Node { order, ..Node::default() })
        });
        node.edit = Some(edit);
    }
    let mut out = DocBuilder::with_capacity(current.bytes().len() + changes.bytes().len());
    root.write_fields(&mut out, current);
    out.finish().into()
}

#[derive(Clone, Copy)]
enum Edit<'a> {
    Set(Value<'a>),
    Remove,
    Truncate(usize),
}

impl Edit<'_> {
    fn holds_for(self, current: Option<Value<'_>>) -> bool {
        match self {
            Self::Set(value) => current == Some(value),
            Self::Remove => current.is_none(),
            Self::Truncate(size) => current.is_none_or(|array| array.items().nth(size).is_none()),
        }
    }
}

fn edits(changes: Value<'_>) -> impl Iterator<Item = (&[u8], Edit<'_>)> {
    fn name(path: Value<'_>) -> Option<&[u8]> {
        (path.kind() == Kind::String).then(|| path.string_bytes())
    }
    let list = |name| changes.get(name).unwrap_or(Value::NULL);
    let updated = list("updated").fields().map(|(path, value)| (path, Edit::Set(value)));
    let removed = list("removed").items().filter_map(|path| Some((name(path)?, Edit::Remove)));
    let truncated = list("truncated").items().filter_map(|entry| {
        Some((name(entry.get("field")?)?, Edit::Truncate(entry.get("newSize")?.as_i64()?.try_into().ok()?)))
    });
    updated.chain(removed).chain(truncated)
}

/// Splits a path at its dots, but not at those that `disambiguatedPaths` shows to be inside a field's name.
fn parts<'a>(path: &'a [u8], changes: Value<'a>) -> impl Iterator<Item = &'a [u8]> {
    let mut known = changes.at("disambiguatedPaths").and_then(|all| all.get(path)).unwrap_or(Value::NULL).items();
    let mut rest = Some(path);
    std::iter::from_fn(move || {
        let text = rest?;
        let length = match known.next() {
            Some(name) if name.kind() == Kind::String => name.string_bytes().len(),
            _ => text.iter().position(|&byte| byte == b'.').unwrap_or(text.len()),
        };
        rest = text.get(length + 1..);
        text.get(..length)
    })
}

fn position(part: &[u8]) -> Option<usize> {
    let canonical = matches!(part, [b'0'] | [b'1'..=b'9', ..]);
    canonical.then(|| str::from_utf8(part).ok()?.parse().ok())?
}

/// The edits at and below one path.
#[derive(Default)]
struct Node<'a> {
    /// New fields are added in the order of the update.
    order: usize,
    edit: Option<Edit<'a>>,
    /// Something below is set, so this path must exist.
    writes: bool,
    children: HashMap<&'a [u8], Node<'a>>,
}

impl Node<'_> {
    fn write(&self, out: &mut DocBuilder, key: &[u8], current: Option<Value<'_>>) {
        match (self.edit, current) {
            (Some(Edit::Set(value)), _) => out.push(key, value),
            (Some(Edit::Remove), _) => {}
            (_, Some(document)) if document.is_document() => out.document(key, |out| self.write_fields(out, document)),
            (_, Some(array)) if array.is_array() && (self.is_positional() || !self.writes) => {
                out.nest(Kind::Array, key, |out| self.write_items(out, array));
            }
            // A later change removed the parent, or changed its kind.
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
            rawdoc! {"status": "shipped", "box": {"open": false, "size": 2}, "note": "back"},
            rawdoc! {"updated": {"status": "paid", "box.open": true, "z": 1, "y.x": 2}, "removed": ["note", "q.r"]},
            rawdoc! {"status": "paid", "box": {"open": true, "size": 2}, "z": 1, "y": {"x": 2}},
        );
        check(
            rawdoc! {"a": 5, "b": 5},
            rawdoc! {"updated": {"a.x": 1, "b.1": 1}},
            rawdoc! {"a": {"x": 1}, "b": [null, 1]},
        );
    }

    #[test]
    fn arrays_are_truncated_and_padded() {
        check(
            rawdoc! {"a": [1, {"n": 2}, 3, 4], "b": [1]},
            rawdoc! {"updated": {"a.1.n": 9, "b.2": 3}, "truncated": [{"field": "a", "newSize": 2}]},
            rawdoc! {"a": [1, {"n": 9}], "b": [1, null, 3]},
        );
    }

    #[test]
    fn a_dot_in_a_name_is_no_step_down() {
        let changes = rawdoc! {"updated": {"a.b.c": 2}, "disambiguatedPaths": {"a.b.c": ["a.b", "c"]}};
        check(rawdoc! {"a.b": {"c": 1}}, changes, rawdoc! {"a.b": {"c": 2}});
    }

    #[test]
    fn a_current_document_is_not_copied() {
        let stored = Doc::from(rawdoc! {"a": [{"b": 1}]});
        let laid = overlay(&stored, &rawdoc! {"updated": {"a.0.b": 1}, "removed": ["c"]});
        assert!(std::ptr::eq(stored.as_bytes(), laid.as_bytes()));
    }

    #[test]
    fn a_path_is_touched_through_its_parents_and_children() {
        let changes = rawdoc! {"updated": {"box.lid": 1, "lines.2.price": 1}, "removed": ["gone"]};
        for path in ["box", "box.lid", "box.lid.colour", "lines.price", "lines.2", "gone.too"] {
            assert!(touches(&changes, path), "{path}");
        }
        for path in ["bo", "box.li", "box.open", "lines.1", "lines.count", "lid"] {
            assert!(!touches(&changes, path), "{path}");
        }
    }
}
