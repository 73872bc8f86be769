//! Finds the copies in an index that no document of the source accounts for.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    pin::pin,
};

use futures::TryStreamExt;
use opgate_bus::{Authorship, Failure};
use opgate_config::Deletes;
use opgate_event::Event;
use opgate_proto::{
    bus::IndexState,
    v1::{Drift, VerifyReport},
};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    file_failure,
    removal::{self, Removal},
    set_diff::{DiskSetDiff, Fingerprint},
};
use crate::{index_state::OLDEST_CLUSTER_TIME, layout::Address, locations::addresses_in, scope::Scope, sink::Sink};

/// How many differences a report lists. It counts them all.
const LISTED: usize = 200;

pub struct Extras {
    copies: DiskSetDiff<Address>,
    /// Some document could not be compared, and the id of its copy is unknown.
    blind: bool,
}

impl Extras {
    pub fn new() -> io::Result<Self> {
        Ok(Self { copies: DiskSetDiff::new()?, blind: false })
    }

    pub fn expect(&mut self, address: &Address) -> io::Result<()> {
        self.copies.clear(fingerprint(address))
    }

    /// Keeps every copy with one of these ids from being reported, since any may belong to the document.
    pub fn spare(&mut self, ids: &[String]) -> io::Result<()> {
        self.blind |= ids.is_empty();
        ids.iter().try_for_each(|id| self.copies.clear(Fingerprint(xxh3_64(id.as_bytes()), 0)))
    }

    /// Runs with no write in flight. A repair removes the extras as a sweep does, so it can be held too.
    pub async fn report(
        mut self,
        sink: &Sink,
        marker: &Event,
        repair: bool,
        report: &mut VerifyReport,
    ) -> Result<(), Failure> {
        if sink.options().deletes == Deletes::Ignore {
            report.notes.push("extra documents were not looked for, because of `deletes: ignore`".into());
            return Ok(());
        }
        let scope = Scope::of(sink, marker).await?;
        let states = self.gather(sink, &scope, report).await?;
        let mut left = tokio::task::spawn_blocking(|| self.copies.remaining())
            .await
            .unwrap_or_else(|error| Err(io::Error::other(error)))
            .map_err(file_failure)?;
        let mut draft = None;
        loop {
            let addresses = left.by_ref().take(1000).collect::<io::Result<Vec<_>>>().map_err(file_failure)?;
            if addresses.is_empty() {
                break;
            }
            // A record may name a copy that is not there.
            let hits = sink.cluster.get(&addresses.iter().collect::<Vec<_>>(), "", false).await?;
            let found = addresses.into_iter().zip(hits).filter_map(|(address, hit)| Some((address, hit?)));
            let extras: Vec<_> = found
                .filter(|(address, hit)| address.routing.is_none() || address.routing == hit.routing)
                .map(|(address, hit)| (address, hit.version))
                .collect();
            for (address, version) in extras {
                if repair && draft.is_none() {
                    draft = Some(sink.sweeps().draft(sink.scan_key()).await?);
                }
                if let Some(draft) = &mut draft {
                    let entry = Removal::Copy(address.clone(), version).encode();
                    let authorship = states.get(&address.index).map_or(Authorship::Own, |it| authorship(it, version));
                    draft.remove(&address.index, &address.id, authorship, entry).await?;
                }
                report.extra += 1;
                list(report, "extra", address);
            }
        }
        let Some(mut draft) = draft else { return Ok(()) };
        for index in scope.indexes.keys() {
            draft.measure(index, sink.cluster.count(index).await?);
        }
        draft.store().await?;
        removal::carry_out(sink).await?;
        let held = sink.sweeps().held(&sink.plan).await?;
        report.notes.extend(held.map(|(_, problem)| format!("{}; {}", problem.cause, problem.fix)));
        Ok(())
    }

    /// Collects the candidates: every copy in an index that only this sink writes, and elsewhere the recorded copies.
    /// Returns the states of the former indexes.
    async fn gather(
        &mut self,
        sink: &Sink,
        scope: &Scope,
        report: &mut VerifyReport,
    ) -> Result<HashMap<String, IndexState>, Failure> {
        let (mut by_records, mut states) = (BTreeSet::new(), HashMap::new());
        for index in scope.indexes.keys() {
            let mut scroll = sink.cluster.scroll(index, None).await?;
            let blind = self.blind.then(|| "the id of a document that was not compared is unknown".to_owned());
            let Some(reason) = scope.obstacle(sink, index).await?.or(blind) else {
                while let Some(hits) = scroll.next().await? {
                    let mut addresses = hits.into_iter().map(|hit| Address { index: index.clone(), ..hit.address() });
                    addresses
                        .try_for_each(|address| self.copies.add(fingerprint(&address), &address))
                        .map_err(file_failure)?;
                }
                states.insert(index.clone(), sink.current_state(index).await?);
                continue;
            };
            scroll.close().await;
            by_records.insert(index);
            report.notes.extend((report.notes.len() < 20).then(|| match sink.locations {
                Some(_) => format!("in `{index}` only recorded locations were searched for extras, because {reason}"),
                None => format!("cannot tell which documents in `{index}` are extra, because {reason}"),
            }));
        }
        let Some(table) = sink.locations.as_ref().filter(|_| !by_records.is_empty()) else { return Ok(states) };
        let mut records = pin!(table.older_than(u64::MAX).await?);
        while let Some((key, record)) = records.try_next().await? {
            if key.parts().is_some_and(|(db, collection, _)| !scope.keeps(sink, &sink.namespace(db, collection))) {
                let mut addresses =
                    addresses_in(&record.value).into_iter().filter(|address| by_records.contains(&address.index));
                addresses
                    .try_for_each(|address| self.copies.add(fingerprint(&address), &address))
                    .map_err(file_failure)?;
            }
        }
        Ok(states)
    }
}

/// In an index that is the sink's alone, a repair also removes what was put there by hand, which has no cluster time.
fn authorship(state: &IndexState, version: u64) -> Authorship {
    let is_own = state.is_exclusive && !(OLDEST_CLUSTER_TIME..state.since).contains(&version);
    if is_own { Authorship::Own } else { Authorship::Unproven }
}

fn fingerprint(Address { index, id, routing }: &Address) -> Fingerprint {
    let routing = routing.as_deref().unwrap_or_default();
    Fingerprint(xxh3_64(id.as_bytes()), xxh3_64_with_seed(routing.as_bytes(), xxh3_64(index.as_bytes())) | 1)
}

pub(super) fn list(report: &mut VerifyReport, kind: &str, Address { index, id, routing }: Address) {
    // Limit each kind separately, so that many of one kind do not hide the others.
    if report.drift.len() < 4 * LISTED && report.drift.iter().filter(|drift| drift.kind == kind).count() < LISTED {
        report.drift.push(Drift { kind: kind.to_owned(), index, id, routing: routing.unwrap_or_default() });
    }
}
