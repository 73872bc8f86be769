//! Reads letters oldest first. Each stream is read a page at a time, with several calls in flight.

use std::collections::VecDeque;

use futures::{
    StreamExt, TryStreamExt,
    future::try_join_all,
    stream::{self, BoxStream},
};
use opgate_event::Event;
use opgate_proto::bus::Letter;

use super::{DeadLetters, LetterStream, stream::Content};
use crate::{Bus, Fault};

/// A page is this many ranges of sequences, which are read at the same time.
const RANGES: u64 = 16;
const RANGE_LENGTH: u64 = 16;
/// A larger event is not kept in a page, which bounds the page's memory. It is read again when it is needed.
const KEPT_EVENT_BYTES: usize = 32 << 10;

impl DeadLetters {
    /// The letters of one route or of all, as of now. One that is stored later, or fails again, is left out.
    pub async fn list(&self, route: Option<&str>) -> Result<BoxStream<'static, Result<Letter, Fault>>, Fault> {
        let mut cursors = Vec::new();
        for stream in self.streams(route).await? {
            if let Some(state) = self.0.nats.state(&stream.name(&self.0, Content::Letters)).await?
                && state.messages > 0
            {
                cursors.push(Cursor::new(stream, state.first_sequence, state.last_sequence));
            }
        }
        Ok(merge(self.0.clone(), cursors))
    }

    /// The event of every letter of a route. Each stream is read to its very end, so that a letter that fails again
    /// meanwhile is not missed. It may come twice.
    pub fn events(&self, route: &str) -> BoxStream<'static, Result<Event, Fault>> {
        let (store, reader, route) = (self.clone(), self.clone(), route.to_owned());
        let letters = stream::once(async move {
            let streams = store.streams(Some(&route)).await?;
            let cursors = streams.into_iter().map(|stream| Cursor::new(stream, 1, u64::MAX)).collect();
            Ok::<_, Fault>(merge(store.0, cursors))
        });
        let events = letters.try_flatten().try_filter_map(move |letter| {
            let reader = reader.clone();
            async move { reader.event(&letter).await }
        });
        events.boxed()
    }
}

fn merge(bus: Bus, cursors: Vec<Cursor>) -> BoxStream<'static, Result<Letter, Fault>> {
    let letters = stream::try_unfold((bus, cursors), |(bus, mut cursors)| async move {
        for cursor in &mut cursors {
            cursor.fill(&bus).await?;
        }
        cursors.retain(|cursor| !cursor.page.is_empty());
        let oldest = cursors.iter_mut().min_by_key(|cursor| cursor.page[0].time);
        Ok(oldest.and_then(|cursor| cursor.page.pop_front()).map(|letter| (letter, (bus, cursors))))
    });
    letters.boxed()
}

struct Cursor {
    stream: LetterStream,
    page: VecDeque<Letter>,
    /// Where the next page starts. None once the stream has ended.
    next: Option<u64>,
    last: u64,
}

impl Cursor {
    fn new(stream: LetterStream, first: u64, last: u64) -> Self {
        Self { stream, page: VecDeque::new(), next: Some(first), last }
    }

    /// Leaves the page empty only at the end.
    async fn fill(&mut self, bus: &Bus) -> Result<(), Fault> {
        while self.page.is_empty()
            && let Some(first) = self.next.filter(|next| *next <= self.last)
        {
            let starts = (0..RANGES).map(|range| first + range * RANGE_LENGTH).filter(|start| *start <= self.last);
            let ranges = try_join_all(starts.map(|start| self.read_range(bus, start)).collect::<Vec<_>>()).await?;
            for (letters, next) in ranges {
                self.page.extend(letters);
                self.next = next;
            }
        }
        Ok(())
    }

    /// Also returns the sequence to go on from, which passes over removed letters.
    async fn read_range(&self, bus: &Bus, start: u64) -> Result<(Vec<Letter>, Option<u64>), Fault> {
        let (mut letters, mut next, last) = (Vec::new(), start, self.last.min(start + RANGE_LENGTH - 1));
        while next <= last {
            let Some(mut letter) = self.stream.next(bus, next).await? else { return Ok((letters, None)) };
            if letter.sequence > last {
                return Ok((letters, Some(letter.sequence)));
            }
            if letter.event.take_if(|frame| frame.data.len() > KEPT_EVENT_BYTES).is_some() {
                // The key shares the message's memory.
                letter.key = letter.key.to_vec().into();
            }
            next = letter.sequence + 1;
            letters.push(letter);
        }
        Ok((letters, Some(next)))
    }
}
