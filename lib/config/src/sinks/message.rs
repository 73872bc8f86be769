//! The options that the `kafka` and `nats` sinks share: what a message holds.

use opgate_event::{Template, json::Format};

use super::{Debezium, OrderBy, debezium};
use crate::{component::*, grammar::Key};

pub(super) const VALUE: Key =
    optional("value", Text, "A template that replaces the JSON, such as `{document.payload}`. A string is sent bare.");
pub(super) const HEADERS: Key =
    optional("headers", Named(&Text), "Templates, by name. One that the event has no value for is left out.");
pub(super) const FORMAT: Key = choice(
    "format",
    &["plain", "extended", "debezium"],
    "`extended` is canonical Extended JSON, which loses nothing. `debezium` is Debezium's envelope.",
);

#[derive(Clone, Debug, PartialEq)]
pub struct MessageOptions {
    pub value: Option<Template>,
    pub headers: Vec<(String, EnvTemplate)>,
    pub format: Format,
    /// Set with `format: debezium`.
    pub debezium: Option<Debezium>,
    pub order_by: Option<OrderBy>,
}

impl MessageOptions {
    /// `header_name` checks a header's name.
    pub(super) fn read(fields: &Fields, header_name: impl Fn(&Field) -> Option<String>) -> Option<Self> {
        fields.exclusive("format", "value");
        let value = fields.optional("value", value);
        let entries = fields.optional("headers", Field::entries).map(Option::unwrap_or_default);
        let header = |(name, value): &(Field, Field)| Some((header_name(name)?, value.template()?));
        let headers = entries.and_then(|entries| all(entries.iter().map(header)));
        let format = fields.choice("format", &[Format::Plain, Format::Extended, Format::Plain]);
        let (debezium, order_by) = (format.and_then(|_| debezium::read(fields)), OrderBy::read(fields));
        Some(Self { value: value?, headers: headers?, format: format?, debezium: debezium?, order_by: order_by? })
    }

    pub(super) fn has_same_output(&self, other: &Self) -> bool {
        (&self.value, self.format, &self.debezium) == (&other.value, other.format, &other.debezium)
    }

    pub(super) fn needs(&self) -> Needs {
        Needs {
            publisher: Publisher::Stream,
            order_across_documents: self.order_by.is_some(),
            provenance: self.debezium.is_some(),
            ..Needs::default()
        }
    }
}

fn value(field: &Field) -> Option<Template> {
    let template = template(field)?;
    let is_path = |text: &&str| {
        *text == "document"
            || text.split_once('.').is_some_and(|(first, _)| Template::roots().any(|root| root == first))
    };
    if let Some(text) = template.as_literal().filter(is_path) {
        let help = format!("write \"{{{text}}}\", with the braces and the quotes");
        return field.fail("`value` has no placeholder, so every message would be this text", help);
    }
    Some(template)
}

/// A template that is no secret, so its variables are resolved while the config is checked.
pub(super) fn template(field: &Field) -> Option<Template> {
    Template::parse(&field.string()?).map(Some).unwrap_or_else(|error| {
        field.fail(
            format!("`{}` is not a valid template: {error}", field.key),
            "placeholders look like `{db}`, `{collection}`, `{op}`, `{key._id}` and `{document.a.b}`",
        )
    })
}
