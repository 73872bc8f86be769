//! Counts the events that wait in a queue, which NATS knows only as messages.

use futures::{StreamExt, TryStreamExt, stream};
use opgate_event::Op;
use opgate_proto::bus::Batch;
use serde_json::json;
use tokio::time::Instant;

use super::frame::{self, Joiner};
use crate::{Bus, Fault, Queue};

const READ_AT_ONCE: usize = 8;

impl Bus {
    /// The events in the queue or parked, and whether it counted them all before the deadline.
    pub async fn count_events(&self, queue: &Queue, deadline: Instant) -> Result<(u64, bool), Fault> {
        let (depth, name) = (self.depth(queue).await?, queue.stream(&self.nats.prefix));
        let read = |sequence: u64| self.nats.message(&name, json!({"seq": sequence}));
        let mut messages = stream::iter(depth.settled + 1..=depth.written).map(read).buffered(READ_AT_ONCE);
        let (mut count, mut joiner) = (depth.parked_events, Joiner::default());
        while let Some(message) = messages.try_next().await? {
            if let Some(message) = message
                && let Some(batch) = joiner.push::<Batch>(frame::read(message.payload)?)?
            {
                count += batch.events.iter().filter(|event| !Op::from(event.op()).is_marker()).count() as u64;
            }
            if Instant::now() > deadline {
                return Ok((count, false));
            }
        }
        Ok((count, true))
    }
}
