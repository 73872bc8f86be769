//! Decides where an event goes: to a fixed URL, a template's, or those that a script chooses.

use std::{borrow::Cow, sync::Arc};

use opgate_bus::{Failure, Fault, Outcome};
use opgate_config::{AllowedHost, EnvString, EnvTemplate, Rest, check_url};
use opgate_event::{ChosenRequest, Event, Purpose, Requests, Template, Value};
use opgate_http::{Method, Url};
use opgate_script::{Call, Finder, Script};

const MAX_REQUESTS: usize = 1000;
const SHAPE: &str = "return `{url, verb}`, a list of them, or null from the `target` script";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub method: Method,
    pub url: Url,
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
        let invalid = |cause: &dyn std::fmt::Display| {
            Fault::new(format!("`url` is not a valid URL once its variables are resolved: {cause}"))
                .fix("give it a value such as http://localhost:9000/orders")
        };
        let template = written.resolve().map_err(Fault::new)?;
        template.check_url().map_err(|error| invalid(&error))?;
        check_url(template.prefix()).map_err(|error| invalid(&error))?;
        match template.as_literal() {
            Some(url) => Ok(Self::Fixed((0, Address { method, url: url.parse().map_err(|error| invalid(&error))? }))),
            None => Ok(Self::Templated(method, template)),
        }
    }

    /// One result for each event.
    pub async fn addresses(&self, events: &[Event]) -> Vec<Addresses<'_>> {
        let mut chosen = match self {
            Self::Scripted(target) => target.choose(events).await.into_iter(),
            _ => Vec::new().into_iter(),
        };
        let of = |event: &Event| match self {
            _ if !is_delivered(event) => Err(Outcome::Skipped),
            Self::Scripted(target) if let Some(requests) = &event.requests => target.chosen_before(requests),
            Self::Fixed(address) => Ok(Cow::Borrowed(std::slice::from_ref(address))),
            Self::Templated(method, template) => {
                let url = render(template, event).and_then(|url| parse(&url)).map_err(Failure::DeadLetter)?;
                Ok(vec![(0, Address { method: method.clone(), url })].into())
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
            let url = self.allow(parse(&request.url)?)?;
            Ok((request.ordinal as usize, Address { method: request.method.parse().map_err(Fault::new)?, url }))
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
        let url = parse(&url.ok_or_else(|| Fault::new("`target` returned something with no `url`").fix(SHAPE))?)?;
        let url = self.allow(url)?;
        let method = match item.get("verb").or_else(|| item.get("method")).filter(|verb| !verb.is_null()) {
            None => self.method.clone(),
            Some(verb) => verb.as_str().and_then(|verb| known_method(&verb.to_uppercase())).ok_or_else(|| {
                Fault::new("`target` returned an unknown `verb`")
                    .fix("use GET, HEAD, POST, PUT, PATCH, DELETE or OPTIONS")
            })?,
        };
        Ok(Address { method, url })
    }
}

pub fn render(template: &Template, event: &Event) -> Result<String, Fault> {
    let fix = "narrow the route's `match` to events that have the value, or change `url`";
    template.render_url(event).map_err(|error| Fault::new(format!("`url`: {error}")).fix(fix))
}

fn parse(url: &str) -> Result<Url, Fault> {
    let invalid = |cause: String| Fault::new(format!("the request's URL is not valid: {cause}"));
    match Url::parse(url).map_err(|error| invalid(error.to_string()))? {
        // The HTTP client's own limit.
        url if url.as_str().len() >= usize::from(u16::MAX) => Err(invalid("it is longer than 64 KiB".to_owned())),
        url if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ => Err(invalid("it does not begin with http:// or https://".to_owned())),
    }
}

pub fn method(options: &Rest) -> Result<Method, Fault> {
    known_method(&options.method).ok_or_else(|| Fault::new("`method` is not an HTTP method"))
}

fn known_method(name: &str) -> Option<Method> {
    opgate_config::METHODS.contains(&name).then(|| name.parse().ok()).flatten()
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
