//! Builds the events of one chunk of a job.

use std::{sync::Arc, time::Duration};

use bson::RawDocumentBuf;
use opgate_event::{Doc, Event, EventId, Namespace, Op, Recipients};
use opgate_mongo::{Collection, Position, Result, read_stages};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128_with_seed};

use super::{job::Job, view_rows::ViewRows};
use crate::context::Context;

/// The result of running one step of a job.
pub(crate) enum Chunk {
    Read(Vec<Event>),
    /// The job is over with these events.
    Last(Vec<Event>),
    /// Nothing can be done yet.
    Wait(Duration),
}

pub(super) struct Reads<'c> {
    pub(super) context: &'c Context,
    pub(super) recipients: Option<Arc<Recipients>>,
    pub(super) version: u64,
    /// For a scan that finds members: the cluster time whose state it reads.
    pub(super) snapshot: Option<u64>,
    time: i64,
    seed: u64,
}

/// A collection with the stages of the source's `pipeline` for it.
pub(super) struct Target {
    pub(super) namespace: Arc<Namespace>,
    pub(super) is_view: bool,
    pub(super) rows: Option<ViewRows>,
    stages: Vec<RawDocumentBuf>,
    seed: u64,
}

impl Target {
    pub(super) async fn new(context: &Context, db: &str, collection: &str) -> Result<Self> {
        let namespace = context.namespace(db, collection);
        let seed = xxh3_64(format!("{}/{namespace}", context.source.id).as_bytes());
        let is_view = context.views.iter().any(|view| view.0 == db && view.1 == collection);
        let rows = ViewRows::of(context, db, collection).filter(|_| is_view);
        Ok(Self { namespace, is_view, rows, stages: read_stages(&context.source, db, collection).await?, seed })
    }
}

impl<'c> Reads<'c> {
    pub(super) fn new(context: &'c Context, job: &Job, position: &Position) -> Self {
        let recipients = job.recipients.as_ref();
        // After a crash a related document may be read again in a newer state. Its event id includes the position, so
        // that a receiver does not discard the newer state as a duplicate.
        let is_related = recipients.is_none() || job.matching().is_some_and(|matching| matching.is_refresh);
        let round = if is_related { position.time() } else { 0 };
        let seed = xxh3_64_with_seed(job.id.as_bytes(), round);
        Self {
            context,
            recipients: recipients.cloned().map(Arc::new),
            version: position.time(),
            snapshot: None,
            time: opgate_bus::now_ms(),
            seed,
        }
    }

    /// The collection, no older than the stream's position.
    pub(super) fn stored(&self, target: &Target) -> Collection {
        let collection = self.context.mongo.collection(&target.namespace.db, &target.namespace.collection);
        match self.snapshot {
            Some(time) => collection.at(time),
            None => collection.after(self.version),
        }
    }

    /// The same, as the source's `pipeline` shapes it.
    pub(super) fn shaped(&self, target: &Target) -> Collection {
        self.stored(target).through(target.stages.clone())
    }

    /// A `read` for each document. Those that share an `_id` must be next to each other, and get different event ids.
    pub(super) fn documents(
        &self,
        target: &Target,
        collection: &Collection,
        documents: Vec<Doc>,
    ) -> Result<Vec<Event>> {
        let (mut events, mut earlier) = (Vec::<Event>::with_capacity(documents.len()), 0);
        for document in documents {
            let key = collection.key_of(&document)?;
            earlier = if events.last().is_some_and(|last| last.key.as_ref() == Some(&key)) { earlier + 1 } else { 0 };
            events.push(self.document(target, key, Some(document), earlier));
        }
        Ok(events)
    }

    pub(super) fn delete(&self, target: &Target, key: Doc) -> Event {
        self.document(target, key, None, 0)
    }

    fn document(&self, target: &Target, key: Doc, document: Option<Doc>, earlier_with_id: u64) -> Event {
        let op = if document.is_some() { Op::Read } else { Op::Delete };
        let id = xxh3_128_with_seed(key.as_bytes(), self.seed ^ target.seed ^ op as u64 ^ earlier_with_id << 8);
        Event { key: Some(key), document, ..self.event(id, op, target.namespace.clone()) }
    }

    pub(super) fn marker(&self, op: Op, details: RawDocumentBuf) -> Event {
        let id = xxh3_128_with_seed(op.name().as_bytes(), self.seed);
        Event { details: Some(details.into()), ..self.event(id, op, self.context.namespace("", "")) }
    }

    fn event(&self, id: u128, op: Op, namespace: Arc<Namespace>) -> Event {
        let (time, version, recipients) = (self.time, self.version, self.recipients.clone());
        Event { time, version, recipients, details: self.run_details(), ..Event::new(EventId(id), op, namespace) }
    }
}
