//! Makes the events of a parent's items. No I/O.

use std::collections::HashMap;

use bson::rawdoc;
use opgate_config::Unwind;
use opgate_event::{Doc, DocBuilder, Event, EventId, Op, Value, bounded_id};
use opgate_mongo::state::items::item_key;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::batch::Misuse;

pub const MAX_ITEMS: usize = 10_000;
/// What the items of one parent, and of one batch, may hold together.
pub const MAX_BYTES: usize = 64 << 20;

/// One item of a document.
pub struct Item {
    pub id: String,
    pub document: Doc,
}

/// A path with its new value, or with None to remove it.
type Edit<'a> = (&'a str, Option<Value<'a>>);

/// The items of one of the event's documents: the current one, or the pre-image.
pub fn items(options: &Unwind, event: &Event, document: &Doc) -> Result<Vec<Item>, Misuse> {
    let mut names = options.path.split('.');
    let found = names.try_fold(document.value(), |parent, name| parent.get(name).filter(|_| parent.is_document()));
    let Some(array) = found.filter(|found| !found.is_null()) else { return Ok(Vec::new()) };
    // As in MongoDB's `$unwind`, any other value is an array of one.
    let values = if array.is_array() { array.items().take(MAX_ITEMS + 1).collect() } else { vec![array] };
    let path = &options.path;
    if values.len() > MAX_ITEMS {
        return Err((
            format!("`{path}` has more than {MAX_ITEMS} items"),
            "keep the items in a collection of their own",
        ));
    }
    let shared = document.as_bytes().len() - array.bytes().len() + changes_bytes(options, event);
    if shared * values.len() > MAX_BYTES {
        let cause = format!("the documents of the {} items of `{path}` would hold over 64 MiB", values.len());
        return Err((cause, "remove large fields in a step before `unwind`"));
    }
    let (mut items, mut positions) = (Vec::with_capacity(values.len()), HashMap::with_capacity(values.len()));
    let mut rendered = Event { document: None, ..event.clone() };
    for (position, value) in values.into_iter().enumerate() {
        let mut edits = vec![(path.as_str(), None), (options.into.as_str(), Some(value))];
        edits.extend(options.parent_id.as_deref().map(|field| (field, event.document_id())));
        let capacity = shared + value.bytes().len() + 64;
        // The template sees the parent's `_id`, which the item's id then replaces.
        let document = rendered.document.insert(edited(document.value(), &edits, capacity)).clone();
        let id = options.id.render(&rendered).map(bounded_id).map_err(|error| {
            (format!("cannot fill in `id` for item {position} of `{path}`: {error}"), "give every item that field")
        })?;
        if let Some(first) = positions.insert(id.clone(), position) {
            let cause = format!("items {first} and {position} of `{path}` have the same id");
            return Err((cause, "remove one of the two, or choose an `id` that tells them apart"));
        }
        let key = item_key(&id);
        items.push(Item { id, document: edited(document.value(), &[("_id", key.value().get("_id"))], capacity) });
    }
    Ok(items)
}

/// `before` is the item in the parent's pre-image.
pub fn put(options: &Unwind, parent: &Event, item: Item, before: Option<Doc>) -> Event {
    let value = item.document.value().at(&options.into);
    let changes = parent.changes.as_ref().map(|changes| item_changes(options, changes, value));
    let mut event = Event { document: Some(item.document), before, changes, ..of_item(parent, parent.id, &item.id) };
    // An id that a script chose for the parent would be shared by all its items.
    event.location = parent.location.clone();
    event.location.iter_mut().for_each(|location| location.id = None);
    event
}

/// `cause` is the parent's event that first lacked the item, so a delete that is sent again keeps its id.
pub fn delete(parent: &Event, id: &str, cause: EventId, before: Option<Doc>) -> Event {
    Event { op: Op::Delete, before, ..of_item(parent, EventId(!cause.0), id) }
}

