//! Looks up the documents of updates, with one query for each batch and collection.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures::{StreamExt, stream};
use opgate_config::Documents;
use opgate_event::{Event, Namespace, Op, overlay};

use super::{Change, Watch};
use crate::{BatchSize, Mongo, Result};

/// A batch ends once the documents that were looked up for it are over this.
const BATCH_BYTES: usize = 4 << 20;
const CONCURRENT_QUERIES: usize = 4;

pub(super) struct Lookups {
    mongo: Mongo,
    documents: Documents,
    /// MongoDB has done the look-ups, as part of the stream.
    by_server: bool,
    size: BatchSize,
    warned: HashSet<Arc<Namespace>>,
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
        Self { mongo, documents, by_server, size: BatchSize::new(64, 1000), warned: HashSet::new() }
    }

    /// Looks up documents for a prefix of the changes: as many as memory allows, and at least one. Returns its length.
    pub(super) async fn complete(&mut self, changes: &mut [Change]) -> Result<usize> {
        if self.by_server {
            let updates = changes.iter_mut().filter(|change| change.event.op == Op::Update);
            updates.for_each(|change| change.looked_up_at = Some(self.mongo.last_read_time()));
        }
        let (groups, mut end) = self.group(changes);
        if groups.is_empty() {
            return Ok(end);
        }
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
        self.size.observe(found.len(), bytes);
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
            event.document =
                document.map(|found| event.changes.as_ref().map_or(found.clone(), |own| overlay(&found, own)));
        }
        Ok(end)
    }

    /// The updates to look up next, and how many changes they span.
    fn group(&mut self, changes: &[Change]) -> (Vec<Group>, usize) {
        let (mut groups, mut by_namespace) = (Vec::<Group>::new(), HashMap::new());
        if self.documents == Documents::None {
            return (groups, changes.len());
        }
        let lacking = |event: &Event| event.op == Op::Update && event.document.is_none();
        let updates = changes.iter().map(|change| &change.event).enumerate().filter(|(_, event)| lacking(event));
        for (count, (index, event)) in updates.enumerate() {
            if count == self.size.get() {
                return (groups, index);
            }
            let group = *by_namespace.entry(Arc::as_ptr(&event.namespace)).or_insert_with(|| {
                self.warn_of_missing_image(&event.namespace);
                groups.push(Group { namespace: event.namespace.clone(), indexes: Vec::new() });
                groups.len() - 1
            });
            groups[group].indexes.push(index);
        }
        (groups, changes.len())
    }

    fn warn_of_missing_image(&mut self, namespace: &Arc<Namespace>) {
        if self.documents == Documents::Exact && self.warned.insert(namespace.clone()) {
            tracing::warn!(
                source = namespace.source,
                %namespace,
                fix = "run `collMod` on it with `changeStreamPreAndPostImages: {enabled: true}`",
                "an update has no post-image, so its document is looked up and may be newer than `documents: exact` asks"
            );
        }
    }
}
