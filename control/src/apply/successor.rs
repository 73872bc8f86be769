//! The stored record that follows another when a config is applied. No I/O.

use opgate_bus::Deployed;
use opgate_config::{ConfigSource, Plan, Route};
use opgate_proto::bus::{Deployment, Earlier, Moved};

use super::{file::FileVersion, renames};

const REMEMBERED_FILES: usize = 100;

pub(super) fn holds(deployed: &Deployed, bundle: &ConfigSource) -> bool {
    let stored = serde_json::from_slice::<ConfigSource>(&deployed.record.bundle);
    stored.is_ok_and(|stored| {
        stored.text == bundle.text && stored.files == bundle.files && stored.values == bundle.values
    })
}

/// It keeps what operators did to the routes that stay. `file` is set for the file of `-c`.
pub(super) fn successor(
    old: Option<&Deployed>,
    bundle: &ConfigSource,
    plan: &Plan,
    file: Option<FileVersion>,
) -> Deployment {
    let mut record = old.map(|old| old.record.clone()).unwrap_or_default();
    note_file(&mut record, file);
    if old.is_some_and(|old| holds(old, bundle)) {
        return record;
    }
    next_revision(&mut record, bundle);
    let Some(old) = old else { return record };
    record.earlier.push(Earlier { revision: old.revision(), ..Earlier::default() });
    record.ids = renames::next_ids(&old.plan, &record.ids, plan);
    let plan = forget_removed_routes(&mut record, plan);
    note_moves(&mut record, &old.plan, &plan);
    record
}

/// After a record that does not check. It has no plan to compare with or to drain under. So each name keeps its id,
/// and what is queued is handled under the new config.
pub(super) fn successor_of_unusable(
    old: &Deployment,
    bundle: &ConfigSource,
    plan: &Plan,
    file: Option<FileVersion>,
) -> Deployment {
    let mut record = Deployment { earlier: Vec::new(), draining: Vec::new(), ..old.clone() };
    note_file(&mut record, file);
    next_revision(&mut record, bundle);
    forget_removed_routes(&mut record, plan);
    record
}

fn next_revision(record: &mut Deployment, bundle: &ConfigSource) {
    record.revision += 1;
    record.bundle = serde_json::json!(bundle).to_string().into();
}

fn note_file(record: &mut Deployment, file: Option<FileVersion>) {
    let replaced = FileVersion::last_applied(record);
    let Some(file) = file.filter(|file| *file != replaced) else { return };
    (record.file_hash, record.file_values_hash) = (file.text, file.values);
    record.replaced_files.retain(|known| *known != file.id());
    record.replaced_files.extend((replaced.id() != 0).then_some(replaced.id()));
    record.replaced_files.drain(..record.replaced_files.len().saturating_sub(REMEMBERED_FILES));
}

/// Gives the plan with the record's ids.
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
        // A new route may stand for a removed one that shares a collection with it.
        let is_replaced = |before: &&Route| new.route_by_id(&before.id).is_none() && before.may_overlap(route);
        let replaced = || old.routes.iter().filter(is_replaced).collect();
        for before in old.route_by_id(&route.id).map_or_else(replaced, |same| vec![same]) {
            // If its last source has not taken it over yet, the one before that says where it stopped.
            let pending = record.moved.iter().filter(|moved| moved.route == before.id);
            let mut origins: Vec<_> = pending.map(|moved| (moved.from.clone(), moved.left_at)).collect();
            if before.id == route.id && before.source_id == route.source_id {
                continue;
            }
            origins.extend((before.source_id != route.source_id).then(|| (before.source_id.clone(), revision)));
            moves.extend(origins.into_iter().map(|(from, left_at)| Moved {
                route: route.id.clone(),
                from,
                to: route.source_id.clone(),
                left_at,
                arrived_at: revision,
            }));
        }
    }
    record.moved.retain(|earlier| moves.iter().all(|moved| moved.route != earlier.route));
    record.moved.append(&mut moves);
}
