//! What a source or a queue has yet to finish, as far as its saved position tells.

use std::collections::HashMap;

use opgate_event::Event;
use opgate_proto::bus::Checkpoint;
use prost::Message;

use crate::{Bus, Fault, Name, Queue, UnitId};

/// The times of the oldest changes that wait for a queue's reader, in epoch milliseconds.
pub struct Unfinished {
    /// In the queue itself, or parked for a host.
    oldest: Option<i64>,
    /// Parked, by the hash of their document.
    by_document: HashMap<u64, i64>,
}

impl Unfinished {
    /// Whether the reader has yet to get past this change.
    pub fn includes(&self, change: &Event) -> bool {
        self.oldest.iter().chain(self.by_document.get(&change.document_hash())).any(|oldest| *oldest <= change.time)
    }
}

impl Bus {
    pub async fn unfinished(&self, queue: &Queue) -> Result<Unfinished, Fault> {
        let position = self.position(&queue.clone().into()).await?.unwrap_or_default();
        let for_hosts = position.parked.values().filter(|backlog| backlog.destination != 0).chain(&position.requeued);
        let oldest_for_hosts = for_hosts.map(|backlog| backlog.oldest).min();
        Ok(Unfinished {
            oldest: self.oldest_queued(queue, position.sequence).await?.into_iter().chain(oldest_for_hosts).min(),
            by_document: position.parked.iter().map(|(document, backlog)| (*document, backlog.oldest)).collect(),
        })
    }

    /// How far the source has been read, as `opgate_mongo::Position` prints it. Empty if it has not started.
    pub async fn source_position(&self, source: Name) -> Result<String, Fault> {
        let saved = self.position(&UnitId::Source(source)).await?.unwrap_or_default();
        Ok(Checkpoint::decode(saved.checkpoint).map_err(|cause| Fault::damaged("a checkpoint", cause))?.position)
    }
}
