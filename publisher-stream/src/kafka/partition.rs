//! The producer's numbers for one partition, and the batch that may or may not be stored there. No I/O.
//!
//! A broker confirms a batch without storing it if it has another with the same numbers. So the numbers of a batch in
//! doubt are used again only for the same events. Otherwise a new epoch begins, which also makes the broker refuse that
//! batch if it arrives late, after newer changes.

use opgate_event::EventId;

use super::message::Sequence;

/// A new epoch begins long before the numbers run out, since Redpanda refuses a batch in which they wrap around.
const LAST_START: i32 = i32::MAX / 2;

pub struct Partition {
    pub sequence: Sequence,
    /// The events of the batch that was sent last, unless it was confirmed or refused.
    pub in_doubt: Vec<EventId>,
    /// Lowered if the topic allows less.
    pub batch_bytes: usize,
}

impl Partition {
    /// Puts the messages of the batch in doubt first. False if they cannot be sent in this epoch: after `opgate skip`, or
    /// with more partitions, that batch cannot be made again.
    pub fn arrange(&self, messages: &mut Vec<usize>, id_of: impl Fn(usize) -> EventId) -> bool {
        if self.in_doubt.is_empty() {
            return self.sequence.next < LAST_START;
        }
        let mut wanted = self.in_doubt.iter().peekable();
        let (batch, others): (Vec<usize>, Vec<usize>) =
            messages.iter().partition(|at| wanted.next_if(|id| **id == id_of(**at)).is_some());
        let is_whole = batch.len() == self.in_doubt.len();
        if is_whole {
            *messages = [batch, others].concat();
        }
        is_whole
    }

    /// The batch in doubt is stored, and had this many records.
    pub fn confirm(&mut self, records: usize) {
        self.sequence.next += records as i32;
        self.in_doubt.clear();
    }

    /// False if the producer id has none left.
    pub fn begin_epoch(&mut self) -> bool {
        let Some(producer_epoch) = self.sequence.producer_epoch.checked_add(1) else { return false };
        self.sequence = Sequence { producer_epoch, next: 0, ..self.sequence };
        self.in_doubt.clear();
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn partition(producer_epoch: i16, next: i32, in_doubt: &[u128]) -> Partition {
        let in_doubt = in_doubt.iter().copied().map(EventId).collect();
        Partition { sequence: Sequence { producer_id: 7, producer_epoch, next }, in_doubt, batch_bytes: 0 }
    }

    fn arranged(partition: &Partition, mut messages: Vec<usize>) -> Option<Vec<usize>> {
        partition.arrange(&mut messages, |at| EventId(at as u128)).then_some(messages)
    }

    #[test]
    fn the_numbers_of_a_batch_in_doubt_are_used_only_for_its_events() {
        let partition = partition(0, 5, &[2, 4]);
        assert_eq!(arranged(&partition, vec![1, 2, 3, 4, 2]), Some(vec![2, 4, 1, 3, 2]));
        assert_eq!(arranged(&partition, vec![4, 5]), None);
        assert_eq!(arranged(&partition, vec![2, 5]), None);
    }

    #[test]
    fn numbers_and_epochs_never_wrap_around() {
        let mut partition = partition(i16::MAX - 1, LAST_START - 1, &[]);
        assert!(arranged(&partition, vec![1]).is_some());
        partition.confirm(4096);
        assert!(arranged(&partition, vec![1]).is_none());
        assert!(partition.begin_epoch());
        assert_eq!((partition.sequence.producer_epoch, partition.sequence.next), (i16::MAX, 0));
        assert!(!partition.begin_epoch());
    }
}
