//! The options of `format: debezium`, which several sinks share. `lib/debezium` writes the format.

use crate::{component::*, grammar::Key};

pub(super) const TOPIC_PREFIX: Key = optional(
    "topic_prefix",
    Text,
    "For `debezium`: its `topic.prefix`, which names the source and the schemas. By default the topic's start, or else the source's name.",
);
pub(super) const SCHEMAS: Key =
    preset("schemas", Flag, "false", "For `debezium`: wrap each key and value in `{schema, payload}`.");
pub(super) const FLATTEN: Key =
    preset("flatten", Flag, "false", "For `debezium`: write only the document, as `ExtractNewDocumentState` does.");

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Debezium {
    pub topic_prefix: Option<String>,
    pub schemas: bool,
    pub flatten: bool,
}

/// Gives `Some(None)` under another format, which may not have these keys.
pub(super) fn read(fields: &Fields) -> Option<Option<Debezium>> {
    if fields.get("format")?.resolved()? != "debezium" {
        let given = [TOPIC_PREFIX, SCHEMAS, FLATTEN].into_iter().filter_map(|key| fields.given(key.name));
        let refuse = |field: &Field| {
            field.fail::<()>(format!("`{}` needs `format: debezium`", field.key), "set the format, or remove the key")
        };
        return all(given.map(refuse)).map(|_| None);
    }
    let topic_prefix = fields.optional("topic_prefix", Field::string);
    let (schemas, flatten) = (fields.read("schemas", Field::flag), fields.read("flatten", Field::flag));
    Some(Some(Debezium { topic_prefix: topic_prefix?, schemas: schemas?, flatten: flatten? }))
}
