//! Reads the documents whose field holds one of some values: given keys, or the target of a relation or a join.
//! For a join it may instead read the documents whose records have one of some links.

use std::time::Duration;

use bytes::Bytes;
use opgate_event::Doc;
use opgate_mongo::{
    BatchSize, Collection, Error, ErrorKind, Result, document_key,
    state::{JoinRecords, Key},
};
use opgate_proto::bus::MatchJob;

use super::{
    reads::{Chunk, Reads, Target},
    search::Search,
    view_read::{PATIENCE, POLL, ViewRead},
};

const MAX_VALUES: usize = 1000;
const MAX_VALUE_BYTES: usize = 64 << 10;

pub(super) struct Matching {
    pub(super) cursor: MatchJob,
    target: Option<Target>,
    search: Option<Search>,
    pub(super) read: ViewRead<Vec<Vec<Doc>>>,
    size: BatchSize,
}

impl Matching {
    /// None if the cursor is damaged.
    pub(super) fn new(cursor: MatchJob) -> Option<Self> {
        let mut keys = cursor.values.iter().chain(Some(&cursor.after).filter(|after| !after.is_empty()));
        let is_whole = keys.all(|key| Doc::new(key.clone()).is_ok_and(|key| key.value().get("_id").is_some()));
        is_whole.then(|| Self {
            cursor,
            target: None,
            search: None,
            read: ViewRead::idle(),
            size: BatchSize::new(100, 500),
        })
    }

    /// Jobs of bounded size that between them hold each of the values once.
    pub(super) fn parts(mut whole: MatchJob) -> Vec<Self> {
        let mut values = std::mem::take(&mut whole.values);
        values.sort();
        values.dedup();
        let (mut parts, mut bytes) = (Vec::<MatchJob>::new(), 0);
        for value in values {
            bytes += value.len();
            match parts.last_mut().filter(|part| part.values.len() < MAX_VALUES && bytes <= MAX_VALUE_BYTES) {
                Some(part) => part.values.push(value),
                None => {
                    bytes = value.len();
                    parts.push(MatchJob { values: vec![value], ..whole.clone() });
                }
            }
        }
        parts.into_iter().filter_map(Self::new).collect()
    }

    /// Moves the values of `other` into this job, if it matches on the same field, has room and has not begun.
    pub(super) fn absorb(&mut self, other: &mut MatchJob) -> bool {
        let (has_begun, mine) = (self.has_begun(), &mut self.cursor);
        let fits = is_same_field(mine, other)
            && !has_begun
            && mine.after.is_empty()
            && mine.values.len() + other.values.len() <= MAX_VALUES
            && mine.values.iter().chain(&other.values).map(Bytes::len).sum::<usize>() <= MAX_VALUE_BYTES;
        if fits {
            mine.values.append(&mut other.values);
            mine.values.sort();
            mine.values.dedup();
        }
        fits
    }

    /// Splits off from `other` the values that this job has partly read.
    pub(super) fn take_repeats(&self, other: &mut MatchJob) -> Option<MatchJob> {
        if self.cursor.after.is_empty() || !is_same_field(&self.cursor, other) {
            return None;
        }
        let is_mine = |value: &mut Bytes| self.cursor.values.binary_search(value).is_ok();
        let values: Vec<Bytes> = other.values.extract_if(.., is_mine).collect();
        (!values.is_empty()).then(|| MatchJob { values, ..other.clone() })
    }

    /// Whether `other` should not begin yet, because this job's search of the same field has found nothing so far. While
    /// it waits it absorbs new values, so a slow search is not run again for each change.
    pub(super) fn delays(&self, other: &Self) -> bool {
        let is_searching = self.search.as_ref().is_some_and(|search| search.found.is_empty() && !search.is_over);
        is_searching && self.cursor.after.is_empty() && !other.has_begun() && is_same_field(&self.cursor, &other.cursor)
    }

    fn has_begun(&self) -> bool {
        self.target.is_some() || self.search.is_some()
    }

    /// The next keys that the search has found. None if it has none yet.
    async fn found(&mut self, start: impl FnOnce(&MatchJob) -> Search) -> Result<Option<Vec<Doc>>> {
        // Most searches finish at once, so wait briefly on the first call only. A long one must not delay the stream.
        let patience = if self.search.is_none() { PATIENCE } else { Duration::ZERO };
        let search = self.search.get_or_insert_with(|| start(&self.cursor));
        match search.fill(patience).await {
            Ok(()) if search.found.is_empty() && !search.is_over => Ok(None),
            Ok(()) => Ok(Some(search.found.iter().take(self.size.get()).cloned().collect())),
            Err(error) => {
                self.search = None;
                Err(error)
            }
        }
    }

    /// Moves the cursor to the collection of the first record, and gives the keys of those that follow it there.
    fn keys_of_records(&mut self, records: &[Doc]) -> Result<Vec<Doc>> {
        let (cursor, mut keys) = (&mut self.cursor, Vec::new());
        for record in records {
            let key = Key::of_record(record);
            let (db, collection, id) = key.as_ref().and_then(Key::parts).ok_or_else(|| {
                let cause =
                    format!("`{}` in the state database holds a record that Opgate did not write", cursor.join_table);
                Error::new(ErrorKind::Refused, cause, "give Opgate a database of its own with `state.database`")
            })?;
            if cursor.db != db || cursor.collection != collection {
                if !keys.is_empty() {
                    break;
                }
                (cursor.db, cursor.collection, self.target) = (db.to_owned(), collection.to_owned(), None);
            }
            keys.push(Doc::from(id.to_owned()));
        }
        Ok(keys)
    }

