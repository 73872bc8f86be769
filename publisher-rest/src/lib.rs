//! Runs the `rest` sink, and every sink that needs no client and so has its own `write`, such as `log`.
//!
//! For a call from the runner, `destination` says which requests each event causes, `content` fills in their
//! templates, `request` groups them, and an [`opgate_http::Endpoint`] sends them. The runner does all retrying.
//! With a `target` script, `hosts` first gives each host its own copy of an event.

mod content;
mod destination;
mod hosts;
mod preview;
mod probe;
mod request;
mod webhook;

use std::sync::Arc;

use opgate_bus::{Bus, Fault, Limits, Outcome, Queue, Role, Serving, Stage, Worker};
use opgate_config::{Plan, SinkKind};
use opgate_event::Event;
pub use preview::client;
pub use probe::probe;

use crate::{destination::is_delivered, webhook::Webhook};

/// A list that needs no allocation when a call has one event and one request.
type Few<T> = smallvec::SmallVec<[T; 1]>;

pub fn serve(bus: Bus) -> Serving {
    Box::pin(async move { bus.serve(opgate_match::Matching(Publisher)).await })
}

struct Publisher;

enum Sink {
    Webhook(Box<Webhook>),
    /// `route/sink`, and a kind that has its own `write`.
    Direct(String, Box<SinkKind>),
}

impl Stage for Publisher {
    const ROLE: Role = Role::Rest;
    const IGNORES_OTHER_ROUTES: bool = true;
    type Worker = Sink;

    async fn open(&self, bus: &Bus, plan: &Arc<Plan>, queue: &Queue) -> Result<Sink, Fault> {
        let gone = || Fault::new("the config has no sink for this queue");
        let (route, sink) = queue.sink_in(plan).ok_or_else(gone)?;
        match &sink.kind {
            SinkKind::Rest(options) => {
                // Only a target script's find helpers need the source, so this service may well lack its variable.
                let uri = plan.source(&route.source).and_then(|source| source.uri.resolve().ok());
                let finder = uri.map(|uri| opgate_mongo::finder(&uri));
                Ok(Sink::Webhook(
                    Webhook::open(route.address(sink), options, finder)?.recording_in(bus.delivery_log(queue)).into(),
                ))
            }
            kind => Ok(Sink::Direct(format!("{}/{}", route.name, sink.name), kind.clone().into())),
        }
    }
}

impl Worker for Sink {
    fn limits(&self) -> Limits {
        match self {
            Self::Webhook(webhook) => webhook.limits(),
            // One call at a time, on the queue's owner, so that one process writes all the events in order.
            Self::Direct(..) => Limits { max_events: 256, max_bytes: 1 << 20, concurrency: 1, shareable: false },
        }
    }

    fn records_attempts(&self) -> bool {
        matches!(self, Self::Webhook(_))
    }

    fn concurrency_per_host(&self) -> Option<usize> {
        if let Self::Webhook(webhook) = self { webhook.per_host } else { None }
    }

    async fn split(&self, events: &[Event]) -> Result<Vec<Event>, Fault> {
        if let Self::Webhook(webhook) = self { webhook.split(events).await } else { Ok(events.to_vec()) }
    }

    async fn handle(&self, events: &[Event]) -> Vec<Outcome> {
        match self {
            Self::Webhook(webhook) => webhook.deliver(events).await,
            Self::Direct(name, kind) => {
                let delivered: Vec<_> = events.iter().filter(|event| is_delivered(event)).collect();
                let written =
                    (!delivered.is_empty()).then(|| tokio::task::block_in_place(|| kind.write(name, &delivered)));
                let outcome = written.and_then(Result::err).map_or(Outcome::Done, Outcome::Failed);
                let of = |event| if is_delivered(event) { outcome.clone() } else { Outcome::Skipped };
                events.iter().map(of).collect()
            }
        }
    }
}
