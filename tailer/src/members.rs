//! Finds the members of each route with `when`: the documents that matched at the position where the route began.
//!
//! An ordinary scan may see a change that the stream has not sent yet, and that change would then be no transition. So
//! this scan reads snapshots that are never ahead of the stream. While it runs, each batch of changes is also preceded by
//! its documents as they were just before it. The route's match takes the first state that it gets of each document.

use std::sync::Arc;

use bytes::Bytes;
use opgate_bus::{Fault, SourceWriter};
use opgate_config::{Plan, Route};
use opgate_event::{Doc, Event, EventId, Namespace, Op, Purpose, Recipients};
use opgate_mongo::{EarlierStates, Position, read_stages};
use opgate_proto::bus::{MemberScan, Missed};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::{
    checkpoint::Checkpoint,
    context::{Context, sinks},
    mirrors::job_name,
};

/// Starts a scan for each route that is new, or has new conditions or another state database. Call it after the backfills
/// are queued.
pub(crate) fn queue(context: &Context, checkpoint: &mut Checkpoint) {
    let (mut known, place) = (std::mem::take(&mut checkpoint.member_scans), state_place(&context.plan));
    for route in context.routes().filter(|route| route.matcher.has_transitions()) {
        let (selection, all) = (context.plan.members_key(route) ^ place, sinks(route, |_| true));
        let before = known.iter().position(|scan| scan.route == route.id).map(|at| known.remove(at));
        let mut scan = before.unwrap_or_else(|| MemberScan { route: route.id.clone(), ..MemberScan::default() });
        if scan.selection != selection {
            // The scan also does a backfill for all sinks, so that no member enters twice.
            let is_backfill = |to: &Recipients| {
                to.purpose() == Purpose::Deliver && (to.members_at, to.due) == (0, 0) && to.sinks == all
            };
            let backfill = checkpoint.jobs.scans().find(|(_, to, _)| is_backfill(to)).map(|(job, ..)| job.to_owned());
            backfill.iter().for_each(|job| checkpoint.jobs.cancel(job));
            scan.selection = selection;
            start(route, &mut scan, checkpoint, backfill.is_some());
        } else if let Some(running) = scan.running.as_mut().filter(|running| running.sinks != all) {
            // Every sink's queue may finish a deferred match, so each needs all the reads.
            checkpoint.jobs.cancel(&running.job);
            running.sinks = all;
            add_first(running, checkpoint);
        }
        checkpoint.member_scans.push(scan);
    }
    known.iter().filter_map(|scan| scan.running.as_ref()).for_each(|running| checkpoint.jobs.cancel(&running.job));
}

/// A hash of where the config puts the state database. It is stored.
pub(crate) fn state_place(plan: &Plan) -> u64 {
    let state = &plan.state;
    xxh3_64(format!("{}\0{}", state.uri.as_ref().map_or("", |uri| uri.written()), state.database).as_bytes())
}

/// Finds the members of the `chosen` routes again, since documents have changed with no event.
pub(crate) fn find_again(context: &Context, checkpoint: &mut Checkpoint, chosen: impl Fn(&Route) -> bool) {
    let mut scans = std::mem::take(&mut checkpoint.member_scans);
    for scan in &mut scans {
        if let Some(route) = context.routes().find(|route| route.id == scan.route && chosen(route)) {
            start(route, scan, checkpoint, false);
        }
    }
    checkpoint.member_scans = scans;
}

/// A rename brings documents into a collection with no event for any of them.
pub(crate) fn after_collection_event(context: &Context, checkpoint: &mut Checkpoint, event: &Event) {
    if let Some(to) = event.renamed_to() {
        find_again(context, checkpoint, |route| context.covers(route, &to.db, &to.collection));
    }
}

