//! `exclude_fields`: removes fields from an event's documents, and from what its update changed.

use std::borrow::Cow;

use opgate_config::ExcludedField;
use opgate_event::{Doc, DocBuilder, Event, MAX_DEPTH, Payload, Value};

/// Dotted paths, from the value at hand.
type Paths<'p> = [&'p [u8]];

pub fn apply<'e>(excluded: &[ExcludedField], event: &'e Event) -> Cow<'e, Event> {
    let applies = |field: &&ExcludedField| field.applies_to(&event.namespace);
    let paths: Vec<_> = excluded.iter().filter(applies).map(|field| field.path.as_bytes()).collect();
    if paths.is_empty() {
        return Cow::Borrowed(event);
    }
    let without = |document: &Doc| {
        let mut kept = DocBuilder::with_capacity(document.as_bytes().len());
        copy_fields(&mut kept, document.value(), &paths, 0);
        Doc::from(kept.finish())
    };
    let payload = event.payload.as_ref().map(|payload| {
        let mut holder = DocBuilder::new();
        copy(&mut holder, b"v", payload.get(), &paths, 0);
        Payload(holder.finish().into())
    });
    Cow::Owned(Event {
        document: event.document.as_ref().map(without),
        before: event.before.as_ref().map(without),
        changes: event.changes.as_ref().map(|all| changes(all.value(), &paths)),
        payload,
        ..event.clone()
    })
}

fn changes(all: Value<'_>, paths: &Paths<'_>) -> Doc {
    let part = |name: &str| all.get(name).unwrap_or(Value::NULL);
    let is_kept = |path: Value<'_>| below_dotted(paths, path.string_bytes()).is_some();
    let mut kept = DocBuilder::with_capacity(all.bytes().len());
    kept.document("updated", |updated| {
        for (path, value) in part("updated").fields() {
            if let Some(rest) = below_dotted(paths, path) {
                copy(updated, path, value, &rest, 0);
            }
        }
    });
    kept.array("removed", part("removed").items().filter(|path| is_kept(*path)));
    kept.array("truncated", part("truncated").items().filter(|array| array.get("field").is_some_and(is_kept)));
    kept.finish().into()
}

/// A path leads through arrays to each document in them.
fn copy(out: &mut DocBuilder, key: &[u8], value: Value<'_>, paths: &Paths<'_>, depth: usize) {
    if paths.is_empty() || !(value.is_document() || value.is_array()) {
        out.push(key, value);
    } else if depth >= MAX_DEPTH {
        out.push(key, Value::NULL);
    } else {
        out.nest(value.kind(), key, |inner| copy_fields(inner, value, paths, depth + 1));
    }
}

fn copy_fields(out: &mut DocBuilder, container: Value<'_>, paths: &Paths<'_>, depth: usize) {
    for (key, value) in container.fields() {
        if container.is_array() {
            copy(out, key, value, paths, depth);
        } else if let Some(rest) = below(paths, key) {
            copy(out, key, value, &rest, depth);
        }
    }
}

/// What is excluded inside the field. None if the field itself is.
fn below<'p>(paths: &Paths<'p>, key: &[u8]) -> Option<Vec<&'p [u8]>> {
    if paths.contains(&key) {
        return None;
    }
    Some(paths.iter().filter_map(|path| path.strip_prefix(key)?.strip_prefix(b".")).collect())
}

/// The same for an update's dotted path. A number in it may be an index or a key, so it is read both ways.
fn below_dotted<'p>(paths: &Paths<'p>, dotted: &[u8]) -> Option<Vec<&'p [u8]>> {
    dotted.split(|&byte| byte == b'.').try_fold(paths.to_vec(), |paths, key| {
        let mut rest = below(&paths, key)?;
        if key.iter().all(u8::is_ascii_digit) {
            rest.extend(paths);
            rest.sort_unstable();
            rest.dedup();
        }
        Some(rest)
    })
}
