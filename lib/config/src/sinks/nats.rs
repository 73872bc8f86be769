//! The `nats` sink's options. `publisher-stream` runs it.

use opgate_event::{Part, Template};

use super::{MessageOptions, debezium, message, order_by::ORDER_BY};
use crate::{check::scalar::UNKNOWN, component::*, grammar::TLS_FILES};

/// A server closes the connection if a subject does not fit its control line, which has 4,096 bytes by default.
const LONGEST_SUBJECT: usize = 2048;

pub(super) static KEYS: Section = Section {
    name: "nats",
    about: "Publishes a message for each event to a NATS of your own, and waits for JetStream's ack.",
    keys: &[
        NAME,
        required("url", Text, "`nats://host:4222` or `tls://…`, with any `user:password@` or `token@`. Commas separate several."),
        required("subject", Text, "A template, such as `shop.{collection}.{op}`. A value cannot add a token or a wildcard."),
        message::VALUE,
        message::HEADERS,
        message::FORMAT,
        debezium::SCHEMAS,
        debezium::TOPIC_PREFIX,
        debezium::FLATTEN,
        preset("jetstream", Flag, "true", "`false` needs no stream, and a message that has no subscriber is gone."),
        ORDER_BY,
        TIMEOUT,
        optional("credentials_file", Text, "A `.creds` file, read by the service that connects."),
        optional("tls", Shape::Section(&TLS_FILES), "Requires TLS. `tls: {}` trusts the system's authorities."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Nats {
    pub url: EnvString,
    pub subject: Template,
    pub message: MessageOptions,
    pub jetstream: bool,
    pub timeout: Duration,
    pub credentials_file: Option<EnvString>,
    pub tls: Option<Tls>,
}

impl SinkType for Nats {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        let (url, subject) = (fields.read("url", url), fields.read("subject", subject));
        let message = MessageOptions::read(fields, header_name);
        let (jetstream, timeout) = (fields.read("jetstream", Field::flag), fields.read("timeout", Field::duration));
        let credentials_file = fields.optional("credentials_file", Field::text);
        let tls = fields.optional("tls", |_| request::tls(fields));
        Some(Self {
            url: url?,
            subject: subject?,
            message: message?,
            jetstream: jetstream?,
            timeout: timeout?,
            credentials_file: credentials_file?,
            tls: tls?,
        })
    }

    fn needs(&self) -> Needs {
        self.message.needs()
    }

    fn has_same_destination(&self, other: &SinkKind) -> bool {
        matches!(other, SinkKind::Nats(other) if (&self.url, &self.subject) == (&other.url, &other.subject))
    }

    fn has_same_output(&self, other: &SinkKind) -> bool {
        let SinkKind::Nats(nats) = other else { return false };
        self.has_same_destination(other)
            && self.jetstream == nats.jetstream
            && self.message.has_same_output(&nats.message)
    }
}

/// Says why nothing may be published to this subject.
pub fn check_subject(subject: &str) -> Result<(), &'static str> {
    let first = subject.split('.').next().unwrap_or_default();
    if first == "opgate" {
        Err("subjects under `opgate.` are Opgate's own")
    } else if first.starts_with('$') || first == "_INBOX" {
        Err("subjects that begin with `$` or `_INBOX` belong to NATS, and hold Opgate's own state")
    } else if subject.split('.').any(str::is_empty) {
        Err("it has an empty token")
    } else if subject.contains(|c: char| c.is_whitespace() || c.is_control() || c == '*' || c == '>') {
        Err("it has a space or a wildcard")
    } else if subject.len() > LONGEST_SUBJECT {
        Err("it is longer than 2,048 bytes")
    } else {
        Ok(())
    }
}

fn url(field: &Field) -> Option<EnvString> {
    let (text, outline) = field.outline()?;
    let is_url = |url: &str| {
        ::url::Url::parse(url.trim()).is_ok_and(|url| matches!(url.scheme(), "nats" | "tls") && url.has_host())
    };
    if outline.contains(UNKNOWN) || outline.split(',').all(is_url) {
        return Some(text);
    }
    field.fail("`url` is not a NATS URL", "write it as in `nats://localhost:4222`")
}

fn subject(field: &Field) -> Option<Template> {
    let template = message::template(field)?;
    let shortest: String = template.parts().map(|part| if let Part::Literal(text) = part { text } else { "x" }).collect();
    match check_subject(&shortest) {
        Ok(()) => Some(template),
        Err(cause) => field.fail(format!("`subject` cannot be used: {cause}"), "write it as in `shop.{collection}.{op}`"),
    }
}

fn header_name(field: &Field) -> Option<String> {
    let name = field.verbatim()?;
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_graphic() && c != ':') {
        return field.fail("this is not a header's name", "write `Name: value`, with no space in the name");
    }
    if name.eq_ignore_ascii_case("Nats-Msg-Id") {
        return field.fail("Opgate sets the header `Nats-Msg-Id` itself", "remove it");
    }
    Some(name.to_owned())
}
