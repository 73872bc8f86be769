//! The arguments of one call, for each signature that scripts have.

use std::{rc::Rc, sync::Arc};

use bson::{DateTime, RawBson, RawDocumentBuf, rawdoc};
use opgate_event::{Doc, DocBuilder, Event, Namespace};
use rquickjs::{Ctx, Function, Object, Value, function::This};

use crate::values::{Element, Realm};

/// The arguments of one script call. Creating it copies no document.
#[derive(Clone, Debug)]
pub struct Call(Signature);

#[derive(Clone, Debug)]
enum Signature {
    Event(Box<Event>),
    Document { namespace: Arc<Namespace>, document: Option<Doc>, changes: Option<Doc> },
    Pipeline { namespace: Arc<Namespace>, change_stream: bool },
}

impl Call {
    /// `event => …`
    pub fn event(event: &Event) -> Self {
        Self(Signature::Event(Box::new(event.clone())))
    }

    /// `(doc, ns, updateDesc) => …`, with the document as `this` too.
    pub fn document(event: &Event) -> Self {
        let Event { namespace, document, changes, .. } = event;
        Self(Signature::Document { namespace: namespace.clone(), document: document.clone(), changes: changes.clone() })
    }

    /// `(ns, changeStream) => …`
    pub fn pipeline(namespace: Arc<Namespace>, change_stream: bool) -> Self {
        Self(Signature::Pipeline { namespace, change_stream })
    }

    /// The default namespace of the find helpers.
    pub(crate) fn namespace(&self) -> &Arc<Namespace> {
        match &self.0 {
            Signature::Event(event) => &event.namespace,
            Signature::Document { namespace, .. } | Signature::Pipeline { namespace, .. } => namespace,
        }
    }

    /// The value that the result is likely to be an edited copy of.
    pub(crate) fn original(&self) -> Option<Element<'_>> {
        match &self.0 {
            Signature::Document { document, .. } => document.as_ref().map(Doc::value),
            Signature::Event(_) | Signature::Pipeline { .. } => None,
        }
    }

    pub(crate) fn apply<'js>(&self, function: &Function<'js>, realm: &Rc<Realm>) -> rquickjs::Result<Value<'js>> {
        let ctx: &Ctx<'js> = function.ctx();
        match &self.0 {
            Signature::Event(event) => function.call((realm.document(ctx, event_document(event).into_bytes())?,)),
            Signature::Document { namespace, document, changes } => {
                let document = match document {
                    Some(document) => realm.document(ctx, document.as_bytes().to_vec())?,
                    None => Value::new_null(ctx.clone()),
                };
                let description = match changes {
                    Some(changes) => realm.document(ctx, renamed(changes, |names| names.1).into_bytes())?,
                    None => Object::new(ctx.clone())?.into_value(),
                };
                function.call((This(document.clone()), document, namespace.to_string(), description))
            }
            Signature::Pipeline { namespace, change_stream } => function.call((namespace.to_string(), *change_stream)),
        }
    }
}

/// The event with the fields, and in the order, of its JSON form.
fn event_document(event: &Event) -> RawDocumentBuf {
    let Namespace { source, db, collection } = &*event.namespace;
    let scalars = rawdoc! {
        "id": event.id.to_string(),
        "op": event.op.name(),
        "source": source.as_str(),
        "db": db.as_str(),
        "collection": if collection.is_empty() { RawBson::Null } else { collection.as_str().into() },
        "key": null,
        "time": DateTime::from_millis(event.time),
        "version": event.version.to_string(),
    };
    let changes = event.changes.as_ref().map(|changes| renamed(changes, |names| names.0).into());
    let mut out = DocBuilder::with_capacity(event.size() + 256);
    fn or_null(part: &Option<Doc>) -> Element<'_> {
        part.as_ref().map_or(Element::NULL, Doc::value)
    }
    for (name, value) in Element::from(&*scalars).fields() {
        out.push(name, if name == b"key" { or_null(&event.key) } else { value });
    }
    out.push("document", or_null(&event.document));
    out.push("before", or_null(&event.before));
    out.push("changes", or_null(&changes));
    out.push("details", or_null(&event.details));
    if let Some(payload) = &event.payload {
        out.push("payload", payload.get());
    }
    out.finish()
}

type Names = (&'static str, &'static str);

/// The parts of `changes` that users see: Opgate's name for each, and MongoDB's.
const CHANGES: [Names; 3] =
    [("updated", "updatedFields"), ("removed", "removedFields"), ("truncated", "truncatedArrays")];

fn renamed(changes: &Doc, name: fn(&Names) -> &'static str) -> RawDocumentBuf {
    let mut out = DocBuilder::with_capacity(changes.as_bytes().len() + 32);
    for (key, value) in changes.value().fields() {
        if let Some(names) = CHANGES.iter().find(|names| names.0.as_bytes() == key) {
            out.push(name(names), value);
        }
    }
    out.finish()
}
