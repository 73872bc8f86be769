//! Runs the `kafka` and `nats` sinks.
//!
//! Each takes one call at a time, on the queue's owner, and so gets its events in the queue's order. It sends a call's
//! events together, in as few `rounds` as that order allows. Its only failures are outages and dead letters, which keep that order.

mod content;
mod kafka;
mod nats;
mod preview;
mod rounds;

use std::sync::Arc;

use opgate_bus::{Bus, Fault, Limits, Outcome, Queue, Role, Serving, Stage, Worker};
use opgate_config::{Plan, SinkKind, Tls};
use opgate_event::Event;
pub use preview::client;

use crate::{kafka::KafkaSink, nats::NatsSink};

const LIMITS: Limits = Limits { max_events: 2048, max_bytes: 2 << 20, concurrency: 1, shareable: false };

pub fn serve(bus: Bus) -> Serving {
    Box::pin(async move { bus.serve(opgate_match::Matching(Publisher)).await })
}

struct Publisher;

enum Sink {
    Kafka(Box<KafkaSink>),
    Nats(Box<NatsSink>),
}

impl Stage for Publisher {
    const ROLE: Role = Role::Stream;
    type Worker = Sink;

    async fn open(&self, _: &Bus, plan: &Arc<Plan>, queue: &Queue) -> Result<Sink, Fault> {
        let gone = || Fault::new("the config has no `kafka` or `nats` sink for this queue");
        let (route, sink) = queue.sink_in(plan).ok_or_else(gone)?;
        match &sink.kind {
            SinkKind::Kafka(options) => Ok(Sink::Kafka(KafkaSink::open(options)?.into())),
            SinkKind::Nats(options) => {
                Ok(Sink::Nats(NatsSink::open(options, nats::id_suffix(plan, route, sink))?.into()))
            }
            _ => Err(gone()),
        }
    }
}

impl Worker for Sink {
    fn limits(&self) -> Limits {
        LIMITS
    }

    async fn handle(&self, events: &[Event]) -> Vec<Outcome> {
        match self {
            Self::Kafka(sink) => sink.deliver(events).await,
            Self::Nats(sink) => sink.deliver(events).await,
        }
    }
}

/// The settings that webhooks have, without HTTP's protocol name.
fn tls_config(tls: &Tls) -> Result<rustls::ClientConfig, Fault> {
    let mut config = opgate_http::tls_config(tls)?;
    config.alpn_protocols.clear();
    Ok(config)
}
