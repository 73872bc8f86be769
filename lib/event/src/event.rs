//! One change, as every stage sees it.

use std::{fmt, sync::Arc};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128_with_seed};

use crate::{Doc, DocBuilder, Location, Op, Payload, Purpose, Recipients, Requests, Transition, Value};

/// Cloning an event copies no document.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub id: EventId,
    pub op: Op,
    pub namespace: Arc<Namespace>,
    /// `{_id: …}`, with the shard key too on a sharded collection. None unless the op concerns a document.
    pub key: Option<Doc>,
    /// Epoch milliseconds.
    pub time: i64,
    /// The cluster time, `seconds << 32 | increment`.
    pub version: u64,
    /// The change's index in its transaction or oplog entry, from 1. It is the same from the change stream and the
    /// oplog. It is 0 for an event that is not a change, or if it is not known.
    pub ordinal: u32,
    pub document: Option<Doc>,
    pub original: OriginalDocument,
    pub before: Option<Doc>,
    /// `{updated: {path: value}, removed: [path], truncated: [{field, newSize}]}`, and MongoDB's
    /// `disambiguatedPaths` if it gave any, which users do not see.
    pub changes: Option<Doc>,
    pub details: Option<Doc>,
    /// Set on a route with `when`.
    pub transition: Option<Transition>,
    pub payload: Option<Payload>,
    pub location: Option<Box<Location>>,
    /// Set by a sink that sends the event to several hosts, on its copy for each.
    pub requests: Option<Arc<Requests>>,
    /// None means every sink whose route matches.
    pub recipients: Option<Arc<Recipients>>,
    /// The route excluded the event. It skips the remaining steps and reaches only the sinks that mirror the route,
    /// which remove the document, or act on the collection event.
    pub excluded: bool,
    /// The router did not finish the route's match, so the reader of the route's queue must. `excluded` then means that
    /// an earlier route stopped the event.
    pub deferred: bool,
    /// The event is a replayed dead letter or replayed history, so it may be out of order.
    pub replayed: bool,
    /// The event is the delete of a document that has moved to another shard, or the insert that Opgate adds after it.
    pub has_moved: bool,
    /// The span of the stage that has the event, or 0 if it is not sampled. The trace's id is the event's.
    pub span: u64,
}

/// An event's document as it was before its route's steps. With it, a sink's dead letter can pass the steps again.
#[derive(Clone, Debug, PartialEq)]
pub enum OriginalDocument {
    Same,
    Replaced(Option<Doc>),
    /// An earlier build or `unwind` made the event, or its sink is a mirror, which is repaired by reading the document again.
    Unknown,
}

/// The same on every replay of a change, and different between any two changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EventId(pub u128);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Namespace {
    pub source: String,
    pub db: String,
    /// Empty for an event about a whole database.
    pub collection: String,
}

impl Event {
    /// An event with nothing optional in it.
    pub fn new(id: EventId, op: Op, namespace: Arc<Namespace>) -> Self {
        Self {
            id,
            op,
            namespace,
            key: None,
            time: 0,
            version: 0,
            ordinal: 0,
            document: None,
            original: OriginalDocument::Same,
            before: None,
            changes: None,
            details: None,
            transition: None,
            payload: None,
            location: None,
            requests: None,
            recipients: None,
            excluded: false,
            deferred: false,
            replayed: false,
            has_moved: false,
            span: 0,
        }
    }

    /// Equal for all events of one document, whatever its shard key. A collision only serializes two documents. It is
    /// stored with parked events, so it must never be computed in another way.
    pub fn document_hash(&self) -> u64 {
        let seed = xxh3_64_with_seed(self.namespace.collection.as_bytes(), xxh3_64(self.namespace.db.as_bytes()));
        let Some(id) = self.document_id() else { return seed };
        xxh3_64_with_seed(id.bytes(), seed ^ id.kind() as u64)
    }

    /// Identifies the change as `id` does, but is the same under either reader and any name of the source. It is stored,
    /// so it must never be computed in another way.
    pub fn change_id(&self) -> Option<EventId> {
        let Namespace { db, collection, .. } = &*self.namespace;
        let parts = [db.as_bytes(), collection.as_bytes(), &self.version.to_le_bytes(), &self.ordinal.to_le_bytes()];
        let seed = parts.iter().fold(0, |seed, part| xxh3_64_with_seed(part, seed));
        let key = self.key.as_ref().map_or(self.op.name().as_bytes(), |key| key.as_bytes());
        (self.ordinal > 0).then(|| EventId(xxh3_128_with_seed(key, seed)))
    }

    /// Whether the document could move to another shard. With `_id` alone as its key, it cannot.
    pub fn has_shard_key(&self) -> bool {
        self.key.as_ref().is_some_and(|key| key.value().fields().nth(1).is_some())
    }

