//! Fills a new index beside each old one, and gives it the old one's name in one step.
//!
//! From `scan_started` on, every change is written to both. The phase is in the sink's record, so any replica can take
//! over at any point, and every step here can be repeated.

use std::pin::pin;

use futures::TryStreamExt;
use opgate_bus::{Failure, Fault};
use opgate_config::{Deletes, WriteMode};
use opgate_event::Event;
use opgate_mongo::state::Key;
use opgate_proto::bus::{IndexJobs, Rebuild, RebuildPhase as Phase};
use serde_json::json;

use super::{
    incomplete_scan, reshape,
    switch::{Switched, switch},
};
use crate::{
    layout::{Address, as_it_was},
    locations::stored_addresses,
    names::served_name,
    scope::{Scope, named_by},
    sink::{Sink, job_of},
};

/// The rebuild that changes must also be written to.
pub fn filling(jobs: &IndexJobs) -> Option<&Rebuild> {
    jobs.rebuild.as_ref().filter(|rebuild| rebuild.phase() == Phase::Filling)
}

pub async fn start(sink: &Sink, marker: &Event) -> Result<(), Failure> {
    let job = job_of(marker);
    if sink.options().deletes == Deletes::Ignore {
        let fault = Fault::new("with `deletes: ignore` the index keeps deleted documents, which a new one would lack");
        return give_up(sink, job, Failure::Denied(fault.fix("apply another `deletes` first, if they may go"))).await;
    }
    if sink.options().write == WriteMode::Update {
        let fault =
            Fault::new("with `write: update` the index holds other programs' fields, which a new one would lack");
        return give_up(sink, job, Failure::Denied(fault.fix("apply `write: replace` first, if they may go"))).await;
    }
    // This is checked again at the end, when all indexes are known. Checking now avoids filling an index in vain.
    for namespace in named_by(&sink.route) {
        let Some(index) = sink.layout.index_of(&namespace) else { continue };
        let checked = sink.sharer(&index, &[namespace]).await.and_then(|reason| refuse_if(&index, reason));
        if let Err(failure) = checked {
            return give_up(sink, job, failure).await;
        }
    }
    let started = |rebuild: &mut Rebuild| {
        (rebuild.started, rebuild.fingerprint) = (marker.version, sink.fingerprint());
    };
    advance(sink, job, &[Phase::Requested, Phase::Filling], Phase::Filling, started).await.map(drop)
}

/// Makes sure that the new index beside `index` exists. Without `create` it is made like the old one.
pub async fn create(sink: &Sink, rebuild: &Rebuild, index: &str) -> Result<(), Failure> {
    let name = format!("{index}{}", rebuild.suffix);
    let created = async {
        if sink.cluster.exists(&name).await? {
            return Ok(());
        }
        let mut definition = match &sink.options().create {
            Some(definition) => definition.clone(),
            None => sink.cluster.definition(index).await?,
        };
        // Searches must not see a half-full index, so it stays hidden and without aliases until the switch.
        definition.as_object_mut().and_then(|definition| definition.remove("aliases"));
        if definition["settings"].is_null() || definition["settings"].is_object() {
            definition["settings"]["index.hidden"] = json!(true);
        }
        sink.cluster.create(&name, &definition).await
    };
    match created.await {
        Ok(()) => Ok(()),
        Err(failure) => give_up(sink, &rebuild.job, failure).await,
    }
}

/// Called when the new index rejects documents. If the old index has any of them, a switch would lose it, so this ends
/// the rebuild and returns false.
pub async fn survives(sink: &Sink, rebuild: &Rebuild, addresses: &[&Address], fault: &Fault) -> Result<bool, Failure> {
    if sink.cluster.get(addresses, "", false).await?.iter().all(Option::is_none) {
        return Ok(true);
    }
    let cause = format!("the new index rejects a document that the old one holds: {}", fault.cause());
    give_up(sink, &rebuild.job, Failure::Denied(Fault::new(cause).fix("correct `create`, and reindex again"))).await?;
    Ok(false)
}

