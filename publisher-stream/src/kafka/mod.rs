//! The `kafka` sink.
//!
//! `message` turns an event into records, `producer` numbers them and sends them in batches, and `errors` says what a
//! broker's answer means. `cluster` knows the brokers and the partitions' leaders, and `connection` talks to one broker.

mod cluster;
mod connection;
mod errors;
mod message;
mod producer;
mod sasl;

use std::collections::HashSet;

pub use message::Message;
use opgate_bus::{Failure, Fault, Outcome};
use opgate_config::Kafka;
use opgate_event::{Event, EventId};
use tokio::sync::Mutex;

use self::{cluster::Cluster, producer::Producer};
use crate::content::Content;

pub struct KafkaSink {
    options: Kafka,
    content: Content,
    state: Mutex<State>,
}

struct State {
    producer: Producer,
    /// The events of the last call that Kafka confirmed, and that come again because an earlier event of their document
    /// failed in another partition. To write them again would put them after later records with their key.
    confirmed: Vec<EventId>,
}

impl KafkaSink {
    pub fn open(options: &Kafka) -> Result<Self, Fault> {
        let state = State { producer: Producer::new(Cluster::new(options)?, options), confirmed: Vec::new() };
        let content = Content::open(&options.message, &options.topic)?;
        Ok(Self { options: options.clone(), content, state: Mutex::new(state) })
    }

    pub async fn deliver(&self, events: &[Event]) -> Vec<Outcome> {
        let state = &mut *self.state.lock().await;
        let (mut outcomes, mut messages, mut places) = (vec![Outcome::Done; events.len()], Vec::new(), Vec::new());
        for (at, event) in events.iter().enumerate() {
            if let Some(found) = state.confirmed.iter().position(|id| *id == event.id) {
                state.confirmed.swap_remove(found);
                continue;
            }
            match Message::of(event, &self.options, &self.content) {
                Ok(Some(message)) => {
                    messages.push(message);
                    places.push(at);
                }
                Ok(None) => outcomes[at] = Outcome::Skipped,
                Err(fault) => outcomes[at] = Failure::DeadLetter(fault).into(),
            }
        }
        for (at, outcome) in places.into_iter().zip(state.producer.send(&messages).await) {
            outcomes[at] = outcome;
        }
        state.confirmed = confirmed_after_failures(events, &outcomes);
        outcomes
    }
}

fn confirmed_after_failures(events: &[Event], outcomes: &[Outcome]) -> Vec<EventId> {
    let (mut failed, mut confirmed) = (HashSet::new(), Vec::new());
    for (event, outcome) in events.iter().zip(outcomes) {
        match outcome {
            Outcome::Failed(Failure::Outage(_) | Failure::Denied(_)) => _ = failed.insert(event.document_hash()),
            Outcome::Done if !failed.is_empty() && failed.contains(&event.document_hash()) => confirmed.push(event.id),
            _ => {}
        }
    }
    confirmed
}

/// Logs in, and looks the topic up if its name is fixed. It creates none.
pub async fn probe(options: &Kafka) -> Result<(), Fault> {
    Content::open(&options.message, &options.topic)?;
    let topic = options.topic.as_literal().map(opgate_debezium::topic_name);
    Cluster::new(options)?.check(topic.as_deref()).await.map_err(|failure| failure.fault().clone())
}
