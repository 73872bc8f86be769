//! Ends a backfill by removing what the route no longer selects.
//!
//! Between its two markers a backfill rewrites every selected document at a version no lower than the first marker's.
//! What is still below that at the end was not selected, unless it became a dead letter on the way. The start is
//! stored and the deletes are versioned, so a sweep that a crash cuts short is simply run again.

use std::{collections::HashSet, pin::pin};

use futures::{StreamExt, TryStreamExt};
use opgate_bus::{Failure, Fault, Outcome};
use opgate_config::Deletes;
use opgate_event::Event;
use opgate_mongo::state::{Key, Table, Write};
use opgate_proto::bus::Backfill;

use super::{rebuild, remove};
use crate::{
    layout::as_it_was,
    locations::{addresses_in, stored_addresses},
    scope::Scope,
    sink::{Sink, job_of},
};

/// September 2001. A lower version is not a cluster time, so neither Opgate nor monstache wrote that document.
const OLDEST_CLUSTER_TIME: u64 = 1_000_000_000 << 32;
/// A cancelled backfill never ends, so only the latest few are remembered.
const REMEMBERED: usize = 8;

pub async fn start(sink: &Sink, marker: &Event) -> Result<(), Failure> {
    let sweeps = sink.options().deletes != Deletes::Ignore && !is_empty(sink, marker).await.unwrap_or(false);
    let backfill = Backfill { job: job_of(marker).into(), started: marker.version, fingerprint: sink.fingerprint() };
    sink.update_jobs(|jobs| {
        jobs.epoch += 1;
        jobs.backfills.retain(|other| other.job != backfill.job);
        jobs.backfills.splice(..0, sweeps.then(|| backfill.clone()));
        jobs.backfills.truncate(REMEMBERED);
    })
    .await
}

/// A first backfill has nothing to sweep, which saves reading its whole index back.
async fn is_empty(sink: &Sink, marker: &Event) -> Result<bool, Failure> {
    let names = match sink.layout.pattern() {
        _ if sink.layout.has_fixed_indexes() => Scope::of(sink, marker).await?.indexes.into_keys().collect(),
        pattern if pattern == "*" => return Ok(false),
        pattern => vec![pattern],
    };
    for name in names {
        if !sink.cluster.is_empty(&name).await? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// If the cluster refuses the sweep, the marker becomes a dead letter, whose replay is another backfill.
pub async fn finish(sink: &Sink, marker: &Event) -> Result<Outcome, Failure> {
    let (jobs, mut outcome) = (sink.jobs().await?, Outcome::Done);
    let Some(backfill) = jobs.backfills.iter().find(|backfill| backfill.job == job_of(marker)) else {
        return Ok(outcome);
    };
    if backfill.fingerprint == sink.fingerprint() {
        let suffixes = ["", rebuild::filling(&jobs).map_or("", |rebuild| &rebuild.suffix)];
        let suffixes = &suffixes[..if suffixes[1].is_empty() { 1 } else { 2 }];
        match sweep(sink, marker, backfill.started, suffixes).await {
            Ok(removed) => tracing::info!(sink = %sink.label, removed, "swept the index after a backfill"),
            Err(failure) if failure.is_transient() => return Err(failure),
            Err(failure) => {
                let cause = format!("cannot sweep after a backfill, so stale copies may remain: {}", failure.fault());
                outcome = Outcome::Failed(Failure::DeadLetter(
                    Fault::new(cause).fix("then replay this dead letter, which backfills again"),
                ));
            }
        }
    } else {
        tracing::warn!(sink = %sink.label, "not sweeping: the sink changed during the backfill; run another");
    }
    sink.update_jobs(|jobs| jobs.backfills.retain(|other| other.job != backfill.job)).await?;
    Ok(outcome)
}

struct Sweep<'s> {
    sink: &'s Sink,
    scope: Scope,
    started: u64,
    suffixes: &'s [&'s str],
    /// The documents that became dead letters, and the ids of their copies.
    spared_keys: HashSet<Key>,
    spared_ids: HashSet<String>,
    /// The id of some dead letter's copy is unknown.
    blind: bool,
}

