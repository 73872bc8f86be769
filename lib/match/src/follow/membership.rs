//! When one `_id` entered and left a route with `when`. No I/O.
//!
//! The state is written before the events are forwarded, so after a crash it is ahead of the events that come again. So
//! it lists each change of membership with the event that caused it, and a repeat gets the transition that it got first.

use bson::{Binary, RawDocument, RawDocumentBuf, raw::cstr, spec::BinarySubtype};
use opgate_event::{Event, Op, Recipients, Transition};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// Past this many entries the oldest is forgotten. A repeat from before the rest may then fire more than it did first.
pub(super) const MOST: usize = 256;
const ENTRY_BYTES: usize = 23;

/// In the order of their events.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Membership {
    entries: Vec<Entry>,
    /// The `Plan::members_key` under which the last entry was judged.
    conditions: u64,
    /// It differs from the stored record.
    pub edited: bool,
}

/// What the route's conditions say of a document after a change.
#[derive(Clone, Copy, Debug)]
pub(super) struct Evidence {
    /// The `Plan::members_key` of those conditions.
    pub conditions: u64,
    pub answer: Answer,
    /// The change wrote nothing that the conditions read.
    pub is_unrelated: bool,
    /// The answer came from a look-up, so a repeat may get another.
    pub may_differ: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Answer {
    Matches(bool),
    /// The document is gone, and the change alone does not tell.
    Unknown,
    /// The script or a regular expression failed, so the event is a dead letter.
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Entry {
    place: Place,
    cause: Cause,
    is_member: bool,
    fired: Option<Transition>,
}

/// An event's position among the changes of its document.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Place {
    version: u64,
    ordinal: u32,
    /// Ordinals compare only between equal stamps, since each shard counts its own.
    stamp: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cause {
    Insert,
    Change,
    /// A scan, or the end of the collection. It comes after every change of its version.
    Scan,
    Failure,
}

const CAUSES: [Cause; 4] = [Cause::Insert, Cause::Change, Cause::Scan, Cause::Failure];

impl Membership {
    pub fn is_member(&self) -> bool {
        self.entries.last().is_some_and(|last| last.is_member)
    }

    /// Whether its last change is a dead letter, whose replay needs the record however late it comes.
    pub fn is_in_doubt(&self) -> bool {
        self.entries.last().is_some_and(|last| last.cause == Cause::Failure)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether the document was a member once all changes up to this version had been made.
    pub fn is_member_at(&self, version: u64) -> bool {
        self.entries.iter().rfind(|entry| entry.place.version <= version).is_some_and(|entry| entry.is_member)
    }

    /// The transition of a change. A change that is not `live` may be out of order, and is only looked up.
    pub fn change(&mut self, event: &Event, evidence: Evidence, is_live: bool) -> Option<Transition> {
        let place = Place::of(event);
        let is_in_doubt = self.is_in_doubt();
        match self.entries.iter().rposition(|entry| entry.place == place) {
            // A dead letter is judged again, unless a later change has settled the membership.
            Some(at) if is_in_doubt && at + 1 == self.entries.len() => {
                self.entries.pop();
                self.edited = true;
            }
            Some(at) => return self.entries[at].fired,
            None if !is_live || self.entries.iter().any(|entry| entry.is_after(place, event.op)) => {
                return self.past_change(event, evidence, is_live);
            }
            None => {}
        }
        // An insert is a new document, even if the delete of the one before was not seen.
        let (was_stored, is_insert) = (self.is_member(), event.op == Op::Insert);
        let was_member = was_stored && !is_insert;
        // But it may be a member's move from another shard, whose delete is still to come and will fire nothing.
        let may_leave = was_member || (was_stored && event.has_shard_key());
        let is_judged = is_in_doubt || !evidence.is_unrelated;
        let (is_member, cause) = match evidence.answer {
            Answer::Matches(matches) if is_judged => (matches, if is_insert { Cause::Insert } else { Cause::Change }),
            Answer::Failed if is_judged => (may_leave, Cause::Failure),
            Answer::Unknown if was_member && evidence.may_differ && !is_in_doubt => (true, Cause::Change),
            _ => return was_member.then_some(Transition::Stay),
        };
        let fired = Transition::between(if is_member { was_member } else { may_leave }, is_member)
            .filter(|_| cause != Cause::Failure);
        // A repeat of a `stay` must not become a `leave`, which a receiver would discard for its id.
        let may_be_misjudged = is_member && (is_insert || evidence.may_differ);
        if is_member != was_stored || may_be_misjudged || is_in_doubt || cause == Cause::Failure {
            self.push(Entry { place, cause, is_member, fired }, evidence.conditions);
        }
        fired
    }

    /// A change with no entry of its own left the membership as it was, unless its entry is forgotten.
    fn past_change(&self, event: &Event, evidence: Evidence, is_live: bool) -> Option<Transition> {
        let place = Place::of(event);
        let is_edit = matches!(event.op, Op::Update | Op::Replace);
        let first_later = self.entries.iter().position(|entry| entry.is_after(place, event.op));
        let earlier = &self.entries[..first_later.unwrap_or(self.entries.len())];
        match (earlier.last(), evidence.answer) {
            (Some(before), _) => (before.is_member && is_edit).then_some(Transition::Stay),
            (None, _) if self.entries.len() < MOST || !is_live => None,
            (None, Answer::Matches(true)) if !evidence.is_unrelated => Some(Transition::Enter),
            (None, Answer::Matches(false)) if !evidence.is_unrelated => {
                (event.op != Op::Insert).then_some(Transition::Leave)
            }
            (None, answer) => (answer != Answer::Matches(false)).then_some(Transition::Stay),
        }
    }

    /// Records what a `read` of a scan for members found, unless something later is known. A document may be read many
    /// times. If the scan delivers, only the first read of a member enters, and each repeat of that read.
    pub fn found(&mut self, read: &Event, scan: &Recipients, matches: bool, conditions: u64) -> Option<Transition> {
        let stamp = xxh3_64_with_seed(&read.id.0.to_le_bytes(), read.version ^ read.time as u64);
        if let Some(own) = self.entries.iter().rfind(|entry| entry.cause == Cause::Scan && entry.place.stamp == stamp) {
            return own.fired;
        }
        // After a crash or a seek, the conditions before an edit may have judged changes from after the scan's start. A
        // read that is as new as those overrules them. A deferred read may itself be from before an edit.
        let is_outdated = |last: &Place| {
            self.conditions != conditions
                && (last.version < read.version || (last.version == read.version && !read.deferred))
        };
        let version = match self.entries.last().map(|last| last.place) {
            Some(last) if is_outdated(&last) => last.version.max(scan.members_at),
            Some(last) if (last.version, last.ordinal) >= (scan.members_at, u32::MAX) => return None,
            _ => scan.members_at,
        };
        let fired = (matches && scan.delivers_members).then_some(Transition::Enter);
        if matches != self.is_member() || fired.is_some() {
            let place = Place { version, ordinal: u32::MAX, stamp };
            self.push(Entry { place, cause: Cause::Scan, is_member: matches, fired }, conditions);
        }
        fired
    }

    /// The document's collection was gone after this version.
    pub fn end(&mut self, version: u64) {
        if self.is_member() {
            let place = Place { version, ordinal: u32::MAX, stamp: 0 };
            self.push(Entry { place, cause: Cause::Scan, is_member: false, fired: None }, self.conditions);
        }
    }

    fn push(&mut self, entry: Entry, conditions: u64) {
        self.entries.drain(..self.entries.len().saturating_sub(MOST - 1));
        self.entries.push(entry);
        (self.conditions, self.edited) = (conditions, true);
    }

    pub fn add_to(&self, record: &mut RawDocumentBuf) {
        let mut bytes = Vec::with_capacity(self.entries.len() * ENTRY_BYTES);
        for Entry { place, cause, is_member, fired } in &self.entries {
            bytes.extend([*cause as u8, u8::from(*is_member), fired.map_or(u8::MAX, |fired| fired as u8)]);
            bytes.extend(place.version.to_le_bytes());
            bytes.extend(place.ordinal.to_le_bytes());
            bytes.extend(place.stamp.to_le_bytes());
        }
        if !bytes.is_empty() {
            record.append(cstr!("transitions"), Binary { subtype: BinarySubtype::Generic, bytes });
            record.append(cstr!("conditions"), self.conditions as i64);
        }
    }

    /// None if the record is damaged.
    pub fn from_record(record: &RawDocument) -> Option<Self> {
        let Some(stored) = record.get("transitions").ok()? else { return Some(Self::default()) };
        let (entries, []) = stored.as_binary()?.bytes.as_chunks::<ENTRY_BYTES>() else { return None };
        let entry = |bytes: &[u8; ENTRY_BYTES]| {
            let place = Place {
                version: u64::from_le_bytes(bytes[3..11].try_into().ok()?),
                ordinal: u32::from_le_bytes(bytes[11..15].try_into().ok()?),
                stamp: u64::from_le_bytes(bytes[15..].try_into().ok()?),
            };
            let fired = Transition::PUBLIC.get(usize::from(bytes[2])).copied();
            Some(Entry { place, cause: *CAUSES.get(usize::from(bytes[0]))?, is_member: bytes[1] != 0, fired })
        };
        let conditions = record.get_i64("conditions").unwrap_or(0) as u64;
        Some(Self { entries: entries.iter().map(entry).collect::<Option<_>>()?, conditions, edited: false })
    }
}

impl Place {
    fn of(event: &Event) -> Self {
        let stamp = match &event.key {
            Some(key) if event.ordinal > 0 => xxh3_64(key.as_bytes()),
            _ => event.id.0 as u64,
        };
        Self { version: event.version, ordinal: event.ordinal, stamp }
    }
}

impl Entry {
    /// Where the order within a version is not known, events are taken to have come in order.
    fn is_after(&self, other: Place, op: Op) -> bool {
        match self.cause {
            _ if self.place.version != other.version => self.place.version > other.version,
            Cause::Scan => true,
            _ if self.place.stamp == other.stamp => self.place.ordinal > other.ordinal,
            // The delete of a move between shards belongs before its insert, even if it comes last or comes again.
            cause => cause == Cause::Insert && op == Op::Delete && other.ordinal > 0,
        }
    }
}
