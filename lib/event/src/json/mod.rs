//! Raw BSON straight to JSON. Conversion never fails: what JSON cannot hold is replaced, and counted.

pub mod scalar;
#[cfg(test)]
mod tests;
mod writer;

use std::fmt;

use bson::RawDocument;

use self::writer::{Style, Writer};
pub use self::{
    scalar::{count_lossy, lossy_values},
    writer::Format,
};
use crate::{Doc, Event, Transition, Value};

/// Appends the event as users receive it, with a `payload` only if it has one.
///
/// The format applies to what came from the database. `time` and `version` are strings in both.
pub fn event(out: &mut Vec<u8>, event: &Event, format: Format) {
    let part = |out: &mut Vec<u8>, label: &[u8], part: &Option<Doc>| {
        out.extend_from_slice(label);
        value(out, part.as_ref().map_or(Value::NULL, Doc::value), format);
    };
    out.extend_from_slice(b"{\"id\":\"");
    scalar::hex(out, &event.id.0.to_be_bytes());
    out.extend_from_slice(b"\",\"op\":\"");
    out.extend_from_slice(event.op.name().as_bytes());
    out.extend_from_slice(b"\",\"source\":");
    string(out, &event.namespace.source);
    out.extend_from_slice(b",\"db\":");
    string(out, &event.namespace.db);
    out.extend_from_slice(b",\"collection\":");
    match event.namespace.collection.as_str() {
        "" => out.extend_from_slice(b"null"),
        collection => string(out, collection),
    }
    part(out, b",\"key\":", &event.key);
    out.extend_from_slice(b",\"time\":\"");
    out.extend_from_slice(&scalar::date(event.time));
    out.extend_from_slice(b"\",\"version\":\"");
    out.extend_from_slice(itoa::Buffer::new().format(event.version).as_bytes());
    part(out, b"\",\"document\":", &event.document);
    part(out, b",\"before\":", &event.before);
    out.extend_from_slice(b",\"changes\":");
    match &event.changes {
        Some(changes) => document_without(out, changes, &["disambiguatedPaths"], format),
        None => out.extend_from_slice(b"null"),
    }
    part(out, b",\"details\":", event.shown_details());
    match event.transition.and_then(Transition::name) {
        Some(name) => out.extend([&b",\"transition\":\""[..], name.as_bytes(), b"\""].into_iter().flatten()),
        None => out.extend_from_slice(b",\"transition\":null"),
    }
    if let Some(payload) = &event.payload {
        out.extend_from_slice(b",\"payload\":");
        value(out, payload.get(), format);
    }
    out.push(b'}');
}

/// Appends the payload if a transform made one, and otherwise the event.
pub fn body(out: &mut Vec<u8>, of: &Event, format: Format) {
    match &of.payload {
        Some(payload) => value(out, payload.get(), format),
        None => event(out, of, format),
    }
}

pub fn value(out: &mut Vec<u8>, value: Value<'_>, format: Format) {
    Writer { out, style: Style::from(format) }.value(value, 0);
}

pub fn document(out: &mut Vec<u8>, document: &RawDocument, format: Format) {
    value(out, document.into(), format);
}

/// Appends a document, leaving out these top-level fields.
pub fn document_without(out: &mut Vec<u8>, document: &RawDocument, omit: &[&str], format: Format) {
    Writer { out, style: Style::from(format) }.container(document.into(), omit, 0);
}

/// Appends a quoted and escaped string.
pub fn string(out: &mut Vec<u8>, text: &str) {
    scalar::string(out, text.as_bytes());
}

pub fn to_string(of: Value<'_>, format: Format) -> String {
    let mut out = Vec::with_capacity(of.bytes().len() + 16);
    value(&mut out, of, format);
    String::from_utf8(out).expect("the writer replaces invalid UTF-8")
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&to_string(*self, Format::Extended))
    }
}
