//! The `rest` sink's options. `publisher-rest` runs it.

use std::num::NonZeroU32;

pub use opgate_event::json::Format;

use crate::check::scalar::{self, UNKNOWN};
use crate::{AllowedHost, component::*, signing_keys};

pub(super) static KEYS: Section = Section {
    name: "rest",
    about: "Sends the payload, or else the event, as JSON. `url` or `target` is required.",
    keys: &[
        NAME,
        optional("url", Text, "A template. Values are percent-encoded, and cannot change the host or climb the path."),
        preset("method", Text, "POST", "GET and HEAD carry no body. With `target`, the default for `verb`."),
        optional("target", Shape::Section(&TARGET), "A script that chooses the requests."),
        HEADERS,
        choice("format", &["plain", "extended"], "`extended` is canonical Extended JSON, which loses nothing."),
        optional("batch", Shape::Section(&BATCH), "Send arrays of the events that share a URL."),
        preset(
            "concurrency",
            Shape::Count(4096),
            "64",
            "Requests in flight; with `target`, to each host. One document's changes are never concurrent.",
        ),
        TIMEOUT,
        optional("retry", Shape::Section(&RETRY), "Which answers are retried, and for how long."),
        preset(
            "keep_response",
            Shape::Flag,
            "false",
            "Keep the first 4 KiB of a failed request's answer, for `opgate deliveries` and the dead letter.",
        ),
        optional("rate_limit", Text, "Requests per period, retries included: `100/s`, `30/m`, `5/10s`."),
        optional("secret", TEXTS, "A Standard Webhooks secret (`whsec_…`), or two during a rotation."),
        TLS,
    ],
};

static TARGET: Section = Section {
    name: "target",
    about: "Chooses none, one or several requests for each event.",
    keys: &[
        optional("script", Text, "`event => ({url, verb})`, a list of them, or null."),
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

static RETRY: Section = Section {
    name: "retry",
    about: "For an event that fails while the endpoint accepts others. Until it accepts one, that is an outage, which is waited out.",
    keys: &[
        preset("for", Shape::Duration, "15s", "How long it is tried, with growing pauses, before it is a dead letter."),
        optional("statuses", OneOrList(&Shape::Count(599)), "More answers to retry, from 300 to 599, such as `[404, 409]`."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Rest {
    pub destination: Destination,
    /// Upper case. With a target script, the method of requests that name no `verb`.
    pub method: String,
    pub headers: Vec<(String, EnvString)>,
    pub format: Format,
    /// `batch.max_events`
    pub batch: Option<usize>,
    pub concurrency: usize,
    pub timeout: Duration,
    pub retry: Retry,
    pub keep_response: bool,
    pub rate_limit: Option<Rate>,
    /// Every request is signed with each secret. There are two during a rotation.
    pub secrets: Vec<EnvString>,
    pub tls: Tls,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    Url(EnvTemplate),
    Target { script: Script, allow_hosts: Vec<EnvString> },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Retry {
    /// `retry.for`
    pub limit: Duration,
    pub statuses: Vec<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub requests: NonZeroU32,
    pub per: Duration,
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
        let format = fields.choice("format", &[Format::Plain, Format::Extended]);
        let batch = fields.optional("batch", |batch| match method.as_deref() {
            Some("GET" | "HEAD") => {
                batch.fail("`batch` needs a body, and GET and HEAD have none", "use `method: POST`")
            }
            _ => batch.section(&BATCH)?.count("max_events"),
        });
        let (concurrency, timeout) = (fields.count("concurrency"), fields.read("timeout", Field::duration));
        let rate_limit = fields.optional("rate_limit", rate);
        let retry = fields.section_or_defaults("retry", &RETRY).and_then(|fields| retry(&fields));
        let keep_response = fields.read("keep_response", Field::flag);
        let secrets = fields.optional("secret", secrets);
        let (headers, tls) = (request::headers(fields), request::tls(fields));
        Some(Rest {
            destination: destination?,
            method: method?,
            headers: headers?,
            format: format?,
            batch: batch?,
            concurrency: concurrency?,
            timeout: timeout?,
            retry: retry?,
            keep_response: keep_response?,
            rate_limit: rate_limit?.flatten(),
            secrets: secrets?.unwrap_or_default(),
            tls: tls?,
        })
    }

    fn has_same_destination(&self, other: &SinkKind) -> bool {
        matches!(other, SinkKind::Rest(other) if self.destination == other.destination)
    }

    fn host_script(&self) -> Option<&str> {
        if let Destination::Target { script, .. } = &self.destination { Some(script.source()) } else { None }
    }

    fn has_same_output(&self, other: &SinkKind) -> bool {
        let SinkKind::Rest(other) = other else { return false };
        (&self.destination, &self.method, self.format) == (&other.destination, &other.method, other.format)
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

fn retry(fields: &Fields) -> Option<Retry> {
    let statuses = fields.several("statuses", |status| {
        status.parsed("a status to retry", "write a number from 300 to 599, or a list such as `[404, 409]`", |text| {
            text.parse().ok().filter(|status| (300..600).contains(status))
        })
    });
    Some(Retry { limit: fields.read("for", Field::duration)?, statuses: statuses? })
}

fn rate(field: &Field) -> Option<Option<Rate>> {
    field.parsed("a valid rate", "write requests per period, such as `100/s`, `30/m` or `5/10s`", |text| {
        if text == "none" {
            return Some(None);
        }
        let (requests, period) = text.split_once('/')?;
        let per = scalar::duration(period.trim()).or_else(|| scalar::duration(&format!("1{}", period.trim())))?;
        Some(Some(Rate { requests: requests.trim().parse().ok()?, per }))
    })
}

fn secrets(field: &Field) -> Option<Vec<EnvString>> {
    let secrets = field.one_or_more(|secret| match secret.outline()? {
        (text, outline) if outline.contains(UNKNOWN) || signing_keys(&outline).is_some_and(|keys| !keys.is_empty()) => {
            Some(text)
        }
        _ => {
            secret.fail("`secret` is not `whsec_` and base64", "make one with `echo whsec_$(openssl rand -base64 32)`")
        }
    })?;
    if secrets.len() > 2 {
        field.fail("`secret` lists more than two", "keep the new and the old")
    } else {
        Some(secrets)
    }
}
