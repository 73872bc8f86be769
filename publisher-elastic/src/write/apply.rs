//! Sends a batch of changes as one bulk of versioned writes.

use std::collections::HashMap;

use opgate_bus::Failure;
use opgate_config::WriteMode;
use opgate_event::Purpose;
use opgate_proto::bus::IndexJobs;

use super::{
    append::append,
    change::Change,
    collisions::{self, Rereads},
    copies::Copies,
    merge::{Merges, merge},
    patches::Histories,
};
use crate::{
    cluster::{Bulk, Item, Version},
    layout::{Intent, as_it_was},
    repair::rebuild,
    sink::Sink,
};

pub async fn apply(sink: &Sink, jobs: &IndexJobs, changes: &mut [Change<'_>]) -> Result<(), Failure> {
    let rebuilding = rebuild::filling(jobs);
    let suffixes: Vec<&str> = std::iter::once("").chain(rebuilding.map(|rebuild| rebuild.suffix.as_str())).collect();
    prepare_indexes(sink, jobs, changes).await?;
    append(sink, changes).await?;
    let vacated = collisions::resume(sink, changes, &suffixes).await?;
    let mut copies = Copies::find(sink, changes).await?;
    let mut histories = Histories::read(sink, changes, &copies).await?;
    let (mut obsolete, mut may_arrive) = (Vec::with_capacity(changes.len()), Vec::with_capacity(changes.len()));
    for (change, vacated) in changes.iter_mut().zip(vacated) {
        may_arrive.push(collisions::may_arrive(sink, &copies, change.event));
        let mut old = copies.supersede(sink, change);
        old.extend(vacated.filter(|address| !old.contains(address)));
        obsolete.push(old);
        histories.extend(sink, change);
    }
    copies.remember(sink).await?;
    let mut rereads = Rereads::default();
    let spared = rereads.spare(sink, &copies, changes, &mut obsolete).await?;

    let is_merged = sink.options().write == WriteMode::Update;
    // For each action, its change and whether it goes to the index that is being rebuilt.
    let (mut bulk, mut actions, mut merges) = (Bulk::default(), Vec::with_capacity(changes.len()), Merges::new());
    for (position, (change, old)) in changes.iter().zip(&obsolete).enumerate() {
        let version = change.chosen_version().unwrap_or(Version::AtLeast(change.version));
        let has_moved = !old.is_empty() || !spared[position].is_empty();
        for suffix in suffixes.iter().filter(|suffix| !(suffix.is_empty() && change.is_only_for_rebuild)) {
            // Deletes come first: the old copy may share its shard, and so its identity, with the new one.
            old.iter().for_each(|address| bulk.delete(address, suffix, change.version));
            let needed = !suffix.is_empty() || has_moved || change.event.purpose() != Purpose::Reindex;
            let mut put = change.put().filter(|_| needed);
            if is_merged && suffix.is_empty() {
                old.iter().for_each(|address| drop(merges.remove(address)));
                let merged = spared[position].iter().chain(put.take().map(|put| &put.address));
                merged.for_each(|address| merges.entry(address.clone()).or_default().push(position));
            }
            put.iter().for_each(|put| bulk.put(put, suffix, version));
            actions.extend(std::iter::repeat_n((position, !suffix.is_empty()), old.len() + put.iter().len()));
        }
    }
    let (items, mut unfit, mut arrivals) = (bulk.send_noting_copies(&sink.cluster).await, Vec::new(), Vec::new());
    for ((position, rebuilt), (item, met_a_copy)) in actions.into_iter().zip(items) {
        let has_moved = !obsolete[position].is_empty() || !spared[position].is_empty();
        if met_a_copy && !rebuilt && (has_moved || may_arrive[position]) {
            arrivals.push(position);
        }
        match item {
            Item::Failed(Failure::DeadLetter(fault)) if rebuilt => unfit.push((position, fault)),
            item => changes[position].note(item),
        }
    }
    if is_merged {
        merge(sink, changes, merges).await?;
    }
    if let Some((rebuild, (_, fault))) = rebuilding.zip(unfit.first()) {
        let addresses: Vec<_> = unfit.iter().filter_map(|(at, _)| Some(&changes[*at].put()?.address)).collect();
        if rebuild::survives(sink, rebuild, &addresses, fault).await? {
            unfit.into_iter().for_each(|(at, fault)| changes[at].note(Item::Failed(Failure::DeadLetter(fault))));
        }
    }
    changes.iter_mut().zip(&spared).filter(|(_, at)| !at.is_empty()).for_each(|(change, _)| change.note(Item::Applied));
    rereads.restore(sink, &copies, changes, &obsolete).await?;
    let arrivals: Vec<_> = arrivals.into_iter().map(|position| &changes[position]).collect();
    rereads.report(sink, &copies, &arrivals).await?;
    rereads.send(sink).await?;
    copies.forget(sink, changes).await
}

async fn prepare_indexes(sink: &Sink, jobs: &IndexJobs, changes: &mut [Change<'_>]) -> Result<(), Failure> {
    let mut results = HashMap::new();
    for change in changes {
        let event = change.event;
        let index = match &change.intent {
            Intent::Put(put) => Some(put.address.index.clone()),
            // A versioned delete creates a missing index, so prepare the index first to give it its mappings.
            Intent::Remove if !sink.layout.scripted => sink.layout.index_of(&event.namespace),
            Intent::Remove | Intent::Keep | Intent::Unknown => None,
        };
        let Some(key) = index.map(|index| (index, &event.namespace)) else { continue };
        let collision = match results.get(&key) {
            Some(known) => known,
            None => match sink.prepare(jobs, &key.0, &as_it_was(event)).await {
                Ok(()) => &*results.entry(key).or_insert(None),
                Err(Failure::DeadLetter(fault)) => &*results.entry(key).or_insert(Some(fault)),
                Err(failure) => return Err(failure),
            },
        };
        match (collision, &change.intent) {
            (None, _) => {}
            (Some(fault), Intent::Put(_)) => change.fail(Failure::DeadLetter(fault.clone())),
            // What the index has under that id belongs to the other collection.
            (Some(_), _) => change.intent = Intent::Keep,
        }
    }
    Ok(())
}
