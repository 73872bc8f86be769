//! A scan: every collection of a route, in order of name and then of `_id`, between two markers.

use std::{collections::BTreeSet, time::Duration};

use bson::{RawArrayBuf, RawDocumentBuf, rawdoc};
use bytes::Bytes;
use opgate_config::{NamespacePattern, Route};
use opgate_event::{Doc, Op, Purpose};
use opgate_mongo::{CollectionKind, Page, ReadScale, Result, unless_refused};
use opgate_proto::bus::ScanJob;

use super::{
    StreamState,
    drain::Drain,
    last_read,
    pages::Pages,
    reads::{Chunk, Reads, Target},
    view_read::{POLL, ViewRead},
};
use crate::reloads;

/// How often a scan that waits for the stream looks again.
const STREAM_POLL: Duration = Duration::from_millis(50);

pub(super) struct Scan {
    pub(super) cursor: ScanJob,
    /// Listed once in each run. A collection created later needs no scan, since the stream has all its changes.
    collections: Option<BTreeSet<Found>>,
    target: Option<Target>,
    pub(super) read: ViewRead<Page>,
    pub(super) pages: Pages,
    pub(super) drain: Drain,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Found {
    db: String,
    collection: String,
    is_view: bool,
}

impl Default for Scan {
    fn default() -> Self {
        Self {
            cursor: ScanJob::default(),
            collections: None,
            target: None,
            read: ViewRead::idle(),
            pages: Pages::new(ReadScale::NEAR),
            drain: Drain::default(),
        }
    }
}

impl Scan {
    /// None if the cursor is damaged.
    pub(super) fn new(cursor: ScanJob) -> Option<Self> {
        (cursor.after.is_empty() || Doc::new(cursor.after.clone()).is_ok()).then(|| Self { cursor, ..Self::default() })
    }

    pub(super) async fn next_chunk(&mut self, reads: &Reads<'_>, stream: StreamState<'_>) -> Result<Chunk> {
        if let Some(chunk) = reads.chunk_without_reading() {
            return Ok(chunk);
        }
        // A mirror may hold copies with versions above the position. The scan's reads would then count as outdated, and
        // its sweep would keep those copies. A running query goes on, since the stream may be waiting for it.
        if stream.is_repeating && !self.read.is_running() && fills_mirror(reads) {
            return Ok(Chunk::Wait(STREAM_POLL));
        }
        let collections = match &self.collections {
            Some(collections) => collections,
            None => {
                let (collections, scale) = tokio::try_join!(list(reads), reads.context.mongo.read_scale(false))?;
                self.pages = Pages::new(scale);
                self.collections.insert(collections)
            }
        };
        let cursor = &mut self.cursor;
        if !cursor.started {
            let mut total = 0;
            for found in collections.iter().filter(|found| !found.is_view) {
                // Only the progress in status needs the count.
                let count = reads.context.mongo.collection(&found.db, &found.collection).count().await;
                total += unless_refused(count)?.unwrap_or(0);
            }
            (cursor.started, cursor.total) = (true, total);
            return Ok(Chunk::Read(vec![reads.marker(Op::ScanStarted, details(collections))]));
        }
        if cursor.read_at > 0 {
            // A verify may finish only once its sinks have been sent every change that its reads already reflect. With
            // `on_drop: resync`, the stream must likewise have seen any drop that they reflect.
            let purpose = reads.recipients.as_ref().map(|recipients| recipients.purpose());
            let resyncs = reads.recipients.iter().flat_map(|it| reads.context.routes_of(it)).any(reloads::is_wanted);
            if (resyncs || purpose == Some(Purpose::Verify)) && stream.complete < cursor.read_at {
                return Ok(Chunk::Wait(STREAM_POLL));
            }
            if purpose == Some(Purpose::Deliver) {
                // A collection that was dropped meanwhile was not read whole, and `on_drop` decides about its copies.
                let mut remaining = list(reads).await?;
                remaining.retain(|found| collections.contains(found));
                return Ok(Chunk::Last(vec![reads.marker(Op::ScanFinished, details(&remaining))]));
            }
            return Ok(Chunk::Last(vec![reads.marker(Op::ScanFinished, details(collections))]));
        }
        if !cursor.collection.is_empty() && self.page_is_left() {
            return self.page(reads).await.map_err(|error| reads.explain(error));
        }
        self.next_collection(reads).await?;
        Ok(Chunk::Read(Vec::new()))
    }

