//! Keeps documents of a new shape out of the old index, from `apply --reindex` on.
//!
//! That ends with the switch to the new index. It also ends when a config with another match or other steps is applied,
//! as the backfill starts that brings the old index up to date.

use opgate_bus::{Failure, Fault};
use opgate_proto::bus::IndexJobs;

use super::rebuild;
use crate::sink::Sink;

/// Whether the old index takes nothing but deletes.
pub fn is_frozen(sink: &Sink, jobs: &IndexJobs) -> bool {
    let Some(reshape) = &jobs.reshape else { return false };
    !sink.bus.deployed().is_ok_and(|deployed| deployed.revision() < reshape.revision)
}

/// Whether the config in force is not one that `--reindex` applied.
pub fn is_superseded(sink: &Sink, jobs: &IndexJobs) -> bool {
    let (Some(reshape), Ok(deployed)) = (&jobs.reshape, sink.bus.deployed()) else { return false };
    let key = deployed.plan.sink_at(&sink.address).map(|(route, it)| deployed.plan.scan_key(route, it).combined());
    deployed.revision() >= reshape.revision && key.is_some_and(|key| !reshape.scan_keys.contains(&key))
}

pub async fn tidy(sink: &Sink, jobs: &IndexJobs) -> Result<(), Failure> {
    if !is_superseded(sink, jobs) || jobs.reshape.as_ref().is_some_and(|reshape| reshape.is_ending) {
        return Ok(());
    }
    if let Some(rebuild) = &jobs.rebuild {
        let fault = Fault::new("another config was applied during the reindex");
        rebuild::give_up(sink, &rebuild.job, Failure::Denied(fault)).await?;
    }
    sink.rescan().await?;
    sink.update_jobs(|jobs| jobs.reshape.iter_mut().for_each(|reshape| reshape.is_ending = true)).await
}
