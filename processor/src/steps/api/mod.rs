//! The steps that call an API: `http` and `embed`.

mod cache;
mod embed;
mod embeddings;
mod evidence;
mod http;
mod stand_in;
mod vectors;

pub use embed::Embed;
pub use http::Http;
use opgate_bus::{Failure, Fault, Limits};
use opgate_config::{NamespacePattern, Route, Step};
use opgate_event::{DocBuilder, Event, Value, apply_changes};
pub use stand_in::StandIn;

/// Fits a route's calls to its steps that call an API. A call then makes about one request, as a sink's does, so that
/// it ends soon and a slow answer delays few events.
pub fn limits(route: &Route, limits: Limits) -> Limits {
    let needs = route.steps.iter().filter_map(|step| match step {
        Step::Http(step) => Some((1, step.concurrency, step.endpoint.rate_limit)),
        Step::Embed(step) => Some((step.batch_size, step.concurrency, step.endpoint.rate_limit)),
        _ => None,
    });
    let needs = needs.map(|(events, requests, rate)| {
        (events, requests.min(rate.map_or(usize::MAX, opgate_http::useful_concurrency)), rate.is_some())
    });
    let narrowest = needs.reduce(|a, b| (a.0.min(b.0), a.1.min(b.1), a.2 || b.2));
    let Some((events, requests, is_paced)) = narrowest else { return limits };
    // A route that must have one call at a time makes its requests together, within the call.
    let (max_events, concurrency) = if limits.concurrency == 1 { (events * requests, 1) } else { (events, requests) };
    // A rate limit is kept within one process, so other replicas must not help.
    Limits { max_events, concurrency, shareable: limits.shareable && !is_paced, ..limits }
}

fn applies(namespaces: &[NamespacePattern], event: &Event) -> bool {
    let matches = |pattern: &NamespacePattern| pattern.matches(&event.namespace.db, &event.namespace.collection);
    event.document.is_some() && (namespaces.is_empty() || namespaces.iter().any(matches))
}

fn set_field(event: &mut Event, path: &str, value: Value<'_>) {
    let mut changes = DocBuilder::new();
    changes.document("updated", |updated| updated.push(path, value));
    let changes = changes.finish();
    event.document = event.document.as_ref().map(|document| apply_changes(document, &changes));
}

/// Puts the step's name before the cause.
fn named(step: &str, mut failure: Failure) -> Failure {
    let old = failure.fault();
    let mut fault = crate::batch::step_fault(step, old.cause(), old.remedy());
    fault = old.wait().into_iter().fold(fault, Fault::retry_after);
    fault = old.retry_limit().into_iter().fold(fault, Fault::retry_for);
    fault.set_response(old.response());
    *failure.fault_mut() = fault;
    failure
}
