//! One revision of the config, and the queues that it needs. No I/O.

use std::sync::Arc;

use opgate_config::{ConfigSource, Plan, Route};
use opgate_proto::bus::{Deployment, Earlier};

use crate::{Fault, Name, Queue, Role, UnitId};

#[derive(Clone, Debug)]
pub struct Revision {
    pub number: u64,
    /// Includes the variable values that `plan` was made with, even if the stored record has none.
    pub source: Arc<ConfigSource>,
    /// Without the sinks that `--force` has dropped since.
    pub plan: Arc<Plan>,
    /// Routes that have no steps, but still have a steps queue. See `Deployment.draining`.
    draining: Vec<String>,
    /// See `Earlier.superseded`.
    superseded: Vec<String>,
    /// See `Earlier.paused`.
    paused: Vec<String>,
}

impl Revision {
    /// Checks the config of a record.
    pub(super) fn check(record: &Deployment) -> Result<Self, Fault> {
        let config: ConfigSource = serde_json::from_slice(&record.bundle)
            .map_err(|error| Fault::damaged("the stored config", format!("{:?}", error.classify())))?;
        let (source, mut plan) = config.resolve().map_err(|_| unusable(&config))?;
        plan.assign_ids(&record.ids);
        for watched in &record.watched {
            plan.watch(&watched.route, &watched.namespace).map_err(Fault::new)?;
        }
        let (number, draining) = (record.revision, record.draining.clone());
        Ok(Self {
            number,
            source: Arc::new(source),
            plan: Arc::new(plan),
            draining,
            superseded: Vec::new(),
            paused: Vec::new(),
        })
    }

    /// Whether the records agree in all that [`Self::check`] reads.
    pub(super) fn is_same(one: &Deployment, other: &Deployment) -> bool {
        (one.revision, &one.bundle, &one.ids) == (other.revision, &other.bundle, &other.ids)
            && (&one.watched, &one.draining) == (&other.watched, &other.draining)
    }

    /// This revision without the sinks dropped since it was replaced, and with its superseded queues noted.
    pub(super) fn as_earlier(&self, earlier: &Earlier) -> Self {
        let mut plan = Plan::clone(&self.plan);
        for route in &mut plan.routes {
            let is_kept = |sink: &&_| !earlier.dropped.contains(&Queue::sink(route, sink).id());
            route.sinks = route.sinks.iter().filter(is_kept).cloned().collect();
            // The route itself stays, because its `stop` still decides what later routes get.
            if route.sinks.is_empty() {
                route.steps.clear();
                route.matcher.follow &= route.stop;
                route.matcher.when.retain(|_| route.stop);
                route.matcher.script.take_if(|_| !route.stop);
            }
        }
        Self {
            plan: Arc::new(plan),
            superseded: earlier.superseded.clone(),
            paused: earlier.paused.clone(),
            ..self.clone()
        }
    }

    /// Every queue that leads to a sink, upstream queues first, with the stage that reads it.
    pub(super) fn queues(&self) -> Vec<(Queue, Role)> {
        let routes = || self.plan.routes.iter().filter(|route| !route.sinks.is_empty());
        let sources = self.plan.sources.iter().filter(|source| routes().any(|route| route.source_id == source.id));
        let changes = sources.map(|source| (Queue::Changes(source.into()), Role::Router));
        let steps = routes().filter(|route| self.has_steps(route));
        let sinks = routes().flat_map(|route| {
            route.sinks.iter().map(move |sink| (Queue::sink(route, sink), Role::of_sink(&sink.kind)))
        });
        changes.chain(steps.map(|route| (Queue::Steps(route.into()), Role::Processor))).chain(sinks).collect()
    }

    /// Who writes the queue. None if this revision does not have it.
    pub fn writer(&self, queue: &Queue) -> Option<UnitId> {
        let router = |route| Queue::Changes(Name::source_of(route)).into();
        match queue {
            Queue::Changes(_) => queue.source_in(&self.plan).map(|source| UnitId::Source(source.into())),
            Queue::Steps(_) => queue.route_in(&self.plan).filter(|route| self.has_steps(route)).map(router),
            Queue::Sink(..) => {
                let (route, _) = queue.sink_in(&self.plan)?;
                Some(if self.has_steps(route) { Queue::Steps(route.into()).into() } else { router(route) })
            }
        }
    }

    pub(super) fn has(&self, queue: &Queue) -> bool {
        self.writer(queue).is_some()
    }

    pub(super) fn is_superseded(&self, queue: &Queue) -> bool {
        self.superseded.contains(&queue.id())
    }

    /// Whether the queue's route was paused when a later revision was applied.
    pub(super) fn was_paused(&self, queue: &Queue) -> bool {
        matches!(queue, Queue::Steps(route) | Queue::Sink(route, _) if self.paused.contains(&route.id))
    }

    /// Whether the queue is the first of such a route.
    pub(super) fn held(&self, queue: &Queue) -> bool {
        self.was_paused(queue) && matches!(self.writer(queue), Some(UnitId::Queue(Queue::Changes(_))))
    }

    fn has_steps(&self, route: &Route) -> bool {
        !route.steps.is_empty() || self.draining.contains(&route.id)
    }
}

/// The fault for a stored config that fails its checks. It omits the problems, since they quote the config.
fn unusable(config: &ConfigSource) -> Fault {
    let replace = "or replace the config with `opgate apply`";
    match config.unset_variables().join(", ") {
        unset if unset.is_empty() => Fault::new("this build cannot use the stored config")
            .fix(format!("run the same release of every service, {replace}")),
        unset => Fault::new(format!("the stored config needs environment variables that are not set: {unset}"))
            .fix(format!("set them for control and restart it, {replace}")),
    }
}
