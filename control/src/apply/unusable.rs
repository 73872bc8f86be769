//! Replaces a stored config that fails its checks, such as one from the first release whose variable is now unset.

use std::sync::Arc;

use opgate_bus::{Deployed, Fault, Queue, Role, now_ms};
use opgate_config::{ConfigSource, Plan};
use opgate_proto::{
    bus::{Deployment, Dropped},
    v1::ApplyResponse,
};
use tonic::Status;

use super::{Options, changes, removal::KEPT_GAPS, successor::successor_of_unusable};
use crate::{Control, unavailable};

pub(crate) enum Stored {
    Nothing,
    Usable(Arc<Deployed>),
    Unusable(Box<Deployment>, Fault),
}

impl Stored {
    pub fn record(&self) -> Option<&Deployment> {
        match self {
            Self::Nothing => None,
            Self::Usable(deployed) => Some(&deployed.record),
            Self::Unusable(record, _) => Some(record),
        }
    }
}

impl Control {
    pub(crate) async fn stored(&self) -> Result<Stored, Status> {
        match self.bus.load().await {
            Ok(deployed) => Ok(deployed.map_or(Stored::Nothing, Stored::Usable)),
            Err(fault) => match self.bus.unusable_config().await.map_err(unavailable)? {
                Some((record, why)) => Ok(Stored::Unusable(record.into(), why)),
                None => Err(unavailable(fault)),
            },
        }
    }

    /// None if the stored record has changed meanwhile.
    pub(super) async fn replace_unusable(
        &self,
        old: &Deployment,
        config: &ConfigSource,
        plan: &Plan,
        options: Options,
    ) -> Result<Option<ApplyResponse>, Status> {
        // A restart does not undo an `opgate apply`, even one that no longer works. Status says what is wrong.
        if options.keeps_text_of(old) {
            return Ok(Some(ApplyResponse { revision: old.revision, ..ApplyResponse::default() }));
        }
        if let Some(file) = options.file {
            self.check_not_replaced(old, &config.name, file).await?;
        }
        let checked = self.bus.check(successor_of_unusable(old, config, plan, options.file), None).await;
        let new = checked.map_err(|fault| Status::invalid_argument(fault.to_string()))?;
        let (changes, warnings) = (changes::between(None, &new.plan), plan.warnings.lines());
        let response = ApplyResponse { revision: new.revision(), changes, warnings, ..ApplyResponse::default() };
        if options.dry_run {
            return Ok(Some(response));
        }
        let losses = self.losses(&new).await.map_err(unavailable)?;
        if !losses.is_empty() && !options.force {
            let queues = Vec::from_iter(losses.iter().map(|(queue, _)| queue.to_string())).join(", ");
            return Err(Status::failed_precondition(format!(
                "the new config lacks {queues}, whose events or checkpoint would be lost, because the stored config \
                 cannot run; keep them under their names and remove them with a second apply, or drop them with --force"
            )));
        }
        let mut record = new.record.clone();
        record.applied = Some(options.applied(record.revision, &config.name, false));
        let gap = |(queue, from): &(Queue, Option<i64>)| {
            Some(Dropped { sink: queue.to_string(), from: (*from)?, to: now_ms(), ..Dropped::default() })
        };
        record.gaps.extend(losses.iter().filter_map(gap));
        record.gaps.drain(..record.gaps.len().saturating_sub(KEPT_GAPS));
        self.provide(None, &new).await?;
        self.archive(old).await?;
        let new = self.bus.check(record, Some(&new)).await.map_err(unavailable)?;
        if !self.bus.store_over(new, old).await.map_err(unavailable)? {
            return Ok(None);
        }
        tracing::info!(revision = response.revision, "stored the config {} over one that did not check", config.name);
        self.delete_unused().await.map(|()| Some(response))
    }

    /// The queues that `new` lacks and whose deletion would lose events or a checkpoint. Each comes with the time of
    /// the oldest change that may be waiting for it.
    async fn losses(&self, new: &Deployed) -> Result<Vec<(Queue, Option<i64>)>, Fault> {
        let (queues, mut losses) = (self.bus.queues().await?, Vec::new());
        // A router that can use the stored config may add to a steps queue at any moment.
        let is_routing = self.bus.replicas().await?.iter().any(|(stage, _)| stage == Role::Router.name());
        for removed in queues.iter().filter(|queue| new.queues().all(|kept| kept != *queue)) {
            let leads_there = |queue: &&Queue| match (queue, removed) {
                (Queue::Changes(_), Queue::Sink(..)) => true,
                (Queue::Steps(route), Queue::Sink(own, _)) => route == own,
                _ => *queue == removed,
            };
            let mut times = Vec::new();
            for queue in queues.iter().filter(leads_there) {
                times.extend(self.bus.oldest_change(queue).await?);
            }
            let is_needed = match removed {
                Queue::Changes(_) => true,
                Queue::Steps(_) => is_routing && removed.route_in(&new.plan).is_some(),
                Queue::Sink(..) => false,
            };
            if is_needed || !times.is_empty() {
                losses.push((removed.clone(), times.into_iter().min()));
            }
        }
        Ok(losses)
    }
}
