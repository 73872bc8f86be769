//! A value as bare text, for an index id or a template.

use bson::spec::ElementType as Kind;
use sha2::{Digest, Sha256};

use crate::{
    Value,
    json::{self, Format, scalar},
    number::Number,
};

const MAX_ID_BYTES: usize = 512;

/// A string as itself, a number as its digits, a document or an array as canonical Extended JSON, and the rest as in
/// plain JSON without the quotes.
pub fn text(value: Value<'_>) -> String {
    if let Some(number) = Number::of(value) {
        return number.digits();
    }
    match value.kind() {
        Kind::String => scalar::valid_utf8(value.string_bytes()).into_owned(),
        Kind::EmbeddedDocument | Kind::Array => json::to_string(value, Format::Extended),
        Kind::ObjectId | Kind::DateTime | Kind::Binary => json::to_string(value, Format::Plain).replace('"', ""),
        _ => json::to_string(value, Format::Plain),
    }
}

/// The index id of a document with this `_id`.
pub fn id_text(id: Value<'_>) -> String {
    bounded_id(text(id))
}

/// The text itself if an index takes it as an id, and otherwise its hash.
pub fn bounded_id(text: String) -> String {
    if (1..=MAX_ID_BYTES).contains(&text.len()) {
        text
    } else {
        format!("sha256:{}", hex::encode(Sha256::digest(text)))
    }
}

/// Epoch milliseconds as `2026-03-01T10:15:00.123Z`, clamped to the years 0 to 9999.
pub fn date_text(millis: i64) -> String {
    scalar::date(millis).into_iter().map(char::from).collect()
}
