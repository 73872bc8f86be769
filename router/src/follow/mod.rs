//! `follow`: which documents have matched, and so keep matching.

mod spans;
mod store;

use std::collections::HashMap;

use opgate_event::{Event, Op, Purpose};
use opgate_mongo::state::Key;
use spans::Spans;
pub(crate) use store::Store;

use crate::rule::Rule;

/// The follow state of a batch's documents, by the route's index in the plan. The default follows no document.
#[derive(Default)]
pub struct Followed(HashMap<usize, HashMap<Key, Entry>>);

#[derive(Default)]
struct Entry {
    spans: Spans,
    /// The newest event version applied so far. The state database ignores a write with a lower one.
    version: u64,
    edited: bool,
}

impl Followed {
    /// Records an event, and whether it `matched` the route by itself. True if its document was already being followed.
    pub(crate) fn observe(&mut self, rule: &Rule, event: &Event, matched: bool) -> bool {
        let Some(key) = Key::of(event) else { return false };
        let documents = self.0.entry(rule.index).or_default();
        let entry = if matched { Some(documents.entry(key).or_default()) } else { documents.get_mut(&key) };
        let Some(entry) = entry else { return false };
        let followed = event.op != Op::Insert && entry.spans.cover(event.version);
        if event.purpose() != Purpose::Verify && rule.is_addressed(event) {
            entry.edited |= entry.spans.apply(event.op, event.version, matched);
            entry.version = entry.version.max(event.version);
        }
        followed
    }
}