    /// The keys of the next chunk. None while the search has none.
    async fn next_keys(&mut self, reads: &Reads<'_>, caused_at: u64) -> Result<Option<Vec<Doc>>> {
        let context = reads.context;
        if !self.cursor.join_table.is_empty() {
            let (uri, database) = (context.plan.state_uri(&context.source), &context.plan.state.database);
            let start =
                |job: &MatchJob| Search::of_links(JoinRecords::new(uri, database, &job.join_table), job, caused_at);
            return self.found(start).await?.map(|records| self.keys_of_records(&records)).transpose();
        }
        if self.cursor.field == "_id" {
            let keys = self.cursor.values.iter().take(self.size.get()).map(|key| Doc::new(key.clone()));
            return Ok(Some(keys.collect::<Result<_, _>>()?));
        }
        let target = target(&mut self.target, reads, &self.cursor).await?;
        // The rows of a view are recorded for its relations only.
        let (stored, rows) = (reads.stored(target), target.rows.clone().filter(|_| !self.cursor.is_refresh));
        self.found(|job| Search::start(stored, job, rows, caused_at)).await
    }

    pub(super) async fn next_chunk(&mut self, reads: &Reads<'_>, caused_at: u64) -> Result<Chunk> {
        let Some(keys) = self.next_keys(reads, caused_at).await? else { return Ok(Chunk::Wait(POLL)) };
        if keys.is_empty() {
            return Ok(Chunk::Last(Vec::new()));
        }
        let cursor = &mut self.cursor;
        let target = target(&mut self.target, reads, cursor).await?;
        let collection = reads.shaped(target);
        let query = {
            let (collection, keys, rows) = (collection.clone(), keys.clone(), target.rows.clone());
            let (is_related, by_id, version) = (reads.recipients.is_none(), cursor.field == "_id", reads.version);
            async move {
                let mut found = if keys.is_empty() { Vec::new() } else { collection.by_ids(&keys).await? };
                if is_related && by_id {
                    try_other_forms(&collection, &keys, &mut found).await?;
                }
                if let Some(rows) = rows {
                    // Only a relation's delete reaches every route.
                    let gone = keys.into_iter().zip(&found).filter(|(_, found)| is_related && found.is_empty());
                    let gone: Vec<Doc> = gone.map(|(key, _)| key).collect();
                    rows.record(found.concat(), &gone, version).await?;
                }
                Ok(found)
            }
        };
        let Some(documents) = self.read.fetch(target.is_view, query).await? else { return Ok(Chunk::Wait(POLL)) };
        let count = documents.len();
        self.size.observe(count, documents.iter().flatten().map(|document| document.as_bytes().len()).sum());
        // A related collection reports its own deletes. A view cannot.
        let tells_of_deletes = (reads.recipients.is_some() || target.is_view) && !cursor.skips_missing;
        let mut events = Vec::with_capacity(count);
        for (index, (key, found)) in keys.iter().zip(documents).enumerate() {
            // A search finds an `_id` once for each shard that has it.
            if index > 0 && keys[index - 1] == *key {
                continue;
            }
            if found.is_empty() && tells_of_deletes {
                events.push(reads.delete(target, collection.key_of(key)?));
            }
            // A mirror identifies a document by `_id`. So if none matches the whole key, send all that have the `_id`.
            let own = document_key::select(&found, key, None).cloned();
            events.extend(reads.documents(target, &collection, own.map_or(found, |own| vec![own]))?);
        }
        let is_over = match &mut self.search {
            Some(search) => {
                let last = search.found.drain(..count).next_back();
                cursor.after = last.map_or(Bytes::new(), |key| Bytes::copy_from_slice(key.as_bytes()));
                search.is_over && search.found.is_empty()
            }
            None => {
                cursor.values.drain(..count);
                cursor.values.is_empty()
            }
        };
        Ok(if is_over { Chunk::Last(events) } else { Chunk::Read(events) })
    }
}

async fn target<'t>(known: &'t mut Option<Target>, reads: &Reads<'_>, job: &MatchJob) -> Result<&'t Target> {
    let target = match known.take() {
        Some(target) => target,
        None => Target::new(reads.context, &job.db, &job.collection).await?,
    };
    Ok(known.insert(target))
}

/// Where a hex string found no document, looks for its ObjectId, and the reverse.
async fn try_other_forms(collection: &Collection, keys: &[Doc], found: &mut [Vec<Doc>]) -> Result<()> {
    let missing = (0..found.len()).filter(|at| found[*at].is_empty());
    let (positions, others): (Vec<usize>, Vec<Doc>) =
        missing.filter_map(|at| Some((at, keys[at].value().get("_id")?.other_id_form()?))).unzip();
    let mut done = 0;
    while done < others.len() {
        for documents in collection.by_ids(&others[done..]).await? {
            found[positions[done]] = documents;
            done += 1;
        }
    }
    Ok(())
}

fn is_same_field(one: &MatchJob, other: &MatchJob) -> bool {
    let is_same_collection = !one.join_table.is_empty() || (&one.db, &one.collection) == (&other.db, &other.collection);
    is_same_collection
        && (&one.field, &one.join_table) == (&other.field, &other.join_table)
        && (one.skips_missing, one.is_refresh) == (other.skips_missing, other.is_refresh)
}
