//! Runs the steps of each route, and passes the resulting events to the route's sinks.

mod batch;
mod chain;
mod hold;
mod state;
mod steps;
mod test_finder;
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
        let mut limits = Limits::computing();
        if self.chain.is_serial() {
            // Larger calls make up for the round trips that no other call overlaps.
            let (max_events, max_bytes) = (2 * limits.max_events, 2 * limits.max_bytes);
            limits = Limits { max_events, max_bytes, concurrency: 1, shareable: false };
        }
        steps::api::limits(self.chain.route(), limits)
    }

    async fn handle(&self, events: &[Event]) -> Vec<Outcome> {
        let mut results = self.chain.run_numbered(events.to_vec()).await.0.into_iter().peekable();
        let outcome = |(at, input): (usize, &Event)| {
            let (mut forward, mut failure) = (Forward::default(), None);
            while let Some((_, mut processed)) = results.next_if(|(of, _)| *of == at) {
                // If any result must be tried again, the whole event is.
                failure = match (failure, processed.failure.take()) {
                    (Some(Failure::DeadLetter(_)), Some(new)) if !matches!(new, Failure::DeadLetter(_)) => Some(new),
                    (first, new) => first.or(new),
                };
                self.address(processed, input, &mut forward);
            }
            match failure {
                None if forward.to.is_empty() => Outcome::Skipped,
                None => Outcome::Forward(forward),
                Some(Failure::DeadLetter(fault)) if !forward.to.is_empty() => {
                    Outcome::Forward(Forward { rejected: vec![(self.chain.route().id.clone(), fault)], ..forward })
                }
                Some(failure) => failure.into(),
            }
        };
        events.iter().enumerate().map(outcome).collect()
    }
}

impl RouteWorker {
    /// Adds a copy of the result for each of its sinks.
    fn address(&self, Processed { event, sinks, .. }: Processed, input: &Event, forward: &mut Forward) {
        let (is_same, is_item) = (event.document == input.document, event.parent_key().is_some());
        let addressed = |(sink, event): (usize, Event)| {
            let original = match (is_same, self.chain.route().sinks[sink].mirrors()) {
                _ if self.chain.route().steps.iter().any(|step| step.hides_fields()) => OriginalDocument::Unknown,
                // Each item would carry the whole array.
                _ if is_item => OriginalDocument::Unknown,
                (true, _) => OriginalDocument::Same,
                (false, false) => OriginalDocument::Replaced(input.document.clone()),
                (false, true) => OriginalDocument::Unknown,
            };
            (Target::Sink { route: self.route, sink }, Event { original, ..event })
        };
        let copies = std::iter::repeat_n(event, sinks.len());
        forward.to.extend(sinks.into_iter().zip(copies).map(addressed));
    }
}
