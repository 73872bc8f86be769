//! The JetStream stream behind a queue.

use std::time::Duration;

use async_nats::jetstream::stream::{Config, DiscardPolicy, RetentionPolicy, State};
use opgate_config::{Route, Sink};
use opgate_proto::bus::Batch;
use serde_json::{Value, json};

use super::{
    frame::{self, Joiner},
    skips,
};
use crate::{Bus, Deployed, Fault, Queue, UnitId};

/// Far more than a queue's writer can add between two calls that another process makes.
const WRITER_MARGIN: u64 = 64 << 20;

/// How much a queue holds, and how far its reader has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Depth {
    pub bytes: u64,
    /// The sequence of the last message written.
    pub written: u64,
    /// The reader's saved cursor: the sequence of the last message that it has finished.
    pub settled: u64,
    /// How many messages the reader has parked, the events in them, and the time of the oldest.
    pub parked: u64,
    pub parked_events: u64,
    pub oldest_parked: Option<i64>,
    /// When an event last succeeded, in epoch milliseconds, or 0.
    pub last_success: i64,
}

impl Depth {
    /// The messages that wait, in the queue or parked.
    pub fn batches(&self) -> u64 {
        self.written.saturating_sub(self.settled) + self.parked
    }
}

pub(crate) struct Extent {
    pub state: State,
    /// The stream ends before a sequence that it once confirmed.
    pub lost_data: bool,
}

impl Deployed {
    /// The queue's sink, from the newest revision that has it. Its limits apply to the batches of every revision.
    pub fn newest_sink(&self, queue: &Queue) -> Option<(&Route, &Sink)> {
        self.revisions().iter().rev().find_map(|revision| queue.sink_in(&revision.plan))
    }

    /// In bytes.
    pub fn queue_limit(&self, queue: &Queue) -> u64 {
        self.newest_sink(queue).and_then(|(_, sink)| sink.max_queue_size).unwrap_or(self.plan.bus.max_queue_size)
    }
}

impl Bus {
    /// Creates the queue or resizes it. A full one refuses new messages, and never drops old ones.
    pub async fn provide_queue(&self, queue: &Queue, deployed: &Deployed) -> Result<(), Fault> {
        let size = self.resize_queue(queue, deployed.queue_limit(queue), WRITER_MARGIN).await?;
        let config = Config {
            name: queue.stream(&self.nats.prefix),
            subjects: vec![queue.subject(&self.nats.prefix)],
            retention: RetentionPolicy::WorkQueue,
            discard: DiscardPolicy::New,
            max_bytes: size as i64,
            num_replicas: deployed.plan.bus.replicas,
            ..Config::default()
        };
        self.nats.provide(config).await
    }

    /// Brings the stream's size as near to `limit` as it can, and returns it. NATS deletes the messages that a smaller
    /// size leaves no room for, so it stays `margin` above what the stream holds. Only the writer may pass 0.
    pub(super) async fn resize_queue(&self, queue: &Queue, limit: u64, margin: u64) -> Result<u64, Fault> {
        let (stream, read_at) = (queue.stream(&self.nats.prefix), std::time::Instant::now());
        let info = self.nats.call(format!("STREAM.INFO.{stream}"), Value::Null).await?;
        let Some(mut info) = info else { return Ok(limit) };
        let held = info["state"]["bytes"].as_u64().unwrap_or_default();
        let current = info["config"]["max_bytes"].as_u64().unwrap_or(u64::MAX);
        let size = limit.max(current.min(held + margin));
        if size != current {
            info["config"]["max_bytes"] = size.into();
            self.nats.update_stream(info["config"].take(), read_at).await?.map_err(crate::refusals::refused)?;
        }
        Ok(size)
    }

    /// How many more bytes the stream can take, even if another process lowers its limit meanwhile.
    pub(super) async fn room_in(&self, queue: &Queue) -> Result<u64, Fault> {
        let info = self.nats.call(format!("STREAM.INFO.{}", queue.stream(&self.nats.prefix)), Value::Null).await?;
        let info = info.ok_or_else(|| missing(queue))?;
        let size = info["config"]["max_bytes"].as_u64().unwrap_or(u64::MAX);
        Ok(size.saturating_sub(info["state"]["bytes"].as_u64().unwrap_or_default()).min(WRITER_MARGIN / 2))
    }

