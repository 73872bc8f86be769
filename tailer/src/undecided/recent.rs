//! The updates whose documents were looked up at a time that the stream has not reached yet.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use opgate_event::{Doc, Event, EventId, Namespace, Op};

/// Enough for some 70,000 small updates.
const MAX_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Recent {
    /// Oldest first, numbered from `first`.
    updates: VecDeque<LookedUp>,
    first: u64,
    /// The number of each document's newest update, by the document's hash.
    newest: HashMap<u64, u64>,
    bytes: usize,
}

/// A looked-up update. It omits the document and the key, which would keep a whole MongoDB reply in memory.
pub(super) struct LookedUp {
    document_hash: u64,
    namespace: Arc<Namespace>,
    looked_up_at: u64,
    pub changes: Doc,
    /// The number of the same document's update before this one.
    pub previous: Option<u64>,
    /// The queried paths that changed again before the look-up.
    pub overwritten: Vec<usize>,
    /// The routes for which it has been counted.
    pub counted: Vec<usize>,
}

impl Recent {
    pub fn push(&mut self, update: &Event, looked_up_at: u64) {
        let Some(changes) = update.changes.clone() else { return };
        let (document_hash, namespace) = (update.document_hash(), update.namespace.clone());
        let previous = self.newest.insert(document_hash, self.first + self.updates.len() as u64);
        let (overwritten, counted) = (Vec::new(), Vec::new());
        let update = LookedUp { document_hash, namespace, looked_up_at, changes, previous, overwritten, counted };
        self.bytes += update.size();
        self.updates.push_back(update);
    }

    pub fn newest_of(&self, event: &Event) -> Option<u64> {
        self.newest.get(&event.document_hash()).copied()
    }

    /// None if it has been forgotten.
    pub fn get(&mut self, number: u64) -> Option<&mut LookedUp> {
        self.updates.get_mut(number.checked_sub(self.first)? as usize)
    }

    /// Forgets the updates looked up before this time, since a look-up cannot have seen a later change.
    pub fn forget_looked_up_before(&mut self, cluster_time: u64) {
        while self.updates.front().is_some_and(|oldest| oldest.looked_up_at < cluster_time) {
            self.pop();
        }
    }

    pub fn pop_if_full(&mut self) -> Option<LookedUp> {
        if self.bytes > MAX_BYTES && self.updates.len() > 1 { self.pop() } else { None }
    }

    fn pop(&mut self) -> Option<LookedUp> {
        let oldest = self.updates.pop_front()?;
        if self.newest.get(&oldest.document_hash) == Some(&self.first) {
            self.newest.remove(&oldest.document_hash);
        }
        self.first += 1;
        self.bytes -= oldest.size();
        Some(oldest)
    }
}

impl LookedUp {
    /// The update, with its changes alone.
    pub fn event(&self) -> Event {
        Event { changes: Some(self.changes.clone()), ..Event::new(EventId(0), Op::Update, self.namespace.clone()) }
    }

    /// Its size in memory, including its entry in the map.
    fn size(&self) -> usize {
        size_of::<Self>() + size_of::<(u64, u64)>() + self.changes.as_bytes().len()
    }
}
