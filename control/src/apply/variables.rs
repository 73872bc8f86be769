//! A config's variables: the values that control resolves, and the secrets that the services must have.

use std::collections::{BTreeSet, HashSet};

use futures::future::join_all;
use opgate_bus::{Deployed, Name, Queue, Role, UnitId};
use opgate_config::{ConfigSource, Plan, Step};
use tokio::task::block_in_place;
use tonic::Status;

use crate::{Control, unavailable};

/// The config in force, resolved with this process's variables. Keeps the stored values if it is invalid with these.
pub(super) fn resolve_again(old: &Deployed) -> (ConfigSource, Plan) {
    let mut unresolved = old.source().clone();
    unresolved.values.clear();
    block_in_place(|| unresolved.resolve()).unwrap_or_else(|_| {
        let unset = unresolved.unset_variables().join(", ");
        let cause = if unset.is_empty() { "a new value is not valid".to_owned() } else { format!("not set: {unset}") };
        tracing::warn!("the config keeps the stored values of its variables; {cause}");
        (old.source().clone(), Plan::clone(&old.plan))
    })
}

/// A variable without which the owner of a source or a queue cannot work.
#[derive(PartialEq, Eq, Hash)]
struct Need {
    unit: UnitId,
    role: Role,
    variable: String,
}

impl Control {
    /// Fails if a running service lacks a variable that it needs under `new`. What it needed for the same source or
    /// queue under `old` does not count, so that one missing variable does not stand in the way of other changes.
    pub(super) async fn check_variables(&self, old: &Deployed, new: &Deployed) -> Result<(), Status> {
        let added = block_in_place(|| {
            let before = HashSet::<_>::from_iter(needs(old));
            Vec::from_iter(needs(new).into_iter().filter(|need| !before.contains(need)))
        });
        if added.is_empty() {
            return Ok(());
        }
        let ask = async |(stage, process): &(String, String)| {
            let own = Vec::from_iter(added.iter().filter(|need| need.role.name() == stage));
            let names = Vec::from_iter(own.iter().map(|need| need.variable.as_str()));
            if names.is_empty() {
                return Vec::new();
            }
            let unset = self.bus.variables_unset_in(process, &names).await.unwrap_or_else(|| {
                tracing::warn!("the {stage} {process} did not say which variables it has");
                Vec::new()
            });
            let describe = |Need { unit, role, variable }: &Need| {
                format!("{} ({process}) lacks {variable}, which {unit} needs", role.service())
            };
            own.into_iter().filter(|need| unset.contains(&need.variable)).map(describe).collect()
        };
        let replicas = self.bus.replicas().await.map_err(unavailable)?;
        let lacks = BTreeSet::from_iter(join_all(replicas.iter().map(ask)).await.concat());
        if lacks.is_empty() {
            return Ok(());
        }
        Err(Status::failed_precondition(format!(
            "{}; nothing was applied. Restart the service with the environment variable set, and apply again",
            Vec::from_iter(lacks.into_iter().take(10)).join("; ")
        )))
    }
}

fn needs(deployed: &Deployed) -> Vec<Need> {
    let (plan, secrets, mut needs) = (&deployed.plan, deployed.source().secret_variables(), Vec::new());
    let mut add = |unit: UnitId, part: &str| {
        let Some((_, role)) = deployed.unit(&unit) else { return };
        let variables = secrets.iter().filter(|(path, _)| path.starts_with(part)).flat_map(|(_, names)| names);
        needs.extend(variables.map(|name| Need { unit: unit.clone(), role: *role, variable: name.clone() }));
    };
    for source in &plan.sources {
        add(UnitId::Source(source.into()), &format!("/sources/{}/", source.name));
    }
    for (at, route) in plan.routes.iter().enumerate() {
        let source = format!("/sources/{}/", route.source);
        let state = if plan.state.uri.is_some() { "/state/" } else { &source };
        if route.matcher.has_state() {
            add(Queue::Changes(Name::source_of(route)).into(), state);
            // The next queue's reader finishes a match that the router has deferred.
            add(Queue::Steps(route.into()).into(), state);
            for sink in route.sinks.iter().filter(|_| route.steps.is_empty()) {
                add(Queue::sink(route, sink).into(), state);
            }
        }
        add(Queue::Steps(route.into()).into(), &format!("/routes/{at}/steps/"));
        if plan.live_joins(route).iter().any(|join| join.has_records()) {
            add(Queue::Steps(route.into()).into(), state);
            add(UnitId::Source(Name::source_of(route)), state);
        }
        if route.holding_step().is_some() || route.unwinds() {
            add(Queue::Steps(route.into()).into(), state);
        }
        if route.steps.iter().any(reads_source) || route.has_timer() {
            add(Queue::Steps(route.into()).into(), &source);
        }
        if route.steps.iter().any(|step| step.caches_in_state()) {
            add(Queue::Steps(route.into()).into(), state);
        }
        for (index, sink) in route.sinks.iter().enumerate() {
            add(Queue::sink(route, sink).into(), &format!("/routes/{at}/sinks/{index}/"));
            if sink.needs.state || (sink.keeps_documents() && route.unwinds()) {
                add(Queue::sink(route, sink).into(), state);
            }
        }
    }
    needs
}

/// Whether the step reads the source. A script may do so too, but that cannot be known before it runs.
fn reads_source(step: &Step) -> bool {
    step.fetches_documents() || step.searches().is_some()
}
