//! An event's record: its key, its value and whether a tombstone follows.

use std::borrow::Cow;

use opgate_config::Debezium;
use opgate_event::{Event, Namespace, Op, Value};

use crate::{
    embedded::{self, Dialect},
    envelope, flat,
};

const KEY_SCHEMA: &str =
    r#"{"type":"struct","fields":[{"type":"string","optional":false,"field":"id"}],"optional":false,"name":""#;

#[derive(Clone, Debug)]
pub struct Encoder {
    options: Debezium,
}

/// Debezium writes nothing for a collection event.
pub fn has_record(event: &Event) -> bool {
    event.op.is_document()
}

/// Replaces what Kafka does not allow in a topic by `_`, once for each of Java's UTF-16 units.
pub fn topic_name(name: &str) -> Cow<'_, str> {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    if name.chars().all(is_legal) {
        return name.into();
    }
    let legal = |c: char| if is_legal(c) { std::iter::repeat_n(c, 1) } else { std::iter::repeat_n('_', c.len_utf16()) };
    name.chars().flat_map(legal).collect::<String>().into()
}

impl Encoder {
    /// `topic` is the text before the first placeholder of the sink's topic, which is the default for `topic_prefix`.
    pub fn new(options: &Debezium, topic: Option<&str>) -> Self {
        let implied = topic.map(|topic| topic.strip_suffix('.').unwrap_or(topic)).filter(|prefix| !prefix.is_empty());
        let topic_prefix = options.topic_prefix.clone().or_else(|| implied.map(str::to_owned));
        Self { options: Debezium { topic_prefix, ..options.clone() } }
    }

    /// Appends the key, which is the same for all of a document's records.
    pub fn key(&self, out: &mut Vec<u8>, event: &Event) {
        let id = event.document_id().unwrap_or(Value::NULL);
        if self.options.flatten {
            return flat::key(out, id, self.options.schemas);
        }
        self.begin(out, KEY_SCHEMA, event, ".Key");
        out.extend_from_slice(b"{\"id\":");
        embedded::write(out, Some(id), Dialect::Key);
        out.push(b'}');
        out.extend(self.options.schemas.then_some(b'}'));
    }

    /// Appends the value. Returns false, and appends nothing, if the value is null.
    pub fn value(&self, out: &mut Vec<u8>, event: &Event) -> bool {
        if self.options.flatten {
            if event.op == Op::Delete {
                return false;
            }
            flat::value(out, event, self.options.schemas.then(|| self.schema_name(event)).as_deref());
            return true;
        }
        self.begin(out, envelope::SCHEMA, event, ".Envelope");
        envelope::write(out, event, self.prefix(event), jiff::Timestamp::now().as_millisecond());
        out.extend(self.options.schemas.then_some(b'}'));
        true
    }

    /// Appends the value as JSON, for a destination that has no null record.
    pub fn value_or_null(&self, out: &mut Vec<u8>, event: &Event) {
        if !self.value(out, event) {
            out.extend_from_slice(b"null");
        }
    }

    /// Whether a record with the same key and a null value follows. A flattened delete is that record itself.
    pub fn has_tombstone(&self, event: &Event) -> bool {
        event.op == Op::Delete && !self.options.flatten
    }

    /// With schemas, appends all that comes before the payload. `schema` ends where its name begins.
    fn begin(&self, out: &mut Vec<u8>, schema: &str, event: &Event, suffix: &str) {
        if self.options.schemas {
            for part in ["{\"schema\":", schema, &self.schema_name(event), suffix, "\"},\"payload\":"] {
                out.extend_from_slice(part.as_bytes());
            }
        }
    }

    /// Debezium names a schema after the default topic, wherever the record goes.
    fn schema_name(&self, event: &Event) -> String {
        let Namespace { db, collection, .. } = &*event.namespace;
        topic_name(&[self.prefix(event), db, collection].join(".")).into_owned()
    }

    fn prefix<'a>(&'a self, event: &'a Event) -> &'a str {
        self.options.topic_prefix.as_deref().unwrap_or(&event.namespace.source)
    }
}
