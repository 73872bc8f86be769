//! Appends changes to a data stream, which takes only new ids.
//!
//! A document's first entry has its usual id, and each later one a suffix that a repeat of the event gets too. So the
//! server refuses a repeat, and nothing else.

use opgate_bus::Failure;
use opgate_config::Deletes;
use opgate_event::{Op, bounded_id};
use xxhash_rust::xxh3::xxh3_64;

use super::change::Change;
use crate::{
    cluster::{Bulk, Item, Version, data_stream_refusal},
    layout::{Intent, Put},
    sink::Sink,
};

/// Carries out the changes that go to data streams, and leaves the others as they are.
pub async fn append(sink: &Sink, changes: &mut [Change<'_>]) -> Result<(), Failure> {
    let names = changes.iter().filter_map(|change| Some(change.put()?.address.index.as_str())).collect();
    let mut streams = sink.cluster.backings(names).await?;
    streams.retain(|_, backing| backing.is_data_stream);
    if streams.is_empty() {
        return Ok(());
    }
    if sink.options().deletes != Deletes::Ignore {
        return Err(data_stream_refusal());
    }
    let mut entries = Vec::new();
    for (position, change) in changes.iter_mut().enumerate() {
        match std::mem::replace(&mut change.intent, Intent::Keep) {
            Intent::Put(put) if streams.contains_key(&put.address.index) => {
                let is_later = matches!(change.event.op, Op::Update | Op::Replace) && sink.options().id.is_none();
                let put = if is_later { with_suffix(put, change) } else { put };
                entries.push((position, put));
            }
            other => change.intent = other,
        }
    }
    let taken = create(sink, changes, entries).await;
    let addresses: Vec<_> = taken.iter().map(|(_, put)| &put.address).collect();
    let hits = sink.cluster.get(&addresses, "", true).await?;
    let mut different = Vec::new();
    for ((position, put), hit) in taken.into_iter().zip(hits) {
        let change = &changes[position];
        let is_repeat = put.address.id.ends_with(&change.event.id.to_string())
            || hit.and_then(|hit| hit.source).is_some_and(|source| source.get().as_bytes() == put.body);
        if !is_repeat {
            different.push((position, with_suffix(put, change)));
        }
    }
    create(sink, changes, different).await;
    Ok(())
}

/// Returns the entries whose ids are taken.
async fn create(sink: &Sink, changes: &mut [Change<'_>], entries: Vec<(usize, Put)>) -> Vec<(usize, Put)> {
    let mut bulk = Bulk::default();
    entries.iter().for_each(|(_, put)| bulk.put(put, "", Version::Absent));
    let (items, mut taken) = (bulk.send(&sink.cluster).await, Vec::new());
    for ((position, put), item) in entries.into_iter().zip(items) {
        if let Item::Outdated(_) = item {
            changes[position].note(Item::Applied);
            taken.push((position, put));
        } else {
            changes[position].note(item);
        }
    }
    taken
}

/// Each scan gives its reads new event ids, so a read is identified by its content.
fn with_suffix(mut put: Put, change: &Change<'_>) -> Put {
    let suffix = match change.event.op {
        Op::Read => format!("{:016x}", xxh3_64(&put.body)),
        _ => change.event.id.to_string(),
    };
    put.address.id = bounded_id(format!("{}-{suffix}", put.address.id));
    put
}
