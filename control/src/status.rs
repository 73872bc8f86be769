//! Status, readiness and the gauges, put together from owners' reports and the queues' depths.

use std::collections::{HashMap, HashSet};

use futures::future::try_join_all;
use opgate_bus::{Deployed, Depth, EmptyStreams, Fault, Health, Name, Queue, Role, UnitId};
use opgate_config::Route;
use opgate_proto::v1::{
    Activity, Problem, RemovedQueue, Replica, RouteStatus, SinkStatus, SourceStatus, StatusResponse,
};
use opgate_service::metrics::{self, Labels};
use tonic::Status;

use crate::{Control, apply::Stored, unavailable};

impl Control {
    pub(crate) async fn ready(&self) -> Result<(), String> {
        let cause = |fault: Fault| fault.cause().to_owned();
        let deployed = self.bus.connected().and_then(|()| self.bus.deployed()).map_err(cause)?;
        readiness(&deployed, &self.reports(&deployed).await.map_err(cause)?)
    }

    pub(crate) async fn status(&self, empty: &mut EmptyStreams) -> Result<StatusResponse, Status> {
        match self.stored().await? {
            Stored::Usable(deployed) => self.survey(&deployed, empty).await.map_err(unavailable),
            Stored::Unusable(record, fault) => {
                let problem = Problem { cause: fault.cause().to_owned(), fix: fault.remedy().to_owned(), time: 0 };
                Ok(StatusResponse { revision: record.revision, warnings: vec![problem], ..StatusResponse::default() })
            }
            Stored::Nothing => Ok(StatusResponse::default()),
        }
    }

    pub(crate) async fn reports(&self, deployed: &Deployed) -> Result<Vec<(UnitId, Activity)>, Fault> {
        let reports = deployed.units().iter().zip(self.bus.reports(deployed).await?);
        Ok(reports.map(|((unit, role), report)| (unit.clone(), report.unwrap_or_else(|| unowned(*role)))).collect())
    }

    async fn survey(&self, deployed: &Deployed, empty: &mut EmptyStreams) -> Result<StatusResponse, Fault> {
        let (mut reports, dead) = (self.reports(deployed).await?, self.bus.dead_letters().usage(None).await?);
        let idle = self.bus.idle_queues(deployed, empty).await?;
        let measured = reports.iter_mut().map(async |(unit, activity)| {
            let UnitId::Queue(queue) = unit else { return Ok::<_, Fault>(()) };
            // The requests are boxed, since most of a thousand queues need none.
            let depth = if idle.contains(queue) { Depth::default() } else { Box::pin(self.bus.depth(queue)).await? };
            (activity.queue_bytes, activity.queue_batches) = (depth.bytes, depth.batches());
            activity.queue_limit_bytes = deployed.queue_limit(queue);
            activity.dead_letters = dead.values().filter_map(|usage| usage.by_queue.get(&*queue)).sum();
            activity.parked_events = depth.parked_events;
            activity.last_success = activity.last_success.max(depth.last_success);
            // An owner that is paused or missing has read nothing.
            if activity.oldest_waiting == 0 && depth.batches() > 0 && activity.state != Health::Running.name() {
                activity.oldest_waiting =
                    Box::pin(self.bus.oldest_change(queue)).await.ok().flatten().unwrap_or_default();
            }
            // The failures no longer matter once their dead letters are discarded.
            if activity.state == Health::Degraded.name() && activity.dead_letters + activity.failing_documents == 0 {
                (activity.state, activity.problem) = (Health::Running.name().to_owned(), None);
            }
            Ok(())
        });
        try_join_all(measured).await?;
        let unscanned = crate::repair::report_held(self, deployed, &mut reports).await?;
        let letter_bytes = |route: &str| dead.get(route).map_or(0, |usage| usage.bytes);
        let mut warnings = self.check_limits(deployed, &mut reports, letter_bytes).await?;
        let ready = readiness(deployed, &reports).is_ok();
        let undecided: HashMap<_, _> =
            reports.iter().flat_map(|(_, activity)| activity.undecided_updates.clone()).collect();
        let troubled = reports.iter().filter(|(_, activity)| {
            !Health::is_good(&activity.state) || activity.skipping || activity.held_sweep.is_some()
        });
        let troubled: HashSet<_> = troubled.map(|(unit, _)| unit.clone()).collect();
        let healthy = troubled.is_empty();
        let mut reports: HashMap<_, _> = reports.into_iter().collect();
        let removed = deployed.queues().filter(|queue| deployed.is_removed(queue));
        let removed = removed
            .map(|queue| RemovedQueue { queue: queue.to_string(), activity: reports.remove(&queue.clone().into()) })
            .collect();
        let routes = deployed.plan.routes.iter().map(|route| RouteStatus {
            name: route.name.clone(),
            source: route.source.clone(),
            undecided_updates: undecided.get(&route.id).copied().unwrap_or_default(),
            healthy: !units_of(route).any(|unit| troubled.contains(&unit)),
            paused: deployed.is_paused(route),
            steps: reports.remove(&UnitId::Queue(Queue::Steps(route.into()))),
            sinks: Vec::from_iter(route.sinks.iter().map(|sink| SinkStatus {
                name: sink.name.clone(),
                kind: sink.kind.name().to_owned(),
                publisher: reports.remove(&Queue::sink(route, sink).into()),
            })),
            dead_letters: dead.get(&route.id).map_or(0, |usage| usage.letters()),
        });
        let routes: Vec<_> = routes.collect();
        let sources = deployed.plan.sources.iter().map(|source| {
            let mut part = |unit| reports.remove(&unit).map(|activity| blame_sink(activity, &source.name, &routes));
            let tailer = part(UnitId::Source(source.into()));
            let router = part(UnitId::Queue(Queue::Changes(source.into())));
            SourceStatus { name: source.name.clone(), tailer, router }
        });
        let sources = sources.collect();
        let replicas = self.bus.replicas().await?.into_iter().map(|(stage, name)| Replica { stage, name }).collect();
        warnings.extend(unscanned);
        warnings.extend(self.file_disagreement(deployed).await?);
        Ok(StatusResponse {
            revision: deployed.revision(),
            ready,
            healthy,
            sources,
            routes,
            replicas,
            removed,
            warnings,
            read_only: false,
        })
    }
}

