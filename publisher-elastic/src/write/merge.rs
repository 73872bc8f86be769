//! `write: update`: merges documents into their copies, so that the fields of other writers survive.
//!
//! A copy is read, merged and written back only if nobody changed it meanwhile. The state database lists the fields that
//! the sink wrote for each document, which are the only ones that it removes. A field is recorded before it is written and
//! forgotten only after it is removed, so a crash leaves none behind. The copy's version is the server's own, so the
//! record holds the document's, and keeps an older state out.

use std::collections::{BTreeSet, HashMap, HashSet};

use opgate_bus::{Failure, Fault};
use opgate_event::Event;
use opgate_mongo::state::{Key, Table, Write};
use serde::{Deserialize, Serialize};

use super::change::{Change, Progress};
use crate::{
    cluster::{Bulk, Hit, Item, Version},
    layout::{Address, Intent, Put},
    locations::state_table,
    sink::Sink,
    tree::{Path, Tree},
};

const ATTEMPTS: usize = 5;

/// For each copy, the positions of the changes to merge into it, in order. One that leaves the copy takes its fields out.
pub type Merges = HashMap<Address, Vec<usize>>;

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    paths: BTreeSet<Path>,
}

/// The fields that the sink writes for one document.
#[derive(Default)]
struct Fields {
    /// Those that the copy may have before or during the batch.
    all: BTreeSet<Path>,
    current: BTreeSet<Path>,
    recorded: usize,
    recorded_version: u64,
    version: u64,
}

