//! Runs one event through the router, the steps and the sinks' own code, but sends nothing.

use opgate_bus::{Fault, Target};
use opgate_config::{Plan, Preview, PreviewInput};
use opgate_control::preview::previews;
use opgate_event::Event;
use opgate_processor::{Chain, Processed, empty_finder};
use opgate_router::{Followed, Routes};

/// One thing that a sink would do, or the cause of a dead letter.
pub type Action = Result<Preview, Fault>;

/// What each sink of the plan would do, by `route/sink`.
pub async fn run(plan: &Plan, event: &Event) -> Result<Vec<(String, Vec<Action>)>, Fault> {
    let routes = Routes::new(plan, &event.namespace.source, empty_finder);
    let routed = routes.decide(std::slice::from_ref(event), &mut Followed::default()).await?.remove(0);
    let mut results = Vec::new();
    for (index, route) in plan.routes.iter().enumerate() {
        let rejected = routed.rejected.iter().find(|(name, _)| *name == route.id);
        let mut fault = rejected.map(|(_, fault)| fault.clone());
        let mut arrived = vec![None; route.sinks.len()];
        for (target, event) in &routed.to {
            match *target {
                Target::Sink { route, sink } if route == index => arrived[sink] = Some(event.clone()),
                Target::Steps { route: to } if to == index => {
                    let Processed { event, sinks, failure } =
                        Chain::offline(route).run(vec![event.clone()]).await.remove(0);
                    sinks.into_iter().for_each(|sink| arrived[sink] = Some(event.clone()));
                    fault = fault.or(failure.map(|failure| failure.fault().clone()));
                }
                Target::Sink { .. } | Target::Steps { .. } => {}
            }
        }
        for (sink, event) in route.sinks.iter().zip(arrived) {
            let previews = match event {
                Some(event) => previews(sink, PreviewInput { plan, route, event: &event, finder: empty_finder() })
                    .await
                    .map_or_else(|fault| vec![Err(fault)], |all| all.into_iter().map(Ok).collect()),
                None => fault.iter().cloned().map(Err).collect(),
            };
            results.push((format!("{}/{}", route.name, sink.name), previews));
        }
    }
    Ok(results)
}
