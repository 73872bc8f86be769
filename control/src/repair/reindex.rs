//! `opgate reindex`: starts a rebuild, follows the one that is running, or cancels it.

use futures::stream::BoxStream;
use opgate_bus::Name;
use opgate_event::Purpose;
use opgate_proto::{
    bus::{IndexJobs, Rebuild, RebuildPhase as Phase},
    v1::{ReindexReport, ReindexRequest, ReindexResponse},
};
use tonic::Status;

use super::job::{Indexes, streamed};
use crate::{Control, request_id, unavailable};

/// The rebuild goes on if the caller disconnects.
pub(crate) async fn reindex(
    control: &Control,
    request: ReindexRequest,
) -> Result<BoxStream<'static, Result<ReindexResponse, Status>>, Status> {
    let indexes = Indexes::of(control, &request.route, Purpose::Reindex).await?;
    let records = indexes.records().await.map_err(unavailable)?;
    let is_meant =
        |rebuild: &Rebuild| if request.job.is_empty() { !has_ended(rebuild) } else { rebuild.job == request.job };
    let running = records.into_iter().filter_map(|record| record.rebuild).find(is_meant);
    let is_over = running.as_ref().is_some_and(has_ended);
    let resumed = running.is_some();
    let job = match (running, request.cancel) {
        (Some(Rebuild { job, .. }), true) => cancel(&indexes, &job).await.map(|()| job)?,
        (None, true) => {
            return Err(Status::failed_precondition(format!("`{}` is not being reindexed", indexes.route.shown)));
        }
        (Some(Rebuild { job, .. }), false) => job,
        (None, false) if request.job.is_empty() => start(&indexes).await?,
        (None, false) => return Err(Status::not_found("another reindex has taken that one's place")),
    };
    if request.keep_old {
        keep_old(&indexes).await?;
    }
    if !request.cancel && !is_over {
        // Also for a rebuild that is already running: its starter may have crashed before asking for the scan.
        indexes.scan(&job, Purpose::Reindex).await?;
    }
    Ok(streamed(move |replies| async move {
        let reply = |progress| ReindexResponse { progress: Some(progress), resumed, reports: Vec::new() };
        let reports = indexes.follow(&job, &replies, reply, |records| reports(&indexes, &job, records)).await?;
        indexes.stop_scan(&job).await?;
        Ok(ReindexResponse { progress: None, resumed, reports })
    }))
}

/// Starts a route's rebuild, and returns its job.
pub(crate) async fn begin_reindex(control: &Control, route: &str, keeps_old: bool) -> Result<String, Status> {
    let indexes = Indexes::of(control, route, Purpose::Reindex).await?;
    let job = start(&indexes).await?;
    if keeps_old {
        keep_old(&indexes).await?;
    }
    indexes.scan(&job, Purpose::Reindex).await.map(|()| job)
}

async fn keep_old(indexes: &Indexes) -> Result<(), Status> {
    for sink in &indexes.sinks {
        indexes.update(sink, |jobs| jobs.rebuild.iter_mut().for_each(|rebuild| rebuild.keep_old = true)).await?;
    }
    Ok(())
}

pub(super) fn has_ended(rebuild: &Rebuild) -> bool {
    matches!(rebuild.phase(), Phase::Switched | Phase::Abandoned)
}

/// If two callers start at once, both get the job of the one that updated the first sink first.
async fn start(indexes: &Indexes) -> Result<String, Status> {
    let (mut job, now) = (request_id("reindex"), jiff::Timestamp::now().as_microsecond());
    // Sinks may share a cluster, so each gets its own suffix to identify its new indexes.
    for (sink, stamp) in indexes.sinks.iter().zip(now..) {
        let ours = Rebuild { job, suffix: format!("--r{stamp:016}"), ..Rebuild::default() };
        let join = |jobs: &mut IndexJobs| {
            jobs.rebuild.take_if(|rebuild| has_ended(rebuild));
            jobs.rebuild.get_or_insert_with(|| ours.clone()).job.clone()
        };
        job = indexes.update(sink, join).await?;
    }
    Ok(job)
}

/// Marks the rebuild as abandoning, so the publisher removes the new indexes. A sink that is already switching goes on.
async fn cancel(indexes: &Indexes, job: &str) -> Result<(), Status> {
    let abandon = |jobs: &mut IndexJobs| {
        if let Some(rebuild) = jobs.rebuild.as_mut().filter(|r| r.job == job && r.phase() < Phase::Switching) {
            rebuild.set_phase(Phase::Abandoning);
            jobs.epoch += 1;
        }
    };
    for sink in &indexes.sinks {
        indexes.update(sink, abandon).await?;
    }
    Ok(())
}

/// None until every sink that takes part has ended.
fn reports(indexes: &Indexes, job: &str, records: Vec<IndexJobs>) -> Option<Vec<ReindexReport>> {
    let rebuilds = indexes.sinks.iter().zip(records).filter_map(|(sink, record)| Some((sink, record.rebuild?)));
    let report = |(sink, rebuild): (&Name, Rebuild)| {
        let result = match rebuild.phase() {
            Phase::Switched => "switched",
            Phase::Abandoned if rebuild.failure.is_empty() => "cancelled",
            Phase::Abandoned => "failed",
            Phase::Requested | Phase::Filling | Phase::Switching | Phase::Abandoning => return None,
        };
        let notes = Some(rebuild.failure).filter(|failure| !failure.is_empty()).into_iter().chain(rebuild.notes);
        Some(ReindexReport {
            sink: sink.shown.clone(),
            result: result.into(),
            aliases: rebuild.aliases,
            notes: notes.collect(),
        })
    };
    rebuilds.filter(|(_, rebuild)| rebuild.job == job).map(report).collect()
}