pub async fn finish(sink: &Sink, marker: &Event) -> Result<(), Failure> {
    if let Some(failure) = incomplete_scan(marker) {
        return give_up(sink, job_of(marker), failure).await;
    }
    let jobs = sink.jobs().await?;
    let running = |rebuild: &&Rebuild| matches!(rebuild.phase(), Phase::Filling | Phase::Switching);
    let Some(rebuild) = jobs.rebuild.as_ref().filter(|rebuild| rebuild.job == job_of(marker)).filter(running) else {
        return Ok(());
    };
    let switched = async {
        let has_foreign = rebuild.phase() == Phase::Filling && check(sink, rebuild, marker).await?;
        let rebuild = &Rebuild { keep_old: rebuild.keep_old || has_foreign, ..rebuild.clone() };
        let keep = |stored: &mut Rebuild| stored.keep_old |= has_foreign;
        if advance(sink, &rebuild.job, &[Phase::Filling, Phase::Switching], Phase::Switching, keep).await? {
            let Switched { aliases, mut notes } = switch(sink, rebuild).await?;
            if has_foreign {
                notes.push("the old index holds documents that the sink cannot show it wrote".to_owned());
            }
            for index in aliases.keys() {
                sink.edit_state(index, |state| state.is_exclusive = true).await?;
            }
            sink.sweeps().cancel(&sink.sweeps().current().await?).await?;
            sink.update_jobs(|jobs| jobs.scanned_key = sink.scan_key()).await?;
            if reshape::is_frozen(sink, &jobs) && !reshape::is_superseded(sink, &jobs) {
                sink.update_jobs(|jobs| jobs.reshape = None).await?;
            }
            let done = |rebuild: &mut Rebuild| (rebuild.aliases, rebuild.notes) = (aliases.clone(), notes.clone());
            advance(sink, &rebuild.job, &[Phase::Switching], Phase::Switched, done).await?;
            tracing::info!(sink = %sink.label, indexes = aliases.len(), "switched to the rebuilt index");
        }
        Ok(())
    };
    match switched.await {
        Ok(()) => Ok(()),
        Err(failure) => give_up(sink, &rebuild.job, failure).await,
    }
}

/// Refuses a switch that would lose the route's documents. True if an old index may hold others, and so must be kept.
async fn check(sink: &Sink, rebuild: &Rebuild, marker: &Event) -> Result<bool, Failure> {
    if rebuild.fingerprint != sink.fingerprint() {
        return Err(Failure::Denied(Fault::new("the sink changed during the reindex").fix("run it again")));
    }
    let (scope, mut has_foreign) = (Scope::of(sink, marker).await?, false);
    for (index, feeders) in &scope.indexes {
        // The index of a dropped collection stays as it is.
        if !feeders.iter().all(|namespace| scope.keeps(sink, namespace)) && sink.cluster.exists(index).await? {
            refuse_if(index, scope.obstacle(sink, index).await?)?;
            refuse_if(index, sink.sharer(index, feeders).await?)?;
            create(sink, rebuild, index).await?;
            check_size(sink, rebuild, index).await?;
            has_foreign |= sink.may_hold_foreign(index, sink.current_state(index).await?.is_exclusive).await?;
        }
    }
    let mut letters = pin!(sink.dead_events(rebuild.started));
    while let Some(event) = letters.try_next().await? {
        let mut recorded = stored_addresses(sink, &[&event]).await?;
        let mut addresses = Key::of(&event).and_then(|key| recorded.remove(&key)).unwrap_or_default();
        addresses.extend(sink.layout.address(&as_it_was(&event)).ok());
        let addresses: Vec<_> = addresses.iter().collect();
        let old = sink.cluster.get(&addresses, "", false).await?;
        let new = sink.cluster.get(&addresses, &rebuild.suffix, false).await?;
        if old.iter().any(Option::is_some) && new.iter().all(Option::is_none) {
            let fault = Fault::new("a document of the old index became a dead letter, so the new index lacks it");
            return Err(Failure::Denied(fault.fix("see `opgate dead-letters list`, and reindex again")));
        }
    }
    Ok(has_foreign)
}

