//! How far a source has come, as any process can see it.

use opgate_proto::bus::Checkpoint;
use prost::Message;

use crate::{Bus, Fault, Name, UnitId};

pub struct SourceProgress {
    /// The saved checkpoint. Everything before it is confirmed in the source's queue.
    pub checkpoint: Checkpoint,
    /// The config revision that it was saved under.
    pub revision: u64,
    /// Whether the source has requests that the checkpoint may lack.
    pub has_requests: bool,
}

impl Bus {
    /// None until the source has saved a checkpoint.
    pub async fn source_progress(&self, source: Name) -> Result<Option<SourceProgress>, Fault> {
        let unit = UnitId::Source(source);
        // A request is removed only after a checkpoint has its effect, so look for requests first.
        let has_requests = self.has_requests(&unit).await?;
        let Some(position) = self.position(&unit).await?.filter(|it| !it.checkpoint.is_empty()) else {
            return Ok(None);
        };
        let checkpoint =
            Checkpoint::decode(position.checkpoint).map_err(|error| Fault::damaged("a checkpoint", error))?;
        Ok(Some(SourceProgress { checkpoint, revision: position.revision, has_requests }))
    }
}
