//! The streams that a connection asks for.

use std::collections::HashMap;

use serde_json::{Value as Json, json};

use crate::{failure::Failure, field_type::FieldType};

pub const CURSOR: &str = "_ab_cdc_cursor";
pub const UPDATED_AT: &str = "_ab_cdc_updated_at";
pub const DELETED_AT: &str = "_ab_cdc_deleted_at";

pub struct ConfiguredStream {
    pub name: String,
    pub namespace: Option<String>,
    pub mode: Mode,
    /// Whether its `cursor_field` is [`CURSOR`].
    pub names_cursor: bool,
    /// The type that the catalog declares for each field.
    pub types: HashMap<Vec<u8>, FieldType>,
}

pub enum Mode {
    FullRefresh,
    Cursor(String),
    Changes,
}

pub fn streams(catalog: &Json) -> Result<Vec<ConfiguredStream>, Failure> {
    let streams = catalog["streams"].as_array();
    streams.ok_or_else(|| Failure::Input("the catalog needs a list of `streams`".into()))?.iter().map(stream).collect()
}

fn stream(entry: &Json) -> Result<ConfiguredStream, Failure> {
    let Some(name) = entry["stream"]["name"].as_str() else {
        let shape = r#"{"stream": {"name": …}, "sync_mode": …}"#;
        return Err(Failure::Input(format!("`read` takes a configured catalog, whose streams are {shape}")));
    };
    let refuse = |why: &str| Err(Failure::Input(format!("the stream `{name}` {why}")));
    let cursor = match &entry["cursor_field"] {
        Json::Null => &[],
        Json::Array(path) => path.as_slice(),
        field => std::slice::from_ref(field),
    };
    let is_top_level = |field: &str| !field.is_empty() && !field.starts_with('$') && !field.contains(['.', '\0']);
    let mode = match (entry["sync_mode"].as_str(), cursor) {
        (Some("full_refresh"), _) => Mode::FullRefresh,
        (Some("incremental"), []) => Mode::Changes,
        (Some("incremental"), [field]) if field == CURSOR || field == UPDATED_AT => Mode::Changes,
        (Some("incremental"), [Json::String(field)]) if is_top_level(field) => Mode::Cursor(field.clone()),
        (Some("incremental"), _) => return refuse("needs one top-level field as its `cursor_field`"),
        _ => return refuse("needs a `sync_mode` of `full_refresh` or `incremental`"),
    };
    let properties = entry["stream"]["json_schema"]["properties"].as_object().into_iter().flatten();
    let types = properties.filter_map(|(field, schema)| Some((field.clone().into(), FieldType::of_schema(schema)?)));
    let namespace = entry["stream"]["namespace"].as_str().map(str::to_owned);
    let names_cursor = cursor == [CURSOR];
    Ok(ConfiguredStream { name: name.to_owned(), namespace, mode, names_cursor, types: types.collect() })
}

impl ConfiguredStream {
    pub fn descriptor(&self) -> Json {
        match &self.namespace {
            Some(namespace) => json!({"name": self.name, "namespace": namespace}),
            None => json!({"name": self.name}),
        }
    }
}