    /// False if the collection was dropped, or left the route, while the source was stopped.
    fn page_is_left(&self) -> bool {
        let mut listed = self.collections.iter().flatten();
        listed.any(|found| found.db == self.cursor.db && found.collection == self.cursor.collection)
    }

    async fn page(&mut self, reads: &Reads<'_>) -> Result<Chunk> {
        let target = match &self.target {
            Some(target) => target,
            None => self.target.insert(Target::new(reads.context, &self.cursor.db, &self.cursor.collection).await?),
        };
        let collection = reads.shaped(target);
        let after = Doc::new(self.cursor.after.clone()).ok();
        let page = if target.is_view {
            let (view, size) = (collection.clone(), self.pages.size.get());
            let (rows, version) = (target.rows.clone(), reads.version);
            let query = async move {
                let page = view.page(after.as_deref(), size).await?;
                if let Some(rows) = rows {
                    rows.record(page.documents.clone(), &[], version).await?;
                }
                Ok(page)
            };
            let Some(page) = self.read.fetch(true, query).await? else { return Ok(Chunk::Wait(POLL)) };
            self.pages.size.observe(page.read, page.documents.iter().map(|document| document.as_bytes().len()).sum());
            page
        } else {
            let Some(page) = self.pages.next_chunk(&collection, after).await? else {
                return Ok(Chunk::Wait(Duration::ZERO));
            };
            page
        };
        let Some(last) = page.last else {
            self.next_collection(reads).await?;
            return Ok(Chunk::Read(Vec::new()));
        };
        let mut events = reads.documents(target, &collection, page.documents)?;
        if last_read::is_wanted(reads) {
            let names = self.collections.iter().flatten().map(|found| (found.db.as_str(), found.collection.as_str()));
            last_read::mark(reads, &mut events, Vec::from_iter(names)).await;
        }
        self.cursor.after = last.into_bytes();
        self.cursor.done += page.read as u64;
        Ok(Chunk::Read(events))
    }

    async fn next_collection(&mut self, reads: &Reads<'_>) -> Result<()> {
        let cursor = &mut self.cursor;
        let is_later = |found: &&Found| (&found.db, &found.collection) > (&cursor.db, &cursor.collection);
        match self.collections.iter().flatten().find(is_later) {
            Some(next) => (cursor.db, cursor.collection) = (next.db.clone(), next.collection.clone()),
            None => cursor.read_at = reads.context.mongo.deployment().await?.time,
        }
        (cursor.after, self.target) = (Bytes::new(), None);
        self.pages.restart();
        Ok(())
    }
}

fn fills_mirror(reads: &Reads<'_>) -> bool {
    let is_mirror = |address: &String| reads.context.plan.sink_at(address).is_some_and(|(_, sink)| sink.mirrors());
    reads.recipients.as_ref().is_some_and(|to| to.purpose() == Purpose::Deliver && to.sinks.iter().any(is_mirror))
}

/// The collections of the recipients' routes. A view is included only if named exactly: a wildcard would also match the
/// collection behind it, and no change to the view is ever reported.
async fn list(reads: &Reads<'_>) -> Result<BTreeSet<Found>> {
    let context = reads.context;
    let routes: Vec<&Route> = reads.recipients.iter().flat_map(|recipients| context.routes_of(recipients)).collect();
    let bounds: Vec<NamespacePattern> = routes.iter().flat_map(|route| route.matcher.bounds()).collect();
    let mut databases: BTreeSet<String> = bounds.iter().filter_map(|pattern| pattern.db().map(str::to_owned)).collect();
    if bounds.iter().any(|pattern| pattern.db().is_none()) {
        databases.extend(context.mongo.databases().await?);
    }
    let mut found = BTreeSet::new();
    for db in databases.iter().filter(|db| routes.iter().any(|route| context.covers(route, db, ""))) {
        for collection in context.mongo.collections(db).await? {
            let is_named = bounds.iter().any(|pattern| pattern.parts() == (db, &collection.name));
            let is_view = collection.kind == CollectionKind::View;
            let is_readable = collection.kind == CollectionKind::Collection || (is_view && is_named);
            if is_readable && routes.iter().any(|route| context.covers(route, db, &collection.name)) {
                found.insert(Found { db: db.clone(), collection: collection.name, is_view });
            }
        }
    }
    Ok(found)
}

fn details(collections: &BTreeSet<Found>) -> RawDocumentBuf {
    let name = |found: &Found| rawdoc! {"db": found.db.as_str(), "collection": found.collection.as_str()};
    rawdoc! {"namespaces": collections.iter().map(name).collect::<RawArrayBuf>()}
}
