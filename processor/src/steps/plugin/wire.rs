//! Converts events for a plugin, and applies the plugin's results to them.

use bson::RawBson;
use opgate_event::{
    Doc, Event, Location, MAX_DEPTH, Payload, Value,
    json::{self, Format},
};
use opgate_proto::v1::{PluginEvent, PluginLocation, PluginResult, plugin_result::Document};

use super::json::parse;
use crate::{batch::Misuse, steps::meta};

const FIX: &str = "correct the plugin, then replay the dead letter";

pub fn event(event: &Event) -> PluginEvent {
    let mut text = Vec::with_capacity(event.size() * 5 / 4);
    json::event(&mut text, event, Format::Plain);
    PluginEvent {
        id: event.id.to_string(),
        op: event.op.name().to_owned(),
        db: event.namespace.db.clone(),
        collection: event.namespace.collection.clone(),
        json: String::from_utf8(text).expect("the JSON writer replaces invalid UTF-8"),
        document_bson: event.document.as_ref().map(|document| document.as_bytes().to_vec()).unwrap_or_default(),
        replayed: event.replayed,
        traceparent: event.traceparent(),
    }
}

pub fn apply(event: &mut Event, result: PluginResult) -> Result<(), Misuse> {
    let wrong = |field: &str, why: &str| (format!("the plugin's `{field}` {why}"), FIX);
    if !result.error.is_empty() {
        return Err((format!("the plugin rejected the event: {:.500}", result.error), FIX));
    }
    if result.drop {
        event.excluded = true;
        return Ok(());
    }
    match result.document.filter(|_| event.document.is_some()) {
        Some(Document::DocumentJson(text)) => match parse(&text).map_err(|why| wrong("document_json", why))? {
            RawBson::Document(document) => meta::replace_document(event, document.into())?,
            _ => return Err(wrong("document_json", "is not an object")),
        },
        Some(Document::DocumentBson(bytes)) => {
            let document = Doc::new(bytes.into()).ok().filter(|document| is_whole(document.value(), 0));
            meta::replace_document(event, document.ok_or_else(|| wrong("document_bson", "is not a BSON document"))?)?;
        }
        None => {}
    }
    match result.payload_json.map(|text| parse(&text)).transpose().map_err(|why| wrong("payload_json", why))? {
        Some(RawBson::Null) => return Err(wrong("payload_json", "is null; set `drop` to exclude the event")),
        Some(payload) => event.payload = Some(Payload::new(payload.as_raw_bson_ref())),
        None => {}
    }
    if let Some(location) = result.location {
        relocate(event.location.get_or_insert_default(), location);
    }
    Ok(())
}

fn relocate(old: &mut Location, new: PluginLocation) {
    *old = Location {
        index: new.index.or(old.index.take()),
        id: new.id.or(old.id.take()),
        routing: new.routing.or(old.routing.take()),
        parent: new.parent.or(old.parent.take()),
        pipeline: new.pipeline.or(old.pipeline.take()),
        version: new.version.or(old.version),
        version_type: new.version_type.or(old.version_type.take()),
        skip: new.skip || old.skip,
        failed: false,
    };
}

/// Whether the fields of every container fill it exactly. Later stages would silently stop at malformed bytes.
fn is_whole(value: Value, depth: usize) -> bool {
    let filled = || value.fields().map(|(name, inner)| name.len() + inner.bytes().len() + 2).sum::<usize>() + 5;
    !(value.is_document() || value.is_array())
        || depth < MAX_DEPTH && filled() == value.bytes().len() && value.items().all(|inner| is_whole(inner, depth + 1))
}