/// Everything that the route's events pass through.
fn units_of(route: &Route) -> impl Iterator<Item = UnitId> {
    let sinks = route.sinks.iter().map(|sink| Queue::sink(route, sink));
    let queues = [Queue::Changes(Name::source_of(route)), Queue::Steps(route.into())].into_iter().chain(sinks);
    queues.map(UnitId::Queue).chain([UnitId::Source(Name::source_of(route))])
}

fn unowned(role: Role) -> Activity {
    let problem = Problem {
        cause: format!("no {} owns it", role.name()),
        fix: format!("start `{}`; a running one takes over within 10 s", role.service()),
        time: 0,
    };
    Activity { state: Health::Unowned.name().to_owned(), problem: Some(problem), ..Activity::default() }
}

/// Every source reads under the current config, and no queue is stalled.
fn readiness(deployed: &Deployed, reports: &[(UnitId, Activity)]) -> Result<(), String> {
    reports.iter().try_for_each(|(unit, activity)| {
        if !Health::is_ready(unit, &activity.state) {
            Err(format!("{unit}: {}", activity.state))
        } else if matches!(unit, UnitId::Source(_)) && activity.revision < deployed.revision() {
            Err(format!("{unit}: {}", Health::Starting.name()))
        } else {
            Ok(())
        }
    })
}

