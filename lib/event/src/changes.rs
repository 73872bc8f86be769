//! What an update's `changes` say: the edits that they list, and the paths that those touch.

use bson::{RawDocument, spec::ElementType as Kind};

use crate::Value;

/// Each check of an edit scans the document, so a longer list is not checked.
const MAX_CHECKED_EDITS: usize = 64;

#[derive(Clone, Copy)]
pub(crate) enum Edit<'a> {
    Set(Value<'a>),
    Remove,
    Truncate(usize),
}

/// One name in an edit's path.
#[derive(Clone, Copy)]
pub(crate) struct Step<'a> {
    pub name: &'a [u8],
    /// The name is an array index. Before MongoDB 6.1, a change stream cannot tell one from a field named `3`.
    pub is_position: bool,
}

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

/// True only if the document holds everything that the update wrote. A very long update gives false.
pub fn shows(document: &RawDocument, changes: &RawDocument) -> bool {
    let (document, changes) = (Value::from(document), Value::from(changes));
    edits(changes).enumerate().all(|(count, (path, edit))| {
        let current = || steps(path, changes).try_fold(document, |parent, step| parent.get(step.name));
        count < MAX_CHECKED_EDITS
            && match edit {
                Edit::Set(value) => current() == Some(value),
                Edit::Remove => current().is_none(),
                Edit::Truncate(size) => current().is_some_and(|array| array.items().count() == size),
            }
    })
}

/// Whether the update changed part of an array, as opposed to setting it whole.
pub(crate) fn edits_an_array(changes: &RawDocument) -> bool {
    edits(changes.into()).any(|(path, edit)| {
        matches!(edit, Edit::Truncate(_)) || steps(path, changes.into()).any(|step| step.is_position)
    })
}

/// Each edit with its dotted path.
pub(crate) fn edits(changes: Value<'_>) -> impl Iterator<Item = (&[u8], Edit<'_>)> {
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
pub(crate) fn steps<'a>(path: &'a [u8], changes: Value<'a>) -> impl Iterator<Item = Step<'a>> {
    let mut known = changes.get("disambiguatedPaths").and_then(|all| all.get(path)).unwrap_or(Value::NULL).items();
    let mut rest = Some(path);
    std::iter::from_fn(move || {
        let text = rest?;
        let field = known.next().filter(|name| name.kind() == Kind::String);
        let length = match field {
            Some(name) => name.string_bytes().len(),
            None => text.iter().position(|&byte| byte == b'.').unwrap_or(text.len()),
        };
        rest = text.get(length + 1..);
        let (name, is_first) = (text.get(..length)?, text.len() == path.len());
        Some(Step { name, is_position: field.is_none() && !is_first && position(name).is_some() })
    })
}

pub(crate) fn position(part: &[u8]) -> Option<usize> {
    let canonical = matches!(part, [b'0'] | [b'1'..=b'9', ..]);
    canonical.then(|| str::from_utf8(part).ok()?.parse().ok())?
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;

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
