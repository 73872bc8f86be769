//! Finds the copies that a backfill did not rewrite, and whether the sink can show that it wrote them.
//!
//! A copy is *named* if `deletes: stateful` recorded it, or the route turned its document away. Named copies go from any
//! index. The others go only from an index that no other sink writes, and only if their versions are cluster times.

use std::{
    collections::{HashMap, HashSet},
    io,
    pin::pin,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use opgate_bus::{Authorship, Failure, SweepDraft};
use opgate_event::Event;
use opgate_mongo::state::Key;
use opgate_proto::bus::{Backfill, IndexState};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    file_failure,
    removal::Removal,
    set_diff::{DiskSetDiff, Fingerprint},
};
use crate::{
    index_state::OLDEST_CLUSTER_TIME,
    layout::{Address, Intent, as_it_was},
    locations::{addresses_in, stored_addresses},
    scope::Scope,
    sink::Sink,
};

struct Search<'s> {
    sink: &'s Sink,
    scope: Scope,
    started: u64,
    /// The documents that became dead letters, and the ids of their copies.
    spared_keys: HashSet<Key>,
    spared_ids: HashSet<String>,
    /// The id of some dead letter's copy is unknown.
    blind: bool,
}

/// Each copy below the backfill's version, with the name under which the sink writes its index. Named ones are cleared.
type Candidates = DiskSetDiff<(String, Address, u64)>;

struct Index {
    /// The scan accounts for all that sinks have written to it.
    is_covered: bool,
    state: IndexState,
    has_unproven: bool,
}

/// The note that names these turned-away documents.
pub fn note(sink: &Sink, events: &[&Event]) -> Bytes {
    let (layout, mut note) = (&sink.layout, Vec::with_capacity(events.len() * 16));
    for event in events.iter().filter(|event| matches!(layout.intent(event), Ok(Intent::Remove))) {
        let index = layout.index_of(&event.namespace).unwrap_or_default();
        let mark = match layout.address(event) {
            Ok(address) if !layout.is_movable() => Some(fingerprint(sink, &index, &address)),
            _ => layout.id(event).ok().map(|id| Fingerprint(id_hash(sink, &index, &id), 0)),
        };
        note.extend(mark.into_iter().flat_map(Fingerprint::to_bytes));
    }
    note.into()
}

pub async fn list<'s>(sink: &'s Sink, marker: &Event, backfill: &Backfill) -> Result<SweepDraft<'s>, Failure> {
    let (scope, (spared_keys, spared_ids)) = (Scope::of(sink, marker).await?, Default::default());
    let mut search = Search { sink, scope, started: backfill.started, spared_keys, spared_ids, blind: false };
    search.spare_dead_letters(if backfill.read_from == 0 { backfill.started } else { backfill.read_from }).await?;
    let (mut candidates, mut indexes) = (Candidates::new().map_err(file_failure)?, HashMap::new());
    let mut draft = sink.sweeps().draft(sink.scan_key()).await?;
    for name in search.scope.indexes.keys() {
        indexes.insert(name.clone(), search.read_index(name, &mut candidates, &mut draft).await?);
    }
    let mut after = 0;
    while let Some((at, note)) = sink.sweeps().next_note(after).await? {
        let mut marks = note.as_chunks().0.iter().map(|bytes| Fingerprint::from_bytes(*bytes));
        marks.try_for_each(|mark| candidates.clear(mark)).map_err(file_failure)?;
        after = at;
    }
    search.stale_records(Some(&mut candidates), &mut draft).await?;
    let candidates = tokio::task::spawn_blocking(|| candidates.all()).await;
    let mut foreign = 0;
    for candidate in candidates.unwrap_or_else(|error| Err(io::Error::other(error))).map_err(file_failure)? {
        let (is_named, (name, address, version)) = candidate.map_err(file_failure)?;
        let Some(index) = indexes.get_mut(&name) else { continue };
        if is_named || (index.is_covered && version >= OLDEST_CLUSTER_TIME && !search.spared_ids.contains(&address.id))
        {
            let (id, authorship) = (address.id.clone(), index.authorship(sink, is_named, version));
            index.has_unproven |= authorship == Authorship::Unproven;
            draft.remove(&name, &id, authorship, Removal::Copy(address, version).encode()).await?;
        } else if index.is_covered && version < OLDEST_CLUSTER_TIME {
            foreign += 1;
        }
    }
    if foreign > 0 {
        tracing::warn!(sink = %sink.label, foreign, "left documents that Opgate did not write; `opgate verify --repair` removes them");
    }
    // A record goes after its copies, so that it always lists at least those that exist.
    search.stale_records(None, &mut draft).await?;
    for (name, index) in indexes.into_iter().filter(|(_, index)| index.is_covered) {
        if index.has_unproven {
            sink.edit_state(&name, |state| state.is_exclusive = false).await?;
        }
        draft.then(Authorship::Unproven, Removal::Swept(name).encode()).await?;
    }
    Ok(draft)
}

