//! The letters of one route from one queue, as a stream with one message for each id.
//!
//! The parts of large events are in a second stream, so that the first one's count of messages is its count of letters.
//! Every call names a sequence or a whole subject, because NATS 2.9 matches a wildcard against each subject in turn.

use std::collections::HashSet;

use async_nats::jetstream::stream::{Config, DiscardPolicy};
use futures::future::try_join_all;
use opgate_proto::bus::{Frame, Letter};
use prost::Message;
use serde_json::{Value, json};

use super::NewLetter;
use crate::{
    Bus, Fault, Queue,
    account::Reservation,
    nats::{Expect, OVERHEAD_BYTES},
    store::{Put, bucket},
};

/// How many calls to NATS are in flight at once.
pub(super) const PIPELINED: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LetterStream {
    pub route: String,
    pub queue: Queue,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Content {
    Letters,
    Parts,
}

impl Content {
    fn token(self) -> &'static str {
        match self {
            Self::Letters => "letters",
            Self::Parts => "parts",
        }
    }
}

impl LetterStream {
    pub fn of(route: &str, queue: &Queue) -> Self {
        Self { route: route.to_owned(), queue: queue.clone() }
    }

    pub fn holding(letter: &Letter) -> Result<Self, Fault> {
        let queue = Queue::parse(&letter.queue).ok_or_else(|| Fault::damaged("a dead letter", "it names no queue"))?;
        Ok(Self { route: letter.route.clone(), queue })
    }

    /// Stores the letters in order. One with a known id replaces the earlier one.
    pub async fn store(&self, bus: &Bus, letters: Vec<NewLetter>) -> Result<(), Fault> {
        self.create_if_missing(bus, Content::Letters).await?;
        let mut heads = Vec::new();
        for NewLetter { mut letter, parts } in letters {
            // Parts come first, so a letter that is listed can be read. For the same reason they are never replaced.
            if !parts.is_empty() {
                match self.get(bus, &letter.id).await?.filter(|known| known.parts > 0) {
                    Some(known) => letter.parts = known.parts,
                    None => self.store_parts(bus, &letter.id, &parts).await?,
                }
            }
            heads.push(letter);
        }
        let mut rest = &heads[..];
        while !rest.is_empty() {
            // A replay follows the stream's order, so two letters of one document are never in flight together.
            let mut keys = HashSet::new();
            let together = rest.iter().take(PIPELINED).take_while(|head| keys.insert(&head.key[..])).count();
            let _room = self.reserve(bus, Content::Letters, &rest[..together]).await?;
            let puts =
                try_join_all(rest[..together].iter().map(|head| self.put(bus, Content::Letters, &head.id, head)));
            // Tokio's budget would make some of them yield, and others overtake those.
            tokio::task::coop::unconstrained(puts).await?;
            rest = &rest[together..];
        }
        Ok(())
    }

    async fn store_parts(&self, bus: &Bus, id: &str, parts: &[Frame]) -> Result<(), Fault> {
        self.create_if_missing(bus, Content::Parts).await?;
        let _room = self.reserve(bus, Content::Parts, parts).await?;
        for frame in parts {
            self.put(bus, Content::Parts, &format!("{id}.{}", frame.part), frame).await?;
        }
        Ok(())
    }

    async fn reserve(&self, bus: &Bus, content: Content, values: &[impl Message]) -> Result<Reservation, Fault> {
        let bytes: u64 = values.iter().map(|value| value.encoded_len() as u64 + OVERHEAD_BYTES).sum();
        bus.nats.reserve(&self.name(bus, content), bytes).await
    }

    async fn put(&self, bus: &Bus, content: Content, key: &str, value: &impl Message) -> Result<(), Fault> {
        match bus.nats.publish(self.subject(bus, content, key), bucket::wrap(1, value), Expect::Anything).await? {
            Put::At(_) => Ok(()),
            Put::Conflict | Put::Full => {
                Err(Fault::new("NATS has no room for a dead letter").fix("give it more space"))
            }
        }
    }

    pub(super) async fn get(&self, bus: &Bus, id: &str) -> Result<Option<Letter>, Fault> {
        self.read(bus, json!({"last_by_subj": self.subject(bus, Content::Letters, id)})).await
    }

