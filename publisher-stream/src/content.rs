//! A message's value and headers, which are the same for Kafka and for NATS. No I/O.

use bytes::Bytes;
use opgate_bus::Fault;
use opgate_config::{EnvTemplate, MessageOptions, Preview, render_or_before};
use opgate_debezium::Encoder;
use opgate_event::{
    Event, Purpose, Template,
    json::{self, Format},
};

pub struct Content {
    value: Option<Template>,
    headers: Vec<(String, Template)>,
    format: Format,
    pub debezium: Option<Encoder>,
}

impl Content {
    /// `name` is the template of the topic or the subject.
    pub fn open(options: &MessageOptions, name: &Template) -> Result<Self, Fault> {
        Self::new(options, name, |header| header.resolve().map_err(Fault::new))
    }

    /// Needs no variable to be set.
    pub fn for_preview(options: &MessageOptions, name: &Template) -> Result<Self, Fault> {
        Self::new(options, name, |header| Template::parse(&Preview::shown(header.text())).map_err(Fault::new))
    }

    fn new(
        options: &MessageOptions,
        name: &Template,
        resolve: impl Fn(&EnvTemplate) -> Result<Template, Fault>,
    ) -> Result<Self, Fault> {
        let headers = options.headers.iter().map(|(name, value)| Ok((name.clone(), resolve(value)?)));
        Ok(Self {
            value: options.value.clone(),
            headers: headers.collect::<Result<_, Fault>>()?,
            format: options.format,
            debezium: options.debezium.as_ref().map(|debezium| Encoder::new(debezium, Some(name.prefix()))),
        })
    }

    /// Whether the event has a message. The others are for the sinks that mirror a route, or unknown to Debezium.
    pub fn is_sent(&self, event: &Event) -> bool {
        let is_delivered = event.purpose() == Purpose::Deliver && !event.excluded && !event.op.is_marker();
        is_delivered && (self.debezium.is_none() || opgate_debezium::has_record(event))
    }

    /// None is a null value.
    pub fn value(&self, event: &Event) -> Result<Option<Bytes>, Fault> {
        if let Some(template) = &self.value {
            return Ok(Some(render("value", template, event)?.into()));
        }
        let mut value = Vec::with_capacity(event.size() * 3 / 2);
        match &self.debezium {
            Some(encoder) if !encoder.value(&mut value, event) => return Ok(None),
            Some(_) => {}
            None => json::body(&mut value, event, self.format),
        }
        Ok(Some(value.into()))
    }

    pub fn headers(&self, event: &Event) -> Vec<(String, String)> {
        let header = |(name, value): &(String, Template)| Some((name.clone(), render_or_before(value, event).ok()?));
        self.headers.iter().filter_map(header).collect()
    }
}

/// `option` is the template's key in the config.
pub fn render(option: &str, template: &Template, event: &Event) -> Result<String, Fault> {
    render_or_before(template, event).map_err(|error| {
        let fix = match event.document.is_none() && event.op.is_document() {
            true => {
                "this event has no document: set `before: true` on the source, or leave it out with `match.ops`".into()
            }
            false => format!("narrow the route's `match` to events that have the value, or change `{option}`"),
        };
        Fault::new(format!("`{option}`: {error}")).fix(fix)
    })
}
