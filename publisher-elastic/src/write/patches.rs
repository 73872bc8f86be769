//! Carries each document's history from its indexed copy to the one that replaces it.

use std::collections::{HashMap, HashSet};

use opgate_bus::Failure;
use opgate_event::Op;
use opgate_mongo::state::Key;

use super::{
    change::Change,
    copies::Copies,
    history::{History, Moment},
};
use crate::{layout::Intent, sink::Sink};

/// Empty unless the sink has `patches`.
#[derive(Default)]
pub struct Histories {
    by_key: HashMap<Key, History>,
    /// The ids of the batch's events so far.
    seen: HashSet<u128>,
}

impl Histories {
    /// A get sees every earlier write, and no other batch holds these documents, so no entry is missed.
    pub async fn read(sink: &Sink, changes: &[Change<'_>], copies: &Copies) -> Result<Self, Failure> {
        let Some(options) = &sink.options().patches else { return Ok(Self::default()) };
        let (mut keys, mut addresses, mut histories) = (Vec::new(), Vec::new(), HashMap::new());
        for change in changes {
            let Some((put, key)) = change.put().zip(Key::of(change.event)) else { continue };
            if histories.insert(key.clone(), History::default()).is_none() {
                let others = copies.known(change.event).iter().filter(|address| **address != put.address);
                addresses.extend(others.chain([&put.address]));
                keys.resize(addresses.len(), key);
            }
        }
        let hits = sink.cluster.get(&addresses, "", true).await?;
        let mut found: Vec<_> = keys.into_iter().zip(hits).filter_map(|(key, hit)| Some((key, hit?))).collect();
        // Sort so that a document's newest copy is inserted last, and wins.
        found.sort_by_key(|(_, hit)| hit.version);
        for (key, hit) in found {
            histories.insert(key, History::stored(hit.source.as_ref().map_or("", |s| s.get()), hit.version, options));
        }
        Ok(Self { by_key: histories, seen: HashSet::new() })
    }

    /// Call it for each change in order.
    pub fn extend(&mut self, sink: &Sink, change: &mut Change<'_>) {
        let Some(options) = &sink.options().patches else { return };
        let Some(history) = Key::of(change.event).and_then(|key| self.by_key.get_mut(&key)) else { return };
        // A version that a step chose is not a cluster time, so it cannot be used to detect a repeat.
        let version = if change.chosen_version().is_some() { u64::MAX } else { change.version };
        let again = !self.seen.insert(change.event.id.0);
        let moment = Moment { version, seconds: change.event.time / 1000, read: change.event.op == Op::Read, again };
        match &mut change.intent {
            Intent::Put(put) => history.extend(&mut put.body, moment, options),
            Intent::Remove => history.end(version),
            Intent::Keep | Intent::Unknown => {}
        }
    }
}
