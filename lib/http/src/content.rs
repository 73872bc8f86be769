//! The headers and the body that an event gives a request. No I/O.

use bson::Bson;
use hyper::header::{HeaderName, HeaderValue};
use opgate_config::{Body, Encoding, EnvString};
use opgate_event::{
    Event, Payload, Template, Value,
    json::{self, Format},
};
use opgate_fault::Fault;

use crate::{answer, form};

const MISSING: &str = "narrow the route's `match` to events that have the value, or give it one in a `map` step";

pub type Header = (HeaderName, HeaderValue);

pub struct Content {
    /// The headers that are the same in every request.
    fixed: Vec<Header>,
    templated: Vec<(HeaderName, Template)>,
    body: Option<Node>,
    encoding: Encoding,
}

enum Node {
    Text(Template),
    Constant(Bson),
    List(Vec<Node>),
    Fields(Vec<(String, Node)>),
}

type Resolve = fn(&EnvString) -> Result<Template, Fault>;

impl Content {
    pub fn open(headers: &[(String, EnvString)], body: Option<&Body>, encoding: Encoding) -> Result<Self, Fault> {
        Self::new(headers, body, encoding, |text| text.lenient_template().map_err(Fault::new))
    }

    /// Shows each variable by its name, and needs none to be set.
    pub fn for_preview(
        headers: &[(String, EnvString)],
        body: Option<&Body>,
        encoding: Encoding,
    ) -> Result<Self, Fault> {
        Self::new(headers, body, encoding, |text| Ok(text.shown_template()))
    }

    fn new(
        headers: &[(String, EnvString)],
        body: Option<&Body>,
        encoding: Encoding,
        resolve: Resolve,
    ) -> Result<Self, Fault> {
        let (mut fixed, mut templated) = (Vec::new(), Vec::new());
        for (name, value) in headers {
            let invalid =
                || Fault::new(format!("the header `{name}` is not valid")).fix("remove line breaks from its variables");
            let (name, template) = (HeaderName::try_from(name).map_err(|_| invalid())?, resolve(value)?);
            match template.as_literal() {
                Some(text) => fixed.push((name, header_value(text.trim()).ok_or_else(invalid)?)),
                None if header_value(&template.to_string()).is_none() => return Err(invalid()),
                None => templated.push((name, template)),
            }
        }
        Ok(Self { fixed, templated, body: body.map(|body| Node::new(body, resolve)).transpose()?, encoding })
    }

    /// Whether every request has the same headers, and the payload or the event as JSON.
    pub fn is_plain(&self) -> bool {
        self.templated.is_empty() && self.is_plain_json()
    }

    pub fn is_plain_json(&self) -> bool {
        self.body.is_none() && matches!(self.encoding, Encoding::Json(_))
    }

    pub fn fixed_headers(&self) -> &[Header] {
        &self.fixed
    }

    /// The headers whose values come from the event. A fault is the event's.
    pub fn headers(&self, event: &Event) -> Result<Vec<Header>, Fault> {
        let render = |(name, template): &(HeaderName, Template)| {
            let text = template
                .render(event)
                .map_err(|error| Fault::new(format!("the header `{name}`: {error}")).fix(MISSING))?;
            checked_header(name.clone(), &text)
        };
        self.templated.iter().map(render).collect()
    }

    pub fn content_type(&self) -> HeaderValue {
        HeaderValue::from_static(match self.encoding {
            Encoding::Json(_) => "application/json",
            Encoding::Form => form::CONTENT_TYPE,
            Encoding::Text => "text/plain; charset=utf-8",
        })
    }

    /// `body` filled in, or else the payload, or else the event. A fault is the event's.
    pub fn body(&self, event: &Event) -> Result<Vec<u8>, Fault> {
        let unfit =
            || Fault::new("the event cannot be written in this `format`").fix("give `body`, or add a `transform`");
        let mut out = Vec::new();
        let made: Option<Payload> = match (&self.body, &event.payload, self.encoding) {
            (Some(body), ..) => answer::to_payload(body.render(event)?),
            (None, Some(payload), _) => Some(payload.clone()),
            (None, None, Encoding::Json(format)) => {
                json::event(&mut out, event, format);
                return Ok(out);
            }
            (None, None, Encoding::Form | Encoding::Text) => {
                json::event(&mut out, event, Format::Plain);
                answer::parse(&out).map(answer::to_bson).and_then(answer::to_payload)
            }
        };
        self.encode(made.ok_or_else(unfit)?.get())
    }

    pub fn encode(&self, value: Value<'_>) -> Result<Vec<u8>, Fault> {
        match self.encoding {
            Encoding::Json(format) => Ok(json::to_string(value, format).into_bytes()),
            Encoding::Form => form::encode(value),
            Encoding::Text => value.as_str().map(|text| text.into_owned().into_bytes()).ok_or_else(|| {
                Fault::new("`format: text` needs a string to send").fix("return one from the script, or give `body`")
            }),
        }
    }
}

/// A header whose value came from an event or a script. The fault does not quote it.
pub fn checked_header(name: HeaderName, text: &str) -> Result<Header, Fault> {
    match header_value(text.trim_matches([' ', '\t'])) {
        Some(value) => Ok((name, value)),
        None => Err(Fault::new(format!("the value of the header `{name}` has a line break or a control character"))
            .fix("send that value in the body, or clean it in a step")),
    }
}

fn header_value(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_bytes(text.as_bytes()).ok()?;
    value.set_sensitive(true);
    Some(value)
}

impl Node {
    fn new(body: &Body, resolve: Resolve) -> Result<Self, Fault> {
        Ok(match body {
            Body::Text(text) => Self::Text(resolve(text)?),
            Body::Constant(value) => Self::Constant(value.clone()),
            Body::List(items) => {
                Self::List(items.iter().map(|item| Self::new(item, resolve)).collect::<Result<_, _>>()?)
            }
            Body::Fields(fields) => {
                let fields = fields.iter().map(|(name, value)| Ok((name.clone(), Self::new(value, resolve)?)));
                Self::Fields(fields.collect::<Result<_, Fault>>()?)
            }
        })
    }

    fn render(&self, event: &Event) -> Result<Bson, Fault> {
        Ok(match self {
            Self::Text(template) => {
                template.render(event).map_err(|error| Fault::new(format!("`body`: {error}")).fix(MISSING))?.into()
            }
            Self::Constant(value) => value.clone(),
            Self::List(items) => Bson::Array(items.iter().map(|item| item.render(event)).collect::<Result<_, _>>()?),
            Self::Fields(fields) => {
                let fields = fields.iter().map(|(name, value)| Ok((name.clone(), value.render(event)?)));
                Bson::Document(fields.collect::<Result<_, Fault>>()?)
            }
        })
    }
}