pub async fn merge(sink: &Sink, changes: &mut [Change<'_>], mut merges: Merges) -> Result<(), Failure> {
    let table = state_table(&sink.plan, &sink.route, &format!("fields.{}.{}", sink.route.id, sink.id)).await?;
    let bodies: Vec<_> = changes.iter().map(|change| Tree::parse(&change.put()?.body)).collect();
    let mut fields = recorded(&table, changes).await?;
    let late = extend(sink, &mut fields, changes, &bodies);
    merges.values_mut().for_each(|positions| positions.retain(|position| !late.contains(position)));
    merges.retain(|_, positions| !positions.is_empty());
    let grown = fields.iter().filter(|(_, it)| it.all.len() > it.recorded || it.version > it.recorded_version);
    let grown: Vec<_> = grown.map(|(key, fields)| record(key, fields.version, &fields.all)).collect();
    table.write(&grown).await?;
    for _ in 0..ATTEMPTS {
        let addresses: Vec<_> = merges.keys().collect();
        let (hits, mut writes) = (sink.cluster.get(&addresses, "", true).await?, Vec::new());
        for (address, hit) in addresses.into_iter().zip(hits) {
            let (mut copy, mut last) = (stored(hit.as_ref())?, None);
            for &position in &merges[address] {
                let own = Key::of(changes[position].event).and_then(|key| fields.get(&key));
                own.iter().flat_map(|own| &own.all).for_each(|path| copy.remove_leaf(path));
                if let Some(put) = changes[position].put().filter(|put| put.address == *address) {
                    bodies[position].iter().for_each(|body| copy.overlay(body));
                    last = Some(put);
                }
            }
            let version = hit.as_ref().map_or(Version::Absent, |hit| Version::Unchanged(hit.seq_no, hit.primary_term));
            if hit.is_some() || last.is_some() {
                let pipeline = last.and_then(|put| put.pipeline.clone());
                writes.push((Put { address: address.clone(), body: copy.to_string().into(), pipeline }, version));
            }
        }
        let mut bulk = Bulk::default();
        writes.iter().for_each(|(put, version)| bulk.put(put, "", *version));
        let (items, mut contested) = (bulk.send(&sink.cluster).await, Merges::new());
        for ((put, _), item) in writes.into_iter().zip(items) {
            let positions = merges.remove(&put.address).unwrap_or_default();
            match item {
                Item::Outdated(_) => drop(contested.insert(put.address, positions)),
                item => positions.into_iter().for_each(|position| changes[position].note(item.clone())),
            }
        }
        merges = contested;
    }
    for position in merges.into_values().flatten() {
        let fault = Fault::new("another writer keeps changing a document while it is merged");
        changes[position].note(Item::Failed(Failure::Outage(fault.fix("this passes when that writer pauses"))));
    }
    let in_doubt =
        changes.iter().filter(|change| matches!(change.progress, Progress::Failed(_) | Progress::Outdated(_)));
    in_doubt.filter_map(|change| Key::of(change.event)).for_each(|key| drop(fields.remove(&key)));
    let shrunk = fields.iter().filter(|(_, fields)| fields.current.len() < fields.all.len());
    let shrunk: Vec<_> = shrunk.map(|(key, fields)| record(key, fields.version, &fields.current)).collect();
    Ok(table.write(&shrunk).await?)
}

async fn recorded(table: &Table, changes: &[Change<'_>]) -> Result<HashMap<Key, Fields>, Failure> {
    let keys: Vec<_> = changes.iter().filter_map(|change| Key::of(change.event)).collect();
    let mut documents = HashMap::new();
    for (key, record) in table.get(&keys).await? {
        let all = bson::deserialize_from_slice::<Stored>(record.value.as_bytes()).unwrap_or_default().paths;
        let (recorded, version) = (all.len(), record.version);
        documents.insert(key, Fields { current: all.clone(), all, recorded, recorded_version: version, version });
    }
    Ok(documents)
}

/// Adds the fields of the changes. Returns the positions of those that are older than their record, now marked as outdated.
fn extend(
    sink: &Sink,
    documents: &mut HashMap<Key, Fields>,
    changes: &mut [Change<'_>],
    bodies: &[Option<Tree>],
) -> HashSet<usize> {
    let (mut late, has_one_copy) = (HashSet::new(), !sink.layout.places_by_change());
    for (position, (change, body)) in changes.iter_mut().zip(bodies).enumerate() {
        let acts = matches!(change.intent, Intent::Put(_) | Intent::Remove);
        let Some(key) = Key::of(change.event).filter(|_| acts) else { continue };
        let fields = documents.entry(key).or_default();
        let is_guarded = has_one_copy && body.is_some() && change.chosen_version().is_none();
        if is_guarded && change.version < fields.recorded_version {
            change.note(Item::Outdated(fields.recorded_version));
            late.insert(position);
            continue;
        }
        if fields.recorded == 0 {
            fields.all.extend(removed_by(change.event));
        }
        fields.version = fields.version.max(change.version);
        fields.current = body.as_ref().map(Tree::leaves).unwrap_or_default();
        fields.all.extend(fields.current.iter().cloned());
    }
    late
}

/// A copy from before the sink's first write has no record, but an update names the fields that it removes.
fn removed_by(event: &Event) -> Vec<Path> {
    let removed = event.changes.as_ref().and_then(|changes| changes.value().get("removed"));
    let paths = removed.into_iter().flat_map(|list| list.items()).filter_map(|path| path.as_str());
    paths.map(|path| path.split('.').map(str::to_owned).collect()).collect()
}

fn stored(hit: Option<&Hit>) -> Result<Tree, Failure> {
    let Some(hit) = hit else { return Ok(Tree::empty()) };
    hit.source.as_ref().and_then(|source| Tree::parse(source.get().as_bytes())).ok_or_else(|| {
        let fault = Fault::new("`write: update` needs each document's `_source`, which the index does not keep");
        Failure::Denied(fault.fix("use `write: replace`, or an index that keeps `_source`"))
    })
}

fn record(key: &Key, version: u64, paths: &BTreeSet<Path>) -> Write {
    if paths.is_empty() {
        return Write::Remove { key: key.clone(), version };
    }
    let value = bson::serialize_to_raw_document_buf(&Stored { paths: paths.clone() }).expect("paths are text");
    Write::Put { key: key.clone(), version, value }
}
