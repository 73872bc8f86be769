//! Cuts events into the batches that become messages.

use opgate_event::Event;

const BATCH_BYTES: usize = 256 << 10;

/// Events for one message. An event that concerns no document goes alone, so a cursor can stop before or after it.
pub(crate) struct PendingBatch {
    events: Vec<Event>,
    bytes: usize,
}

impl PendingBatch {
    /// Whether these events are large enough that merging them with others is not worthwhile.
    pub fn is_full(events: &[Event]) -> bool {
        events.iter().map(Event::size).sum::<usize>() > BATCH_BYTES / 2
    }

    pub fn cut(events: Vec<Event>) -> Vec<Self> {
        let (mut batches, mut left) = (Vec::<Self>::new(), events.len());
        for event in events {
            let bytes = event.size();
            match batches.last_mut() {
                Some(last) if last.takes(&event, bytes) => {
                    last.bytes += bytes;
                    last.events.push(event);
                }
                _ => {
                    let mut events = Vec::with_capacity(left.min(BATCH_BYTES / bytes + 1));
                    events.push(event);
                    batches.push(Self { events, bytes });
                }
            }
            left -= 1;
        }
        batches
    }

    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// For changes that keep each event's size.
    pub fn events_mut(&mut self) -> &mut [Event] {
        &mut self.events
    }

    pub fn into_events(self) -> Vec<Event> {
        self.events
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn can_merge(&self, next: &Self) -> bool {
        self.takes(&next.events[0], next.bytes)
    }

    pub fn merge(&mut self, mut next: Self) {
        self.bytes += next.bytes;
        self.events.append(&mut next.events);
    }

    fn takes(&self, first: &Event, bytes: usize) -> bool {
        self.bytes + bytes <= BATCH_BYTES && self.events[0].op.is_document() && first.op.is_document()
    }
}