    /// Deletes the queue with its cursor, inbox, parked events and gaps. For a source's queue, also deletes its
    /// checkpoint and inbox.
    pub async fn delete_queue(&self, queue: &Queue) -> Result<(), Fault> {
        // Delete the stream last, so that after a crash in between the queue is still listed and is deleted again.
        let source = if let Queue::Changes(source) = queue { Some(UnitId::Source(source.clone())) } else { None };
        for unit in source.into_iter().chain([UnitId::Queue(queue.clone())]) {
            self.positions().purge(&unit.token()).await?;
            self.clear_inbox(&unit).await?;
        }
        self.parked_events(queue).remove_all().await?;
        self.records().delete(&skips::record_name(queue)).await?;
        self.nats.call(format!("STREAM.DELETE.{}", queue.stream(&self.nats.prefix)), Value::Null).await.map(drop)
    }

    /// Every queue that exists, whether or not the config has it.
    pub async fn queues(&self) -> Result<Vec<Queue>, Fault> {
        let names = self.stream_names(&self.nats.prefix.subject(">")).await?;
        Ok(names.iter().filter_map(|name| Queue::of_stream(name, &self.nats.prefix)).collect())
    }

    /// The streams whose subjects match the filter, which may include other deployments' streams.
    pub(crate) async fn stream_names(&self, filter: &str) -> Result<Vec<String>, Fault> {
        let mut names = Vec::new();
        loop {
            let query = json!({"subject": filter, "offset": names.len()});
            let page = self.nats.call("STREAM.NAMES".into(), query).await?.unwrap_or_default();
            let found = page["streams"].as_array().map_or(&[][..], Vec::as_slice);
            names.extend(found.iter().filter_map(Value::as_str).map(str::to_owned));
            if found.is_empty() || Some(names.len() as u64) >= page["total"].as_u64() {
                return Ok(names);
            }
        }
    }

    pub async fn depth(&self, queue: &Queue) -> Result<Depth, Fault> {
        let Some(state) = self.nats.state(&queue.stream(&self.nats.prefix)).await? else { return Ok(Depth::default()) };
        let position = self.position(&UnitId::Queue(queue.clone())).await?.unwrap_or_default();
        let backlogs = || position.parked.values().chain(&position.requeued);
        Ok(Depth {
            bytes: if position.sequence < state.last_sequence { state.bytes } else { 0 },
            written: state.last_sequence,
            settled: position.sequence,
            parked: backlogs().map(|backlog| backlog.messages).sum(),
            parked_events: backlogs().map(|backlog| backlog.events).sum(),
            oldest_parked: backlogs().map(|backlog| backlog.oldest).min(),
            last_success: position.recent.as_ref().map_or(0, |recent| recent.last_success),
        })
    }

    /// The time of the oldest change that waits in the queue or is parked, in epoch milliseconds.
    pub async fn oldest_change(&self, queue: &Queue) -> Result<Option<i64>, Fault> {
        let depth = self.depth(queue).await?;
        Ok(self.oldest_queued(queue, depth.settled).await?.into_iter().chain(depth.oldest_parked).min())
    }

    /// The time of the oldest change in the first whole batch after that sequence.
    pub(super) async fn oldest_queued(&self, queue: &Queue, mut after: u64) -> Result<Option<i64>, Fault> {
        let mut joiner = Joiner::default();
        let next = |after: u64| json!({"seq": after + 1, "next_by_subj": queue.subject(&self.nats.prefix)});
        while let Some(message) = self.nats.message(&queue.stream(&self.nats.prefix), next(after)).await? {
            after = message.sequence;
            if let Some(batch) = joiner.push::<Batch>(frame::read(message.payload)?)?
                && !batch.events.is_empty()
            {
                return Ok(batch.events.iter().map(|event| event.time).min());
            }
        }
        Ok(None)
    }

    /// Where the stream ends, and whether that is short of `reached`, a sequence that it is known to have had.
    pub(crate) async fn last_sequence(&self, queue: &Queue, reached: u64) -> Result<Extent, Fault> {
        let state = async || self.nats.state(&queue.stream(&self.nats.prefix)).await?.ok_or_else(|| missing(queue));
        let mut state_now = state().await?;
        if state_now.last_sequence < reached {
            // A cluster's new leader can answer before it has caught up.
            tokio::time::sleep(Duration::from_secs(2)).await;
            state_now = state().await?;
        }
        Ok(Extent { lost_data: state_now.last_sequence < reached, state: state_now })
    }
}

fn missing(queue: &Queue) -> Fault {
    Fault::new(format!("the queue {queue} does not exist")).fix("run `opgate apply` to create it")
}
