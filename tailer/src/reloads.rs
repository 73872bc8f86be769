//! `on_drop: resync`: scans a mirror again once a dropped collection is back and quiet.
//!
//! Time is the stream's own, so a tailer that is behind or was stopped does not take its delay for a quiet spell.

use bson::{RawArrayBuf, rawdoc};
use opgate_config::{Route, Sink};
use opgate_event::{Event, Op, Purpose};
use opgate_proto::bus::Reload;

use crate::{
    checkpoint::Checkpoint,
    context::{Context, sinks},
    mirrors::job_name,
};

const QUIET_MILLIS: i64 = 5000;
/// A collection that never stops getting documents is scanned this long after it came back.
const LONGEST_WAIT_MILLIS: i64 = 3600 * 1000;
/// Keeps the checkpoint small. Beyond this, the collection that has been missing longest is forgotten.
const REMEMBERED: usize = 1000;

pub(crate) fn is_wanted(route: &Route) -> bool {
    route.sinks.iter().any(|sink| resyncs(route, sink))
}

fn resyncs(route: &Route, sink: &Sink) -> bool {
    sink.needs.resyncs && route.rescans(sink)
}

/// Takes the collections that are still being loaded out of the list that ends a backfill, so that its sweep leaves their
/// copies.
pub(crate) fn leave_unswept(context: &Context, checkpoint: &Checkpoint, events: &mut [Event]) {
    let [Event { op: Op::ScanFinished, recipients: Some(to), details: Some(details), .. }] = events else { return };
    if to.purpose() != Purpose::Deliver || !context.routes_of(to).any(is_wanted) {
        return;
    }
    let is_loading = |db: &str, collection: &str| {
        checkpoint.reloads.iter().any(|reload| reload.collection == collection && reload.db == db)
    };
    let mut whole = RawArrayBuf::new();
    for name in details.value().get("namespaces").into_iter().flat_map(|list| list.items()) {
        let [db, collection] =
            ["db", "collection"].map(|key| name.get(key).and_then(|it| it.as_str()).unwrap_or_default());
        if !is_loading(&db, &collection) {
            whole.push(rawdoc! {"db": &*db, "collection": &*collection});
        }
    }
    *details = rawdoc! {"namespaces": whole}.into();
}

/// Takes every batch of the stream, after the checkpoint has moved past it.
pub(crate) fn follow(context: &Context, checkpoint: &mut Checkpoint, events: &[Event]) {
    let reloads = &mut checkpoint.reloads;
    let mut last_noted = None;
    for event in events.iter().filter(|event| matches!(event.op, Op::Drop | Op::Rename | Op::Create | Op::Insert)) {
        let (db, collection) = (&event.namespace.db, &event.namespace.collection);
        let is_it = |reload: &Reload| reload.collection == *collection && reload.db == *db;
        if matches!(event.op, Op::Drop | Op::Rename) {
            if context.routes_covering(db, collection).any(is_wanted) {
                reloads.retain(|reload| !is_it(reload));
                reloads.push(Reload { db: db.clone(), collection: collection.clone(), ..Reload::default() });
            }
            // A collection that is renamed into place is whole, and the rename itself causes a scan.
            if let Some(to) = event.renamed_to() {
                reloads.retain(|reload| reload.collection != to.collection || reload.db != to.db);
            }
            last_noted = None;
        } else if !reloads.is_empty()
            && last_noted.replace((db, collection)) != Some((db, collection))
            && let Some(reload) = reloads.iter_mut().find(|reload| is_it(reload))
        {
            reload.last_insert = checkpoint.position.millis();
            if reload.back_at == 0 {
                reload.back_at = reload.last_insert;
            }
        }
    }
    if reloads.len() > REMEMBERED {
        let Reload { db, collection, .. } = reloads.remove(reloads.iter().position(|it| it.back_at == 0).unwrap_or(0));
        tracing::warn!(
            source = context.source.name,
            "no longer waiting for the dropped `{db}.{collection}`; if it comes back, run `opgate backfill`"
        );
    }
    let now = checkpoint.position.millis();
    let is_over = |reload: &mut Reload| {
        reload.back_at > 0 && (now - reload.last_insert > QUIET_MILLIS || now - reload.back_at > LONGEST_WAIT_MILLIS)
    };
    for Reload { db, collection, .. } in reloads.extract_if(.., is_over).collect::<Vec<_>>() {
        for route in context.routes_covering(&db, &collection) {
            // One scan reads all of a route's collections, so it waits for the last that is being loaded.
            let is_loading = |other: &Reload| other.back_at > 0 && context.covers(route, &other.db, &other.collection);
            if !checkpoint.reloads.iter().any(is_loading) {
                let job = job_name("resync", route, checkpoint);
                checkpoint.jobs.add_rescan(job, sinks(route, |sink| resyncs(route, sink)));
            }
        }
    }
}
