//! Keeps an offered batch from holding on to much more memory than its size.

use bytes::Bytes;
use opgate_event::{Doc, Event};

use crate::log::PendingBatch;

/// A stage that passes on all it gets cuts its batches from this many of the stage before, at most.
const MAX_SHARED_BUFFERS: usize = 3;

/// Copies the documents into one buffer. They may be small parts of large replies, which a slow reader would keep alive.
pub(super) fn compact(batch: &mut PendingBatch) {
    if is_compact(batch) {
        return;
    }
    let mut buffer = Vec::with_capacity(batch.bytes() - size_of_val(batch.events()));
    documents(batch).for_each(|document| buffer.extend_from_slice(document.as_bytes()));
    let mut buffer = Bytes::from(buffer);
    for document in documents(batch) {
        *document = Doc::new(buffer.split_to(document.as_bytes().len())).expect("a copy of a document is a document");
    }
}

/// Whether a full batch lies in a few buffers that an earlier stage made here. No other buffer has documents end to end.
fn is_compact(batch: &mut PendingBatch) -> bool {
    let (mut count, mut buffers, mut end) = (0, 0, std::ptr::null());
    for document in documents(batch) {
        let range = document.as_bytes().as_ptr_range();
        count += 1;
        buffers += usize::from(std::mem::replace(&mut end, range.end) != range.start);
    }
    buffers <= MAX_SHARED_BUFFERS && count > 2 * buffers && PendingBatch::is_full(batch.events())
}

fn documents(batch: &mut PendingBatch) -> impl Iterator<Item = &mut Doc> {
    batch.events_mut().iter_mut().flat_map(|event: &mut Event| {
        let own = [&mut event.key, &mut event.document, &mut event.before, &mut event.changes, &mut event.details];
        own.into_iter().flatten().chain(event.payload.as_mut().map(|payload| &mut payload.0))
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use opgate_event::{DocBuilder, EventId, Op};

    use super::*;

    /// Compacts the events as one batch. Returns them, and whether they were copied.
    fn pass_on<'e>(events: impl Iterator<Item = &'e Event>) -> (Vec<Event>, bool) {
        let events: Vec<_> = events.cloned().collect();
        let mut batch = PendingBatch::cut(events.clone()).remove(0);
        compact(&mut batch);
        assert_eq!(batch.events(), events);
        let address = |events: &[Event]| events[0].document.as_ref().unwrap().as_bytes().as_ptr();
        let is_copy = address(batch.events()) != address(&events);
        (batch.into_events(), is_copy)
    }

    #[test]
    fn only_a_batch_that_fills_most_of_its_buffers_is_not_copied_again() {
        let event = |number| {
            let document = DocBuilder::new().with("x".repeat(4000), Doc::from(DocBuilder::new().finish()).value());
            Event {
                document: Some(document.finish().into()),
                ..Event::new(EventId(number), Op::Insert, Arc::default())
            }
        };
        let read: Vec<_> = (0..50).map(event).collect();
        let (first, is_copy) = pass_on(read.iter());
        assert!(is_copy);
        let (second, _) = pass_on(read.iter());

        assert!(!pass_on(first[20..].iter().chain(&second[..20])).1);
        assert!(pass_on(first[..5].iter()).1, "a small part");
        assert!(pass_on(first.iter().chain(&second).step_by(2)).1, "scattered parts");
    }
}
