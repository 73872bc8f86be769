//! Decides where an event goes: to a fixed URL, a template's, or those that a script chooses.

use std::{borrow::Cow, sync::Arc};

use opgate_bus::{Failure, Fault, Outcome};
use opgate_config::{AllowedHost, EnvString, EnvTemplate, Rest};
use opgate_event::{ChosenRequest, Doc, Event, Purpose, Requests, Template, Value};
use opgate_http::{Header, Method, Url, known_method, parse_url, render_url};
use opgate_script::{Call, Finder, Script};

use crate::Few;

const MAX_REQUESTS: usize = 1000;
const SHAPE: &str = "return `{url, verb}`, a list of them, or null from the `target` script";

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub method: Method,
    pub url: Url,
    /// The `headers` and `body` that a script returned.
    pub extras: Option<Doc>,
    /// This and `body` are set by [`crate::content::complete`].
    pub headers: Vec<Header>,
    /// None if it is the event's JSON, which is written straight into the request.
    pub body: Option<Arc<[u8]>>,
}

impl Address {
    pub fn new(method: Method, url: Url, extras: Option<Doc>) -> Self {
        Self { method, url, extras, headers: Vec::new(), body: None }
    }

    /// What the events of one batch have in common.
    pub fn batch_key(&self) -> (&Method, &Url, &[Header]) {
        (&self.method, &self.url, &self.headers)
    }
}

/// An event's requests, each with its index among those to all hosts, or the event's outcome if it causes none.
pub type Addresses<'d> = Result<Cow<'d, [(usize, Address)]>, Outcome>;

pub enum Destination {
    Fixed((usize, Address)),
    Templated(Method, Template),
    Scripted(Target),
}

pub struct Target {
    pub script: Script,
    pub method: Method,
    /// None allows every host, for a preview in which the list's variables are not set.
    pub allowed: Option<Vec<AllowedHost>>,
    pub finder: Option<Arc<dyn Finder>>,
}

impl Destination {
    pub fn open(options: &Rest, finder: Option<Arc<dyn Finder>>) -> Result<Self, Fault> {
        let method = method(options)?;
        match &options.destination {
            opgate_config::Destination::Url(url) => Self::of_url(method, url),
            opgate_config::Destination::Target { script, allow_hosts } => Ok(Self::Scripted(Target {
                script: script.clone(),
                method,
                allowed: Some(allowed(allow_hosts)?),
                finder,
            })),
        }
    }

    fn of_url(method: Method, written: &EnvTemplate) -> Result<Self, Fault> {
        let template = opgate_http::url_template(written)?;
        match template.as_literal() {
            Some(url) => Ok(Self::Fixed((0, Address::new(method, parse_url(url)?, None)))),
            None => Ok(Self::Templated(method, template)),
        }
    }

    /// One result for each event.
    pub async fn addresses(&self, events: &[Event]) -> Few<Addresses<'_>> {
        let mut chosen = match self {
            Self::Scripted(target) => Box::pin(target.choose(events)).await.into_iter(),
            _ => Vec::new().into_iter(),
        };
        let of = |event: &Event| match self {
            _ if !is_delivered(event) => Err(Outcome::Skipped),
            Self::Scripted(target) if let Some(requests) = &event.requests => target.chosen_before(requests),
            Self::Fixed(address) => Ok(Cow::Borrowed(std::slice::from_ref(address))),
            Self::Templated(method, template) => {
                let url = render_url(template, event).map_err(Failure::DeadLetter)?;
                Ok(vec![(0, Address::new(method.clone(), url, None))].into())
            }
            Self::Scripted(_) => chosen.next().expect("a script answers every call"),
        };
        events.iter().map(of).collect()
    }
}

