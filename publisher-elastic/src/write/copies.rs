//! Finds the copies that a change makes obsolete, by each delete strategy.
//!
//! With `stateful`, an address is recorded before the write and removed only after the delete, so the record always
//! lists at least the copies that exist.

use std::collections::{BTreeSet, HashMap, HashSet};

use opgate_bus::{Failure, Fault};
use opgate_config::Deletes;
use opgate_event::{Event, Op};
use opgate_mongo::state::Key;
use opgate_proto::bus::IndexClaim;

use super::change::{Change, Progress};
use crate::{
    layout::{Address, Intent, as_it_was},
    locations::{addresses_in, record},
    sink::Sink,
};

/// The copies of a batch's documents. Empty when every address follows from the key.
#[derive(Default)]
pub struct Copies(HashMap<Key, Document>);

#[derive(Default)]
struct Document {
    /// The document's addresses once the changes so far have been applied.
    current: Vec<Address>,
    /// Every address that it had or will have.
    all: Vec<Address>,
    /// Its record must be written, because it has a new address or a scan has just read it.
    unsaved: bool,
    version: u64,
    /// A search found several copies, and `delete_protection` forbids a guess.
    ambiguous: bool,
}

fn tracks(sink: &Sink) -> bool {
    sink.locations.is_some() || (sink.options().deletes == Deletes::Stateless && must_search(sink))
}

fn must_search(sink: &Sink) -> bool {
    sink.layout.is_movable() || sink.options().delete_index_pattern.is_some()
}

