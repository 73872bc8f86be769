//! The options that the `rest` sink shares with the steps that call an API. `lib/http` acts on them.

mod answer;
mod auth;
mod body;
mod typos;

use std::num::NonZeroU32;

pub(crate) use answer::ANSWERS;
pub use answer::TestAnswer;
pub(crate) use auth::AUTH;
pub use auth::{Auth, OAuth2};
pub(crate) use body::BODY;
pub use body::{Body, Encoding};

use crate::check::scalar::{self, UNKNOWN};
use crate::{component::*, grammar::Key, signing_keys};

pub(crate) const TEMPLATED_HEADERS: Key =
    optional("headers", Named(&Text), "Request headers, by name. Values are templates, such as `{id}`.");
pub(crate) const RETRY: Key =
    optional("retry", Shape::Section(&RETRY_KEYS), "Which answers are retried, and for how long.");
pub(crate) const KEEP_RESPONSE: Key = preset(
    "keep_response",
    Flag,
    "false",
    "Keep the first 4 KiB of a failed request's answer, for `opgate deliveries` and the dead letter.",
);
pub(crate) const RATE_LIMIT: Key =
    optional("rate_limit", Text, "Requests per period, retries included: `100/s`, `30/m`, `5/10s`.");
pub(crate) const SECRET: Key =
    optional("secret", TEXTS, "A Standard Webhooks secret (`whsec_…`), or two during a rotation.");
pub(crate) const SUCCESS: Key = optional(
    "success",
    Shape::Any,
    "A script, `({status, headers, body}) => …`, that returns true, false for a dead letter, or `\"retry\"`. As a \
     mapping it takes `script` or `file`, `timeout` and `max_memory`.",
);

static RETRY_KEYS: Section = Section {
    name: "retry",
    about: "For an event that fails while the endpoint accepts others. Until it accepts one, that is an outage, which is waited out.",
    keys: &[
        preset("for", Shape::Duration, "15s", "How long it is tried, with growing pauses, before it is a dead letter."),
        optional(
            "statuses",
            OneOrList(&Shape::Count(599)),
            "More answers to retry, from 300 to 599, such as `[404, 409]`.",
        ),
    ],
};

static SUCCESS_KEYS: Section = Section {
    name: "success",
    about: "Judges an answer.",
    keys: &[optional("script", Text, "`({status, headers, body}) => …`"), FILE, SCRIPT_TIMEOUT, MAX_MEMORY],
};

/// How requests are sent and their answers judged, whatever their URL and body.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EndpointOptions {
    pub headers: Vec<(String, EnvString)>,
    pub auth: Option<Auth>,
    pub timeout: Duration,
    pub rate_limit: Option<Rate>,
    pub keep_response: bool,
    pub tls: Tls,
    pub retry: Retry,
    pub success: Option<Script>,
    /// Every request is signed with each secret. There are two during a rotation.
    pub secrets: Vec<EnvString>,
}

#[derive(Clone, Debug, Default, PartialEq)]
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

impl EndpointOptions {
    pub(crate) fn read(fields: &Fields) -> Option<Self> {
        let basic = Self::read_basic(fields);
        if let Some(headers) = fields.given("headers").filter(|_| basic.is_some()) {
            for (_, value) in headers.entries().iter().flatten() {
                typos::warn(value, value.node.text().unwrap_or_default());
            }
        }
        let retry = fields.section_or_defaults("retry", &RETRY_KEYS).and_then(|fields| retry(&fields));
        let (success, secrets) = (fields.optional("success", success), fields.optional("secret", secrets));
        Some(Self { retry: retry?, success: success?, secrets: secrets?.unwrap_or_default(), ..basic? })
    }

    /// For a section that has no `retry`, `success` or `secret`.
    pub(crate) fn read_basic(fields: &Fields) -> Option<Self> {
        let (headers, tls) = (request::headers(fields), request::tls(fields));
        let has_authorization = headers.iter().flatten().any(|(name, _)| name.eq_ignore_ascii_case("authorization"));
        let auth = fields.optional("auth", |field| match has_authorization {
            true => field.fail("`auth` cannot be given together with an `Authorization` header", "keep one of the two"),
            false => Auth::read(field),
        });
        let (timeout, rate_limit) = (fields.read("timeout", Field::duration), fields.optional("rate_limit", rate));
        let keep_response = fields.read("keep_response", Field::flag);
        Some(Self {
            headers: headers?,
            auth: auth?,
            timeout: timeout?,
            rate_limit: rate_limit?.flatten(),
            keep_response: keep_response?,
            tls: tls?,
            ..Self::default()
        })
    }
}

fn success(field: &Field) -> Option<Script> {
    let mut field = field.clone();
    if field.node.text().is_some() {
        field.node = field.node.map(vec![(field.node.quoted("script"), field.node.clone())]);
    }
    field.section(&SUCCESS_KEYS)?.script()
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
