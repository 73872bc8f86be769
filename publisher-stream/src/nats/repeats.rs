//! Notices when JetStream's check for duplicates would leave a document on an old change. No I/O.
//!
//! A stream remembers ids for a while, two minutes by default. When changes come again, as after `opgate seek`, it
//! stores those that it has forgotten, and drops the newer ones as duplicates. Those must be sent under another id.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use opgate_event::Event;

use super::connection::Ack;

/// Bounds the memory. Documents that share a slot can cause a needless repeat, but cannot prevent a needed one.
const SLOTS: u64 = 1 << 16;

#[derive(Default)]
pub struct Repeats {
    /// The highest sequence stored for the documents and values of `order_by` in each slot.
    last_sequences: HashMap<u64, u64>,
    /// By stream, the oldest change that it has stored in this call, and in the last call before that stored any.
    current: HashMap<String, Stored>,
    earlier: HashMap<String, Stored>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Stored {
    change: (u64, u32),
    sequence: u64,
}

impl Repeats {
    pub fn begin_call(&mut self) {
        self.earlier.extend(self.current.drain());
    }

    /// Takes note of an ack. If the stream dropped the event, and may hold an older change of its document or of its
    /// `value` of `order_by` after it, returns a sequence that tells this repeat from others.
    pub fn overtaken_at(&mut self, event: &Event, value: Option<String>, ack: Ack) -> Option<u64> {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let groups = [Some(event.document_hash()), value.map(|value| hasher.hash_one(value))];
        let slots = groups.map(|group| group.map(|group| hasher.hash_one((&ack.stream, group)) % SLOTS));
        let last_sequence = slots.iter().flatten().filter_map(|slot| self.last_sequences.get(slot)).max().copied();
        if ack.is_duplicate && last_sequence.is_none_or(|last| last <= ack.sequence) {
            return None;
        }
        // The repeat of a duplicate is stored later than this too.
        let sequence = if ack.is_duplicate { last_sequence.unwrap_or_default() } else { ack.sequence };
        for slot in slots.into_iter().flatten() {
            let last = self.last_sequences.entry(slot).or_default();
            *last = sequence.max(*last);
        }
        let own = Stored { change: (event.version, event.ordinal), sequence: ack.sequence };
        if !ack.is_duplicate {
            self.current.entry(ack.stream).and_modify(|oldest| *oldest = own.min(*oldest)).or_insert(own);
            return None;
        }
        let mut stored = [&self.earlier, &self.current].into_iter().filter_map(|stored| stored.get(&ack.stream));
        stored.find(|other| other.change < own.change && other.sequence > own.sequence).map(|other| other.sequence)
    }
}

#[cfg(test)]
mod tests {
    use opgate_event::{EventId, Op};

    use super::*;

    /// Each call's acks are `(version, sequence, is_duplicate)`. Returns the versions that are sent again.
    fn sent_again(calls: &[&[(u64, u64, bool)]]) -> Vec<u64> {
        let (mut repeats, mut again) = (Repeats::default(), Vec::new());
        for call in calls {
            repeats.begin_call();
            for &(version, sequence, is_duplicate) in *call {
                let event = Event { version, ..Event::new(EventId(1), Op::Update, Default::default()) };
                let ack = Ack { stream: "s".into(), sequence, is_duplicate };
                again.extend(repeats.overtaken_at(&event, None, ack).map(|_| version));
            }
        }
        again
    }

    #[test]
    fn a_duplicate_is_sent_again_only_if_an_older_change_was_stored_after_it() {
        let first = &[(1, 1, false), (2, 2, false), (3, 3, false)][..];
        assert!(sent_again(&[first, &[(1, 1, true), (2, 2, true)], &[(3, 3, true), (4, 4, false)]]).is_empty());
        assert_eq!(sent_again(&[first, &[(1, 4, false), (2, 2, true)], &[], &[(4, 6, false), (3, 3, true)]]), [2, 3]);
    }

    #[test]
    fn only_the_same_document_or_value_makes_a_duplicate_be_sent_again() {
        for (id, value, expected) in [(2, "b", None), (1, "b", Some(9)), (2, "a", Some(9))] {
            let mut repeats = Repeats::default();
            let mut note = |id: i32, value: &str, version, sequence, is_duplicate| {
                let key = Some(bson::rawdoc! {"_id": id}.into());
                let event = Event { version, key, ..Event::new(EventId(1), Op::Update, Default::default()) };
                repeats.overtaken_at(&event, Some(value.into()), Ack { stream: "s".into(), sequence, is_duplicate })
            };
            assert_eq!(note(1, "a", 1, 9, false), None);
            assert_eq!(note(id, value, 2, 5, true), expected, "{id} {value}");
        }
    }
}
