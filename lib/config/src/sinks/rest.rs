//! The `rest` sink's options. `publisher-rest` runs it.

pub use opgate_event::json::Format;

use super::{Debezium, debezium};
use crate::check::scalar::UNKNOWN;
use crate::request::{AUTH, BODY, KEEP_RESPONSE, RATE_LIMIT, RETRY, SECRET, SUCCESS, TEMPLATED_HEADERS};
use crate::{AllowedHost, Body, Encoding, EndpointOptions, component::*};
use super::{OrderBy, order_by::ORDER_BY};

pub(super) static KEYS: Section = Section {
    name: "rest",
    about: "Sends the payload, or else the event. `url` or `target` is required.",
    keys: &[
        NAME,
        optional("url", Text, "A template. Values are percent-encoded, and cannot change the host or climb the path."),
        preset("method", Text, "POST", "GET and HEAD carry no body. With `target`, the default for `verb`."),
        optional("target", Shape::Section(&TARGET), "A script that chooses the requests."),
        TEMPLATED_HEADERS,
        BODY,
        choice("format", &["plain", "extended", "form", "text", "debezium"], "`plain` is JSON, and `extended` is canonical Extended JSON, which loses nothing. `form` is URL-encoded, and `text` sends a string as it is. `debezium` is Debezium's envelope."),
        debezium::TOPIC_PREFIX,
        debezium::SCHEMAS,
        debezium::FLATTEN,
        AUTH,
        SUCCESS,
        optional("batch", Shape::Section(&BATCH), "Send arrays of the events that share a URL and headers."),
        preset(
            "concurrency",
            Shape::Count(4096),
            "64",
            "Requests in flight; with `target`, to each host. One document's changes are never concurrent.",
        ),
        ORDER_BY,
        TIMEOUT,
        RETRY,
        KEEP_RESPONSE,
        RATE_LIMIT,
        SECRET,
        TLS,
    ],
};

static TARGET: Section = Section {
    name: "target",
    about: "Chooses none, one or several requests for each event.",
    keys: &[
        optional("script", Text, "`event => ({url, verb, headers, body})`, a list of them, or null."),
        FILE,
        required("allow_hosts", TEXTS, "The only hosts that it may call: `host`, `host:port` or `*.domain`."),
        SCRIPT_TIMEOUT,
        MAX_MEMORY,
    ],
};

static BATCH: Section = Section {
    name: "batch",
    about: "A batch holds the events that are waiting; none is delayed to fill one.",
    keys: &[required("max_events", Shape::Count(100_000), "The most events in one request.")],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Rest {
    pub destination: Destination,
    /// Upper case. With a target script, the method of requests that name no `verb`.
    pub method: String,
    pub body: Option<Body>,
    pub encoding: Encoding,
    /// With `format: debezium`, which takes the place of `encoding`.
    pub debezium: Option<Debezium>,
    /// `batch.max_events`
    pub batch: Option<usize>,
    pub concurrency: usize,
    pub endpoint: EndpointOptions,
    pub order_by: Option<OrderBy>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    Url(EnvTemplate),
    Target { script: Script, allow_hosts: Vec<EnvString> },
}

impl SinkType for Rest {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        fields.exclusive("url", "target");
        let destination = match (fields.given("url"), fields.given("target")) {
            (Some(url), _) => request::url(url).and_then(|_| url.template()).map(Destination::Url),
            (None, Some(field)) => target(field),
            (None, None) => fields.lacks("url", "target"),
        };
        let method = fields.read("method", request::method);
        let encoding = fields.choice("format", &[&Encoding::ALL[..], &[Encoding::Json(Format::Plain)]].concat());
        let debezium = encoding.and_then(|_| debezium::read(fields));
        if let (Some(Some(_)), Some(body)) = (&debezium, fields.given("body")) {
            body.report("`format: debezium` writes its own body", "remove `body` or `format`");
        }
        let body = Body::read(fields, method.as_deref(), encoding);
        let batch = fields.optional("batch", |batch| match method.as_deref() {
            Some("GET" | "HEAD") => {
                batch.fail("`batch` needs a body, and GET and HEAD have none", "use `method: POST`")
            }
            _ if matches!(encoding, Some(Encoding::Form | Encoding::Text)) => {
                batch.fail("a batch is a JSON array, so it cannot have this `format`", "remove `batch` or `format`")
            }
            _ => batch.section(&BATCH)?.count("max_events"),
        });
        let (concurrency, endpoint) = (fields.count("concurrency"), EndpointOptions::read(fields));
        let order_by = OrderBy::read(fields);
        Some(Rest {
            destination: destination?,
            method: method?,
            body: body?,
            encoding: encoding?,
            debezium: debezium?,
            batch: batch?,
            concurrency: concurrency?,
            endpoint: endpoint?,
            order_by: order_by?,
        })
    }

    fn needs(&self) -> Needs {
        Needs { provenance: self.debezium.is_some(), order_across_documents: self.order_by.is_some(), ..Needs::default() }
    }

    fn order_by(&self) -> Option<&OrderBy> {
        self.order_by.as_ref()
    }

    fn has_same_destination(&self, other: &SinkKind) -> bool {
        matches!(other, SinkKind::Rest(other) if self.destination == other.destination)
    }

    fn host_script(&self) -> Option<&str> {
        if let Destination::Target { script, .. } = &self.destination { Some(script.source()) } else { None }
    }

    fn has_same_output(&self, other: &SinkKind) -> bool {
        let SinkKind::Rest(other) = other else { return false };
        (&self.destination, &self.method, self.encoding) == (&other.destination, &other.method, other.encoding)
            && self.body == other.body
            && self.debezium == other.debezium
            && self.batch.is_some() == other.batch.is_some()
    }
}

fn target(field: &Field) -> Option<Destination> {
    let fields = field.section(&TARGET)?;
    let allow_hosts = fields.several("allow_hosts", |host| match host.outline()? {
        (text, outline) if outline.contains(UNKNOWN) || outline.parse::<AllowedHost>().is_ok() => Some(text),
        _ => host.fail("this is not a host", "write `host`, `host:port` or \"*.domain\", with no scheme or path"),
    });
    Some(Destination::Target { script: fields.script()?, allow_hosts: allow_hosts? })
}
