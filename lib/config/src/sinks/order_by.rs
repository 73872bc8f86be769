//! A sink's `order_by`: the value whose events are delivered in order, whichever documents they concern.

use opgate_event::{RenderError, Template};

use super::message;
use crate::{component::*, grammar::Key};

pub(super) const ORDER_BY: Key = optional(
    "order_by",
    Text,
    "A template, such as `{document.customerId}`. Events with one value are delivered in order, as a document's are.",
);

#[derive(Clone, Debug, PartialEq)]
pub struct OrderBy(pub Template);

impl OrderBy {
    pub(super) fn read(fields: &Fields) -> Option<Option<Self>> {
        fields.optional("order_by", |field| match message::template(field)? {
            template if template.as_literal().is_some() => field.fail(
                "`order_by` has no placeholder, so every event would have the same value",
                "write it as in \"{document.customerId}\", with the quotes, or \"{source}\" to order all events",
            ),
            template => Some(Self(template)),
        })
    }

    /// None if the event has no value. It is then ordered only with the other events of its document.
    pub fn value(&self, event: &Event) -> Option<String> {
        render_or_before(&self.0, event).ok()
    }
}

/// Renders a template. For an event with no document, such as a delete, `{document.…}` reads `before`.
pub fn render_or_before(template: &Template, event: &Event) -> Result<String, RenderError> {
    if event.document.is_none() && event.before.is_some() {
        return template.render(&Event { document: event.before.clone(), ..event.clone() });
    }
    template.render(event)
}