/// Event ids reach users, who skip repeats by them, so they must never be computed in another way.
fn of_item(parent: &Event, cause: EventId, id: &str) -> Event {
    let mut details = DocBuilder::new();
    parent.details.iter().flat_map(|own| own.value().fields()).for_each(|(name, value)| details.push(name, value));
    details.push("parent", parent.id_key().unwrap_or_else(|| rawdoc! {}.into()).value());
    Event {
        id: EventId(xxh3_128_with_seed(&[&cause.0.to_le_bytes(), id.as_bytes()].concat(), 0)),
        key: Some(item_key(id)),
        details: Some(details.finish().into()),
        document: None,
        before: None,
        changes: None,
        payload: None,
        location: None,
        excluded: false,
        ..parent.clone()
    }
}

/// The update without its edits of the array. If there were any, it sets the whole item instead.
fn item_changes(options: &Unwind, changes: &Doc, item: Option<Value<'_>>) -> Doc {
    let (array, mut out) = (options.path.as_str(), DocBuilder::new());
    let is_left_out = |path: &[u8]| is_within(path, array) || is_within(path, &options.into);
    let is_named = |entry: &Value<'_>| entry.get("field").unwrap_or(*entry).as_raw_str().is_some_and(is_left_out);
    for (name, list) in changes.value().fields() {
        if list.is_array() {
            out.array(name, list.items().filter(|entry| !is_named(entry)));
            continue;
        }
        out.document(name, |out| {
            for (path, value) in list.fields().filter(|(path, _)| !is_left_out(path)) {
                match below(array, path).filter(|_| value.is_document()) {
                    Some(rest) => out.document(path, |out| write(out, value, &[(rest, None)])),
                    None => out.push(path, value),
                }
            }
            if let Some(item) = item.filter(|_| name == b"updated" && opgate_event::touches(changes, array)) {
                out.push(&options.into, item);
            }
        });
    }
    out.finish().into()
}

/// About how much of the update each item's event holds.
fn changes_bytes(options: &Unwind, event: &Event) -> usize {
    event.changes.as_ref().map_or(0, |changes| item_changes(options, changes, None).as_bytes().len())
}

fn is_within(path: &[u8], outer: &str) -> bool {
    path.strip_prefix(outer.as_bytes()).is_some_and(|rest| matches!(rest.first(), None | Some(b'.')))
}

/// What is left of `path` below `outer`.
fn below<'p>(path: &'p str, outer: &[u8]) -> Option<&'p str> {
    path.as_bytes().starts_with(outer).then(|| path.get(outer.len()..)?.strip_prefix('.'))?
}

fn edited(document: Value<'_>, edits: &[Edit<'_>], capacity: usize) -> Doc {
    let mut out = DocBuilder::with_capacity(capacity);
    write(&mut out, document, edits);
    out.finish().into()
}

/// Writes the document's fields with the edits applied in order. New fields come last.
fn write(out: &mut DocBuilder, document: Value<'_>, edits: &[Edit<'_>]) {
    for (name, value) in document.fields() {
        write_field(out, name, Some(value), edits);
    }
    for (at, (path, _)) in edits.iter().enumerate() {
        let name = first_name(path);
        if document.get(name).is_none() && !edits[..at].iter().any(|(earlier, _)| first_name(earlier) == name) {
            write_field(out, name.as_bytes(), None, edits);
        }
    }
}

fn first_name(path: &str) -> &str {
    path.split_once('.').map_or(path, |(first, _)| first)
}

fn write_field<'a>(out: &mut DocBuilder, name: &[u8], mut value: Option<Value<'a>>, edits: &[Edit<'a>]) {
    let mut inner = Vec::new();
    for &(path, new) in edits {
        if path.as_bytes() == name {
            value = new;
            inner.clear();
        } else if let Some(rest) = below(path, name).filter(|_| !name.contains(&b'.')) {
            inner.push((rest, new));
        }
    }
    let document = value.filter(|value| value.is_document());
    if inner.iter().any(|(_, new)| new.is_some() || document.is_some()) {
        out.document(name, |out| write(out, document.unwrap_or(Value::NULL), &inner));
    } else if let Some(value) = value {
        out.push(name, value);
    }
}
