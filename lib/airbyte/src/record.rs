//! A document as a record that matches the catalog's schema.

use bson::spec::ElementType as Kind;
use opgate_event::{
    Value, date_text,
    json::{self, Format},
    text,
};
use serde_json::{Value as Json, json};

use crate::field_type::FieldType;
use crate::{
    change_cursor::ChangeCursor,
    configured::{CURSOR, ConfiguredStream, DELETED_AT, UPDATED_AT},
    messages::now,
};

/// The values of a record's `_ab_cdc_` fields.
#[derive(Clone, Copy)]
pub struct Stamp {
    /// When the change happened, in epoch milliseconds.
    pub time: i64,
    pub cursor: ChangeCursor,
    pub is_delete: bool,
}

/// Appends one line, and returns whether any value was replaced by null. The record's `meta` lists those fields.
pub fn write(out: &mut Vec<u8>, stream: &ConfiguredStream, document: Value<'_>, stamp: Option<Stamp>) -> bool {
    out.extend_from_slice(br#"{"type":"RECORD","record":{"stream":"#);
    json::string(out, &stream.name);
    if let Some(namespace) = &stream.namespace {
        out.extend_from_slice(br#","namespace":"#);
        json::string(out, namespace);
    }
    out.extend_from_slice(format!(r#","emitted_at":{},"data":{{"#, now()).as_bytes());
    let mut nulled = Vec::new();
    for (key, value) in document.fields() {
        let name = String::from_utf8_lossy(key);
        if stamp.is_some() && [UPDATED_AT, DELETED_AT, CURSOR].contains(&&*name) {
            continue;
        }
        json::string(out, &name);
        out.push(b':');
        if !write_as(out, value, stream.types.get(key).copied()) {
            nulled.push(json!({"field": name, "change": "NULLED", "reason": "SOURCE_SERIALIZATION_ERROR"}));
        }
        out.push(b',');
    }
    if let Some(Stamp { time, cursor: ChangeCursor(cursor), is_delete }) = stamp {
        let time = Json::from(date_text(time));
        let deleted = if is_delete { &time } else { &Json::Null };
        out.extend_from_slice(
            format!(r#""{UPDATED_AT}":{time},"{DELETED_AT}":{deleted},"{CURSOR}":{cursor}"#).as_bytes(),
        );
    }
    out.pop_if(|last| *last == b',');
    out.push(b'}');
    if !nulled.is_empty() {
        out.extend_from_slice(format!(r#","meta":{}"#, json!({"changes": nulled})).as_bytes());
    }
    out.extend_from_slice(b"}}\n");
    !nulled.is_empty()
}

/// Writes a value as its declared type. If it does not fit that type, writes null and returns false.
fn write_as(out: &mut Vec<u8>, value: Value<'_>, promised: Option<FieldType>) -> bool {
    let kind = value.kind();
    let is_empty = matches!(kind, Kind::Null | Kind::Undefined);
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    match (promised, kind) {
        _ if is_empty => out.extend_from_slice(b"null"),
        (None, _)
        | (Some(FieldType::String), Kind::String)
        | (Some(FieldType::Boolean), Kind::Boolean)
        | (Some(FieldType::Integer | FieldType::Number), Kind::Int32 | Kind::Int64)
        | (Some(FieldType::DateTime), Kind::DateTime)
        | (Some(FieldType::Object), Kind::EmbeddedDocument)
        | (Some(FieldType::Array), Kind::Array) => json::value(out, value, Format::Plain),
        (Some(FieldType::Number), Kind::Double | Kind::Decimal128) => {
            json::value(out, value, Format::Plain);
            return !out.ends_with(b"null");
        }
        (Some(FieldType::Integer), Kind::Double | Kind::Decimal128) if is_digits(&text(value)) => {
            out.extend_from_slice(text(value).as_bytes());
        }
        (Some(FieldType::DateTime), Kind::String) if text(value).parse::<jiff::Timestamp>().is_ok() => {
            json::value(out, value, Format::Plain);
        }
        (Some(FieldType::String), Kind::EmbeddedDocument | Kind::Array) => {
            json::string(out, &json::to_string(value, Format::Plain));
        }
        (Some(FieldType::String), _) => json::string(out, &text(value)),
        _ => {
            out.extend_from_slice(b"null");
            // Discovery treats an empty string as null, whatever the field's type, so this loses nothing.
            return value.as_str().is_some_and(|text| text.is_empty());
        }
    }
    true
}
