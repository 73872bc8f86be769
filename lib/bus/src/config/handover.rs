//! A route that moves to another source resumes from where its former source stopped reading for it.
//!
//! That position is the former source's checkpoint when it switched to the new config. The first process to need it
//! copies it to a record, since the checkpoint itself moves on, or is deleted with its source.

use std::time::Duration;

use bytes::Bytes;
use opgate_proto::bus::Moved;
use tokio::time::{Instant, sleep};

use crate::{Bus, Fault, Name, UnitId, owner::Session};

/// How long to wait for the former source to switch configs. Using an older checkpoint only repeats some changes.
const PATIENCE: Duration = Duration::from_secs(6);

/// A route that has just moved to this source.
#[derive(Clone)]
pub struct Handover {
    pub route_id: String,
    /// The checkpoint of its former source.
    pub checkpoint: Bytes,
}

impl Bus {
    /// Records the former source's checkpoint, once per move, and returns the record. Empty if it had no checkpoint.
    pub async fn keep_handover(&self, moved: &Moved) -> Result<Bytes, Fault> {
        let position = self.position(&UnitId::Source(Name::stored(&moved.from))).await?.unwrap_or_default();
        self.records().swap(&record_name(moved), 0, position.checkpoint).await?;
        Ok(self.records().get(&record_name(moved)).await?.map(|record| record.value).unwrap_or_default())
    }

    /// Whether the new source has saved a checkpoint since the move.
    pub async fn is_handed_over(&self, moved: &Moved) -> Result<bool, Fault> {
        let position = self.position(&UnitId::Source(Name::stored(&moved.to))).await?;
        Ok(position.is_some_and(|position| position.revision >= moved.arrived_at))
    }

    pub async fn forget_handover(&self, moved: &Moved) -> Result<(), Fault> {
        self.records().delete(&record_name(moved)).await
    }
}

impl Session {
    /// A tailer calls this before it reads, with the revision that its checkpoint was saved under. Records that
    /// checkpoint for the routes that have left the source since, and returns the routes that have arrived.
    pub(crate) async fn handovers(&self, source: &Name, saved_under: u64) -> Result<Vec<Handover>, Fault> {
        let moves = &self.deployed.record.moved;
        for moved in moves.iter().filter(|moved| moved.from == source.id && moved.left_at > saved_under) {
            self.bus.keep_handover(moved).await?;
        }
        let (mut handovers, deadline) = (Vec::new(), Instant::now() + PATIENCE);
        for moved in moves.iter().filter(|moved| moved.to == source.id && moved.arrived_at > saved_under) {
            let former = Name::stored(&moved.from);
            while former != *source
                && Instant::now() < deadline
                && !self.bus.has_read_past(&former, moved.left_at - 1).await?
            {
                sleep(Duration::from_millis(50)).await;
            }
            let checkpoint = self.bus.keep_handover(moved).await?;
            handovers.extend((!checkpoint.is_empty()).then(|| Handover { route_id: moved.route.clone(), checkpoint }));
        }
        Ok(handovers)
    }
}

fn record_name(moved: &Moved) -> String {
    format!("handover {} {}", moved.from, moved.left_at)
}