    /// The first letter from this sequence on.
    pub(super) async fn next(&self, bus: &Bus, sequence: u64) -> Result<Option<Letter>, Fault> {
        // NATS recognizes this one wildcard, and matches no subjects for it.
        self.read(bus, json!({"seq": sequence, "next_by_subj": ">"})).await
    }

    async fn read(&self, bus: &Bus, query: Value) -> Result<Option<Letter>, Fault> {
        let Some(message) = bus.nats.message(&self.name(bus, Content::Letters), query).await? else { return Ok(None) };
        let entry = bucket::entry::<Letter>(message)?;
        Ok(Some(Letter { sequence: entry.revision, ..entry.value }))
    }

    pub(super) async fn part(&self, bus: &Bus, id: &str, part: u32) -> Result<Option<Frame>, Fault> {
        let query = json!({"last_by_subj": self.subject(bus, Content::Parts, &format!("{id}.{part}"))});
        let message = bus.nats.message(&self.name(bus, Content::Parts), query).await?;
        Ok(message.map(bucket::entry).transpose()?.map(|entry| entry.value))
    }

    /// Removes by sequence, so a letter that has replaced this one stays.
    pub(super) async fn remove(bus: &Bus, letter: &Letter) -> Result<(), Fault> {
        let (stream, Letter { id, parts, sequence, .. }) = (Self::holding(letter)?, letter);
        bus.nats.delete(&stream.name(bus, Content::Letters), *sequence).await?;
        if *parts > 0 && stream.get(bus, id).await?.is_none_or(|successor| successor.parts == 0) {
            let filter = stream.subject(bus, Content::Parts, &format!("{id}.*"));
            bus.nats.delete_matching(&stream.name(bus, Content::Parts), &filter, u64::MAX).await?;
        }
        Ok(())
    }

    async fn create_if_missing(&self, bus: &Bus, content: Content) -> Result<(), Fault> {
        // With a body, the call also waits for a stream that another process is creating.
        if bus.nats.call(format!("STREAM.INFO.{}", self.name(bus, content)), json!({})).await?.is_some() {
            return Ok(());
        }
        self.provide(bus, content, bus.deployed()?.plan.bus.replicas).await
    }

    /// The stream has no limit of its own, since the limit is its route's. It gets a size only if the account needs one.
    pub(super) async fn provide(&self, bus: &Bus, content: Content, replicas: usize) -> Result<(), Fault> {
        bus.dead_letters().mark_moved(&self.route).await?;
        let config = Config {
            name: self.name(bus, content),
            subjects: vec![self.subject(bus, content, ">")],
            max_messages_per_subject: 1,
            discard: DiscardPolicy::New,
            num_replicas: replicas,
            ..Config::default()
        };
        bus.nats.provide_growing(config).await
    }

    pub(super) fn name(&self, bus: &Bus, content: Content) -> String {
        bus.nats.prefix.stream(&format!("dead~{}~{}~{}", self.route, content.token(), self.queue.token()))
    }

    /// The inverse of [`Self::name`].
    pub(super) fn parse(bus: &Bus, name: &str) -> Option<(Self, Content)> {
        let (route, rest) = bus.nats.prefix.strip_stream(name)?.strip_prefix("dead~")?.split_once('~')?;
        let (content, queue) = rest.split_once('~')?;
        let content = [Content::Letters, Content::Parts].into_iter().find(|known| known.token() == content)?;
        let queue = Queue::parse(&queue.replace('~', "."))?;
        Some((Self { route: route.to_owned(), queue }, content))
    }

    /// A filter for the subjects of one route's streams, or of all.
    pub(super) fn subjects_of(bus: &Bus, route: Option<&str>) -> String {
        bus.nats.prefix.subject(&format!("dead.{}.>", route.unwrap_or("*")))
    }

    fn subject(&self, bus: &Bus, content: Content, key: &str) -> String {
        bus.nats.prefix.subject(&format!("dead.{}.{}.{}.{key}", self.route, content.token(), self.queue.token()))
    }
}
