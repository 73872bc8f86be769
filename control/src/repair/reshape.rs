//! `opgate apply --reindex`: puts new steps and new mappings in force together.
//!
//! Before the config is stored, each sink whose documents change shape is told to keep them out of its old index from
//! that revision on. Once it is in force, a reindex fills the new index.

use opgate_bus::{Deployed, Fault};
use opgate_config::{Plan, Route, Sink};
use opgate_proto::{
    bus::{IndexJobs, Reshape},
    v1::Problem,
};
use tonic::Status;

use super::reindex::has_ended;
use crate::{Control, unavailable};

/// What `--reindex` means for one change of the config.
#[derive(Default)]
pub(crate) struct Reindexing {
    /// The names of the routes to reindex.
    pub routes: Vec<String>,
    /// For each sink whose documents change shape: the name of its record, and its new scan key.
    reshaped: Vec<(String, u64)>,
}

impl Reindexing {
    /// Changes nothing.
    pub async fn plan(control: &Control, old: &Plan, new: &Plan) -> Result<Self, Status> {
        let mut planned = Self::default();
        for route in &new.routes {
            for sink in &route.sinks {
                let Some((old_route, old_sink)) = old.sink_at(&route.address(sink)) else { continue };
                if !sink.needs.repairs || sink.needs.no_reindex || !old_sink.has_same_destination(sink) {
                    continue;
                }
                let (name, key) = (IndexJobs::name(&route.id, &sink.id), new.scan_key(route, sink));
                let jobs: IndexJobs = control.bus.records().read(&name).await.map_err(unavailable)?;
                let is_reshaped = old.scan_key(old_route, old_sink) != key || jobs.reshape.is_some();
                if is_reshaped || old_sink.kind.schema() != sink.kind.schema() {
                    check(route, &jobs)?;
                    planned.reshaped.extend(is_reshaped.then_some((name, key.combined())));
                    planned.routes.push(route.name.clone());
                }
            }
        }
        planned.routes.dedup();
        Ok(planned)
    }

    /// Call it just before the config is stored as `revision`.
    pub async fn freeze(&self, control: &Control, revision: u64) -> Result<(), Status> {
        for (name, key) in &self.reshaped {
            let freeze = |jobs: &mut IndexJobs| {
                let reshape = jobs.reshape.get_or_insert_with(|| Reshape { revision, ..Reshape::default() });
                reshape.scan_keys.retain(|other| other != key);
                reshape.scan_keys.push(*key);
                reshape.is_ending = false;
            };
            control.bus.records().update(name, freeze).await.map_err(unavailable)?;
        }
        Ok(())
    }
}

fn check(route: &Route, jobs: &IndexJobs) -> Result<(), Status> {
    let name = &route.name;
    let refusal = if jobs.rebuild.as_ref().is_some_and(|rebuild| !has_ended(rebuild)) {
        format!("`{name}` is being reindexed; wait for that, or run `opgate reindex {name} --cancel`")
    } else if route.sinks.iter().any(|sink| sink.needs.repairs && !(sink.mirrors() && route.rescans(sink))) {
        format!(
            "`{name}` cannot be reindexed with `deletes: ignore`, or without `read` in `ops`; leave out `--reindex`"
        )
    } else if route.sinks.iter().any(|sink| sink.needs.merges) {
        format!("`{name}` has `write: update`, and a new index would lack other writers' fields; leave out `--reindex`")
    } else {
        return Ok(());
    };
    Err(Status::failed_precondition(refusal))
}

/// Says so if a sink's old index takes no writes, and no reindex is on its way to replace it.
pub(super) async fn problem(
    control: &Control,
    deployed: &Deployed,
    route: &Route,
    sink: &Sink,
) -> Result<Option<Problem>, Fault> {
    let jobs: IndexJobs = control.bus.records().read(&IndexJobs::name(&route.id, &sink.id)).await?;
    let is_frozen = jobs.reshape.is_some_and(|reshape| reshape.revision <= deployed.revision() && !reshape.is_ending);
    Ok((is_frozen && jobs.rebuild.as_ref().is_none_or(has_ended)).then(|| Problem {
        cause: "the index gets only deletes, because the reindex of `apply --reindex` has not replaced it".to_owned(),
        fix: format!(
            "run `opgate reindex {}`, apply a corrected config with `--reindex`, or apply the former one",
            route.name
        ),
        time: 0,
    }))
}
