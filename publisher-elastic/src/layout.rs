//! Where a document goes in the cluster, and what is stored there. No I/O.

use std::sync::Arc;

use opgate_bus::Fault;
use opgate_config::{Deletes, Elastic, EnvTemplate, Route};
use opgate_event::{
    Event, EventId, Namespace, Op, Part, Template, bounded_id, id_text,
    json::{self, Format},
};
use serde::{Deserialize, Serialize};

use crate::names::index_name;

/// The location of one copy of a document.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    pub index: String,
    pub id: String,
    pub routing: Option<String>,
}

/// What an event asks of the index.
#[derive(Debug)]
pub enum Intent {
    Put(Put),
    Remove,
    /// Leave whatever is there.
    Keep,
    /// An update that came without its document.
    Unknown,
}

#[derive(Debug)]
pub struct Put {
    pub address: Address,
    /// A JSON object.
    pub body: Vec<u8>,
    pub pipeline: Option<String>,
}

/// A sink's options with their variables resolved.
pub struct Layout {
    pub options: Elastic,
    index: Template,
    id: Option<Template>,
    routing: Option<Template>,
    parent: Option<Template>,
    /// Whether a step may choose the address.
    pub scripted: bool,
    /// Top-level fields that the sink leaves out, or writes itself.
    reserved: Vec<String>,
}

impl Layout {
    pub fn new(route: &Route, options: &Elastic) -> Result<Self, Fault> {
        let resolve = |text: &EnvTemplate| text.resolve().map_err(|error| Fault::new(error.to_string()));
        let optional = |text: Option<&EnvTemplate>| text.map(resolve).transpose();
        let own = [options.join.as_ref().map(|join| &join.field), options.patches.as_ref().map(|p| &p.attribute)];
        Ok(Self {
            index: resolve(&options.index)?,
            id: optional(options.id.as_ref())?,
            routing: optional(options.routing.as_ref())?,
            parent: optional(options.join.as_ref().and_then(|join| join.parent.as_ref()))?,
            scripted: route.steps.iter().any(|step| step.may_relocate()),
            reserved: own.into_iter().flatten().cloned().chain(["_id".to_owned()]).collect(),
            options: options.clone(),
        })
    }

    /// For an event about a document.
    pub fn intent(&self, event: &Event) -> Result<Intent, Fault> {
        let location = event.location.as_deref();
        if location.is_some_and(|location| location.skip) {
            return Ok(Intent::Keep);
        }
        if event.op == Op::Delete || event.excluded {
            return Ok(if self.options.deletes == Deletes::Ignore { Intent::Keep } else { Intent::Remove });
        }
        let content = match (&event.payload, &event.document) {
            (Some(payload), _) => payload.get().as_document().ok_or_else(|| {
                Fault::new("an index holds only objects, and the transform returned something else")
                    .fix("return an object, or null with `ignore_null: true` to leave the document out")
            })?,
            (None, Some(document)) => document,
            (None, None) => return Ok(Intent::Unknown),
        };
        let address = self.address(event)?;
        let mut body = Vec::with_capacity(content.as_bytes().len() * 5 / 4);
        let reserved: Vec<&str> = self.reserved.iter().map(String::as_str).collect();
        json::document_without(&mut body, content, &reserved, Format::Plain);
        if let Some(join) = &self.options.join {
            let relation = match self.parent(event)? {
                Some(parent) => serde_json::json!({"name": join.name, "parent": parent}),
                None => serde_json::json!({"name": join.name}),
            };
            add_field(&mut body, &join.field, &relation.to_string());
        }
        let pipeline = location.and_then(|location| location.pipeline.as_ref()).or(self.options.pipeline.as_ref());
        Ok(Intent::Put(Put { address, body, pipeline: pipeline.cloned() }))
    }

    pub fn address(&self, event: &Event) -> Result<Address, Fault> {
        let routing = match (event.location.as_ref().and_then(|location| location.routing.clone()), &self.routing) {
            (Some(routing), _) => Some(routing),
            (None, Some(template)) => Some(render("routing", template, event)?),
            (None, None) => self.parent(event)?,
        };
        let index = index_name(&self.wanted_index(event)?, self.index.prefix().starts_with('.'));
        Ok(Address { index, id: self.id(event)?, routing: routing.filter(|routing| !routing.is_empty()) })
    }

