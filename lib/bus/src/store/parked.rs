//! Where parked events are stored: one batch a message, as frames under `<queue>.<message>.<frame>`.

use futures::{StreamExt, TryStreamExt, stream};
use opgate_event::Event;
use opgate_proto::bus::{Batch, Frame};
use tokio::sync::OnceCell;

use super::Put;
use crate::{
    Bus, Fault, Queue,
    log::{batch, frame},
    nats::Expect,
};

/// Room for a frame's other fields, so that the bucket stores the frame as one message.
const FRAME_FIELD_BYTES: usize = 64;

/// The revisions of a message's frames, by which it is removed.
type StoredAt = Vec<u64>;

/// A queue's numbered messages.
pub(crate) trait ParkedStore: Sync {
    fn write(&self, number: u64, events: Vec<Event>) -> impl Future<Output = Result<StoredAt, Fault>> + Send;

    /// None if the message is missing.
    fn read(&self, number: u64) -> impl Future<Output = Result<Option<(Vec<Event>, StoredAt)>, Fault>> + Send;
}

pub(crate) struct ParkedEvents {
    bus: Bus,
    queue: String,
    /// The bucket is missing if an earlier release applied the config.
    provided: OnceCell<()>,
}

impl Bus {
    pub(crate) fn parked_events(&self, queue: &Queue) -> ParkedEvents {
        ParkedEvents { bus: self.clone(), queue: queue.token(), provided: OnceCell::new() }
    }
}

impl ParkedEvents {
    fn key(&self, number: u64, part: u32) -> String {
        format!("{}.{number:x}.{part}", self.queue)
    }

    pub async fn remove(&self, stored_at: Vec<u64>) -> Result<(), Fault> {
        let removals = stream::iter(stored_at).map(|revision| self.bus.parked().remove(revision));
        removals.buffer_unordered(32).try_collect().await
    }

    /// Removes all that was stored up to there, including what a crashed owner wrote and never recorded.
    pub async fn remove_up_to(&self, stored_at: u64) -> Result<(), Fault> {
        self.bus.parked().purge_up_to(&format!("{}.>", self.queue), stored_at).await
    }

    pub async fn remove_all(&self) -> Result<(), Fault> {
        self.bus.parked().purge(&format!("{}.>", self.queue)).await
    }
}

impl ParkedStore for ParkedEvents {
    async fn write(&self, number: u64, events: Vec<Event>) -> Result<Vec<u64>, Fault> {
        let provide = async || self.bus.provide_buckets(self.bus.deployed()?.plan.bus.replicas).await;
        self.provided.get_or_try_init(provide).await?;
        let (bucket, mut stored_at) = (self.bus.parked(), Vec::new());
        for frame in frame::cut(&batch::pack(0, events), self.bus.nats.max_data() - FRAME_FIELD_BYTES) {
            // Written by compare-and-set, so that a former owner's late write cannot replace it. One that came first
            // was never recorded, and is replaced.
            let (key, mut known) = (self.key(number, frame.part), 0);
            loop {
                match bucket.put(&key, &frame, Expect::Subject(known)).await? {
                    Put::At(revision) => break stored_at.push(revision),
                    Put::Conflict => known = bucket.get::<Frame>(&key).await?.map_or(0, |entry| entry.revision),
                    Put::Full => return Err(Fault::new("NATS has no room to park events").fix("give it more space")),
                }
            }
        }
        Ok(stored_at)
    }

    async fn read(&self, number: u64) -> Result<Option<(Vec<Event>, Vec<u64>)>, Fault> {
        let (mut joiner, mut stored_at) = (frame::Joiner::default(), Vec::new());
        while let Some(entry) = self.bus.parked().get::<Frame>(&self.key(number, stored_at.len() as u32)).await? {
            stored_at.push(entry.revision);
            if let Some(whole) = joiner.push::<Batch>(entry.value)? {
                return Ok(Some((batch::unpack(whole)?, stored_at)));
            }
        }
        Ok(None)
    }
}