    /// `{_id: …}`: the key without any shard key.
    pub fn id_key(&self) -> Option<Doc> {
        if !self.has_shard_key() {
            return self.key.clone();
        }
        Some(DocBuilder::new().with("_id", self.document_id()?).finish().into())
    }

    /// The `_id` of the document that it concerns.
    pub fn document_id(&self) -> Option<Value<'_>> {
        self.key.as_ref()?.value().get("_id")
    }

    /// For an item that `unwind` made, the `{_id: …}` of the document that it came from.
    pub fn parent_key(&self) -> Option<Doc> {
        let details = self.details.as_ref().filter(|_| self.op.is_document())?;
        Some(details.slice(details.value().get("parent")?.as_document()?))
    }

    /// The key by which MongoDB finds what the event is about. For an item, that is its parent.
    pub fn source_key(&self) -> Option<Doc> {
        self.parent_key().or_else(|| self.key.clone())
    }

    /// For a rename, the new name.
    pub fn renamed_to(&self) -> Option<Namespace> {
        let details = self.details.as_ref().filter(|_| self.op == Op::Rename)?;
        let part = |path| Some(details.value().at(path)?.as_str()?.into_owned());
        Some(Namespace {
            source: self.namespace.source.clone(),
            db: part("to.db")?,
            collection: part("to.collection")?,
        })
    }

    /// About how much memory it holds.
    pub fn size(&self) -> usize {
        let payload = self.payload.as_ref().map(|payload| &payload.0);
        let own = [&self.key, &self.document, &self.before, &self.changes, &self.details].map(Option::as_ref);
        let requests = self.requests.as_ref().map_or(0, |to| {
            to.all_hosts.len() * 8
                + to.requests
                    .iter()
                    .map(|request| size_of_val(request) + request.url.len() + request.extras.len())
                    .sum::<usize>()
        });
        let original = if let OriginalDocument::Replaced(document) = &self.original { document.as_ref() } else { None };
        size_of::<Self>()
            + requests
            + own.into_iter().chain([payload, original]).flatten().map(|doc| doc.as_bytes().len()).sum::<usize>()
    }

    /// The event as it was before its route's steps, if that is known.
    pub fn before_steps(&self) -> Option<Self> {
        let document = match &self.original {
            OriginalDocument::Same => self.document.clone(),
            OriginalDocument::Replaced(document) => document.clone(),
            OriginalDocument::Unknown => return None,
        };
        Some(Self { document, original: OriginalDocument::Same, payload: None, location: None, ..self.clone() })
    }

    /// Whether an operator asked for it again. See [`Recipients::is_requested`].
    pub fn is_requested(&self) -> bool {
        self.recipients.as_ref().is_some_and(|to| to.is_requested)
    }

    /// Whether it was read only so that its route's joins record it. No sink gets it.
    pub fn is_for_links(&self) -> bool {
        self.recipients.as_ref().is_some_and(|to| to.links_key != 0)
    }

    /// Whether the event is for the sink with these ids. An event with no `recipients` is for every sink.
    pub fn is_for(&self, route: &str, sink: &str) -> bool {
        self.recipients
            .as_ref()
            .is_none_or(|to| to.sinks.iter().any(|name| name.split_once('/') == Some((route, sink))))
    }

    pub fn purpose(&self) -> Purpose {
        self.recipients.as_ref().map_or(Purpose::Deliver, |recipients| recipients.purpose())
    }

    /// Whether a job such as a scan or a replay read it, and not the live stream.
    pub fn is_from_job(&self) -> bool {
        self.recipients.as_ref().is_some_and(|recipients| !recipients.job.is_empty())
    }

    /// The W3C header for a request that this event causes.
    pub fn traceparent(&self) -> String {
        let (span, flags) = if self.span == 0 { (self.id.0 as u64 | 1, b"-00") } else { (self.span, b"-01") };
        let parts: [&[u8]; 5] = [b"00-", &hex_digits(self.id.0), b"-", &hex_digits(span.into())[16..], flags];
        String::from_utf8(parts.concat()).expect("its parts are ASCII")
    }
}

/// The same digits as `{:032x}`, without a formatter or an allocation. Every HTTP request has three such numbers.
pub fn hex_digits(number: u128) -> [u8; 32] {
    let mut digits = [0; 32];
    hex::encode_to_slice(number.to_be_bytes(), &mut digits).expect("each byte has two digits");
    digits
}

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.collection.as_str() {
            "" => f.write_str(&self.db),
            collection => write!(f, "{}.{collection}", self.db),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_traceparent_has_the_events_id_and_its_span_if_it_is_sampled() {
        let event = Event::new(EventId(0xab << 64 | 0xc0), Op::Insert, Arc::default());
        assert_eq!(event.traceparent(), "00-00000000000000ab00000000000000c0-00000000000000c1-00");
        let sampled = Event { span: 0xf << 56 | 2, ..event };
        assert_eq!(sampled.traceparent(), "00-00000000000000ab00000000000000c0-0f00000000000002-01");
    }
}
