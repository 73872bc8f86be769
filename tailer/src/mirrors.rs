//! Keeps a mirror correct when the changes alone would not: scans for new sinks and replaced collections.

use std::collections::BTreeSet;

use opgate_bus::{Bus, Fault};
use opgate_config::{Collection, Route, Sink};
use opgate_event::{Event, Namespace, Op};
use opgate_proto::bus::{Backfilled, IndexJobs};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    checkpoint::Checkpoint,
    context::{Context, sinks},
};

const REFILLED_WITHIN_MILLIS: i64 = 24 * 3600 * 1000;

/// Queues the scans that `backfill: true` asks for: for each new sink, and for a mirror or a timer whose scan key has
/// changed.
pub(crate) async fn queue_backfills(bus: &Bus, context: &Context, checkpoint: &mut Checkpoint) -> Result<(), Fault> {
    checkpoint.backfilled.retain(|sink, _| context.has_sink(sink));
    for route in context.plan.routes.iter().filter(|route| route.backfill && route.source == context.source.name) {
        let mut due = Vec::new();
        for sink in &route.sinks {
            let (address, key) = (route.address(sink), context.plan.scan_key(route, sink));
            let route_name = if route.name == route.id { String::new() } else { route.name.clone() };
            let (selection, placement) = (key.selection ^ recorded_fields(context, route), key.placement);
            let now = Backfilled { sink: address.clone(), selection, placement, route_name: route_name.clone() };
            let Some(before) = checkpoint.backfilled.insert(address.clone(), now) else {
                due.push(address);
                continue;
            };
            let is_moved = before.placement != 0 && before.placement != placement;
            // A route with both a new name and a new selection is treated as a new route.
            let is_new = before.selection != selection && before.route_name != route_name;
            if is_new || (needs_rescans(route, sink) && (is_moved || before.selection != selection)) {
                // After `apply --reindex`, the reindex does the scan.
                let jobs: IndexJobs = bus.records().read(&IndexJobs::name(&route.id, &sink.id)).await?;
                if !jobs.reshape.is_some_and(|reshape| reshape.scan_keys.contains(&key.combined())) {
                    due.push(address);
                }
            }
        }
        checkpoint.jobs.add_rescan(job_name("backfill", route, checkpoint), due);
    }
    Ok(())
}

/// A hash of the fields by which the tailer records the rows of the route's views, or 0 if there are none. Only a scan
/// records the rows that an index has already.
fn recorded_fields(context: &Context, route: &Route) -> u64 {
    let is_mirrored_view = |to: &Collection| {
        context.views.iter().any(|view| to.is(&view.0, &view.1))
            && context.covers(route, &to.db, &to.collection)
            && route.is_mirrored()
    };
    let relations = context.source.relate.iter().filter(|it| it.to_field != "_id" && is_mirrored_view(&it.to));
    let fields: BTreeSet<_> = relations.map(|it| format!("{}\0{}", it.to, it.to_field)).collect();
    fields.iter().fold(0, |hash, field| hash ^ xxh3_64(field.as_bytes()))
}

pub(crate) fn rescan(route: &Route, checkpoint: &mut Checkpoint) {
    checkpoint.jobs.add_rescan(job_name("rescan", route, checkpoint), sinks(route, |sink| needs_rescans(route, sink)));
}

fn needs_rescans(route: &Route, sink: &Sink) -> bool {
    route.rescans(sink) || route.scans_for_timers()
}

pub(crate) fn job_name(kind: &str, route: &Route, checkpoint: &Checkpoint) -> String {
    let moment = format!("{}/{}/{}", route.name, checkpoint.position, opgate_bus::now_ms());
    format!("{kind}-{:016x}", xxh3_64(moment.as_bytes()))
}

/// A rename or a drop changes many documents with no event for any of them. So this rescans the mirrors of the rename's
/// target, and those of every collection related to the old or the new name.
pub(crate) fn after_collection_event(context: &Context, checkpoint: &mut Checkpoint, event: &Event) {
    // A rebuilt server starts empty, and a scan keeps the copies of a missing collection. So rescan when it returns.
    if event.op == Op::Create && event.time - checkpoint.restored_at < REFILLED_WITHIN_MILLIS {
        let Namespace { db, collection, .. } = &*event.namespace;
        context.routes_covering(db, collection).for_each(|route| rescan(route, checkpoint));
    }
    if !matches!(event.op, Op::Rename | Op::Drop) {
        return;
    }
    let target = event.renamed_to();
    let mut changed: Vec<(&str, &str)> = vec![(&event.namespace.db, &event.namespace.collection)];
    changed.extend(target.iter().map(|to| (to.db.as_str(), to.collection.as_str())));
    // Relations have no cycles, so this ends.
    let mut next = 0;
    while let Some(&(db, collection)) = changed.get(next) {
        let related = context.source.relate.iter().filter(|relation| relation.from.is(db, collection));
        changed.extend(related.map(|relation| (relation.to.db.as_str(), relation.to.collection.as_str())));
        next += 1;
    }
    for route in context.routes() {
        if changed[1..].iter().any(|(db, collection)| context.covers(route, db, collection)) {
            rescan(route, checkpoint);
        }
    }
}
