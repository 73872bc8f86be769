//! Reads a scan's collection one page ahead, while the stream goes on, and hands each page out in chunks.
//!
//! A chunk must be as new as every change that was sent before it. So the ids of the changes that are sent after a page
//! was asked for are noted, and those documents are read again when their chunk is due. Whatever else goes wrong, the
//! pages are dropped, and the next chunk is read while the stream waits. None of this is in the checkpoint.

use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};

use opgate_event::{Doc, Event, Op};
use opgate_mongo::{BatchSize, Collection, Page, ReadScale, Result, id_hash};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::view_read::POLL;

/// A scan that stands still for this long gives up its pages, and their memory.
const KEPT_FOR: Duration = Duration::from_secs(5);
const MAX_CHANGED: usize = 100_000;

pub(super) struct Pages {
    /// The documents of a chunk.
    pub(super) size: BatchSize,
    /// The chunks of a page. It rises only while the scan has to wait for MongoDB.
    scale: ReadScale,
    ahead: Option<Ahead>,
}

struct Ahead {
    /// The key that the next chunk follows.
    after: Option<Doc>,
    /// What is left of the present page, and the ids that have changed since it was asked for.
    chunks: VecDeque<Page>,
    changed: HashSet<u64>,
    /// The same for the next page. None at the collection's end.
    next: Option<AbortOnDropHandle<Result<Fetched>>>,
    changed_in_next: HashSet<u64>,
    is_awaited: bool,
    used: Instant,
}

struct Fetched {
    page: Page,
    took: Duration,
}

impl Pages {
    pub(super) fn new(scale: ReadScale) -> Self {
        // Nothing is known about the size of a collection's documents before one is read.
        Self { size: BatchSize::new(1, 1000), scale, ahead: None }
    }

    /// Call it before another collection.
    pub(super) fn restart(&mut self) {
        *self = Self::new(self.scale);
    }

    /// The chunk that follows `after`, as new as `collection` asks. None while its page is on its way.
    pub(super) async fn next_chunk(&mut self, collection: &Collection, after: Option<Doc>) -> Result<Option<Page>> {
        let mut usable = self.ahead.take().filter(|ahead| ahead.after == after && ahead.is_worth_keeping());
        if let Some(ahead) = usable.as_mut().filter(|ahead| ahead.chunks.is_empty())
            && let Some(next) = &mut ahead.next
        {
            ahead.is_awaited |= !next.is_finished();
            let Ok(joined) = timeout(POLL, next).await else {
                ahead.used = Instant::now();
                self.ahead = usable;
                return Ok(None);
            };
            let (changed, is_awaited) = (std::mem::take(&mut ahead.changed_in_next), ahead.is_awaited);
            usable = match joined.expect("a scan's query panicked") {
                Ok(fetched) => Some(Ahead { changed, ..self.accept(collection, fetched, is_awaited)? }),
                Err(_) => None,
            };
        }
        loop {
            let mut ahead = match usable.take() {
                Some(ahead) => ahead,
                None => {
                    self.scale.reset();
                    let fetched = fetch(collection.clone(), after.clone(), self.size.get()).await?;
                    self.accept(collection, fetched, false)?
                }
            };
            let Some(chunk) = ahead.chunks.pop_front() else { continue };
            let Some(chunk) = refresh(chunk, &ahead.changed, collection).await? else { continue };
            self.ahead = Some(Ahead { after: chunk.last.clone(), used: Instant::now(), ..ahead });
            return Ok(Some(chunk));
        }
    }

