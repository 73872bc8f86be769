//! Events to and from their wire form. Documents are not copied either way.

use std::sync::Arc;

use bytes::Bytes;
use opgate_event::{Doc, Event, EventId, Namespace, OriginalDocument, Payload, Transition};
use opgate_proto::bus::{self as wire, event::Original};

use crate::Fault;

pub(crate) fn pack(revision: u64, events: impl IntoIterator<Item = Event>) -> wire::Batch {
    let (mut namespaces, mut recipient_lists) = (Vec::new(), Vec::new());
    let bytes = |doc: Option<Doc>| doc.map(Doc::into_bytes).unwrap_or_default();
    let events = events.into_iter().map(|event| wire::Event {
        id_high: (event.id.0 >> 64) as u64,
        id_low: event.id.0 as u64,
        op: wire::Op::from(event.op).into(),
        namespace: index_in(&mut namespaces, event.namespace),
        key: bytes(event.key),
        time: event.time,
        version: event.version,
        ordinal: event.ordinal,
        document: bytes(event.document),
        original: match event.original {
            OriginalDocument::Same => Some(Original::IsOriginal(true)),
            OriginalDocument::Replaced(document) => Some(Original::OriginalDocument(bytes(document))),
            OriginalDocument::Unknown => None,
        },
        before: bytes(event.before),
        changes: bytes(event.changes),
        details: bytes(event.details),
        transition: Transition::to_wire(event.transition).into(),
        payload: bytes(event.payload.map(|payload| payload.0)),
        location: event.location.map(|location| *location),
        requests: event.requests.map(Arc::unwrap_or_clone),
        recipients: event.recipients.map(|recipients| index_in(&mut recipient_lists, recipients)),
        excluded: event.excluded,
        deferred: event.deferred,
        replayed: event.replayed,
        has_moved: event.has_moved,
        span: event.span,
    });
    let events = events.collect();
    wire::Batch {
        revision,
        events,
        namespaces: namespaces.iter().map(|namespace| pack_namespace(namespace)).collect(),
        recipient_lists: recipient_lists.into_iter().map(Arc::unwrap_or_clone).collect(),
    }
}

pub(crate) fn pack_namespace(namespace: &Namespace) -> wire::Namespace {
    let Namespace { source, db, collection } = namespace.clone();
    wire::Namespace { source, db, collection }
}

fn index_in<T: PartialEq>(table: &mut Vec<Arc<T>>, value: Arc<T>) -> u32 {
    let known = table.iter().rposition(|known| Arc::ptr_eq(known, &value) || *known == value);
    known.unwrap_or_else(|| {
        table.push(value);
        table.len() - 1
    }) as u32
}

pub(crate) fn unpack(batch: wire::Batch) -> Result<Vec<Event>, Fault> {
    let namespace = |wire::Namespace { source, db, collection }| Arc::new(Namespace { source, db, collection });
    let namespaces: Vec<_> = batch.namespaces.into_iter().map(namespace).collect();
    let recipient_lists: Vec<_> = batch.recipient_lists.into_iter().map(Arc::new).collect();
    let mut events = Vec::with_capacity(batch.events.len());
    for event in batch.events {
        events.push(Event {
            id: EventId(u128::from(event.id_high) << 64 | u128::from(event.id_low)),
            op: wire::Op::try_from(event.op).map_err(damaged)?.into(),
            namespace: entry(&namespaces, event.namespace)?,
            key: doc(event.key)?,
            time: event.time,
            version: event.version,
            ordinal: event.ordinal,
            document: doc(event.document)?,
            original: match event.original {
                Some(Original::IsOriginal(_)) => OriginalDocument::Same,
                Some(Original::OriginalDocument(document)) => OriginalDocument::Replaced(doc(document)?),
                None => OriginalDocument::Unknown,
            },
            before: doc(event.before)?,
            changes: doc(event.changes)?,
            details: doc(event.details)?,
            transition: Transition::from_wire(wire::Transition::try_from(event.transition).map_err(damaged)?),
            payload: doc(event.payload)?.map(Payload),
            location: event.location.map(Box::new),
            requests: event.requests.map(Arc::new),
            recipients: event.recipients.map(|at| entry(&recipient_lists, at)).transpose()?,
            excluded: event.excluded,
            deferred: event.deferred,
            replayed: event.replayed,
            has_moved: event.has_moved,
            span: event.span,
        });
    }
    Ok(events)
}

fn entry<T>(table: &[Arc<T>], at: u32) -> Result<Arc<T>, Fault> {
    table.get(at as usize).cloned().ok_or_else(|| damaged("an index is out of range"))
}

fn doc(bytes: Bytes) -> Result<Option<Doc>, Fault> {
    if bytes.is_empty() { Ok(None) } else { Doc::new(bytes).map(Some).map_err(damaged) }
}

fn damaged(cause: impl std::fmt::Display) -> Fault {
    Fault::damaged("a batch", cause)
}