async fn check_size(sink: &Sink, rebuild: &Rebuild, index: &str) -> Result<(), Failure> {
    let (old, limit) = (sink.cluster.count(index).await?, sink.options().max_sweep);
    let lost = old.saturating_sub(sink.cluster.count(&format!("{index}{}", rebuild.suffix)).await?);
    if limit.allows(lost, old) {
        return Ok(());
    }
    let fault =
        Fault::new(format!("a new `{index}` would lack {lost} of its {old} documents, and `max_sweep` is {limit}"));
    Err(Failure::Denied(fault.fix("correct the config, or raise `max_sweep` if they should go, and reindex again")))
}

/// Removes the indexes of a rebuild that was cancelled or has failed.
pub async fn tidy(sink: &Sink, jobs: &IndexJobs) -> Result<(), Failure> {
    let Some(rebuild) = jobs.rebuild.as_ref().filter(|rebuild| rebuild.phase() == Phase::Abandoning) else {
        return Ok(());
    };
    sink.release_scan(&rebuild.job).await?;
    let notes = match remove_unused(sink, &rebuild.suffix).await {
        Ok(()) => Vec::new(),
        Err(failure) if failure.is_transient() => return Err(failure),
        Err(failure) => {
            vec![format!("delete the indexes `*{}` yourself: {}", rebuild.suffix, failure.fault().to_string())]
        }
    };
    advance(sink, &rebuild.job, &[Phase::Abandoning], Phase::Abandoned, |done| done.notes = notes.clone())
        .await
        .map(drop)
}

/// A write that was in flight when its rebuild was abandoned may have recreated the new index, so remove it.
pub async fn after_writing(sink: &Sink, before: &IndexJobs) -> Result<(), Failure> {
    let Some(rebuild) = filling(before) else { return Ok(()) };
    let goes_on = |now: Rebuild| now.job == rebuild.job && now.phase() <= Phase::Switched;
    if sink.jobs().await?.rebuild.is_some_and(goes_on) {
        return Ok(());
    }
    remove_unused(sink, &rebuild.suffix)
        .await
        .or_else(|failure| if failure.is_transient() { Err(failure) } else { Ok(()) })
}

async fn remove_unused(sink: &Sink, suffix: &str) -> Result<(), Failure> {
    for (index, found) in sink.cluster.resolve(&format!("*{suffix}")).await? {
        if served_name(&index) != index && !found.aliases.contains_key(served_name(&index)) {
            sink.cluster.delete(&index).await?;
        }
    }
    Ok(())
}

fn refuse_if(index: &str, obstacle: Option<String>) -> Result<(), Failure> {
    obstacle.map_or(Ok(()), |reason| {
        let fault = Fault::new(format!("a new `{index}` would lack documents, because {reason}"));
        Err(Failure::Denied(fault.fix("give the route an index of its own")))
    })
}

/// Returns a transient failure for a retry. Any other ends the rebuild, so that it never blocks the old index.
pub(super) async fn give_up(sink: &Sink, job: &str, failure: Failure) -> Result<(), Failure> {
    if failure.is_transient() {
        return Err(failure);
    }
    let running = [Phase::Requested, Phase::Filling, Phase::Switching];
    if advance(sink, job, &running, Phase::Abandoning, |rebuild| rebuild.failure = failure.fault().to_string()).await? {
        tracing::warn!(sink = %sink.label, "abandoned the reindex: {}", failure.fault());
    }
    Ok(())
}

/// False if the job is no longer in one of the phases `from`.
async fn advance(
    sink: &Sink,
    job: &str,
    from: &[Phase],
    to: Phase,
    edit: impl Fn(&mut Rebuild) + Sync,
) -> Result<bool, Failure> {
    sink.update_jobs(|jobs| {
        let ours = jobs.rebuild.as_mut().filter(|rebuild| rebuild.job == job && from.contains(&rebuild.phase()));
        let Some(rebuild) = ours else { return false };
        rebuild.set_phase(to);
        edit(rebuild);
        jobs.epoch += 1;
        true
    })
    .await
}
