//! Looks up the documents of updates, with one query for each batch and collection. Several batches may be looked up
//! at once. Each query sees every write up to its own batch, so a document's last update brings its newest state.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use futures::{StreamExt, stream};
use opgate_config::Documents;
use opgate_event::{Event, Namespace, Op, overlay};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Batch, Change, Watch,
    batch::{Parts, Pending},
    scope,
};
use crate::{BatchSize, Mongo, Result};

/// A batch ends once the documents that were looked up for it are over this.
const BATCH_BYTES: usize = 4 << 20;
const CONCURRENT_QUERIES: usize = 4;

pub(super) struct Lookups {
    mongo: Mongo,
    documents: Documents,
    /// MongoDB has done the look-ups, as part of the stream.
    by_server: bool,
    from_collection: bool,
    size: Mutex<BatchSize>,
    warned: Mutex<HashSet<Arc<Namespace>>>,
}

/// The updates of one collection, as indexes into the batch.
struct Group {
    namespace: Arc<Namespace>,
    indexes: Vec<usize>,
}

impl Lookups {
    pub(super) fn new(mongo: Mongo, watch: &Watch) -> Self {
        // With a pipeline only MongoDB may look up documents. Our own look-up would return fields that it removes.
        let documents = if watch.stages.is_empty() { watch.documents } else { Documents::None };
        let by_server = watch.documents == Documents::Lookup && !watch.stages.is_empty();
        let (from_collection, size) = (scope::is_on_collection(watch), Mutex::new(BatchSize::new(64, 1000)));
        Self { mongo, documents, by_server, from_collection, size, warned: Mutex::default() }
    }

    /// How many of the changes one look-up should serve.
    pub(super) fn span(&self, changes: &[Change]) -> usize {
        let size = self.size().get();
        self.lacking(changes).nth(size).map_or(changes.len(), |(index, _)| index)
    }

    /// Starts the look-ups that the batch needs, if any.
    pub(super) fn begin(self: &Arc<Self>, mut batch: Batch) -> Pending {
        if self.by_server {
            let updates = batch.changes.iter_mut().filter(|change| change.event.op == Op::Update);
            updates.for_each(|change| change.looked_up_at = Some(self.mongo.last_read_time()));
        }
        if self.lacking(&batch.changes).next().is_none() {
            return Pending::Ready(Box::new(Parts { complete: batch, rest: None }));
        }
        Pending::LookingUp(AbortOnDropHandle::new(tokio::spawn(self.clone().look_up(batch))))
    }

    async fn look_up(self: Arc<Self>, mut batch: Batch) -> Result<Box<Parts>> {
        let count = self.complete(&mut batch.changes).await?;
        if count == batch.changes.len() {
            return Ok(Box::new(Parts { complete: batch, rest: None }));
        }
        let (changes, mut history) = (batch.changes.drain(..count).collect::<Vec<_>>(), batch.history.clone());
        history.note(changes.iter().map(|change| &change.event), self.from_collection);
        Ok(Box::new(Parts { complete: Batch::up_to_last(changes, history), rest: Some(batch) }))
    }

    /// Looks up documents for a prefix of the changes: as many as memory allows, and at least one. Returns its length.
    async fn complete(&self, changes: &mut [Change]) -> Result<usize> {
        let (groups, mut end) = self.group(changes);
        let (mongo, after) = (self.mongo.clone(), changes[end - 1].event.version);
        let batch = &*changes;
        let queries = stream::iter(groups).map(move |group| {
            let updates: Vec<&Event> = group.indexes.iter().map(|&index| &batch[index].event).collect();
            let collection = mongo.collection(&group.namespace.db, &group.namespace.collection).after(after);
            async move { (collection.by_updates(&updates).await, group) }
        });
        let mut answers = queries.buffered(CONCURRENT_QUERIES);
        let (mut found, mut bytes) = (Vec::new(), 0);
        while let Some((documents, group)) = answers.next().await {
            // Groups come in the order of their first update, so every change before this one's is complete.
            if bytes > BATCH_BYTES {
                end = end.min(group.indexes[0]);
                break;
            }
            let documents = documents?;
            end = group.indexes.get(documents.len()).map_or(end, |&unanswered| end.min(unanswered));
            bytes += crate::cursor::size_of_all(documents.iter().flatten());
            found.extend(group.indexes.into_iter().zip(documents));
        }
        drop(answers);
        self.size().observe(found.len(), bytes);
        found.sort_unstable_by_key(|(index, _)| *index);
        // Applying an update to a document may copy it, and a batch may hold many updates of one large document.
        let (mut held, time) = (0, self.mongo.last_read_time());
        for (index, document) in found.into_iter().take_while(|(index, _)| *index < end) {
            if held > BATCH_BYTES {
                return Ok(index);
            }
            held += document.as_ref().map_or(0, |document| document.as_bytes().len());
            changes[index].looked_up_at = Some(time);
            let event = &mut changes[index].event;
            event.document = match (document, &event.changes) {
                (Some(found), Some(own)) => Some(overlay(&found, own)),
                (document, _) => document,
            };
        }
        Ok(end)
    }

    /// The updates to look up next, and how many changes they span.
    fn group(&self, changes: &[Change]) -> (Vec<Group>, usize) {
        let (mut groups, mut by_namespace, end) = (Vec::<Group>::new(), HashMap::new(), self.span(changes));
        for (index, event) in self.lacking(&changes[..end]) {
            let group = *by_namespace.entry(Arc::as_ptr(&event.namespace)).or_insert_with(|| {
                self.warn_of_missing_image(&event.namespace);
                groups.push(Group { namespace: event.namespace.clone(), indexes: Vec::new() });
                groups.len() - 1
            });
            groups[group].indexes.push(index);
        }
        (groups, end)
    }

    /// The updates that need a look-up, with their indexes.
    fn lacking<'c>(&self, changes: &'c [Change]) -> impl Iterator<Item = (usize, &'c Event)> + use<'c> {
        let changes = if self.documents == Documents::None { &[] } else { changes };
        let events = changes.iter().map(|change| &change.event).enumerate();
        events.filter(|(_, event)| event.op == Op::Update && event.document.is_none())
    }

    fn size(&self) -> MutexGuard<'_, BatchSize> {
        self.size.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn warn_of_missing_image(&self, namespace: &Arc<Namespace>) {
        let warned = || self.warned.lock().unwrap_or_else(PoisonError::into_inner);
        if self.documents == Documents::Exact && warned().insert(namespace.clone()) {
            tracing::warn!(
                source = namespace.source,
                %namespace,
                fix = "run `collMod` on it with `changeStreamPreAndPostImages: {enabled: true}`",
                "an update has no post-image, so its document is looked up and may be newer than `documents: exact` asks"
            );
        }
    }
}
