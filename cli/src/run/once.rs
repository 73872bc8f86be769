//! `opgate run --once`: runs until the backfills, and the changes made before the start, are delivered.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::TryStreamExt;
use opgate_bus::{Bus, Deployed, Fault, Health, Queue, Request, UnitId};
use opgate_config::{Sink, Source};
use opgate_event::{Op, Recipients};
use opgate_mongo::Position;
use opgate_proto::bus::{Job, Scan, job::Work, request::Action};

const POLL: Duration = Duration::from_millis(100);
/// A sink may ask for documents again, as in a sweep or after a version conflict, and those may cause a few more requests.
const PASSES: usize = 6;

/// Runs the stages, and stops them when the work is done. Fails if it was cut short, made dead letters or left a sweep held.
pub async fn run(bus: &Bus, stages: impl Future<Output = ()>) -> anyhow::Result<()> {
    let deployed = bus.load().await?.context("there is no config")?;
    if let Some(route) = deployed.plan.routes.iter().find(|route| deployed.is_paused(route)) {
        bail!("route `{0}` is paused; start without --once, and run `opgate resume {0}`", route.name);
    }
    // A backfill that an earlier run began may have made dead letters that no run has reported.
    let since = if repeat_backfills(bus, &deployed).await? { 0 } else { opgate_bus::now_ms() };
    let work = async {
        let checked = async {
            deliver(bus, &deployed).await?;
            check(bus, &deployed, since).await
        };
        let ended = bus.shutdown().run_until_cancelled(checked).await;
        bus.shutdown().cancel();
        ended.context("stopped before the backfills were delivered; the next run goes on with them")?
    };
    tokio::join!(work, stages).0
}

/// Backfills again where the changes may not be enough: a mirror's index may have been deleted since the last run, and some
/// routes take no changes. Returns whether an earlier run left a backfill unfinished.
async fn repeat_backfills(bus: &Bus, deployed: &Deployed) -> Result<bool, Fault> {
    let mut is_resumed = false;
    for source in &deployed.plan.sources {
        let Some(progress) = bus.source_progress(source.into()).await? else { continue };
        let scans = progress.checkpoint.jobs.iter().filter(|job| matches!(job.work, Some(Work::Scan(_))));
        let running: Vec<&String> = scans.filter_map(|job| job.recipients.as_ref()).flat_map(|to| &to.sinks).collect();
        is_resumed |= !running.is_empty();
        for route in deployed.plan.routes_of(&source.name).filter(|route| route.backfill) {
            let repeats = |sink: &&Sink| !route.matcher.has_op(Op::Insert) || (sink.mirrors() && route.rescans(sink));
            let has_ended = |sink: &String| {
                progress.checkpoint.backfilled.iter().any(|it| it.sink == *sink) && !running.contains(&sink)
            };
            let sinks: Vec<_> =
                route.sinks.iter().filter(repeats).map(|sink| route.address(sink)).filter(has_ended).collect();
            if !sinks.is_empty() {
                let id = format!("once-{}-{}", route.id, opgate_bus::now_ms());
                let scan = Scan { recipients: Some(Recipients { sinks, ..Recipients::default() }) };
                let inbox = UnitId::Source(source.into());
                bus.request(&inbox, Request { id, action: Some(Action::Scan(scan)) }).await?;
            }
        }
    }
    Ok(is_resumed)
}

async fn deliver(bus: &Bus, deployed: &Deployed) -> anyhow::Result<()> {
    let mut starts = Vec::new();
    for source in &deployed.plan.sources {
        starts.push(cluster_time(source).await?);
    }
    let mut queues: Vec<_> = deployed.queues().collect();
    queues.sort_by_key(|queue| (!matches!(queue, Queue::Changes(_)), !matches!(queue, Queue::Steps(_))));
    for _ in 0..PASSES {
        for (source, start) in deployed.plan.sources.iter().zip(&starts) {
            while !has_read(bus, deployed, source, *start).await.unwrap_or(false) {
                let reports = bus.reports(deployed).await.unwrap_or_default();
                let is_lost = reports.iter().flatten().any(|report| report.state == Health::HistoryLost.name());
                ensure!(!is_lost, "the oplog no longer holds a source's position; set `on_history_lost: backfill`");
                tokio::time::sleep(POLL).await;
            }
        }
        for queue in &queues {
            drain(bus, queue).await;
        }
    }
    Ok(())
}

/// Fails for a dead letter from the time `since` on, and for a held sweep.
async fn check(bus: &Bus, deployed: &Deployed, since: i64) -> anyhow::Result<()> {
    let (mut stored, mut letters) = (bus.dead_letters().list(None).await?, 0_u64);
    while let Some(letter) = stored.try_next().await? {
        letters += u64::from(letter.time >= since);
    }
    ensure!(letters == 0, "dead letters: {letters}; start without --once, and see `opgate dead-letters list`");
    for route in &deployed.plan.routes {
        for sink in route.sinks.iter().filter(|sink| sink.mirrors()) {
            let address = route.address(sink);
            if let Some((_, problem)) = bus.sweeps(&address).held(&deployed.plan).await? {
                bail!("`{}/{}`: {}; start without --once, then {}", route.name, sink.name, problem.cause, problem.fix);
            }
        }
    }
    tracing::info!("the backfills are delivered");
    Ok(())
}

/// Waits for as long as the source is down. Its tailer reports that.
async fn cluster_time(source: &Source) -> anyhow::Result<u64> {
    let uri = source.uri.resolve()?;
    loop {
        if let Ok(mongo) = opgate_mongo::connect(&uri).await
            && let Ok(deployment) = mongo.deployment().await
        {
            return Ok(deployment.time);
        }
        tokio::time::sleep(POLL * 10).await;
    }
}

/// Whether the source has sent its scans, the changes up to `start`, and the documents related to those.
async fn has_read(bus: &Bus, deployed: &Deployed, source: &Source, start: u64) -> Result<bool, Fault> {
    let Some(progress) = bus.source_progress(source.into()).await? else { return Ok(false) };
    let is_owed = |job: &Job| job.recipients.is_some() || job.caused_at <= start;
    Ok(progress.revision >= deployed.revision()
        && !progress.has_requests
        && !progress.checkpoint.jobs.iter().any(is_owed)
        && progress.checkpoint.position.parse::<Position>().is_ok_and(|position| position.time() >= start))
}

/// Waits until the reader has finished what the queue holds now.
async fn drain(bus: &Bus, queue: &Queue) {
    let mut end = None;
    loop {
        if let Ok(depth) = bus.depth(queue).await
            && depth.settled >= *end.get_or_insert(depth.written)
            && depth.parked == 0
        {
            return;
        }
        tokio::time::sleep(POLL).await;
    }
}
