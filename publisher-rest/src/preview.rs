//! The `rest` sink for the command line. A preview needs no variable to be set.

use std::sync::Arc;

use opgate_bus::{Failure, Fault, Outcome};
use opgate_config::{Encoding, Pending, Preview, PreviewInput, Rest, SinkClient, SinkKind};
use opgate_debezium::{Encoder, has_record};
use opgate_event::{Event, json};
use opgate_http::{Content, has_body, header::CONTENT_TYPE};
use opgate_script::Finder;

use crate::{
    content,
    destination::{self, Address, Destination, Target},
    probe::{check_options, probe},
    request::{self, Part},
};

/// Stands for a URL whose variables may not be set.
const ANY_URL: &str = "http://host/";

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
            check_options(options).await?;
            match &options.destination {
                opgate_config::Destination::Url(url) => probe(url.text(), &options.endpoint.tls).await,
                opgate_config::Destination::Target { .. } => Ok(()),
            }
        }))
    }
}

/// With `batch`, a preview's body is the event's item in the array.
async fn preview(options: &Rest, event: &Event, finder: Arc<dyn Finder>) -> Result<Vec<Preview>, Fault> {
    if !destination::is_delivered(event) || (options.debezium.is_some() && !has_record(event)) {
        return Ok(Vec::new());
    }
    let method = destination::method(options)?;
    let (mut addresses, shown) = match &options.destination {
        opgate_config::Destination::Url(url) => {
            let address = Address::new(method, ANY_URL.parse().map_err(Fault::new)?, None);
            (Ok(vec![(0, address)].into()), Some(opgate_http::preview_url(url, event)?))
        }
        opgate_config::Destination::Target { script, allow_hosts } => {
            let allowed = destination::allowed(allow_hosts).ok();
            let target =
                Destination::Scripted(Target { script: script.clone(), method, allowed, finder: Some(finder) });
            let chosen = target.addresses(std::slice::from_ref(event)).await.remove(0);
            (chosen.map(|addresses| addresses.into_owned().into()), None)
        }
    };
    let content = Content::for_preview(&options.endpoint.headers, options.body.as_ref(), options.encoding)?;
    content::complete(&content, event, &mut addresses);
    let of = |(_, address): &(usize, Address)| {
        let Address { method, url, .. } = address;
        let body = has_body(method).then(|| body(options, address, event));
        let content_type = body.is_some().then(|| (CONTENT_TYPE, content.content_type()));
        let headers = content_type.iter().chain(content.fixed_headers()).chain(&address.headers);
        let headers = headers.map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into()));
        let chosen = || Preview { url: Some(url.to_string()), resolved_url: Some(url.clone()), ..Preview::default() };
        Preview {
            method: Some(method.to_string()),
            headers: headers.collect(),
            body,
            ..shown.clone().unwrap_or_else(chosen)
        }
    };
    match addresses {
        Ok(addresses) => Ok(addresses.iter().map(of).collect()),
        Err(Outcome::Failed(Failure::DeadLetter(fault) | Failure::Outage(fault))) => Err(fault),
        Err(_) => Ok(Vec::new()),
    }
}

fn body(options: &Rest, address: &Address, event: &Event) -> Vec<u8> {
    let part = Part { event: 0, ordinal: 0, body: address.body.as_deref() };
    let debezium = options.debezium.as_ref().map(|options| Encoder::new(options, None));
    let sent =
        request::body(&[part], std::slice::from_ref(event), options.encoding.json_format(), debezium.as_ref(), false);
    if let Encoding::Json(_) = options.encoding {
        return sent;
    }
    let mut quoted = Vec::new();
    json::string(&mut quoted, &String::from_utf8_lossy(&sent));
    quoted
}
