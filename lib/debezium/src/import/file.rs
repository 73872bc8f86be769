//! Reads the forms in which a connector is configured, into Kafka Connect's keys.

use std::{collections::BTreeMap, path::Path};

use java_properties::PropertiesIter;
use opgate_config::{Problem, read_text};
use serde_json::Value;

const JSON_CONVERTER: &str = "org.apache.kafka.connect.json.JsonConverter";

/// The keys of Debezium 1, and today's.
const RENAMED: &[(&str, &str)] = &[
    ("mongodb.name", "topic.prefix"),
    ("database.whitelist", "database.include.list"),
    ("database.blacklist", "database.exclude.list"),
    ("collection.whitelist", "collection.include.list"),
    ("collection.blacklist", "collection.exclude.list"),
    ("field.blacklist", "field.exclude.list"),
    ("bootstrap.servers", "producer.override.bootstrap.servers"),
];

/// Debezium Server's prefixes, and Kafka Connect's.
const SERVER_PREFIXES: &[(&str, &str)] = &[
    ("debezium.source.", ""),
    ("debezium.transforms", "transforms"),
    ("debezium.sink.kafka.producer.", "producer.override."),
    ("debezium.format.key", "key.converter"),
    ("debezium.format.value", "value.converter"),
    ("debezium.format.schemas.enable", "converter.schemas.enable"),
];

pub fn read(path: &Path) -> Result<BTreeMap<String, String>, Problem> {
    let file = path.display().to_string();
    let text = read_text(path).map_err(|cause| {
        Problem::of_file(&file, format!("cannot read it: {cause}"), "name a connector's JSON or properties file")
    })?;
    // JSON with a comment or other text before it must be reported as JSON.
    let is_json = text.trim_start().starts_with(['{', '[']) || text.contains("\"connector.class\":");
    let pairs = if is_json { json(&file, &text) } else { properties(&file, &text) };
    Ok(as_connect(pairs?))
}

/// The body of a request to Kafka Connect's REST API: the settings, or `{name, config}`.
fn json(file: &str, text: &str) -> Result<Vec<(String, String)>, Problem> {
    let whole: Value = serde_json::from_str(text).map_err(|error| {
        let cause = error.to_string();
        let message = format!("it is not valid JSON: {}", cause.split(" at line").next().unwrap_or_default());
        let problem = Problem::of_file(file, message, "correct it as Kafka Connect would need it");
        let unseen = Problem::of_no_break_space(file, text).filter(|space| space.line == error.line());
        unseen.unwrap_or(Problem { line: error.line(), column: error.column().max(1), ..problem })
    })?;
    let shape = "write the settings as text values, by themselves or under `config`";
    let Some(settings) = whole.get("config").unwrap_or(&whole).as_object() else {
        return Err(Problem::of_file(file, "it is not one connector's settings", shape));
    };
    let name = whole.as_object().and_then(|whole| whole.get_key_value("name"));
    let given = name.into_iter().chain(settings).filter(|(_, value)| !value.is_null());
    let pair = |(key, value): (&String, &Value)| match value {
        Value::String(text) => Ok((key.clone(), text.clone())),
        Value::Array(_) | Value::Object(_) => Err(Problem::of_file(file, format!("{key:?} is not text"), shape)),
        other => Ok((key.clone(), other.to_string())),
    };
    given.map(pair).collect()
}

fn properties(file: &str, text: &str) -> Result<Vec<(String, String)>, Problem> {
    let mut pairs = Vec::new();
    let mut lines = PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8);
    // The parser's message may quote a password.
    lines.read_into(|key, value| pairs.push((key, value))).map_err(|error| Problem {
        line: error.line_number().unwrap_or(1),
        column: 1,
        ..Problem::of_file(file, "this line has a malformed `\\u` escape", "write a backslash as `\\\\`")
    })?;
    match Problem::of_no_break_space(file, text) {
        Some(space) if pairs.iter().any(|(key, _)| key.contains('\u{a0}')) => Err(space),
        _ => Ok(pairs),
    }
}

/// As in Java, the last of two equal keys counts. An empty value is one that is not set.
fn as_connect(pairs: Vec<(String, String)>) -> BTreeMap<String, String> {
    let is_server = pairs.iter().any(|(key, _)| key.starts_with("debezium.source."));
    let mut settings = BTreeMap::new();
    for (key, value) in pairs {
        let renamed = SERVER_PREFIXES.iter().find_map(|(old, new)| Some(format!("{new}{}", key.strip_prefix(old)?)));
        settings.insert(renamed.unwrap_or(key), value.trim().to_owned());
    }
    // A word with no value is a stray line, which is reported.
    settings.retain(|key, value| {
        !value.is_empty() || !(key.contains('.') || ["name", "transforms"].contains(&key.as_str()))
    });
    for (old, new) in RENAMED {
        if let Some(value) = settings.remove(*old) {
            settings.entry((*new).to_owned()).or_insert(value);
        }
    }
    // Debezium Server and the embedded engine have no worker whose converters they could inherit.
    let schemas = settings.remove("converter.schemas.enable");
    for key in ["key.converter", "value.converter"].into_iter().filter(|_| is_server || schemas.is_some()) {
        let converter = settings.entry(key.to_owned()).or_insert_with(|| "json".to_owned());
        if converter == "json" {
            *converter = JSON_CONVERTER.to_owned();
        }
        if let Some(schemas) = &schemas {
            settings.entry(format!("{key}.schemas.enable")).or_insert_with(|| schemas.clone());
        }
    }
    settings
}
