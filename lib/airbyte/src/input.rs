//! The JSON files that Airbyte hands over, and the form of a stream's state.

use std::{fs::File, io::Read, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD};
use opgate_event::Doc;
use serde_json::Value as Json;

use crate::{configured::ConfiguredStream, failure::Failure};

/// Stored in every state, as `format`.
pub const STATE_FORMAT: u64 = 1;
const MAX_BYTES: u64 = 64 << 20;

/// A blank file reads as null.
pub fn read(path: &Path) -> Result<Json, Failure> {
    let refuse = |why: &dyn std::fmt::Display| Failure::Input(format!("cannot read {}: {why}", path.display()));
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(&error))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(refuse(&"it is larger than the limit of 64MiB"));
    }
    let text = opgate_config::decode_text(bytes).map_err(|error| refuse(&error))?;
    if text.trim().is_empty() {
        return Ok(Json::Null);
    }
    serde_json::from_str(&text).map_err(|error| refuse(&format_args!("it is not JSON: {error}")))
}

/// The stream's last state, or null. `all` is a list of state messages, one message, or an object by stream name.
pub fn state_of(all: &Json, stream: &ConfiguredStream) -> Result<Json, Failure> {
    let messages = match all {
        Json::Array(messages) => messages,
        Json::Object(_) | Json::Null => std::slice::from_ref(all),
        _ => return Err(Failure::Input("the state must be a list of Airbyte state messages".into())),
    };
    let messages = messages.iter().map(|message| if message["type"] == "STATE" { &message["state"] } else { message });
    if messages.clone().filter_map(|it| it["stream"].get("stream_descriptor")).any(|it| !it["name"].is_string()) {
        return Err(Failure::Input("each `stream_descriptor` in the state needs a `name`".into()));
    }
    let own = |message: &Json| {
        let Some(descriptor) = message["stream"].get("stream_descriptor") else {
            return message["data"].get(&stream.name).or(message.get(&stream.name)).cloned();
        };
        let namespaces = descriptor["namespace"].as_str().zip(stream.namespace.as_deref());
        let is_own = descriptor["name"] == stream.name && namespaces.is_none_or(|(theirs, ours)| theirs == ours);
        is_own.then(|| message["stream"]["stream_state"].clone())
    };
    let state = messages.rev().find_map(own).unwrap_or_default();
    if state["format"].as_u64().is_some_and(|format| format > STATE_FORMAT) {
        return Err(Failure::Input(format!("a newer Opgate wrote the state of `{}`; upgrade Opgate", stream.name)));
    }
    if state.is_null() || state.is_object() { Ok(state) } else { Err(damaged()) }
}

/// Encodes BSON as base64, because Airbyte keeps neither the key order nor every digit of the JSON in a state.
pub fn seal(document: &Doc) -> Json {
    STANDARD.encode(document.as_bytes()).into()
}

pub fn unseal(sealed: &Json) -> Result<Option<Doc>, Failure> {
    let document = || Doc::new(STANDARD.decode(sealed.as_str()?).ok()?.into()).ok();
    if sealed.is_null() { Ok(None) } else { document().map(Some).ok_or_else(damaged) }
}

pub fn damaged() -> Failure {
    Failure::Input("the stream's state is not one that Opgate wrote; clear the state to read it afresh".into())
}