impl Index {
    fn authorship(&self, sink: &Sink, is_named: bool, version: u64) -> Authorship {
        let IndexState { since, is_exclusive, is_recorded, .. } = self.state;
        let is_own = match (is_named, sink.locations.is_some()) {
            (true, true) => true,
            // The id alone does not tell the copy from another route's that has other routing.
            (true, false) => (is_exclusive || version >= since) && (self.is_covered || !sink.layout.is_movable()),
            (false, is_stateful) => is_exclusive && version >= since && !(is_stateful && is_recorded),
        };
        if is_own { Authorship::Own } else { Authorship::Unproven }
    }
}

impl Search<'_> {
    async fn spare_dead_letters(&mut self, version: u64) -> Result<(), Failure> {
        let sink = self.sink;
        let mut pages = pin!(sink.dead_events(version).try_chunks(16));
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

    async fn read_index(
        &self,
        name: &str,
        candidates: &mut Candidates,
        draft: &mut SweepDraft<'_>,
    ) -> Result<Index, Failure> {
        let sink = self.sink;
        // Open the snapshot first. Anyone who wrote to it had already claimed the index, so the check sees them.
        let mut scroll = sink.cluster.scroll(name, None).await?;
        let obstacle = match self.scope.obstacle(sink, name).await? {
            None if sink.layout.scripted => Some("a step may skip documents or choose their versions".into()),
            None if self.blind => Some("a dead letter's id cannot be worked out".into()),
            obstacle => obstacle,
        };
        if let Some(reason) = obstacle.as_ref().filter(|_| sink.locations.is_none()) {
            tracing::warn!(sink = %sink.label, index = name, "not sweeping the index, because {reason}; only documents that the route turned away are removed, and `deletes: stateful` can tell which others are the route's");
        }
        let mut total = 0;
        while let Some(hits) = scroll.next().await? {
            total += hits.len() as u64;
            for hit in hits.iter().filter(|hit| hit.version < self.started) {
                let mark = fingerprint(sink, name, &hit.address());
                candidates.add(mark, &(name.to_owned(), hit.address(), hit.version)).map_err(file_failure)?;
            }
        }
        draft.measure(name, total);
        Ok(Index { is_covered: obstacle.is_none(), state: sink.current_state(name).await?, has_unproven: false })
    }

    /// For each record that the backfill did not renew: names its copies among `candidates`, or else has it removed.
    async fn stale_records(
        &self,
        mut candidates: Option<&mut Candidates>,
        draft: &mut SweepDraft<'_>,
    ) -> Result<(), Failure> {
        let sink = self.sink;
        let Some(table) = &sink.locations else { return Ok(()) };
        let mut records = pin!(table.older_than(self.started).await?);
        while let Some((key, record)) = records.try_next().await? {
            let Some((db, collection, id)) = key.parts().filter(|_| !self.spared_keys.contains(&key)) else { continue };
            if !sink.route.matcher.covers(db, collection) || self.scope.keeps(sink, &sink.namespace(db, collection)) {
                continue;
            }
            if let Some(candidates) = &mut candidates {
                for address in addresses_in(&record.value) {
                    candidates.clear(fingerprint(sink, &address.index, &address)).map_err(file_failure)?;
                }
            } else {
                let (db, collection, id) = (db.to_owned(), collection.to_owned(), id.as_bytes().to_vec());
                draft
                    .then(Authorship::Own, Removal::Record { db, collection, id, version: record.version }.encode())
                    .await?;
            }
        }
        Ok(())
    }
}

fn fingerprint(sink: &Sink, index: &str, address: &Address) -> Fingerprint {
    let routing = address.routing.as_deref().unwrap_or_default();
    Fingerprint(id_hash(sink, index, &address.id), xxh3_64_with_seed(routing.as_bytes(), xxh3_64(index.as_bytes())) | 1)
}

/// Leaves the index out where a document that is turned away does not tell it.
fn id_hash(sink: &Sink, index: &str, id: &str) -> u64 {
    let index = if sink.layout.has_fixed_indexes() { index } else { "" };
    xxh3_64_with_seed(id.as_bytes(), xxh3_64(index.as_bytes()))
}
