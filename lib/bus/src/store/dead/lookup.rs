//! Finds the letters of known events, with no scan.

use opgate_event::Event;
use opgate_proto::bus::Letter;

use super::{DeadLetters, LetterStream, NewLetter};
use crate::{Fault, Queue};

impl DeadLetters {
    /// The letters that these events have become for the route, in that queue. It misses one that a rerun or a replay of
    /// history made, whose id depends on that job.
    pub async fn of_events(&self, route: &str, queue: &Queue, events: &[Event]) -> Result<Vec<Letter>, Fault> {
        let id = |event: &Event| {
            let bare = Event::new(event.id, event.op, event.namespace.clone());
            NewLetter::id(queue, route, &bare)
        };
        let ids: Vec<_> = events.iter().map(id).collect();
        self.get_many(&LetterStream::of(route, queue), &ids).await
    }
}
