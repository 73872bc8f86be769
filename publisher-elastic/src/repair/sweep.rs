//! Ends a backfill by removing what the route no longer selects.
//!
//! Between its two markers a backfill rewrites every selected document, at a version above all that were written before.
//! What is still below that at the end was not selected, unless it became a dead letter on the way. Nothing is removed
//! before the end, where `opgate_bus::Sweeps` decides whether it may be. A sweep that a crash cuts short is run again.

use opgate_bus::{Failure, Fault, Outcome};
use opgate_config::Deletes;
use opgate_event::{Event, Op, Purpose};
use opgate_proto::bus::{Backfill, IndexJobs, VersionFloor};

use super::{incomplete_scan, remake, removal, reshape, stale};
use crate::{
    scope::Scope,
    sink::{Sink, job_of},
};

/// Only the latest few backfills are remembered, for the events that a crashed tailer repeats.
const REMEMBERED: usize = 8;

pub async fn start(sink: &Sink, marker: &Event) -> Result<(), Failure> {
    let mut is_empty = sink.layout.has_fixed_indexes();
    for index in Scope::of(sink, marker).await?.indexes.keys() {
        sink.inspect(index, None).await?;
        // The scan writes at this version, which may be behind the clock that `since` was taken from.
        sink.edit_state(index, |state| state.since = state.since.min(marker.version)).await?;
        match remake::if_auto_created(sink, index).await {
            Err(failure) if failure.is_transient() => return Err(failure),
            Err(failure) => tracing::warn!(sink = %sink.label, %index, "cannot apply `create`: {}", failure.fault()),
            Ok(()) => {}
        }
        is_empty = is_empty && sink.cluster.is_empty(index).await.unwrap_or(false);
    }
    let sweeps = sink.sweeps();
    sweeps.clear_notes().await?;
    if is_empty {
        sweeps.cancel(&sweeps.current().await?).await?;
    }
    let (job, read_from) = (job_of(marker), marker.version);
    sink.update_jobs(|jobs| {
        if reshape::is_superseded(sink, jobs) {
            jobs.reshape = None;
        }
        // A first backfill has nothing to sweep, which saves reading its whole index back.
        let is_swept = is_empty || sink.options().deletes == Deletes::Ignore || reshape::is_frozen(sink, jobs);
        let highest = jobs.floor.filter(|floor| floor.from <= read_from).map_or(read_from, |it| it.to.max(read_from));
        let started = highest + u64::from(!is_swept);
        let (fingerprint, scan_key, placement) = (sink.fingerprint(), sink.scan_key(), sink.placement().1);
        jobs.epoch += 1;
        jobs.scanned_key = scan_key;
        jobs.floor = Some(VersionFloor { from: read_from, to: started });
        jobs.backfills.retain(|other| other.job != job);
        let backfill = Backfill { job: job.into(), started, read_from, fingerprint, scan_key, placement, is_swept };
        jobs.backfills.insert(0, backfill);
        jobs.backfills.truncate(REMEMBERED);
    })
    .await
}

/// Whether a backfill or a reindex read the document, and the route turned it away. Its copy stays until the scan ends.
pub fn is_turned_away(jobs: &IndexJobs, event: &Event) -> bool {
    event.excluded
        && event.op == Op::Read
        && !event.location.as_ref().is_some_and(|location| location.skip)
        && (event.purpose() == Purpose::Reindex || backfill_of(jobs, event).is_some())
}

/// Notes such documents for the sweep, which may have no other way to tell their copies from another route's.
pub async fn note_turned_away(sink: &Sink, jobs: &IndexJobs, events: &[Event]) -> Result<(), Failure> {
    let is_needed = |event: &&Event| backfill_of(jobs, event).is_some_and(|backfill| !backfill.is_swept);
    let needed: Vec<_> = events.iter().filter(|event| is_turned_away(jobs, event)).filter(is_needed).collect();
    match needed.first() {
        Some(first) if sink.locations.is_none() => {
            Ok(sink.sweeps().note(first.id.0, stale::note(sink, &needed)).await?)
        }
        _ => Ok(()),
    }
}

fn backfill_of<'j>(jobs: &'j IndexJobs, event: &Event) -> Option<&'j Backfill> {
    jobs.backfills.iter().find(|backfill| backfill.job == job_of(event))
}

/// If the cluster refuses the sweep, the marker becomes a dead letter, whose replay is another backfill.
pub async fn finish(sink: &Sink, marker: &Event) -> Result<Outcome, Failure> {
    let (jobs, mut outcome) = (sink.jobs().await?, Outcome::Done);
    let Some(backfill) = backfill_of(&jobs, marker).filter(|backfill| !backfill.is_swept) else { return Ok(outcome) };
    let is_same_key = [0, sink.scan_key()].contains(&backfill.scan_key);
    let is_same_place = [0, sink.placement().1].contains(&backfill.placement);
    if !(is_same_key && is_same_place && backfill.fingerprint == sink.fingerprint()) {
        tracing::warn!(sink = %sink.label, "not sweeping: the config changed during the backfill, so another follows");
        // With `backfill: true`, a new scan key or a variable's new value has caused that one already.
        if !sink.route.backfill || (is_same_key && is_same_place) {
            sink.rescan().await?;
        }
    } else if let Some(failure) = incomplete_scan(marker) {
        tracing::warn!(sink = %sink.label, "not sweeping: {}", failure.fault().cause());
    } else if let Err(failure) = sweep(sink, marker, backfill).await {
        if failure.is_transient() {
            return Err(failure);
        }
        let cause = format!("cannot sweep after a backfill, so stale copies may remain: {}", failure.fault());
        let fault = Fault::new(cause).fix("then replay this dead letter, which backfills again");
        outcome = Outcome::Failed(Failure::DeadLetter(fault));
        sink.sweeps().cancel(&sink.sweeps().current().await?).await?;
    }
    let end = |jobs: &mut IndexJobs| {
        jobs.backfills.iter_mut().filter(|other| other.job == backfill.job).for_each(|ended| ended.is_swept = true);
    };
    sink.update_jobs(end).await?;
    sink.sweeps().clear_notes().await?;
    Ok(outcome)
}

async fn sweep(sink: &Sink, marker: &Event, backfill: &Backfill) -> Result<(), Failure> {
    let count = stale::list(sink, marker, backfill).await?.store().await?;
    removal::carry_out(sink).await?;
    match sink.sweeps().held(&sink.plan).await? {
        Some((held, problem)) => {
            tracing::warn!(sink = %sink.label, count = held.count, fix = problem.fix, "holding the sweep after a backfill");
        }
        None => tracing::info!(sink = %sink.label, removed = count, "swept the index after a backfill"),
    }
    Ok(())
}
