//! Records what the documents of a route join, where no backfill does. A refresh can find only recorded documents.
//!
//! The scan is a verify that ends in the route's steps, so nothing is sent. It is over only once all its documents have
//! passed them. Until then, a change in a joined collection takes its old value from a snapshot.

use std::collections::{HashMap, HashSet};

use opgate_config::Route;
use opgate_event::{Doc, Event, Op, Purpose, Recipients};
use opgate_mongo::{EarlierStates, Result};
use opgate_proto::bus::Missed;

use crate::{
    checkpoint::Checkpoint,
    context::{Context, sinks},
};

/// By [`Event::document_hash`], documents of joined collections as they were before a batch of changes.
pub(crate) type Earlier = HashMap<u64, Doc>;

/// Starts a scan for each route whose records may be incomplete. Call it after all other scans are queued.
pub(crate) fn queue(context: &Context, checkpoint: &mut Checkpoint) {
    let wanted = Vec::from_iter(context.routes().filter_map(|route| Some((route, context.plan.links_key(route)?))));
    let is_wanted = |key: &u64| wanted.iter().any(|(_, wanted)| wanted == key);
    checkpoint.linked.retain(is_wanted);
    let keys = checkpoint.jobs.scans().map(|(_, to, _)| to.links_key);
    for outdated in Vec::from_iter(keys.filter(|key| *key != 0 && !is_wanted(key))) {
        checkpoint.jobs.cancel(&job(outdated));
    }
    for &(route, key) in &wanted {
        if !checkpoint.linked.contains(&key) {
            start(route, key, checkpoint);
        }
    }
}

/// A rename brings documents into a collection with no event for any of them.
pub(crate) fn after_collection_event(context: &Context, checkpoint: &mut Checkpoint, event: &Event) {
    let Some(to) = event.renamed_to() else { return };
    for route in context.routes_covering(&to.db, &to.collection) {
        find_again(context, checkpoint, route);
    }
}

/// Records the route's links again. Call it after the route's mirrors are rescanned.
pub(crate) fn find_again(context: &Context, checkpoint: &mut Checkpoint, route: &Route) {
    if let Some(key) = context.plan.links_key(route) {
        checkpoint.linked.retain(|linked| *linked != key);
        checkpoint.jobs.cancel(&job(key));
        start(route, key, checkpoint);
    }
}

/// Does nothing if the scan is running.
fn start(route: &Route, key: u64, checkpoint: &mut Checkpoint) {
    let all = sinks(route, |_| true);
    let sends_all = |to: &Recipients| {
        to.purpose() == Purpose::Deliver
            && (to.members_at == 0 || to.delivers_members)
            && all.iter().all(|sink| to.sinks.contains(sink))
    };
    let is_backfilled = (route.backfill && route.sinks.iter().all(|sink| route.rescans(sink)))
        || checkpoint.jobs.scans().any(|(_, to, scan)| !scan.started && sends_all(to));
    if is_backfilled {
        checkpoint.jobs.cancel(&job(key));
        return checkpoint.linked.push(key);
    }
    let purpose = Purpose::Verify.into();
    checkpoint.jobs.add_scan(Recipients {
        sinks: all,
        job: job(key),
        purpose,
        links_key: key,
        ..Recipients::default()
    });
}

fn job(key: u64) -> String {
    format!("links-{key:016x}")
}

/// Call it with each chunk of a job.
pub(crate) fn note_finished(checkpoint: &mut Checkpoint, chunk: &[Event]) {
    if let [Event { op: Op::ScanFinished, recipients: Some(to), .. }] = chunk
        && to.links_key != 0
    {
        checkpoint.linked.push(to.links_key);
    }
}

/// The documents that these changes delete or move, for the routes whose scan is running.
pub(crate) async fn earlier(context: &Context, checkpoint: &mut Checkpoint, changes: &[Event]) -> Result<Earlier> {
    let mut earlier = Earlier::new();
    for watched in &context.joins {
        let route = watched.route(context);
        let is_own = |to: &Recipients| to.links_key != 0 && context.routes_of(to).any(|it| it.id == route.id);
        if !checkpoint.jobs.scans().any(|(_, to, _)| is_own(to)) {
            continue;
        }
        let unlinked = changes.iter().filter(|event| watched.may_unlink(event));
        let documents = HashSet::<u64>::from_iter(unlinked.map(Event::document_hash));
        for mut states in EarlierStates::of(changes, |event| documents.contains(&event.document_hash())) {
            let collection = context.mongo.collection(&states.namespace.db, &states.namespace.collection);
            while let Some(found) = states.next(&collection).await? {
                for (change, document) in found {
                    match document {
                        Some(document) => _ = earlier.insert(change.document_hash(), document),
                        None => checkpoint.gaps.extend(&context.source.name, unknown_state(route, change)),
                    }
                }
            }
        }
    }
    Ok(earlier)
}

fn unknown_state(route: &Route, change: &Event) -> Missed {
    Missed {
        from: change.time,
        to: change.time,
        routes: vec![route.name.clone()],
        cause: format!(
            "while `{}` was recording what its documents join, MongoDB no longer had the earlier state of some deleted \
             or moved documents of {}, so those that had joined them may not have been refreshed",
            route.name, change.namespace
        ),
        fix: "`opgate backfill ROUTE` sends the current documents; `before: true` on the source prevents this"
            .to_owned(),
        ..Missed::default()
    }
}
