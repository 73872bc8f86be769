//! The `rest` and `log` sinks.
//!
//! For a call from the runner, `destination` says which requests each event causes, `request` groups them and writes
//! their bodies, `endpoint` sends them, and `reply` says what each answer means. The runner does all retrying.

mod destination;
mod endpoint;
mod log;
mod pace;
mod preview;
mod probe;
mod reply;
mod request;
mod signature;
mod webhook;

use std::sync::Arc;

use opgate_bus::{Bus, Fault, Limits, Outcome, Queue, Role, Serving, Stage, Worker};
use opgate_config::{Plan, SinkKind};
use opgate_event::{Event, Purpose};
pub use preview::{Preview, preview};
pub use probe::{check_options, probe};

use crate::{log::Logger, webhook::Webhook};

pub fn serve(bus: Bus) -> Serving {
    Box::pin(async move { bus.serve(Publisher).await })
}

struct Publisher;

enum Sink {
    Webhook(Box<Webhook>),
    Log(Logger),
}

impl Stage for Publisher {
    const ROLE: Role = Role::Rest;
    type Worker = Sink;

    async fn open(&self, _: &Bus, plan: &Arc<Plan>, queue: &Queue) -> Result<Sink, Fault> {
        let gone = || Fault::new("the config has no `rest` or `log` sink for this queue");
        let (route, sink) = queue.sink_in(plan).ok_or_else(gone)?;
        let name = format!("{}/{}", route.name, sink.name);
        match &sink.kind {
            SinkKind::Rest(options) => {
                // Only a target script's find helpers need the source, so this service may well lack its variable.
                let uri = plan.source(&route.source).and_then(|source| source.uri.resolve().ok());
                Ok(Sink::Webhook(Webhook::open(name, options, uri.map(|uri| opgate_mongo::finder(&uri)))?.into()))
            }
            SinkKind::Log(options) => Ok(Sink::Log(Logger::new(name, options))),
            SinkKind::Elastic(_) | SinkKind::Stats(_) => Err(gone()),
        }
    }
}

impl Worker for Sink {
    fn limits(&self) -> Limits {
        match self {
            Self::Webhook(webhook) => webhook.limits(),
            Self::Log(_) => Logger::LIMITS,
        }
    }

    async fn handle(&self, events: &[Event]) -> Vec<Outcome> {
        match self {
            Self::Webhook(webhook) => webhook.deliver(events).await,
            Self::Log(logger) => events.iter().map(|event| logger.write(event)).collect(),
        }
    }
}

/// Whether the outside world hears of it. The rest is for the sinks that mirror a route.
fn is_delivered(event: &Event) -> bool {
    event.purpose() == Purpose::Deliver && !event.excluded && !event.op.is_marker()
}
