//! Runs one event through the router, the steps and the sinks' own code, but sends nothing.

use opgate_bus::{Fault, Target};
use opgate_config::{Plan, Route, Sink, SinkKind};
use opgate_event::{
    Event,
    json::{self, Format},
};
use opgate_processor::{Chain, Processed, empty_finder};
use opgate_publisher_stats::Effect;
use opgate_router::{Followed, Routes};

/// One thing that a sink would do.
pub enum Preview {
    Request(opgate_publisher_rest::Preview),
    Write(opgate_publisher_elastic::Preview),
    /// The JSON that is written or counted.
    Noted(Vec<u8>),
    Uncounted,
    DeadLetter(Fault),
}

/// What each sink of the plan would do, by `route/sink`.
pub async fn run(plan: &Plan, event: &Event) -> Result<Vec<(String, Vec<Preview>)>, Fault> {
    let routes = Routes::new(plan, &event.namespace.source, empty_finder());
    let routed = routes.decide(std::slice::from_ref(event), &mut Followed::default()).await?.remove(0);
    let mut results = Vec::new();
    for (place, route) in plan.routes.iter().enumerate() {
        let rejected = routed.rejected.iter().find(|(name, _)| *name == route.id);
        let mut fault = rejected.map(|(_, fault)| fault.clone());
        let mut arrived = vec![None; route.sinks.len()];
        for (target, event) in &routed.to {
            match *target {
                Target::Sink { route, sink } if route == place => arrived[sink] = Some(event.clone()),
                Target::Steps { route: to } if to == place => {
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
                Some(event) => {
                    previews(plan, route, sink, &event).await.unwrap_or_else(|fault| vec![Preview::DeadLetter(fault)])
                }
                None => fault.iter().cloned().map(Preview::DeadLetter).collect(),
            };
            results.push((format!("{}/{}", route.name, sink.name), previews));
        }
    }
    Ok(results)
}

async fn previews(plan: &Plan, route: &Route, sink: &Sink, event: &Event) -> Result<Vec<Preview>, Fault> {
    let by_changes = plan.source(&route.source).is_some_and(|source| route.has_only_changes(source));
    Ok(match &sink.kind {
        SinkKind::Rest(options) => opgate_publisher_rest::preview(options, event, empty_finder())
            .await?
            .into_iter()
            .map(Preview::Request)
            .collect(),
        SinkKind::Elastic(options) => {
            opgate_publisher_elastic::preview(route, options, event)?.into_iter().map(Preview::Write).collect()
        }
        SinkKind::Stats(options) => match opgate_publisher_stats::effect(options, by_changes, event) {
            Effect::None => Vec::new(),
            Effect::Place(_) | Effect::Move(_) => {
                let document = event.document.as_ref().map_or(opgate_event::Value::NULL, |document| document.value());
                vec![Preview::Noted(json::to_string(document, Format::Plain).into_bytes())]
            }
            Effect::Remove => vec![Preview::Uncounted],
            Effect::Reject(fault) => return Err(fault),
        },
        kind => vec![Preview::Noted(kind.preview(event)?)],
    })
}
