//! An API's JSON as BSON. A key such as `$oid` in it is only a key.

use bson::{Bson, RawDocumentBuf, doc};
use opgate_event::Payload;
use serde_json::Value as Json;

/// None if the body is not JSON.
pub fn parse(body: &[u8]) -> Option<Json> {
    serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)).ok()
}

pub fn to_bson(json: Json) -> Bson {
    match json {
        Json::Null => Bson::Null,
        Json::Bool(flag) => flag.into(),
        Json::Number(number) => match number.as_i64() {
            Some(whole) => i32::try_from(whole).map_or(Bson::Int64(whole), Bson::Int32),
            None => number.as_f64().map_or(Bson::Null, Bson::Double),
        },
        Json::String(text) => text.into(),
        Json::Array(items) => Bson::Array(items.into_iter().map(to_bson).collect()),
        Json::Object(fields) => {
            Bson::Document(fields.into_iter().map(|(name, value)| (name, to_bson(value))).collect())
        }
    }
}

/// None if a key has a NUL, which BSON cannot hold.
pub fn to_payload(value: Bson) -> Option<Payload> {
    RawDocumentBuf::try_from(doc! {"v": value}).ok().map(|holder| Payload(holder.into()))
}
