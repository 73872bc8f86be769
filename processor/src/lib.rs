//! Runs the steps of each route, and passes the resulting events to the route's sinks.

mod batch;
mod chain;
mod hold;
mod state;
mod steps;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use chain::{Chain, Processed, empty_finder};
pub use hold::{Documents, OfflineHold};
use opgate_bus::{Bus, Failure, Fault, Forward, Limits, Outcome, Queue, Role, Serving, Stage, Target, Worker};
use opgate_config::Plan;
use opgate_event::{Event, OriginalDocument};

pub fn serve(bus: Bus) -> Serving {
    Box::pin(async move { bus.serve(hold::Holding(opgate_match::Matching(Processor))).await })
}

struct Processor;

struct RouteWorker {
    /// The route's index in the plan.
    route: usize,
    chain: Chain,
}

impl Stage for Processor {
    const ROLE: Role = Role::Processor;
    type Worker = RouteWorker;

    async fn open(&self, bus: &Bus, plan: &Arc<Plan>, queue: &Queue) -> Result<RouteWorker, Fault> {
        let route = plan.routes.iter().position(|route| matches!(queue, Queue::Steps(name) if name.id == route.id));
        let route = route.ok_or_else(|| Fault::new("the config has no route for this queue"))?;
        Ok(RouteWorker { route, chain: Chain::open(bus, plan, &plan.routes[route])? })
    }
}

impl Worker for RouteWorker {
    fn limits(&self) -> Limits {
        steps::api::limits(self.chain.route(), Limits::computing())
    }

    async fn handle(&self, events: &[Event]) -> Vec<Outcome> {
        self.chain
            .run(events.to_vec())
            .await
            .into_iter()
            .zip(events)
            .map(|(processed, input)| self.outcome(processed, input))
            .collect()
    }
}

impl RouteWorker {
    fn outcome(&self, Processed { event, sinks, failure }: Processed, input: &Event) -> Outcome {
        let rejected = match failure {
            None if sinks.is_empty() => return Outcome::Skipped,
            None => Vec::new(),
            Some(Failure::DeadLetter(fault)) if !sinks.is_empty() => vec![(self.chain.route().id.clone(), fault)],
            Some(failure) => return failure.into(),
        };
        let is_same = event.document == input.document;
        let addressed = |(sink, event): (usize, Event)| {
            let original = match (is_same, self.chain.route().sinks[sink].mirrors()) {
                _ if self.chain.route().steps.iter().any(|step| step.hides_fields()) => OriginalDocument::Unknown,
                (true, _) => OriginalDocument::Same,
                (false, false) => OriginalDocument::Replaced(input.document.clone()),
                (false, true) => OriginalDocument::Unknown,
            };
            (Target::Sink { route: self.route, sink }, Event { original, ..event })
        };
        let copies = std::iter::repeat_n(event, sinks.len());
        Outcome::Forward(Forward { to: sinks.into_iter().zip(copies).map(addressed).collect(), rejected })
    }
}
