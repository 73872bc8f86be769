//! The two transforms that have a counterpart: flattening, and the outbox router.

use serde_json::{Map, Value, json};

use super::settings::{Settings, in_template};

pub enum Transform {
    None,
    Flatten { keeps_deletes: bool },
    Outbox(Outbox),
}

pub struct Outbox {
    /// The sink's `topic`, `key`, `headers` and `value`.
    pub templates: Map<String, Value>,
    pub expands_json: bool,
}

impl Transform {
    /// Takes the options that it carries over, and leaves the others.
    pub fn read(settings: &mut Settings) -> Self {
        let mut found = Self::None;
        for name in settings.list("transforms") {
            let prefix = format!("transforms.{name}.");
            let class = settings.take(&format!("{prefix}type")).unwrap_or_default();
            match (&found, class.strip_prefix("io.debezium.connector.mongodb.transforms.")) {
                (Self::None, Some("ExtractNewDocumentState")) => found = flatten(settings, &prefix),
                (Self::None, Some("outbox.MongoEventRouter")) => found = Self::Outbox(outbox(settings, &prefix)),
                _ => {
                    settings.remaining.retain(|key, _| !key.starts_with(&prefix));
                    settings.notes.undecided(&format!(
                        "transforms.{name}: it is not applied; do the same with the sink's `topic`, `key` or `headers`, or a step"
                    ));
                }
            }
        }
        found
    }

    pub fn keeps(&self, op: &str) -> bool {
        match self {
            Self::None => true,
            Self::Flatten { keeps_deletes } => *keeps_deletes || op != "delete",
            Self::Outbox(_) => matches!(op, "insert" | "read"),
        }
    }
}

fn flatten(settings: &mut Settings, prefix: &str) -> Transform {
    settings.choice(&format!("{prefix}array.encoding"), &["array"]);
    settings.choice(&format!("{prefix}flatten.struct"), &["false"]);
    let deletes = settings.choice(&format!("{prefix}delete.tombstone.handling.mode"), &["tombstone", "drop"]);
    settings.notes.differs("An array whose items differ in type is flattened too. It stopped Debezium.");
    Transform::Flatten { keeps_deletes: deletes == "tombstone" }
}

fn outbox(settings: &mut Settings, prefix: &str) -> Outbox {
    let mut field = |option: &str, default: &str| {
        placeholder(&settings.take(&format!("{prefix}{option}")).unwrap_or_else(|| default.to_owned()))
    };
    let (id, key) = (field("collection.field.event.id", "_id"), field("collection.field.event.key", "aggregateid"));
    let (value, routed) =
        (field("collection.field.event.payload", "payload"), field("route.by.field", "aggregatetype"));
    // It names a field that only an additional placement would show.
    settings.take(&format!("{prefix}collection.field.event.type"));
    settings.choice(&format!("{prefix}route.topic.regex"), &["(?<routedByValue>.*)"]);
    settings.choice(&format!("{prefix}route.tombstone.on.empty.payload"), &["false"]);
    settings.choice(&format!("{prefix}collection.op.invalid.behavior"), &["warn", "error"]);
    let topic_key = format!("{prefix}route.topic.replacement");
    let topic = settings.take(&topic_key).unwrap_or_else(|| "outbox.event.${routedByValue}".to_owned());
    let parts: Vec<_> =
        topic.split("${routedByValue}").map(|part| settings.with_variables(&topic_key, part, in_template)).collect();

    let mut headers = json!({"id": id});
    let placements_key = format!("{prefix}collection.fields.additional.placement");
    for placement in settings.list(&placements_key) {
        match placement.split(':').map(str::trim).collect::<Vec<_>>()[..] {
            [name, "header"] => headers[name] = json!(placeholder(name)),
            [name, "header", alias] => headers[alias] = json!(placeholder(name)),
            _ => settings.notes.undecided(&format!(
                "{placements_key}: only `header` is carried over; build another value with a `transform` step"
            )),
        }
    }
    settings.notes.differs("A payload that is a document is written as Extended JSON with no spaces.");
    let templates =
        [("topic", json!(parts.join(&routed))), ("key", json!(key)), ("headers", headers), ("value", json!(value))];
    Outbox {
        templates: templates.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
        expands_json: settings.flag(&format!("{prefix}collection.expand.json.payload"), false),
    }
}

fn placeholder(field: &str) -> String {
    format!("{{document.{field}}}")
}
