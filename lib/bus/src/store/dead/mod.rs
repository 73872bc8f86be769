//! Dead letters: events that a stage gave up on, kept whole until they are replayed or discarded.
//!
//! - `letter`: a letter as it is stored.
//! - `stream`: the letters of one route from one queue. NATS keeps each stream's count and size, so neither needs a scan.
//! - `listing`: reads streams in order.
//! - `lookup`: finds the letters of known events.
//! - `upkeep`: creates and deletes streams.
//! - `legacy`: moves the first release's letters out of its bucket.
//!
//! Routes are named by their ids here.

mod event;
mod legacy;
mod letter;
mod listing;
mod lookup;
mod stream;
mod upkeep;

use std::collections::HashMap;

use futures::future::try_join_all;
pub(crate) use letter::NewLetter;
use opgate_proto::bus::Letter;
pub(crate) use stream::LetterStream;
use stream::PIPELINED;

use super::bucket::is_token;
use crate::{Bus, Fault, Queue};

#[derive(Clone)]
pub struct DeadLetters(Bus);

/// What one route has stored.
#[derive(Clone, Debug, Default)]
pub struct LetterUsage {
    pub by_queue: HashMap<Queue, u64>,
    /// What counts against `bus.max_dead_letter_size`.
    pub bytes: u64,
}

impl LetterUsage {
    pub fn letters(&self) -> u64 {
        self.by_queue.values().sum()
    }
}

impl Bus {
    pub fn dead_letters(&self) -> DeadLetters {
        DeadLetters(self.clone())
    }
}

impl DeadLetters {
    /// By route, for one route or for all. The cost does not depend on the number of letters.
    pub async fn usage(&self, route: Option<&str>) -> Result<HashMap<String, LetterUsage>, Fault> {
        let streams = self.stream_names(route).await?;
        let states = try_join_all(streams.iter().map(|name| self.0.nats.state(name))).await?;
        let mut routes = HashMap::<_, LetterUsage>::new();
        for (name, state) in streams.iter().zip(states) {
            let Some(((stream, content), state)) = LetterStream::parse(&self.0, name).zip(state) else { continue };
            let letters = if content == stream::Content::Letters { state.messages } else { 0 };
            let usage = routes.entry(stream.route).or_default();
            *usage.by_queue.entry(stream.queue).or_default() += letters;
            usage.bytes += state.bytes;
        }
        Ok(routes)
    }

    pub(crate) async fn bytes_of(&self, route: &str) -> Result<u64, Fault> {
        Ok(self.usage(Some(route)).await?.get(route).map_or(0, |usage| usage.bytes))
    }

    /// Looks in every route.
    pub async fn find(&self, id: &str) -> Result<Option<Letter>, Fault> {
        if !is_token(id) {
            return Ok(None);
        }
        let streams = self.streams(None).await?;
        let found = try_join_all(streams.iter().map(|stream| stream.get(&self.0, id))).await?;
        Ok(found.into_iter().flatten().next())
    }

    /// Those of the ids that the stream has, in the order given.
    pub(crate) async fn get_many(&self, stream: &LetterStream, ids: &[String]) -> Result<Vec<Letter>, Fault> {
        let mut found = Vec::new();
        for ids in ids.chunks(PIPELINED) {
            found.extend(try_join_all(ids.iter().map(|id| stream.get(&self.0, id))).await?.into_iter().flatten());
        }
        Ok(found)
    }

    /// Removes each letter, unless its event has failed again since it was read.
    pub async fn discard(&self, letters: &[Letter]) -> Result<(), Fault> {
        for letters in letters.chunks(PIPELINED) {
            try_join_all(letters.iter().map(|letter| LetterStream::remove(&self.0, letter))).await?;
        }
        Ok(())
    }

    async fn streams(&self, route: Option<&str>) -> Result<Vec<LetterStream>, Fault> {
        self.migrate().await?;
        let names = self.stream_names(route).await?;
        let parsed = names.iter().filter_map(|name| LetterStream::parse(&self.0, name));
        Ok(parsed.filter(|(_, content)| *content == stream::Content::Letters).map(|(stream, _)| stream).collect())
    }

    async fn stream_names(&self, route: Option<&str>) -> Result<Vec<String>, Fault> {
        if route.is_some_and(|route| !is_token(route)) {
            return Ok(Vec::new());
        }
        self.0.stream_names(&LetterStream::subjects_of(&self.0, route)).await
    }
}
