//! The arguments of one call, for each signature that scripts have.

use std::sync::Arc;

use bson::{DateTime, RawBson, RawDocumentBuf, rawdoc};
use bytes::Bytes;
use opgate_event::{Doc, DocBuilder, Event, Namespace, Payload, Transition, Value as Element};

use crate::wire::{Arguments, Signature};

/// The arguments of one script call.
#[derive(Clone, Debug)]
pub struct Call(pub(crate) Arguments);

impl Call {
    /// `event => …`
    pub fn event(event: &Event) -> Self {
        Self::new(Signature::Event, &event.namespace, event_document(event).into_bytes().into(), Bytes::new())
    }

    /// `(doc, ns, updateDesc) => …`, with the document as `this` too.
    pub fn document(event: &Event) -> Self {
        let document = event.document.clone().map(Doc::into_bytes).unwrap_or_default();
        let changes = event.changes.as_ref().map(|changes| renamed(changes, |names| names.1).into_bytes());
        Self::new(Signature::Document, &event.namespace, document, changes.unwrap_or_default().into())
    }

    /// `value => …`
    pub fn value(value: RawDocumentBuf) -> Self {
        Self::new(Signature::Event, &Namespace::default(), value.into_bytes().into(), Bytes::new())
    }

    /// `(ns, changeStream) => …`
    pub fn pipeline(namespace: Arc<Namespace>, change_stream: bool) -> Self {
        let signature = if change_stream { Signature::StreamPipeline } else { Signature::ReadPipeline };
        Self::new(signature, &namespace, Bytes::new(), Bytes::new())
    }

    fn new(signature: Signature, Namespace { db, collection, .. }: &Namespace, subject: Bytes, changes: Bytes) -> Self {
        let namespace =
            [db.as_str(), if collection.is_empty() { "" } else { "." }, collection.as_str()].concat().into();
        Self(Arguments { signature: signature.into(), namespace, subject, changes })
    }
}

/// The event with the fields, and in the order, of its JSON form.
pub fn event_document(event: &Event) -> RawDocumentBuf {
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
    out.push("details", or_null(event.shown_details()));
    match event.transition.and_then(Transition::name) {
        Some(name) => out.push("transition", Payload::new(name.into()).get()),
        None => out.push("transition", Element::NULL),
    }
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
