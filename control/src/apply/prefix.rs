//! Keeps a process that has the wrong `--nats-prefix` from applying its file over another deployment's config.

use opgate_config::{ConfigSource, Route};
use tokio::task::block_in_place;
use tonic::Status;

use super::{Stored, options::FileVersion};
use crate::{Control, unavailable};

impl Control {
    /// For a config file that is about to be applied at start.
    pub(super) async fn check_prefix(&self, config: &ConfigSource, file: FileVersion) -> Result<(), Status> {
        let Stored::Usable(stored) = self.stored().await? else { return Ok(()) };
        if stored.record.applied_files.contains(&file.id()) {
            return Ok(());
        }
        // Applying the file reports its problems.
        let Ok((_, plan)) = block_in_place(|| config.resolve()) else { return Ok(()) };
        let is_kept = |old: &Route| plan.routes.iter().any(|new| new.name == old.name || new.may_overlap(old));
        let is_unrelated = !stored.plan.routes.is_empty() && !stored.plan.routes.iter().any(is_kept);
        // A file whose text has not changed does not replace what `opgate apply` stored since.
        let is_unrelated = is_unrelated && file.text != stored.record.file_hash;
        let verdict = self.bus.check_prefix(&stored, file.id(), is_unrelated).await.map_err(unavailable)?;
        verdict.map_err(|fault| Status::failed_precondition(fault.to_string()))?;
        if is_unrelated {
            let name = &config.name;
            tracing::warn!(
                "{name} has no route in common with the config that is stored in NATS, and replaces it. If it is meant \
                 for a second deployment, run `opgate rollback`, and start this process with --nats-prefix"
            );
        }
        Ok(())
    }
}