/// Replaces the route's running scan, if it has one, and takes over its backfill.
fn start(route: &Route, scan: &mut MemberScan, checkpoint: &mut Checkpoint, delivers: bool) {
    let replaced = scan.running.take().unwrap_or_default();
    if !replaced.job.is_empty() {
        checkpoint.jobs.cancel(&replaced.job);
    }
    let time = checkpoint.position.time();
    let recipients = Recipients {
        sinks: sinks(route, |_| true),
        job: job_name("members", route, checkpoint),
        members_at: time.saturating_sub(u64::from(checkpoint.position == Position::before(time))).max(1),
        delivers_members: delivers || replaced.delivers_members,
        ..Recipients::default()
    };
    add_first(&recipients, checkpoint);
    scan.running = Some(recipients);
}

/// A backfill sends only known members, so the route's backfills begin again after this scan, with the same event ids.
fn add_first(recipients: &Recipients, checkpoint: &mut Checkpoint) {
    let is_own = |to: &&Recipients| to.sinks.iter().any(|sink| recipients.sinks.contains(sink));
    let backfills = Vec::from_iter(checkpoint.jobs.scans().map(|(_, to, _)| to).filter(is_own).cloned());
    backfills.iter().for_each(|backfill| checkpoint.jobs.cancel(&backfill.job));
    for scan in [recipients.clone()].into_iter().chain(backfills) {
        checkpoint.jobs.add_scan(scan);
    }
}

/// Call it after a job has run.
pub(crate) fn note_finished(checkpoint: &mut Checkpoint) {
    for scan in &mut checkpoint.member_scans {
        scan.running.take_if(|running| checkpoint.jobs.scans().all(|(job, ..)| job != running.job));
    }
}

/// Sends the earlier states that the running scans need before these changes. `saved` is the checkpoint before them.
pub(crate) async fn send_earlier_states(
    writer: &mut SourceWriter,
    saved: &Bytes,
    context: &Context,
    checkpoint: &mut Checkpoint,
    changes: &[Event],
) -> Result<(), Fault> {
    for scan in &checkpoint.member_scans {
        let Some(running) = &scan.running else { continue };
        let Some(route) = context.routes().find(|route| route.id == scan.route) else { continue };
        let recipients = Arc::new(running.clone());
        let wanted = |event: &Event| {
            event.version > running.members_at
                && context.covers(route, &event.namespace.db, &event.namespace.collection)
        };
        for mut states in EarlierStates::of(changes, wanted) {
            let Namespace { db, collection, .. } = &**states.namespace;
            let stages = read_stages(&context.source, db, collection).await?;
            let collection = context.mongo.collection(db, collection).through(stages);
            while let Some(found) = states.next(&collection).await? {
                if let Some((change, _)) = found.iter().rfind(|(_, document)| document.is_none()) {
                    checkpoint.gaps.extend(&context.source.name, unknown_states(route, running, change));
                }
                let (version, time, seed) = (states.version, opgate_bus::now_ms(), xxh3_64(running.job.as_bytes()));
                let read = |(change, document): (&Event, Option<Doc>)| {
                    let id = EventId(xxh3_128_with_seed(&change.id.0.to_le_bytes(), seed));
                    let (key, recipients) = (change.id_key(), Some(recipients.clone()));
                    let read = Event::new(id, Op::Read, change.namespace.clone());
                    Some(Event { key, document: Some(document?), time, version, recipients, ..read })
                };
                let reads = found.into_iter().filter_map(read).collect();
                writer.send(reads, saved.clone()).await?;
            }
        }
    }
    Ok(())
}

fn unknown_states(route: &Route, scan: &Recipients, change: &Event) -> Missed {
    Missed {
        from: Position::after(scan.members_at).millis(),
        to: change.time,
        routes: vec![route.name.clone()],
        cause: format!(
            "while `{}` was finding its members, MongoDB no longer had the earlier state of some changed documents, so \
             one may have entered twice, or left with no event",
            route.name
        ),
        fix: "compare the receiver with the collection; `before: true` on the source prevents this".to_owned(),
        ..Missed::default()
    }
}
