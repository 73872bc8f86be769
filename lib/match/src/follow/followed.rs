//! The `follow` and `when` state of one batch's documents. No I/O.
//!
//! While an event of a document is deferred, the router cannot know whether the document is followed. So it marks the
//! document's record with that event's id, and defers its later events too, each time moving the mark. The reader that
//! decides the marked event removes the mark, and the router takes the document back.

use std::collections::HashMap;

use opgate_config::Matcher;
use opgate_event::{Event, Op, Purpose};
use opgate_mongo::state::Key;

use super::{membership::Membership, spans::Spans, transitions};
use crate::{
    case::State,
    rule::{Decision, Rule},
};

/// By the route's index in the plan. The default follows no document.
#[derive(Default)]
pub struct Followed(pub(super) HashMap<usize, Documents>);

#[derive(Default)]
pub(super) struct Documents {
    pub entries: HashMap<Key, Entry>,
    pub marks: HashMap<Key, Mark>,
}

#[derive(Default)]
pub(super) struct Entry {
    pub spans: Spans,
    pub membership: Membership,
    /// The state database has a record of it.
    pub is_stored: bool,
    /// The newest event version applied so far. The state database ignores a write with a lower one.
    pub version: u64,
    pub edited: bool,
}

/// The id of a document's last deferred event.
pub(super) enum Mark {
    Stored(String),
    New(String),
    Finished(String),
}

impl Followed {
    /// Records a finished case, and overrules it if its document was already being followed. With `when`, finds its
    /// transition.
    pub fn apply(&mut self, rule: &Rule, event: &Event, state: State, is_stopped: bool) -> State {
        if rule.tracks_members(event) {
            let Some(key) = key_of(&rule.route.matcher, event) else { return State::Decided(Decision::Excluded) };
            let entry = self.0.entry(rule.index).or_default().entries.entry(key).or_default();
            let state = transitions::apply(rule, &mut entry.membership, event, state, is_stopped);
            entry.edited |= entry.membership.edited;
            entry.version = entry.version.max(event.version);
            return state;
        }
        if rule.follows && self.observe(rule, event, state == State::Decided(Decision::Matched)) && !is_stopped {
            return State::Decided(if rule.wants(event) { Decision::Matched } else { Decision::Ignored });
        }
        state
    }

    /// Whether the router must defer the event for the sake of its document's state, which then leaves it to the route's
    /// queue. It must if that queue will decide the event, or if an earlier event of its document is still deferred.
    pub fn defers(&mut self, rule: &Rule, event: &Event, is_open: bool) -> bool {
        if !rule.has_state() {
            return false;
        }
        let marks = &mut self.0.entry(rule.index).or_default().marks;
        if (marks.is_empty() && !is_open) || rule.route.sinks.is_empty() || !rule.observes(event) {
            return false;
        }
        let Some(key) = key_of(&rule.route.matcher, event).filter(|key| is_open || marks.contains_key(key)) else {
            return false;
        };
        // A replay has the id of an earlier event, which may still be in the queue, and would remove the mark too soon.
        if !event.replayed || !marks.contains_key(&key) {
            marks.insert(key, Mark::New(event.id.to_string()));
        }
        true
    }

    /// Gives the document back to the router, if this was its last deferred event.
    pub(crate) fn note_finished(&mut self, rule: &Rule, event: &Event) {
        let Some((documents, key)) = self.0.get_mut(&rule.index).zip(key_of(&rule.route.matcher, event)) else {
            return;
        };
        let id = event.id.to_string();
        if matches!(documents.marks.get(&key), Some(Mark::Stored(marked)) if *marked == id) {
            // A mark keeps a record from expiring, so the record is written again.
            if let Some(entry) = documents.entries.get_mut(&key) {
                entry.edited |= entry.spans != Spans::default() || !entry.membership.is_empty();
            }
            documents.marks.insert(key, Mark::Finished(id));
        }
    }

    /// Records an event, and whether it `matched` the route by itself. True if its document was already being followed.
    fn observe(&mut self, rule: &Rule, event: &Event, matched: bool) -> bool {
        let Some(key) = key_of(&rule.route.matcher, event) else { return false };
        let entries = &mut self.0.entry(rule.index).or_default().entries;
        let entry = if matched { Some(entries.entry(key).or_default()) } else { entries.get_mut(&key) };
        let Some(entry) = entry else { return false };
        // Neither half of a move between shards ends the following. The insert may come first, and is then not marked.
        let is_move = event.has_moved || (event.op == Op::Insert && event.has_shard_key());
        let op = if is_move { Op::Update } else { event.op };
        let followed = op != Op::Insert && entry.spans.cover(event.version);
        if event.purpose() != Purpose::Verify && rule.is_addressed(event) {
            // An insert that is delivered must be followed to its delete, even if an unmarked one has just ended the span.
            entry.edited |= entry.spans.apply(op, event.version, matched || (followed && event.op == Op::Insert));
            entry.version = entry.version.max(event.version);
        }
        followed
    }
}

/// The key of the event's record. Those of `follow` keep the form that releases have stored.
pub(super) fn key_of(matcher: &Matcher, event: &Event) -> Option<Key> {
    if matcher.has_transitions() { Key::by_value(event) } else { Key::of(event) }
}
