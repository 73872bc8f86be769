//! Routes that have moved here from another source on the same deployment. Each resumes from exactly where that source
//! stopped reading for it, whether this source is ahead of that position or behind it.

use opgate_bus::Handover;
use opgate_config::Route;
use opgate_event::{Purpose, Recipients};
use opgate_mongo::{Changes, ErrorKind, Position, Result, Watch};
use opgate_proto::bus::Missed;

use crate::{
    checkpoint::Checkpoint,
    context::{Context, sinks},
    mirrors,
    starts::Starts,
};

/// Takes over the moved routes. `is_new` means that the source had no checkpoint; its `start` then applies if earlier.
pub(crate) async fn take_over(
    context: &Context,
    watch: &Watch,
    checkpoint: &mut Checkpoint,
    handovers: &[Handover],
    is_new: bool,
) -> Result<()> {
    let mut arrivals: Vec<(&Route, Position)> = Vec::new();
    for handover in handovers {
        let Some(route) = context.routes().find(|route| route.id == handover.route_id) else { continue };
        let Ok(former) = Checkpoint::decode(handover.checkpoint.clone()) else {
            record_gap(context, checkpoint, route, 0, "the checkpoint of its former source cannot be read");
            continue;
        };
        if !former.deployment.is_same(&checkpoint.deployment) {
            continue;
        }
        resume_jobs(route, &former, checkpoint);
        match Changes::resume(&context.mongo, watch.clone(), former.position.clone(), former.history.clone()).await {
            Err(error) if error.kind == ErrorKind::HistoryLost => {
                let cause = "MongoDB's history no longer holds the place where its former source stopped";
                record_gap(context, checkpoint, route, former.position.millis(), cause);
            }
            Err(error) => return Err(error),
            Ok(_) => arrivals.push((route, former.starts.of(route).unwrap_or(&former.position).clone())),
        }
    }
    if arrivals.is_empty() {
        return Ok(());
    }
    let own = checkpoint.position.clone();
    let start_of = |route: &Route| {
        let arrived = arrivals.iter().filter(|(moved, _)| moved.id == route.id).map(|(_, from)| from.clone());
        match arrived.reduce(earlier) {
            Some(from) if is_new => earlier(own.clone(), from),
            Some(from) => from,
            None => checkpoint.starts.of(route).unwrap_or(&own).clone(),
        }
    };
    checkpoint.starts = Starts(context.routes().map(|route| (route.id.clone(), start_of(route))).collect());
    checkpoint.position = arrivals.into_iter().map(|(_, from)| from).fold(own, earlier);
    checkpoint.starts.forget_reached(&checkpoint.position);
    Ok(())
}

/// A position from which everything after either of the two is read.
fn earlier(one: Position, other: Position) -> Position {
    match (one.includes(&other), other.includes(&one)) {
        (true, _) => other,
        (false, true) => one,
        // The two readers count the events of one cluster time in different ways.
        (false, false) => Position::before(one.time().min(other.time())),
    }
}

/// Restarts, from the beginning, the jobs that the former source had not finished for the route.
fn resume_jobs(route: &Route, former: &Checkpoint, checkpoint: &mut Checkpoint) {
    for (job, recipients, _) in
        former.jobs.scans().filter(|(_, recipients, _)| recipients.purpose() == Purpose::Deliver)
    {
        let scanned = sinks(route, |sink| recipients.sinks.contains(&route.address(sink)));
        if recipients.due > 0 {
            checkpoint.jobs.add_scan(Recipients { sinks: scanned, ..recipients.clone() });
        } else if recipients.members_at == 0 || recipients.delivers_members {
            checkpoint.jobs.add_rescan(format!("{job}-moved"), scanned);
        }
    }
    checkpoint.schedules.extend(former.schedules.iter().filter(|state| state.route == route.id).cloned());
    if former.jobs.stored().len() > former.jobs.scans().count() {
        mirrors::rescan(route, checkpoint);
    }
}

fn record_gap(context: &Context, checkpoint: &mut Checkpoint, route: &Route, from: i64, cause: &str) {
    let missed = Missed {
        from,
        to: checkpoint.position.millis() + 1000,
        routes: vec![route.name.clone()],
        cause: format!("the route moved to this source, and {cause}"),
        fix: "`opgate backfill ROUTE` sends the current documents".to_owned(),
        ..Missed::default()
    };
    checkpoint.gaps.record(&context.source.name, missed);
    mirrors::rescan(route, checkpoint);
}
