//! The stored record that follows another when a config is applied. No I/O.

use opgate_bus::{Deployed, now_ms};
use opgate_config::{ConfigSource, Plan, Route};
use opgate_proto::bus::{Deployment, Earlier, Moved};

use super::{
    options::{FileVersion, newer_files},
    renames,
};

const REMEMBERED_FILES: usize = 100;
/// After this long, the return of an older file is taken to have been meant.
const ROUTES_KEPT_FOR_MILLIS: i64 = 3600 * 1000;

pub(super) fn holds(deployed: &Deployed, config: &ConfigSource) -> bool {
    let stored = serde_json::from_slice::<ConfigSource>(&deployed.record.bundle);
    stored.is_ok_and(|stored| {
        stored.text == config.text && stored.files == config.files && stored.values == config.values
    })
}

/// It keeps what operators did to the routes that stay. `file` is set for the file of `-c`.
pub(super) fn successor(
    old: Option<&Deployed>,
    config: &ConfigSource,
    plan: &Plan,
    file: Option<FileVersion>,
) -> Deployment {
    let mut record = old.map(|old| old.record.clone()).unwrap_or_default();
    note_file(&mut record, file);
    if old.is_some_and(|old| holds(old, config)) {
        return record;
    }
    next_revision(&mut record, config);
    let Some(old) = old else { return record };
    record.earlier.push(Earlier { revision: old.revision(), ..Earlier::default() });
    for earlier in &mut record.earlier {
        earlier.paused.retain(|route| !record.paused.contains(route));
        earlier.paused.extend_from_slice(&record.paused);
    }
    record.ids = renames::next_ids(&old.plan, &record.ids, plan);
    let plan = forget_removed_routes(&mut record, plan);
    note_moves(&mut record, &old.plan, &plan);
    if file.is_some_and(|file| newer_files(&record, file).contains(&FileVersion::last_applied(&old.record).id())) {
        keep_removed_routes(&mut record, &old.plan, &plan);
    }
    record
}

/// The successor of a record that fails its checks. There is no old plan to compare with or to drain under, so each
/// name keeps its id, and queued events are handled under the new config.
pub(super) fn successor_of_unusable(
    old: &Deployment,
    config: &ConfigSource,
    plan: &Plan,
    file: Option<FileVersion>,
) -> Deployment {
    let mut record = Deployment { earlier: Vec::new(), draining: Vec::new(), ..old.clone() };
    note_file(&mut record, file);
    next_revision(&mut record, config);
    forget_removed_routes(&mut record, plan);
    record
}

fn next_revision(record: &mut Deployment, config: &ConfigSource) {
    record.revision += 1;
    record.bundle = serde_json::json!(config).to_string().into();
}

fn note_file(record: &mut Deployment, file: Option<FileVersion>) {
    let replaced = FileVersion::last_applied(record);
    let Some(file) = file.filter(|file| *file != replaced) else { return };
    (record.file_hash, record.file_values_hash) = (file.text, file.values);
    for id in [replaced.id(), file.id()] {
        if id != 0 && !record.applied_files.contains(&id) {
            record.applied_files.push(id);
        }
    }
    record.applied_files.drain(..record.applied_files.len().saturating_sub(REMEMBERED_FILES));
}

/// An older file can come back by accident, when its replica is the first to start after an outage. So the routes that
/// it removes keep their position for a while, and miss nothing if the newer file is applied again.
fn keep_removed_routes(record: &mut Deployment, old: &Plan, new: &Plan) {
    let (left_at, kept_until) = (record.revision, now_ms() + ROUTES_KEPT_FOR_MILLIS);
    let is_replaced =
        |route: &Route| new.routes.iter().any(|other| old.route_by_id(&other.id).is_none() && other.may_overlap(route));
    for route in old.routes.iter().filter(|route| new.route_by_id(&route.id).is_none() && !is_replaced(route)) {
        let (route, from) = (route.id.clone(), route.source_id.clone());
        record.moved.push(Moved { route, from, left_at, kept_until, ..Moved::default() });
    }
}

/// Drops the pauses and watches of removed routes. Returns the plan with the record's ids.
fn forget_removed_routes(record: &mut Deployment, plan: &Plan) -> Plan {
    let mut plan = plan.clone();
    plan.assign_ids(&record.ids);
    record.paused.retain(|route| plan.route_by_id(route).is_some());
    record.watched.retain(|watched| plan.route_by_id(&watched.route).is_some());
    plan
}

fn note_moves(record: &mut Deployment, old: &Plan, new: &Plan) {
    let (revision, mut moves) = (record.revision, Vec::new());
    for route in &new.routes {
        // A new route may replace a removed one that shares a collection with it.
        let is_replaced = |before: &&Route| new.route_by_id(&before.id).is_none() && before.may_overlap(route);
        let replaced = || old.routes.iter().filter(is_replaced).collect();
        let predecessors: Vec<_> = old.route_by_id(&route.id).map_or_else(replaced, |same| vec![same]);
        // It starts at the earliest of their positions, so its own source's counts too as soon as another's does.
        let has_moved = predecessors.iter().any(|before| before.source_id != route.source_id);
        for before in predecessors {
            // If the route's last move is still pending, it resumes from where the source before that move stopped.
            let pending = record.moved.iter().filter(|moved| moved.route == before.id);
            let mut origins: Vec<_> = pending.map(|moved| (moved.from.clone(), moved.left_at)).collect();
            if before.id == route.id && before.source_id == route.source_id {
                continue;
            }
            origins.extend(has_moved.then(|| (before.source_id.clone(), revision)));
            moves.extend(origins.into_iter().map(|(from, left_at)| Moved {
                route: route.id.clone(),
                from,
                to: route.source_id.clone(),
                left_at,
                arrived_at: revision,
                kept_until: 0,
            }));
        }
        let kept = record.moved.iter().filter(|moved| moved.route == route.id && moved.kept_until > 0);
        let to = &route.source_id;
        moves.extend(kept.map(|kept| Moved { to: to.clone(), arrived_at: revision, kept_until: 0, ..kept.clone() }));
    }
    record.moved.retain(|earlier| moves.iter().all(|moved| moved.route != earlier.route));
    record.moved.append(&mut moves);
}