    /// Cuts a page into chunks, and asks for the next.
    fn accept(&mut self, collection: &Collection, Fetched { page, took }: Fetched, was_awaited: bool) -> Result<Ahead> {
        let length = self.size.get();
        let (count, bytes) = (page.read.min(length), page.documents.iter().map(|found| found.as_bytes().len()));
        let is_resized = self.size.observe(count, bytes.sum::<usize>() * count / page.read.max(1));
        self.scale.observe(took, was_awaited && !is_resized && count == length);
        let limit = self.size.get() * self.scale.get();
        let ask = |last| AbortOnDropHandle::new(tokio::spawn(fetch(collection.clone(), Some(last), limit)));
        Ok(Ahead {
            after: None,
            next: page.last.clone().map(ask),
            chunks: cut(page, length, collection)?,
            changed: HashSet::new(),
            changed_in_next: HashSet::new(),
            is_awaited: false,
            used: Instant::now(),
        })
    }

    /// Whether the last call of [`Self::next_chunk`] found its page still on its way.
    pub(super) fn is_waiting(&self) -> bool {
        self.ahead.as_ref().is_some_and(|ahead| ahead.is_awaited)
    }

    /// Takes every batch of the stream. `db` and `collection` are what is being scanned.
    pub(super) fn note(&mut self, events: &[Event], db: &str, collection: &str) {
        let Some(ahead) = &mut self.ahead else { return };
        let own = events.iter().filter(|event| event.namespace.collection == collection && event.namespace.db == db);
        for id in own.filter_map(|event| event.key.as_ref()).map(id_hash) {
            ahead.changed.insert(id);
            ahead.changed_in_next.insert(id);
        }
        let is_removal = |event: &Event| matches!(event.op, Op::Drop | Op::Rename | Op::DropDatabase);
        if !ahead.is_worth_keeping() || events.iter().any(is_removal) {
            self.discard();
        }
    }

    pub(super) fn discard(&mut self) {
        self.ahead = None;
    }
}

impl Ahead {
    fn is_worth_keeping(&self) -> bool {
        self.used.elapsed() < KEPT_FOR && self.changed.len() <= MAX_CHANGED
    }
}

async fn fetch(collection: Collection, after: Option<Doc>, limit: usize) -> Result<Fetched> {
    let began = Instant::now();
    let page = collection.page(after.as_deref(), limit).await?;
    Ok(Fetched { page, took: began.elapsed() })
}

/// At least one chunk. Documents that share an `_id` stay in one, since a scan resumes after that `_id`.
fn cut(page: Page, length: usize, collection: &Collection) -> Result<VecDeque<Page>> {
    let (mut chunks, mut documents, mut unplaced) = (VecDeque::new(), Vec::<Doc>::new(), page.read);
    for document in page.documents {
        let read = documents.len();
        if let Some(last) = documents.last().filter(|last| read >= length && id_hash(last) != id_hash(&document)) {
            let last = Some(collection.key_of(last)?);
            chunks.push_back(Page { documents: std::mem::take(&mut documents), last, read });
            unplaced = unplaced.saturating_sub(read);
        }
        documents.push(document);
    }
    chunks.push_back(Page { documents, last: page.last, read: unplaced });
    Ok(chunks)
}

/// Reads the chunk's changed documents again. None if they have grown too large for one look-up.
async fn refresh(mut chunk: Page, changed: &HashSet<u64>, collection: &Collection) -> Result<Option<Page>> {
    let is_stale = |document: &Doc| !changed.is_empty() && changed.contains(&id_hash(document));
    let stale: Vec<Doc> = chunk.documents.iter().filter(|document| is_stale(document)).cloned().collect();
    if stale.is_empty() {
        return Ok(Some(chunk));
    }
    let found = collection.by_ids(&stale).await?;
    if found.len() < stale.len() {
        return Ok(None);
    }
    let (mut found, mut previous) = (found.into_iter(), None);
    for document in std::mem::take(&mut chunk.documents) {
        if !is_stale(&document) {
            chunk.documents.push(document);
            continue;
        }
        // Each of the documents that share an `_id` has found them all.
        let (current, id) = (found.next().unwrap_or_default(), Some(id_hash(&document)));
        if std::mem::replace(&mut previous, id) != id {
            chunk.documents.extend(current);
        }
    }
    Ok(Some(chunk))
}
