//! The options of `format: debezium`, which several sinks share. `lib/debezium` writes the format.

use opgate_event::Namespace;

use crate::{NamespacePattern, component::*, grammar::Key};

pub(super) const TOPIC_PREFIX: Key = optional(
    "topic_prefix",
    Text,
    "For `debezium`: its `topic.prefix`, which names the source and the schemas. By default the topic's start, or else the source's name.",
);
pub(super) const SCHEMAS: Key =
    preset("schemas", Flag, "false", "For `debezium`: wrap each key and value in `{schema, payload}`.");
pub(super) const FLATTEN: Key =
    preset("flatten", Flag, "false", "For `debezium`: write only the document, as `ExtractNewDocumentState` does.");
pub(super) const EXCLUDE_FIELDS: Key = optional(
    "exclude_fields",
    TEXTS,
    "For `debezium`: fields to leave out, as `db.collection.path`. The first two parts may hold `*`.",
);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Debezium {
    pub topic_prefix: Option<String>,
    pub schemas: bool,
    pub flatten: bool,
    pub exclude_fields: Vec<ExcludedField>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExcludedField {
    /// In lower case.
    namespace: NamespacePattern,
    pub path: String,
}

impl ExcludedField {
    fn parse(text: &str) -> Option<Self> {
        let (db, rest) = text.split_once('.')?;
        let (collection, path) = rest.split_once('.')?;
        let namespace = format!("{db}.{collection}").to_ascii_lowercase().parse().ok()?;
        path.split('.').all(|key| !key.is_empty() && key != "*").then(|| Self { namespace, path: path.to_owned() })
    }

    /// As in Debezium, the case of a namespace does not count.
    pub fn applies_to(&self, namespace: &Namespace) -> bool {
        self.namespace.matches(&namespace.db.to_ascii_lowercase(), &namespace.collection.to_ascii_lowercase())
    }
}

/// Gives `Some(None)` under another format, which may not have these keys.
pub(super) fn read(fields: &Fields) -> Option<Option<Debezium>> {
    if fields.get("format")?.resolved()? != "debezium" {
        let given =
            [TOPIC_PREFIX, SCHEMAS, FLATTEN, EXCLUDE_FIELDS].into_iter().filter_map(|key| fields.given(key.name));
        let refuse = |field: &Field| {
            field.fail::<()>(format!("`{}` needs `format: debezium`", field.key), "set the format, or remove the key")
        };
        return all(given.map(refuse)).map(|_| None);
    }
    let topic_prefix = fields.optional("topic_prefix", Field::string);
    let (schemas, flatten) = (fields.read("schemas", Field::flag), fields.read("flatten", Field::flag));
    let exclude_fields = fields.several("exclude_fields", |field| {
        field.parsed("a field", "write `db.collection.path`, such as `shop.users.card.number`", ExcludedField::parse)
    });
    Some(Some(Debezium {
        topic_prefix: topic_prefix?,
        schemas: schemas?,
        flatten: flatten?,
        exclude_fields: exclude_fields?,
    }))
}
