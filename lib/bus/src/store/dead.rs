//! Dead letters: events that a stage gave up on, kept whole until they are replayed or discarded.
//!
//! A letter's event is stored first, as `part.<id>.<n>`, and then its head, as `head.<queue>.<route>.<id>`. So a letter
//! that is listed can be read, and letters can be counted from their keys alone. Routes are named by their ids here.

use std::collections::HashMap;

use opgate_event::Event;
use opgate_proto::bus::{Batch, Frame, Letter, Op};
use xxhash_rust::xxh3::xxh3_64;

use super::{Put, bucket::is_token};
use crate::{
    Bus, Fault, Queue,
    log::{batch, frame},
    nats::Expect,
    now_ms,
};

#[derive(Clone, Copy)]
pub struct DeadLetters<'b>(&'b Bus);

impl Bus {
    pub fn dead_letters(&self) -> DeadLetters<'_> {
        DeadLetters(self)
    }
}

impl DeadLetters<'_> {
    /// A repeat of the event gets the same id, so it makes no second dead letter.
    pub(crate) fn id_of(queue: &Queue, route: &str, event: &Event) -> String {
        format!("{:016x}", xxh3_64(format!("{} {route} {}", queue.id(), event.id).as_bytes()))
    }

    /// False if the store is full.
    pub(crate) async fn store(self, queue: &Queue, route: &str, event: &Event, fault: &Fault) -> Result<bool, Fault> {
        let (bucket, id) = (self.0.dead(), Self::id_of(queue, route, event));
        let key = format!("head.{}.{route}.{id}", queue.token());
        let known = bucket.get::<Letter>(&key).await?.map(|entry| entry.value.parts);
        let mut parts = known.unwrap_or(0);
        if known.is_none() {
            for frame in frame::cut(&batch::pack(0, [event.clone()])) {
                let Put::At(_) = bucket.put(&format!("part.{id}.{parts}"), &frame, Expect::Anything).await? else {
                    return Ok(false);
                };
                parts += 1;
            }
        }
        let letter = Letter {
            id,
            queue: queue.id(),
            route: route.to_owned(),
            cause: fault.cause().to_owned(),
            fix: fault.remedy().to_owned(),
            time: now_ms(),
            event_id: event.id.to_string(),
            op: Op::from(event.op).into(),
            namespace: Some(batch::pack_namespace(&event.namespace)),
            key: event.key.clone().map(|key| key.into_bytes()).filter(|key| key.len() < 4096).unwrap_or_default(),
            parts,
        };
        Ok(matches!(bucket.put(&key, &letter, Expect::Anything).await?, Put::At(_)) || known.is_some())
    }

    pub async fn get(self, id: &str) -> Result<Option<Letter>, Fault> {
        if !is_token(id) {
            return Ok(None);
        }
        Ok(self.0.dead().next(&format!("head.*.*.{id}"), 0).await?.map(|entry| entry.value))
    }

    /// The oldest letter with a stream sequence above `after`, and that sequence. Pass 0 to start at the beginning.
    pub async fn next(self, route: Option<&str>, after: u64) -> Result<Option<(u64, Letter)>, Fault> {
        if route.is_some_and(|route| !is_token(route)) {
            return Ok(None);
        }
        let entry = self.0.dead().next(&format!("head.*.{}.*", route.unwrap_or("*")), after).await?;
        Ok(entry.map(|entry| (entry.revision, entry.value)))
    }

    /// None if the letter was discarded meanwhile.
    pub async fn event(self, letter: &Letter) -> Result<Option<Event>, Fault> {
        let mut joiner = frame::Joiner::default();
        for part in 0..letter.parts {
            let Some(entry) = self.0.dead().get::<Frame>(&format!("part.{}.{part}", letter.id)).await? else { break };
            if let Some(whole) = joiner.push::<Batch>(entry.value)? {
                return Ok(batch::unpack(whole)?.pop());
            }
        }
        Ok(None)
    }

    pub async fn discard(self, letter: &Letter) -> Result<(), Fault> {
        self.0.dead().purge(&format!("head.{}.{}.{}", letter.queue.replace('.', "~"), letter.route, letter.id)).await?;
        self.0.dead().purge(&format!("part.{}.*", letter.id)).await
    }

    /// The number of dead letters for each queue and route.
    pub async fn counts(self) -> Result<HashMap<(Queue, String), u64>, Fault> {
        let mut counts = HashMap::new();
        for key in self.0.dead().keys("head.>").await? {
            if let [_, queue, route, _] = key.split('.').collect::<Vec<_>>()[..]
                && let Some(queue) = Queue::parse(&queue.replace('~', "."))
            {
                *counts.entry((queue, route.to_owned())).or_default() += 1;
            }
        }
        Ok(counts)
    }
}
