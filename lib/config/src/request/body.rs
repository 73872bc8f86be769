//! `body` and `format`: what a request holds, and how it is written.

use bson::Bson;
use opgate_event::json::Format;

use crate::{component::*, grammar::Key, tree::Value};

pub(crate) const BODY: Key = optional(
    "body",
    Shape::Any,
    "Sent in place of the payload. A mapping, a list or text, whose strings are templates.",
);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Json(Format),
    Form,
    Text,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    /// A template. See [`EnvString::lenient_template`].
    Text(EnvString),
    /// A number, a boolean or null.
    Constant(Bson),
    List(Vec<Body>),
    Fields(Vec<(String, Body)>),
}

impl Encoding {
    /// In the order of the choices `plain`, `extended`, `form` and `text`.
    pub(crate) const ALL: [Self; 4] = [Self::Json(Format::Plain), Self::Json(Format::Extended), Self::Form, Self::Text];

    /// How it writes JSON, if it writes any.
    pub fn json_format(self) -> Format {
        if let Self::Json(format) = self { format } else { Format::Plain }
    }
}

impl Body {
    /// Reads the key `body`, and checks that it suits the method and the format.
    pub(crate) fn read(fields: &Fields, method: Option<&str>, encoding: Option<Encoding>) -> Option<Option<Self>> {
        fields.optional("body", |field| match (method, encoding, Self::of(field)?) {
            (Some("GET" | "HEAD"), ..) => field.fail("GET and HEAD have no `body`", "use `method: POST`"),
            (_, Some(Encoding::Form), body) if !matches!(body, Self::Fields(_)) => {
                field.fail("with `format: form`, `body` must be a mapping", "write `{name: value}`")
            }
            (_, Some(Encoding::Text), body) if !matches!(body, Self::Text(_)) => {
                field.fail("with `format: text`, `body` must be text", "put it in quotes, or remove `format`")
            }
            (_, Some(Encoding::Json(_)), Self::Text(_)) => {
                field.fail("`body` is text, which is not JSON", "write it as a mapping, or set `format: text`")
            }
            (.., body) => Some(body),
        })
    }

    fn of(field: &Field) -> Option<Self> {
        match &field.node.value {
            Value::List(_) => field.each(Self::of).map(Self::List),
            Value::Map(_) => {
                let entry = |(key, value): &(Field, Field)| match key.key.contains('\0') {
                    true => key.invalid("a valid field name", "remove the NUL character"),
                    false if value.node.is_null() && is_placeholder(&key.key) => {
                        key.fail("YAML reads this placeholder as a mapping", "put the value in quotes")
                    }
                    false => Some((key.key.clone(), Self::of(value)?)),
                };
                all(field.entries()?.iter().map(entry)).map(Self::Fields)
            }
            Value::Scalar { .. } => match field.bson(Variables::Kept)? {
                Bson::String(text) if text.contains('\0') => field.fail("`body` has a NUL character", "remove it"),
                Bson::String(_) => {
                    field.text().inspect(|text| super::typos::warn(field, text.written())).map(Self::Text)
                }
                constant => Some(Self::Constant(constant)),
            },
        }
    }

    /// Its strings, which may hold secrets.
    pub fn texts(&self) -> Vec<&EnvString> {
        match self {
            Self::Text(text) => vec![text],
            Self::Constant(_) => Vec::new(),
            Self::List(items) => items.iter().flat_map(Self::texts).collect(),
            Self::Fields(fields) => fields.iter().flat_map(|(_, value)| value.texts()).collect(),
        }
    }

    /// As written, and the same in every build.
    pub(crate) fn written(&self) -> serde_json::Value {
        match self {
            Self::Text(text) => text.written().into(),
            Self::Constant(value) => value.clone().into_relaxed_extjson(),
            Self::List(items) => items.iter().map(Self::written).collect(),
            Self::Fields(fields) => fields.iter().map(|(name, value)| (name.clone(), value.written())).collect(),
        }
    }
}

/// Whether it is a dotted placeholder without its braces, such as `document.name`.
fn is_placeholder(name: &str) -> bool {
    name.contains('.') && opgate_event::Template::parse_lenient(&format!("{{{name}}}")).as_literal().is_none()
}
