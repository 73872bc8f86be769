//! Makes sure that a version conflict hides no change.
//!
//! A conflict nearly always means that a newer state is there. But monstache adds up to 2 to the cluster time, and
//! takes some versions from its own clock, so a higher version can also hold an older state. The two cases look alike,
//! so the document is read again. That read is newer than whatever won the conflict, so it may overwrite that version,
//! but no later one.

use std::{collections::HashSet, sync::atomic::Ordering::Relaxed};

use opgate_bus::Failure;
use opgate_event::Event;
use opgate_mongo::state::Key;
use opgate_proto::bus::IndexJobs;

use super::{
    apply::apply,
    change::{Change, Progress},
};
use crate::{layout::Intent, sink::Sink};

const NOTE: &str = "over:";

pub async fn settle(sink: &Sink, jobs: &IndexJobs, changes: &mut [Change<'_>]) -> Result<(), Failure> {
    let unsettled = |change: &Change<'_>| match change.progress {
        Progress::Outdated(_) => change.chosen_version().is_none(),
        _ => matches!(change.intent, Intent::Unknown) && !sink.looks_up,
    };
    if !changes.iter().any(unsettled) {
        return Ok(());
    }
    let (mut seen, mut reread, mut ceiling) = (HashSet::new(), Vec::new(), 0);
    let (mut positions, mut again) = (Vec::new(), Vec::new());
    let mut overtaken = Vec::new();
    for (position, change) in changes.iter().enumerate().rev() {
        // Only a document's last change matters.
        let is_moot = matches!(change.progress, Progress::Untouched) && !unsettled(change);
        let Some(key) = Key::of(change.event).filter(|_| !is_moot) else { continue };
        if !seen.insert(key.clone()) || !unsettled(change) {
            continue;
        }
        match change.progress {
            Progress::Outdated(0) => {}
            Progress::Outdated(found) if found <= may_overwrite(change.event) => {
                positions.push(position);
                again.push(Change { version: found, ..Change::new(sink, jobs, change.event) });
            }
            Progress::Outdated(found) if sink.layout.may_share_ids() && is_ours(sink, change, found) => {
                overtaken.extend(change.put().map(|put| (&put.address, (key, found))));
            }
            Progress::Outdated(found) => {
                ceiling = ceiling.max(found);
                reread.push(key);
            }
            _ => reread.push(key),
        }
    }
    // Another document with the same id changed later, and stays. But its delete must not keep this one out.
    let (addresses, overtaken): (Vec<_>, Vec<_>) = overtaken.into_iter().unzip();
    for (hit, (key, found)) in sink.cluster.get(&addresses, "", false).await?.into_iter().zip(overtaken) {
        if hit.is_none() {
            ceiling = ceiling.max(found);
            reread.push(key);
        }
    }
    if !again.is_empty() {
        apply(sink, jobs, &mut again).await?;
    }
    positions.into_iter().zip(again).for_each(|(position, change)| changes[position].progress = change.progress);
    rewrite(sink, &reread, ceiling).await
}

/// Asks for the documents to be read again. The results overwrite versions up to `ceiling`.
pub async fn rewrite(sink: &Sink, keys: &[Key], ceiling: u64) -> Result<(), Failure> {
    sink.reread(keys, &format!("{NOTE}{ceiling}")).await
}

fn is_ours(sink: &Sink, change: &Change<'_>, found: u64) -> bool {
    let by_key = change.event.location.as_ref().is_none_or(|location| location.id.is_none());
    !(by_key && sink.options().id.is_none()) && found <= sink.newest.load(Relaxed)
}

fn may_overwrite(event: &Event) -> u64 {
    event.recipients.as_ref().and_then(|recipients| recipients.note.strip_prefix(NOTE)?.parse().ok()).unwrap_or(0)
}
