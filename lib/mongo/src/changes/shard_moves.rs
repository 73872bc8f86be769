//! Keeps a document that moves to another shard from ending on a delete.
//!
//! MongoDB reports the move as a delete and an insert in one transaction. Each shard reports its half at a cluster time of its
//! own, so the delete can come last. Whatever keeps state by `_id` would then forget the document.

use std::collections::HashMap;

use opgate_event::{Doc, DocBuilder, Event, EventId, Namespace, Op};
use xxhash_rust::xxh3::xxh3_128;

use super::Change;
use crate::{Collection, Result};

/// An added insert holds the result of its whole transaction, so it counts as that one's last operation.
const LAST_ORDINAL: u32 = i32::MAX as u32;

impl Change {
    /// Whether it may be the delete of a move.
    pub fn may_be_move(&self) -> bool {
        self.event.op == Op::Delete && self.session != 0 && self.event.has_shard_key()
    }
}

/// Marks each delete in `namespace` whose `_id` is still in `stored` after its transaction. It adds an insert of that document
/// after the delete, unless MongoDB's own insert is the document's next change. The added insert has the delete's position.
pub async fn complete_moves(changes: &mut Vec<Change>, namespace: &Namespace, stored: &Collection) -> Result<()> {
    let is_candidate = |at: &usize| changes[*at].may_be_move() && *changes[*at].event.namespace == *namespace;
    let candidates = Vec::from_iter((0..changes.len()).filter(is_candidate));
    if candidates.is_empty() {
        return Ok(());
    }
    let deletes = Vec::from_iter(candidates.iter().map(|at| &changes[*at].event));
    let (mut moved, mut checked) = (HashMap::new(), 0);
    while checked < deletes.len() {
        for found in stored.remaining_at(&deletes[checked..]).await? {
            moved.extend(found.into_iter().next().map(|document| (candidates[checked], document)));
            checked += 1;
        }
    }
    mark_pairs(changes, &candidates);
    if moved.is_empty() {
        return Ok(());
    }
    // From the end, so that each document's next change is known.
    let (mut next_ops, mut reversed) = (HashMap::new(), Vec::with_capacity(changes.len() + moved.len()));
    for (at, mut change) in changes.drain(..).enumerate().rev() {
        let next_op = next_ops.insert(change.event.document_hash(), change.event.op);
        if let Some(document) = moved.remove(&at) {
            change.event.has_moved = true;
            reversed.extend((next_op != Some(Op::Insert)).then(|| insert_after(&change, document)));
        }
        reversed.push(change);
    }
    changes.extend(reversed.into_iter().rev());
    Ok(())
}

/// Marks the deletes whose session inserts their `_id` under another key. This finds the moves of documents that are gone by now.
fn mark_pairs(changes: &mut [Change], deletes: &[usize]) {
    let pair = |change: &Change| (change.session, change.event.document_hash());
    let mut keys = HashMap::<_, Vec<_>>::new();
    for insert in changes.iter().filter(|change| change.event.op == Op::Insert && change.session != 0) {
        keys.entry(pair(insert)).or_default().push(insert.event.key.clone());
    }
    for &at in deletes {
        let inserted = keys.get(&pair(&changes[at])).map_or(&[][..], Vec::as_slice);
        changes[at].event.has_moved = inserted.iter().any(|key| *key != changes[at].event.key);
    }
}

fn insert_after(delete: &Change, document: Doc) -> Change {
    let mut key = DocBuilder::new();
    for (path, _) in delete.event.key.iter().flat_map(|key| key.value().fields()) {
        if let Some(value) = document.value().at(&String::from_utf8_lossy(path)) {
            key.push(path, value);
        }
    }
    let event = Event {
        id: EventId(xxh3_128(&delete.event.id.0.to_le_bytes())),
        op: Op::Insert,
        key: Some(key.finish().into()),
        ordinal: LAST_ORDINAL,
        document: Some(document),
        before: None,
        ..delete.event.clone()
    };
    Change { event, position: delete.position.clone(), raw: None, looked_up_at: None, session: delete.session }
}