impl Copies {
    pub async fn find(sink: &Sink, changes: &[Change<'_>]) -> Result<Self, Failure> {
        let mut copies = Self::default();
        if let Some(table) = &sink.locations {
            let keys: Vec<_> = changes.iter().filter_map(|change| Key::of(change.event)).collect();
            for (key, record) in table.get(&keys).await? {
                let mut addresses = addresses_in(&record.value);
                // An index that the config no longer names is left as it is.
                if let Some((db, collection, _)) = key.parts() {
                    let namespace = sink.namespace(db, collection);
                    addresses.retain(|address| sink.layout.may_use(&namespace, &address.index));
                }
                let document = Document { current: addresses.clone(), all: addresses, ..Document::default() };
                copies.0.insert(key, Document { version: record.version, ..document });
            }
        }
        if tracks(sink) && must_search(sink) {
            copies.search(sink, changes).await?;
        }
        Ok(copies)
    }

    /// Searches by id for the documents that are to be removed and have no record.
    async fn search(&mut self, sink: &Sink, changes: &[Change<'_>]) -> Result<(), Failure> {
        let (layout, stateless) = (&sink.layout, sink.locations.is_none());
        // Grouped by index pattern, and by whether only the indexes that the sink has claimed count.
        let mut searches = HashMap::<(String, bool), Vec<(String, Key)>>::new();
        for Change { event, .. } in changes.iter().filter(|change| matches!(change.intent, Intent::Remove)) {
            let Some((id, key)) = layout.id(&as_it_was(event)).ok().zip(Key::of(event)) else { continue };
            let own = layout.index_of(&event.namespace).filter(|_| !layout.scripted);
            // A document that is only turned away may have the id of one in an index that is not the sink's.
            let wider =
                sink.options().delete_index_pattern.clone().filter(|_| event.op == Op::Delete && !event.excluded);
            let pattern = match wider.or(own) {
                Some(pattern) => (pattern, false),
                None => (layout.pattern(), true),
            };
            // With `stateful`, only a copy written before records were kept can lack a record.
            if stateless || (event.op == Op::Delete && !pattern.1 && !self.0.contains_key(&key)) {
                searches.entry(pattern).or_default().push((id, key));
            }
        }
        for ((mut pattern, claimed_only), sought) in searches {
            if claimed_only {
                let names: BTreeSet<_> = sink.claimed().await?.into_iter().map(|(index, _)| index).collect();
                // Too many names for a URL are found by the wildcard, whose other hits are left out below.
                match Vec::from_iter(names).join(",") {
                    names if names.is_empty() => continue,
                    names if names.len() < 1000 => pattern = names,
                    _ => {}
                }
            }
            let ids: Vec<_> = sought.iter().map(|(id, _)| id.as_str()).collect();
            let mut found = HashMap::<String, HashSet<Address>>::new();
            let mut scroll = sink.cluster.scroll(&pattern, Some(&ids)).await?;
            while let Some(hits) = scroll.next().await? {
                hits.iter().for_each(|hit| _ = found.entry(hit.id.clone()).or_default().insert(hit.address()));
            }
            let mut claims = HashMap::new();
            for index in found.values().flatten().map(|address| &address.index).filter(|_| claimed_only) {
                if !claims.contains_key(index) {
                    claims.insert(index.clone(), sink.claims(index).await?);
                }
            }
            for (id, key) in sought {
                let Some((db, collection, _)) = key.parts() else { continue };
                let is_ours = |address: &&Address| {
                    let ours =
                        |claim: &IndexClaim| sink.made(claim) && claim.db == db && claim.collection == collection;
                    claims.get(&address.index).is_none_or(|claims| claims.iter().any(ours))
                };
                let addresses: Vec<_> = found.get(&id).into_iter().flatten().filter(is_ours).cloned().collect();
                let ambiguous = addresses.len() > 1 && sink.options().delete_protection;
                let current = if ambiguous { Vec::new() } else { addresses };
                self.0.insert(key, Document { current, ambiguous, ..Document::default() });
            }
        }
        Ok(())
    }

    /// Where a document was known to be before the batch.
    pub fn known(&self, event: &Event) -> &[Address] {
        Key::of(event).and_then(|key| self.0.get(&key)).map_or(&[], |document| &document.current)
    }

    /// Whether the batch moves this document away from the address.
    pub fn has_left(&self, key: &Key, address: &Address) -> bool {
        self.0.get(key).is_some_and(|document| !document.current.contains(address))
    }

    /// The copies to delete for a change. Call it for each change in order.
    pub fn supersede(&mut self, sink: &Sink, change: &mut Change<'_>) -> Vec<Address> {
        let event = change.event;
        let by_key = || sink.layout.address(&as_it_was(event)).ok().filter(|_| !must_search(sink));
        let Some(key) = tracks(sink).then(|| Key::of(event)).flatten() else {
            return matches!(change.intent, Intent::Remove).then(by_key).flatten().into_iter().collect();
        };
        let (document, stateful) = (self.0.entry(key).or_default(), sink.locations.is_some());
        // A sweep, which may be held, removes the records from before its backfill.
        document.unsaved |= (event.op == Op::Read || document.version < change.floor) && !document.all.is_empty();
        document.version = document.version.max(change.version);
        match &change.intent {
            Intent::Put(put) => {
                if !document.all.contains(&put.address) {
                    document.all.push(put.address.clone());
                    document.unsaved = true;
                }
                document.current.retain(|address| *address != put.address);
                let old = if stateful { std::mem::take(&mut document.current) } else { Vec::new() };
                document.current.push(put.address.clone());
                old
            }
            Intent::Remove if document.ambiguous => {
                let fault = Fault::new("the document's id is in several places, so `delete_protection` deleted none");
                change
                    .fail(Failure::DeadLetter(fault.fix("narrow `delete_index_pattern`, or use `deletes: stateful`")));
                Vec::new()
            }
            Intent::Remove => {
                let mut old = std::mem::take(&mut document.current);
                old.extend(by_key().filter(|address| !old.contains(address)));
                if let (false, Op::Delete, Err(fault)) = (stateful, event.op, sink.layout.id(&as_it_was(event))) {
                    change.fail(Failure::DeadLetter(
                        fault.fix("use `deletes: stateful`, or the source's `before: true`"),
                    ));
                }
                old
            }
            Intent::Keep | Intent::Unknown => Vec::new(),
        }
    }

    /// Records the new addresses. Call it before the writes.
    pub async fn remember(&self, sink: &Sink) -> Result<(), Failure> {
        let Some(table) = &sink.locations else { return Ok(()) };
        let unsaved = self.0.iter().filter(|(_, document)| document.unsaved);
        Ok(table.write(&unsaved.map(|(key, d)| record(key, d.version, &d.all)).collect::<Vec<_>>()).await?)
    }

    /// Removes the addresses of deleted copies from the records. Call it after the writes.
    pub async fn forget(mut self, sink: &Sink, changes: &[Change<'_>]) -> Result<(), Failure> {
        let Some(table) = &sink.locations else { return Ok(()) };
        let in_doubt = changes.iter().filter(|c| matches!(c.progress, Progress::Outdated(_) | Progress::Failed(_)));
        in_doubt.filter_map(|change| Key::of(change.event)).for_each(|key| _ = self.0.remove(&key));
        let shrunk = self.0.iter().filter(|(_, document)| document.current.len() < document.all.len());
        Ok(table.write(&shrunk.map(|(key, d)| record(key, d.version, &d.current)).collect::<Vec<_>>()).await?)
    }
}
