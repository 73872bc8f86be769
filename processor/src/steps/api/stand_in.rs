//! `http` and `embed` with no server. The request is made up but not sent, and a test may give the answer.

use std::sync::Arc;

use opgate_bus::{Failure, Fault};
use opgate_config::{Embed, Http, Route, TestAnswer};
use opgate_event::Event;
use opgate_http::{Content, StatusCode, has_body, header::HeaderMap};
use opgate_script::Finder;

use crate::{
    batch::Slot,
    steps::runtime::{Running, Runtime},
};

pub enum StandIn {
    Http(Box<Http>),
    Embed(Box<Embed>),
}

impl Runtime for StandIn {
    fn applies_to(&self, _: &Route, event: &Event) -> bool {
        match self {
            Self::Http(options) => super::applies(&options.namespaces, event),
            Self::Embed(options) => super::applies(&options.namespaces, event),
        }
    }

    fn run<'a>(&'a self, step: &'a str, _: &'a Arc<dyn Finder>, slots: Vec<&'a mut Slot>) -> Running<'a> {
        Box::pin(async move {
            for slot in slots {
                let result = match self {
                    Self::Http(options) => http(options, &mut slot.event).await,
                    Self::Embed(options) => embed(options, &mut slot.event),
                };
                slot.failure = result.err().map(|fault| super::named(step, Failure::DeadLetter(fault)));
            }
        })
    }
}

async fn http(options: &Http, event: &mut Event) -> Result<(), Fault> {
    let content = Content::for_preview(&options.endpoint.headers, options.body.as_ref(), options.encoding)?;
    let request = opgate_http::preview_url(&options.url, event)?;
    content.headers(event)?;
    if has_body(&options.method.parse().map_err(Fault::new)?) {
        content.body(event)?;
    }
    let Some(TestAnswer { body, url, .. }) = &options.test_answer else { return Ok(()) };
    if url.as_ref().is_some_and(|url| !request.has_url(url)) {
        return Err(Fault::new(format!(
            "it asks for {}, and not for the answer's `url`",
            request.url.unwrap_or_default()
        )));
    }
    let body = body.to_string();
    if let Some(script) = &options.endpoint.success {
        let verdict = opgate_http::judge(script, "the test", StatusCode::OK, &HeaderMap::new(), body.as_bytes()).await;
        verdict.map_err(|failure| failure.fault().clone())?;
    }
    super::set_field(event, &options.into, super::http::read(body.as_bytes())?.get());
    Ok(())
}

fn embed(options: &Embed, event: &mut Event) -> Result<(), Fault> {
    let Some(answer) = options.test_answer.as_ref().filter(|_| super::embed::text_of(options, event).is_some()) else {
        return Ok(());
    };
    let vector: Vec<f64> = serde_json::from_value(answer.body.clone())
        .map_err(|_| Fault::new("the test's answer is not a vector").fix("write a list of numbers"))?;
    super::embed::check_length(&vector, options.dimensions.unwrap_or(vector.len()))?;
    super::embed::attach(event, &options.into, &vector);
    Ok(())
}
