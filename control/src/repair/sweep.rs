//! `opgate sweep`, and what status says of a mirror that waits for an operator.

use std::time::Duration;

use futures::future::try_join_all;
use opgate_bus::{Deployed, Fault, Health, UnitId};
use opgate_config::{Route, Sink};
use opgate_proto::bus::IndexJobs;
use opgate_proto::v1::{Activity, Problem, SweepReport, SweepRequest, SweepResponse};
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::reshape;
use crate::{Control, find_route, operate::POLL, unavailable};

/// How long a confirmation waits for the removals. They go on after it returns.
const PATIENCE: Duration = Duration::from_secs(15);

pub(crate) async fn sweep(control: &Control, request: SweepRequest) -> Result<SweepResponse, Status> {
    if request.confirm && request.cancel {
        return Err(Status::invalid_argument("give `confirm` or `cancel`, not both"));
    }
    let deployed = control.deployed().await?;
    let route = find_route(&deployed, &request.route)?;
    let (mut reports, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    for sink in &route.sinks {
        let address = route.address(sink);
        let sweeps = control.bus.sweeps(&address);
        let held = sweeps.held(&deployed.plan).await.map_err(unavailable)?;
        let Some((held, _)) = held.filter(|(held, _)| request.id.is_empty() || held.id == request.id) else { continue };
        let mut result = "held";
        if request.cancel {
            sweeps.cancel(&held.id).await.map_err(unavailable)?;
            result = "cancelled";
        } else if request.confirm {
            sweeps.confirm(&held.id).await.map_err(unavailable)?;
            let is_over = async || sweeps.current().await.is_ok_and(|id| id != held.id);
            while !is_over().await && Instant::now() < deadline && !deployed.is_paused(route) {
                sleep(POLL).await;
            }
            result = if is_over().await { "removed" } else { "removing" };
        }
        reports.push(SweepReport { sink: sink.name.clone(), result: result.to_owned(), sweep: Some(held) });
    }
    if reports.is_empty() && (request.confirm || request.cancel) {
        let which = if request.id.is_empty() { "no" } else { "no such" };
        return Err(Status::failed_precondition(format!("`{}` has {which} held sweep", route.name)));
    }
    Ok(SweepResponse { reports })
}

/// Marks the sinks that have a held sweep, or an index that waits for a reindex. Returns a warning for each index that
/// waits for a backfill.
pub(crate) async fn report_held(
    control: &Control,
    deployed: &Deployed,
    reports: &mut [(UnitId, Activity)],
) -> Result<Vec<Problem>, Fault> {
    let checks = reports.iter_mut().map(async |(unit, activity)| {
        let UnitId::Queue(queue) = unit else { return Ok::<_, Fault>(None) };
        let mirror = queue.sink_in(&deployed.plan).filter(|(_, sink)| sink.needs.max_sweep.is_some());
        let Some((route, sink)) = mirror else { return Ok(None) };
        let (held, mut problem) = control.bus.sweeps(&route.address(sink)).held(&deployed.plan).await?.unzip();
        if problem.is_none() && sink.needs.repairs {
            problem = reshape::problem(control, deployed, route, sink).await?;
        }
        activity.held_sweep = held;
        if problem.is_some() && activity.state == Health::Running.name() {
            activity.state = Health::Degraded.name().to_owned();
        }
        activity.problem = activity.problem.take().or(problem);
        unscanned(control, deployed, route, sink).await
    });
    Ok(try_join_all(checks).await?.into_iter().flatten().collect())
}

/// Without `backfill: true`, no scan follows an edit until an operator asks for one.
async fn unscanned(
    control: &Control,
    deployed: &Deployed,
    route: &Route,
    sink: &Sink,
) -> Result<Option<Problem>, Fault> {
    if route.backfill || !sink.needs.repairs || !route.rescans(sink) {
        return Ok(None);
    }
    let jobs: IndexJobs = control.bus.records().read(&IndexJobs::name(&route.id, &sink.id)).await?;
    let is_current = [0, deployed.plan.scan_key(route, sink).combined()].contains(&jobs.scanned_key);
    Ok((!is_current && jobs.reshape.is_none()).then(|| Problem {
        cause: format!(
            "the match, steps or location of {}/{} have changed, and no scan has brought its index in line",
            route.name, sink.name
        ),
        fix: format!("run `opgate backfill {}`", route.name),
        time: 0,
    }))
}
