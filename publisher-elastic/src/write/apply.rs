//! Sends a batch of changes as one bulk of versioned writes.

use std::collections::HashMap;

use opgate_bus::Failure;
use opgate_event::Purpose;
use opgate_proto::bus::IndexJobs;

use super::{append::append, change::Change, copies::Copies, patches::Histories};
use crate::{
    cluster::{Bulk, Item, Version},
    layout::{Intent, as_it_was},
    repair::rebuild,
    sink::Sink,
};

pub async fn apply(sink: &Sink, jobs: &IndexJobs, changes: &mut [Change<'_>]) -> Result<(), Failure> {
    prepare_indexes(sink, jobs, changes).await?;
    append(sink, changes).await?;
    let mut copies = Copies::find(sink, changes).await?;
    let mut histories = Histories::read(sink, changes, &copies).await?;
    let rebuilding = rebuild::filling(jobs);
    // For each action, its change and whether it goes to the index that is being rebuilt.
    let (mut bulk, mut actions) = (Bulk::default(), Vec::with_capacity(changes.len()));
    for (position, change) in changes.iter_mut().enumerate() {
        let old = copies.supersede(sink, change);
        histories.extend(sink, change);
        let change = &*change;
        let version = change.chosen_version().unwrap_or(Version::AtLeast(change.version));
        for suffix in [(!change.is_only_for_rebuild).then_some(""), rebuilding.map(|rebuild| rebuild.suffix.as_str())]
            .into_iter()
            .flatten()
        {
            // Deletes come first: the old copy may share its shard, and so its identity, with the new one.
            old.iter().for_each(|address| bulk.delete(address, suffix, change.version));
            let needed = !suffix.is_empty() || !old.is_empty() || change.event.purpose() != Purpose::Reindex;
            let put = change.put().filter(|_| needed).map(|put| bulk.put(put, suffix, version));
            actions.extend(std::iter::repeat_n((position, !suffix.is_empty()), old.len() + put.iter().len()));
        }
    }
    copies.remember(sink).await?;
    let (items, mut unfit) = (bulk.send(&sink.cluster).await, Vec::new());
    for ((position, rebuilt), item) in actions.into_iter().zip(items) {
        match item {
            Item::Failed(Failure::DeadLetter(fault)) if rebuilt => unfit.push((position, fault)),
            item => changes[position].note(item),
        }
    }
    if let Some((rebuild, (_, fault))) = rebuilding.zip(unfit.first()) {
        let addresses: Vec<_> = unfit.iter().filter_map(|(at, _)| Some(&changes[*at].put()?.address)).collect();
        if rebuild::survives(sink, rebuild, &addresses, fault).await? {
            unfit.into_iter().for_each(|(at, fault)| changes[at].note(Item::Failed(Failure::DeadLetter(fault))));
        }
    }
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