    /// The index's name before it is made valid.
    pub fn wanted_index(&self, event: &Event) -> Result<String, Fault> {
        let chosen = event.location.as_ref().and_then(|location| location.index.clone());
        chosen.map_or_else(|| render("index", &self.index, event), Ok)
    }

    pub fn id(&self, event: &Event) -> Result<String, Fault> {
        match (event.location.as_ref().and_then(|location| location.id.clone()), &self.id) {
            (Some(id), _) => Ok(bounded_id(id)),
            (None, Some(template)) => render("id", template, event).map(bounded_id),
            (None, None) => event.document_id().map(id_text).ok_or_else(|| {
                Fault::new("the document has no `_id`").fix("keep `_id` in the view or the pipeline, or set `id`")
            }),
        }
    }

    fn parent(&self, event: &Event) -> Result<Option<String>, Fault> {
        let parent = match (event.location.as_ref().and_then(|location| location.parent.clone()), &self.parent) {
            (None, Some(template)) => Some(render("join.parent", template, event)?),
            (chosen, _) => chosen,
        };
        Ok(parent.map(bounded_id))
    }

    /// Whether a document's address depends on more than its key.
    pub fn is_movable(&self) -> bool {
        self.scripted || self.templates().any(Template::depends_on_document)
    }

    /// Whether the address depends on the change itself, so that it cannot be computed from the document.
    pub fn places_by_change(&self) -> bool {
        let mut parts = self.templates().flat_map(Template::parts);
        parts.any(|part| matches!(part, Part::Placeholder { root: "id" | "op" | "time" | "version", .. }))
    }

    fn templates(&self) -> impl Iterator<Item = &Template> {
        [Some(&self.index), self.id.as_ref(), self.routing.as_ref(), self.parent.as_ref()].into_iter().flatten()
    }

    /// Whether two documents of a collection could be given one id.
    pub fn may_share_ids(&self) -> bool {
        self.scripted || self.id.is_some()
    }

    /// Whether the index template has this placeholder.
    pub fn index_uses(&self, name: &str) -> bool {
        self.index.parts().any(|part| matches!(part, Part::Placeholder { root, .. } if root == name))
    }

    /// The index that the template gives every document of a collection, if there is one.
    pub fn index_of(&self, namespace: &Namespace) -> Option<String> {
        let event = Event::new(EventId(0), Op::Read, Arc::new(namespace.clone()));
        let wanted = self.index.parts().all(is_fixed).then(|| self.index.render(&event).ok())??;
        Some(index_name(&wanted, self.index.prefix().starts_with('.')))
    }

    /// Whether each collection has one index.
    pub fn has_fixed_indexes(&self) -> bool {
        !self.scripted && self.index.parts().all(is_fixed)
    }

    /// Whether these options can send a document of `namespace` to `index`.
    pub fn may_use(&self, namespace: &Namespace, index: &str) -> bool {
        let by_prefix = || index.starts_with(self.pattern().trim_end_matches('*'));
        self.scripted || self.index_of(namespace).map_or_else(by_prefix, |own| own == index)
    }

    /// A name or a wildcard that matches every index that the sink can write to.
    pub fn pattern(&self) -> String {
        let prefix = self.index.prefix();
        match self.index.as_literal() {
            _ if self.scripted || prefix.is_empty() => "*".to_owned(),
            Some(name) => index_name(name, name.starts_with('.')),
            None => index_name(prefix, prefix.starts_with('.')) + "*",
        }
    }
}

/// The event with its pre-image as its document if it has none, so that templates can render a delete.
pub fn as_it_was(event: &Event) -> Event {
    Event { document: event.document.clone().or_else(|| event.before.clone()), ..event.clone() }
}

/// Appends a field, whose value is already JSON, to a compact JSON object.
pub fn add_field(object: &mut Vec<u8>, name: &str, value: &str) {
    object.pop();
    if object.len() > 1 {
        object.push(b',');
    }
    json::string(object, name);
    object.push(b':');
    object.extend_from_slice(value.as_bytes());
    object.push(b'}');
}

/// Whether this part of a template is the same for every document of a collection.
fn is_fixed(part: Part<'_>) -> bool {
    matches!(part, Part::Literal(_) | Part::Placeholder { root: "db" | "collection" | "source", .. })
}

fn render(option: &str, template: &Template, event: &Event) -> Result<String, Fault> {
    template.render(event).map_err(|error| {
        Fault::new(format!("cannot fill in `{option}`: {error}"))
            .fix("give the document that field, or leave such documents out with `match.query`")
    })
}
