//! The requests that an event would cause, for `opgate test`. Sends nothing, and needs no variable to be set.

use std::sync::Arc;

use opgate_bus::{Failure, Fault, Outcome};
use opgate_config::{EnvString, EnvTemplate, Rest};
use opgate_event::{Event, Template};
use opgate_script::Finder;
use reqwest::{Method, Url};

use crate::{
    destination::{self, Address, Destination, Target},
    request,
};

/// Stands for a host that a variable holds.
const ANY_HOST: &str = "http://host/";

#[derive(Clone, Debug)]
pub struct Preview {
    /// A variable shows as its default, or else as `${NAME}`.
    pub url: String,
    pub method: String,
    /// With `batch`, the event's item in the array.
    pub body: Option<Vec<u8>>,
    /// What would be called, if the variables are set.
    resolved: Option<Url>,
}

impl Preview {
    /// Whether a test's `url` means this request's, with variables or with their values.
    pub fn has_url(&self, expected: &str) -> bool {
        let expected = EnvString::new(expected);
        let resolved = expected.resolve().ok().and_then(|url| url.parse::<Url>().ok());
        shown(&expected) == self.url || (resolved.is_some() && resolved == self.resolved)
    }
}

/// An error is the cause of the dead letter that the event would become.
pub async fn preview(options: &Rest, event: &Event, finder: Arc<dyn Finder>) -> Result<Vec<Preview>, Fault> {
    if !crate::is_delivered(event) {
        return Ok(Vec::new());
    }
    let method = destination::method(options)?;
    let preview = |url, method: &Method, resolved| Preview {
        url,
        method: method.to_string(),
        body: request::has_body(method).then(|| request::body(std::iter::once(event), options.format, false)),
        resolved,
    };
    match &options.destination {
        opgate_config::Destination::Url(url) => {
            let resolved = url.resolve().ok().and_then(|template| template.render_url(event).ok()?.parse().ok());
            Ok(vec![preview(render_shown(url, event)?, &method, resolved)])
        }
        opgate_config::Destination::Target { script, allow_hosts } => {
            let allowed = destination::allowed(allow_hosts).ok();
            let target =
                Destination::Scripted(Target { script: script.clone(), method, allowed, finder: Some(finder) });
            let of = |Address { method, url }: &Address| preview(url.to_string(), method, Some(url.clone()));
            match target.addresses(std::slice::from_ref(event)).await.remove(0) {
                Ok(addresses) => Ok(addresses.iter().map(of).collect()),
                Err(Outcome::Failed(Failure::DeadLetter(fault)) | Outcome::Failed(Failure::Outage(fault))) => {
                    Err(fault)
                }
                Err(_) => Ok(Vec::new()),
            }
        }
    }
}

fn render_shown(url: &EnvTemplate, event: &Event) -> Result<String, Fault> {
    let template = Template::parse(&format!("{ANY_HOST}{}", shown(url.text())));
    let rendered = destination::render(&template.map_err(Fault::new)?, event)?;
    Ok(rendered[ANY_HOST.len()..].to_owned())
}

fn shown(text: &EnvString) -> String {
    let expanded = text.expand(|(name, default)| Ok(default.map_or_else(|| format!("${{{name}}}"), str::to_owned)));
    expanded.unwrap_or_else(|_| text.written().to_owned())
}
