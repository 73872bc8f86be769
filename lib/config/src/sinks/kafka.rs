//! The `kafka` sink's options. `publisher-stream` runs it.

use opgate_event::{Part, Template};

use super::{MessageOptions, debezium, message, order_by::ORDER_BY};
use crate::{check::scalar::UNKNOWN, component::*, grammar::TLS_FILES};

const LONGEST_TOPIC: usize = 249;
pub const TOPIC_RULE: &str = "a topic's name has up to 249 letters, digits, `.`, `_` and `-`";

pub(super) static KEYS: Section = Section {
    name: "kafka",
    about: "Produces a record for each event, with an idempotent producer and `acks=all`.",
    keys: &[
        NAME,
        required("brokers", TEXTS, "`host:port`, or several in a list or with commas between them."),
        required("topic", Text, "A template, such as `prod.{db}.{collection}`."),
        optional("key", Text, "A template. By default the document's `_id`. It chooses the partition."),
        message::VALUE,
        message::HEADERS,
        message::FORMAT,
        debezium::SCHEMAS,
        debezium::TOPIC_PREFIX,
        debezium::FLATTEN,
        optional("tombstones", Flag, "Follow each delete with a null value. By default only with `format: debezium`."),
        choice("compression", &["none", "gzip", "snappy", "lz4", "zstd"], "For each batch of records."),
        preset("max_record_size", Shape::Size, "1MiB", "A larger record, before compression, is a dead letter."),
        ORDER_BY,
        TIMEOUT,
        optional("sasl", Shape::Section(&SASL), "A login."),
        optional("tls", Shape::Section(&TLS_FILES), "Turns TLS on. `tls: {}` trusts the system's authorities."),
    ],
};

static SASL: Section = Section {
    name: "sasl",
    about: "A login to Kafka.",
    keys: &[
        choice("mechanism", &["plain", "scram-sha-256", "scram-sha-512"], "`plain` sends the password, so use `tls`."),
        required("username", Text, "The user."),
        required("password", Text, "The user's password."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Kafka {
    /// Each may hold several, for [`broker_addresses`].
    pub brokers: Vec<EnvString>,
    pub topic: Template,
    pub key: Option<Template>,
    pub message: MessageOptions,
    pub tombstones: bool,
    pub compression: Compression,
    pub max_record_size: usize,
    pub timeout: Duration,
    pub sasl: Option<Sasl>,
    pub tls: Option<Tls>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compression {
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sasl {
    pub mechanism: Mechanism,
    pub username: EnvString,
    pub password: EnvString,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mechanism {
    Plain,
    ScramSha256,
    ScramSha512,
}

impl SinkType for Kafka {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        let brokers = fields.read("brokers", |field| field.one_or_more(brokers));
        let message = MessageOptions::read(fields, |name| name.verbatim().map(str::to_owned));
        let is_debezium = message.as_ref().is_some_and(|message| message.debezium.is_some());
        // Debezium's format replaces the characters that Kafka refuses.
        let topic = fields.read("topic", if is_debezium { message::template } else { topic });
        let (key, tombstones) = (fields.optional("key", record_key), fields.optional("tombstones", Field::flag));
        let codecs = [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];
        let (compression, max_record_size) =
            (fields.choice("compression", &codecs), fields.read("max_record_size", Field::size));
        let (timeout, sasl) = (fields.read("timeout", Field::duration), fields.optional("sasl", sasl));
        let tls = fields.optional("tls", |_| request::tls(fields));
        Some(Self {
            brokers: brokers?,
            topic: topic?,
            key: key?,
            message: message?,
            tombstones: tombstones?.unwrap_or(is_debezium),
            compression: compression?,
            max_record_size: max_record_size?.try_into().unwrap_or(usize::MAX),
            timeout: timeout?,
            sasl: sasl?,
            tls: tls?,
        })
    }

    fn needs(&self) -> Needs {
        let needs = self.message.needs();
        Needs { order_across_documents: needs.order_across_documents || self.key.is_some(), ..needs }
    }

    fn has_same_destination(&self, other: &SinkKind) -> bool {
        matches!(other, SinkKind::Kafka(other) if (&self.brokers, &self.topic) == (&other.brokers, &other.topic))
    }

    fn has_same_output(&self, other: &SinkKind) -> bool {
        let SinkKind::Kafka(kafka) = other else { return false };
        self.has_same_destination(other)
            && (&self.key, self.tombstones) == (&kafka.key, kafka.tombstones)
            && self.message.has_same_output(&kafka.message)
    }
}

/// The hosts and ports in `a:9092,b:9092`. None if one is malformed.
pub fn broker_addresses(text: &str) -> Option<Vec<(String, u16)>> {
    let address = |text: &str| {
        let (host, port) = text.trim().rsplit_once(':')?;
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let is_host = !host.is_empty() && host.chars().all(|c| is_topic_character(c) || c == ':');
        Some((is_host.then(|| host.to_owned())?, port.parse().ok()?))
    };
    text.split(',').map(address).collect()
}

pub fn is_topic(name: &str) -> bool {
    (1..=LONGEST_TOPIC).contains(&name.len()) && name.chars().all(is_topic_character) && name != "." && name != ".."
}

fn is_topic_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-".contains(c)
}

fn brokers(field: &Field) -> Option<EnvString> {
    match field.outline()? {
        (text, outline) if outline.contains(UNKNOWN) || broker_addresses(&outline).is_some() => Some(text),
        _ => field.fail("this is not a broker's address", "write `host:port`, with no scheme and no login"),
    }
}

fn topic(field: &Field) -> Option<Template> {
    let template = message::template(field)?;
    let shortest: String = template.parts().map(|part| if let Part::Literal(text) = part { text } else { "x" }).collect();
    if is_topic(&shortest) { Some(template) } else { field.invalid("a valid topic", TOPIC_RULE) }
}

fn record_key(field: &Field) -> Option<Template> {
    match message::template(field)? {
        template if template.as_literal().is_some() => field.fail(
            "`key` has no placeholder, so every record would have the same key",
            "write it as in \"{document.customerId}\", with the quotes, or \"{source}\" for one key",
        ),
        template => Some(template),
    }
}

fn sasl(field: &Field) -> Option<Sasl> {
    let fields = field.section(&SASL)?;
    let mechanism = fields.choice("mechanism", &[Mechanism::Plain, Mechanism::ScramSha256, Mechanism::ScramSha512]);
    let [username, password] = ["username", "password"].map(|key| fields.read(key, Field::text));
    Some(Sasl { mechanism: mechanism?, username: username?, password: password? })
}
