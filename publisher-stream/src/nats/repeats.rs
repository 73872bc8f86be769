//! Notices when JetStream's check for duplicates would leave a document on an old change. No I/O.
//!
//! A stream remembers ids for a while, two minutes by default. When changes come again, as after `opgate seek`, it
//! stores those that it has forgotten, and drops the newer ones as duplicates. Those must be sent under another id.

use std::collections::HashMap;

use opgate_event::Event;

use super::connection::Ack;

/// By stream, the oldest change that it has stored in this call, and in the last call before that stored any.
#[derive(Default)]
pub struct Repeats {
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

    /// Takes note of an ack. If the stream dropped the event and holds an older change after it, returns that one's sequence.
    pub fn overtaken_at(&mut self, event: &Event, ack: Ack) -> Option<u64> {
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
                again.extend(repeats.overtaken_at(&event, ack).map(|_| version));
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
}