/// If a source or a router waits for room, names the fullest downstream sink, or paused steps, as the cause.
fn blame_sink(mut activity: Activity, source: &str, routes: &[RouteStatus]) -> Activity {
    let waits = [Health::Waiting, Health::Stalled].map(Health::name).contains(&activity.state.as_str());
    let sinks = routes
        .iter()
        .filter(|route| waits && route.source == source)
        .flat_map(|route| route.sinks.iter().filter_map(move |sink| Some((route, sink, sink.publisher.as_ref()?))));
    let full = sinks.filter(|(.., sink)| !sink.skipping && sink.queue_bytes > sink.queue_limit_bytes / 2);
    if let Some(((route, sink, _), problem)) =
        full.max_by_key(|(.., sink)| sink.queue_bytes).zip(activity.problem.as_mut())
    {
        problem.cause = format!("{}, held up by the sink {}/{}", problem.cause, route.name, sink.name);
        problem.fix = match route.paused {
            true => format!("run `opgate resume {}`", route.name),
            false => "fix that sink, or remove it with `opgate apply --force`, before the oplog runs out".to_owned(),
        };
    }
    let is_full = |steps: &Activity| steps.queue_bytes > steps.queue_limit_bytes / 2;
    let holds_up = |route: &&RouteStatus| route.source == source && route.steps.as_ref().is_some_and(is_full);
    let paused = routes.iter().filter(|route| waits && route.paused).find(holds_up);
    if let Some((RouteStatus { name, .. }, problem)) = paused.zip(activity.problem.as_mut()) {
        problem.cause = format!("{}, held up by the paused route {name}", problem.cause);
        problem.fix = format!("run `opgate resume {name}`");
    }
    activity
}

/// The gauges that no single owner can report, or that must not disappear with their owner.
#[derive(Default)]
pub(crate) struct Gauges(HashSet<Labels>);

impl Gauges {
    pub fn update(&mut self, status: &StatusResponse) {
        let changes = status.sources.iter().map(|source| (format!("changes.{}", source.name), &source.router));
        let steps = status.routes.iter().map(|route| (format!("steps.{}", route.name), &route.steps));
        let sinks = status.routes.iter().flat_map(|route| {
            route.sinks.iter().map(|sink| (format!("sink.{}.{}", route.name, sink.name), &sink.publisher))
        });
        let removed = status.removed.iter().map(|removed| (removed.queue.clone(), &removed.activity));
        let queues: Vec<_> = changes.chain(steps).chain(sinks).chain(removed).collect();
        let sources = status.sources.iter().map(|source| (format!("source.{}", source.name), &source.tailer));
        let (mut shown, now) = (HashSet::new(), opgate_bus::now_ms());
        for (unit, activity) in sources.chain(queues.iter().cloned()) {
            let (Some(activity), labels) = (activity, vec![("unit", unit)]) else { continue };
            let in_state = [&labels[..], &[("state", activity.state.clone())]].concat();
            metrics::gauge("state", "1 for the state that status shows", &in_state).set(1.0);
            // The number of gaps cannot show a new one, because gaps are merged and only the latest are kept.
            let last_gap = if activity.skipping { Some(now) } else { activity.gaps.iter().map(|gap| gap.time).max() };
            let help = "When changes were last found to be missed, or 0";
            metrics::gauge("last_gap_timestamp_seconds", help, &labels).set(last_gap.unwrap_or(0) as f64 / 1000.0);
            shown.extend([labels, in_state]);
        }
        for (queue, activity) in queues {
            let (Some(activity), labels) = (activity, vec![("unit", queue)]) else { continue };
            let gauge = |name, help, value: u64| metrics::gauge(name, help, &labels).set(value as f64);
            gauge("queue_bytes", "What waits in a queue, compressed", activity.queue_bytes);
            gauge("queue_batches", "Messages that wait in a queue", activity.queue_batches);
            gauge("queue_limit_bytes", "What a queue may hold", activity.queue_limit_bytes);
            gauge("dead_letters", "Stored dead letters", activity.dead_letters);
            gauge(
                "parked_events",
                "Events that wait outside a queue for their document or host",
                activity.parked_events,
            );
            let held = activity.held_sweep.as_ref().map_or(0, |held| held.count);
            gauge("held_sweep_documents", "Documents that a held sweep would remove", held);
        }
        for route in &status.routes {
            let labels = vec![("route", route.name.clone())];
            let help = "1 if the route's source, steps and sinks are running or paused, and most events succeed";
            metrics::gauge("route_healthy", help, &labels).set(f64::from(route.healthy));
            shown.insert(labels);
        }
        // Without a config that can be used, nothing runs and status lists no source.
        if !status.sources.is_empty() {
            let help = "When control last read the state of every source and queue";
            metrics::gauge("status_timestamp_seconds", help, &Vec::new()).set(now as f64 / 1000.0);
        }
        self.0.difference(&shown).for_each(metrics::forget_gauges);
        self.0 = shown;
    }
}
