//! The documents of a batch of changes as they were before the batch. It needs no pre-images, only a recent snapshot.

use std::{collections::HashSet, sync::Arc};

use opgate_event::{Doc, Event, Namespace, Op};

use crate::{Collection, Result};

/// The documents of one collection that a batch changes, and that existed before it.
pub struct EarlierStates<'e> {
    pub namespace: &'e Arc<Namespace>,
    /// The cluster time just before the batch.
    pub version: u64,
    /// The first change of each document that has not been read yet.
    firsts: Vec<&'e Event>,
}

impl<'e> EarlierStates<'e> {
    /// `changes` are in the order of the stream. `wanted` sees the first change of each document.
    pub fn of(changes: &'e [Event], wanted: impl Fn(&Event) -> bool) -> Vec<Self> {
        let (mut seen, mut all) = (HashSet::new(), Vec::<Self>::new());
        for event in changes.iter().filter(|event| event.op.is_document() && event.key.is_some()) {
            if !seen.insert(event.document_hash()) || event.op == Op::Insert || !wanted(event) {
                continue;
            }
            match all.iter_mut().find(|states| *states.namespace == event.namespace) {
                Some(states) => states.firsts.push(event),
                None => {
                    let version = event.version.saturating_sub(1);
                    all.push(Self { namespace: &event.namespace, version, firsts: vec![event] });
                }
            }
        }
        all
    }

    /// Some of the documents, each with its first change, or nothing at the end. A document is None if MongoDB no longer
    /// has the snapshot, and the change has no pre-image.
    pub async fn next(&mut self, collection: &Collection) -> Result<Option<Vec<(&'e Event, Option<Doc>)>>> {
        if self.firsts.is_empty() {
            return Ok(None);
        }
        let keys: Vec<Doc> = self.firsts.iter().filter_map(|event| event.key.clone()).collect();
        Ok(Some(match collection.clone().at(self.version).by_ids(&keys).await {
            Ok(found) => {
                let pairs = self.firsts.drain(..found.len()).zip(found);
                pairs.filter_map(|(event, found)| Some((event, Some(found.into_iter().next()?)))).collect()
            }
            Err(error) if error.is_missing_snapshot() => {
                self.firsts.drain(..).map(|event| (event, event.before.clone())).collect()
            }
            Err(error) => return Err(error),
        }))
    }
}