async fn sweep(sink: &Sink, marker: &Event, started: u64, suffixes: &[&str]) -> Result<usize, Failure> {
    let scope = Scope::of(sink, marker).await?;
    let (spared_keys, spared_ids) = Default::default();
    let mut sweep = Sweep { sink, scope, started, suffixes, spared_keys, spared_ids, blind: false };
    sweep.spare_dead_letters().await?;
    let mut removed = 0;
    if let Some(table) = &sink.locations {
        removed += sweep.by_records(table).await?;
    }
    for index in sweep.scope.indexes.keys() {
        removed += sweep.by_versions(index).await?;
    }
    Ok(removed)
}

impl Sweep<'_> {
    async fn spare_dead_letters(&mut self) -> Result<(), Failure> {
        let sink = self.sink;
        let mut pages = pin!(sink.dead_events(self.started).try_chunks(16));
        while let Some(page) = pages.next().await {
            let page = page.map_err(|error| error.1)?;
            let recorded = stored_addresses(sink, &page.iter().collect::<Vec<_>>()).await?;
            for (event, key) in page.iter().filter_map(|event| Some((event, Key::of(event)?))) {
                let addresses = recorded.get(&key).into_iter().flatten().map(|address| address.id.clone());
                let ids: Vec<_> = addresses.chain(sink.layout.id(&as_it_was(event)).ok()).collect();
                self.blind |= ids.is_empty();
                self.spared_ids.extend(ids);
                self.spared_keys.insert(key);
            }
        }
        Ok(())
    }

    /// Records name this sink's own copies, so this is safe in a shared index too.
    async fn by_records(&self, table: &Table) -> Result<usize, Failure> {
        let (mut pages, mut removed) = (pin!(table.older_than(self.started).await?.try_chunks(1000)), 0);
        while let Some(page) = pages.next().await {
            let (mut copies, mut records) = (Vec::new(), Vec::new());
            for (key, record) in page.map_err(|error| error.1)? {
                let kept = key.parts().is_none_or(|(db, collection, _)| {
                    !self.sink.route.matcher.covers(db, collection)
                        || self.scope.keeps(self.sink, &self.sink.namespace(db, collection))
                });
                if !kept && !self.spared_keys.contains(&key) {
                    let addresses = addresses_in(&record.value).into_iter();
                    let written_to = addresses.filter(|address| self.scope.indexes.contains_key(&address.index));
                    copies.extend(written_to.map(|address| (address, self.started - 1)));
                    records.push(Write::Remove { key, version: record.version });
                }
            }
            remove(self.sink, &copies, self.suffixes).await?;
            table.write(&records).await?;
            removed += copies.len();
        }
        Ok(removed)
    }

    async fn by_versions(&self, index: &str) -> Result<usize, Failure> {
        // Open the snapshot first. Anyone who wrote to it had already claimed the index, so the check sees them.
        let mut scroll = self.sink.cluster.scroll(index, None).await?;
        let obstacle = match self.scope.obstacle(self.sink, index).await? {
            None if self.sink.layout.scripted => Some("a step may skip documents or choose their versions".into()),
            None if self.blind => Some("a dead letter's id cannot be worked out".into()),
            obstacle => obstacle,
        };
        if let Some(reason) = obstacle {
            scroll.close().await;
            if self.sink.locations.is_none() {
                tracing::warn!(sink = %self.sink.label, %index, "not sweeping the index, because {reason}; `deletes: stateful` can tell which documents are the route's");
            }
            return Ok(0);
        }
        let (mut removed, mut foreign) = (0, 0);
        while let Some(hits) = scroll.next().await? {
            foreign += hits.iter().filter(|hit| hit.version < OLDEST_CLUSTER_TIME).count();
            let stale = hits.iter().filter(|hit| (OLDEST_CLUSTER_TIME..self.started).contains(&hit.version));
            let unspared = stale.filter(|hit| !self.spared_ids.contains(&hit.id));
            let copies: Vec<_> = unspared.map(|hit| (hit.address(), self.started - 1)).collect();
            remove(self.sink, &copies, self.suffixes).await?;
            removed += copies.len();
        }
        if foreign > 0 {
            tracing::warn!(sink = %self.sink.label, %index, foreign, "left documents that Opgate did not write; `opgate verify --repair` removes them");
        }
        Ok(removed)
    }
}
