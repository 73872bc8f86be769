//! The `rest` sink for the command line. A preview needs no variable to be set.

use std::sync::Arc;

use opgate_bus::{Failure, Fault, Outcome};
use opgate_config::{EnvTemplate, Pending, Preview, PreviewInput, Rest, SinkClient, SinkKind};
use opgate_event::{Event, Template};
use opgate_http::Method;
use opgate_script::Finder;

use crate::{
    destination::{self, Address, Destination, Target},
    probe::{check_options, probe},
    request,
};

/// Stands for a host that a variable holds.
const ANY_HOST: &str = "http://host/";

pub fn client(kind: &SinkKind) -> Option<Box<dyn SinkClient<'_> + '_>> {
    if let SinkKind::Rest(options) = kind { Some(Box::new(Client(options))) } else { None }
}

struct Client<'a>(&'a Rest);

impl<'a> SinkClient<'a> for Client<'a> {
    fn preview(&self, input: PreviewInput<'a>) -> Pending<'a, Vec<Preview>> {
        Box::pin(preview(self.0, input.event, input.finder))
    }

    fn probe(&self) -> Option<Pending<'a, ()>> {
        let options = self.0;
        Some(Box::pin(async {
            check_options(options)?;
            match &options.destination {
                opgate_config::Destination::Url(url) => probe(url.text(), &options.tls).await,
                opgate_config::Destination::Target { .. } => Ok(()),
            }
        }))
    }
}

/// With `batch`, a preview's body is the event's item in the array.
async fn preview(options: &Rest, event: &Event, finder: Arc<dyn Finder>) -> Result<Vec<Preview>, Fault> {
    if !destination::is_delivered(event) {
        return Ok(Vec::new());
    }
    let method = destination::method(options)?;
    let preview = |url, method: &Method, resolved_url| Preview {
        url: Some(url),
        method: Some(method.to_string()),
        body: request::has_body(method).then(|| request::body(std::iter::once(event), options.format, false)),
        resolved_url,
        ..Preview::default()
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
            let of =
                |(_, Address { method, url }): &(usize, Address)| preview(url.to_string(), method, Some(url.clone()));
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
    let template = Template::parse(&format!("{ANY_HOST}{}", Preview::shown(url.text())));
    let rendered = destination::render(&template.map_err(Fault::new)?, event)?;
    Ok(rendered[ANY_HOST.len()..].to_owned())
}