impl Target {
    /// One result for each event that is delivered and does not carry its requests yet.
    async fn choose(&self, events: &[Event]) -> Vec<Addresses<'static>> {
        let calls = events.iter().filter(|event| is_delivered(event) && event.requests.is_none());
        let calls = calls.map(Call::event).collect();
        let answers = self.script.evaluate(calls, self.finder.as_ref()).await.into_iter();
        let read = answers.map(|answer| match answer {
            Ok(value) => match self.read(value.get()).map_err(Failure::DeadLetter)? {
                none if none.is_empty() => Err(Outcome::Skipped),
                addresses => Ok(addresses.into_iter().enumerate().collect()),
            },
            Err(error) => {
                let fault = Fault::new(format!("`target`: {error}")).fix(error.fix());
                Err(if error.is_outage() {
                    Outcome::Failed(Failure::Outage(fault))
                } else {
                    Outcome::Failed(Failure::DeadLetter(fault))
                })
            }
        });
        read.collect()
    }

    fn chosen_before(&self, chosen: &Requests) -> Addresses<'static> {
        if !chosen.cause.is_empty() {
            return Err(Failure::DeadLetter(Fault::new(&chosen.cause).fix(&chosen.fix)).into());
        }
        let address = |request: &ChosenRequest| {
            let url = self.allow(parse_url(&request.url)?)?;
            let extras = Doc::new(request.extras.clone()).ok();
            Ok((request.ordinal as usize, Address::new(request.method.parse().map_err(Fault::new)?, url, extras)))
        };
        match chosen.requests.iter().map(address).collect::<Result<Vec<_>, _>>().map_err(Failure::DeadLetter)? {
            none if none.is_empty() => Err(Outcome::Skipped),
            addresses => Ok(addresses.into()),
        }
    }

    fn allow(&self, url: Url) -> Result<Url, Fault> {
        if self.allowed.as_ref().is_some_and(|hosts| !hosts.iter().any(|host| host.allows(&url))) {
            // The host may come from the document, so it is not named.
            return Err(Fault::new("`target` chose a host that is not in `allow_hosts`")
                .fix("correct the script or add the host, then replay the dead letter"));
        }
        Ok(url)
    }

    /// Reads the script's result. Every request is checked before any is sent.
    fn read(&self, answer: Value<'_>) -> Result<Vec<Address>, Fault> {
        let items = if answer.is_array() { answer.items().take(MAX_REQUESTS + 1).collect() } else { vec![answer] };
        if items.len() > MAX_REQUESTS {
            return Err(
                Fault::new(format!("`target` asked for more than {MAX_REQUESTS} requests")).fix("ask for fewer")
            );
        }
        items.into_iter().filter(|item| !item.is_null()).map(|item| self.address(item)).collect()
    }

    fn address(&self, item: Value<'_>) -> Result<Address, Fault> {
        let url = item.get("url").and_then(Value::as_str);
        let url = parse_url(&url.ok_or_else(|| Fault::new("`target` returned something with no `url`").fix(SHAPE))?)?;
        let url = self.allow(url)?;
        let method = match item.get("verb").or_else(|| item.get("method")).filter(|verb| !verb.is_null()) {
            None => self.method.clone(),
            Some(verb) => verb.as_str().and_then(|verb| known_method(&verb.to_uppercase())).ok_or_else(|| {
                Fault::new("`target` returned an unknown `verb`")
                    .fix("use GET, HEAD, POST, PUT, PATCH, DELETE or OPTIONS")
            })?,
        };
        Ok(Address::new(method, url, crate::content::extras(item)?))
    }
}

pub fn method(options: &Rest) -> Result<Method, Fault> {
    known_method(&options.method).ok_or_else(|| Fault::new("`method` is not an HTTP method"))
}

pub fn allowed(entries: &[EnvString]) -> Result<Vec<AllowedHost>, Fault> {
    let host = |entry: &EnvString| {
        entry.resolve().map_err(Fault::new)?.parse().map_err(|_| {
            Fault::new(format!("`{entry}` in `allow_hosts` is not a host"))
                .fix("give it `host`, `host:port` or `*.domain`")
        })
    };
    entries.iter().map(host).collect()
}

/// Whether the event is sent to the outside. The other events are for the sinks that mirror a route.
pub fn is_delivered(event: &Event) -> bool {
    event.purpose() == Purpose::Deliver && !event.excluded && !event.op.is_marker()
}
