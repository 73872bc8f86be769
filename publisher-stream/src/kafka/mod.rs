//! The `kafka` sink.
//!
//! `message` turns an event into records, `producer` sends them in batches with the numbers that `partition` keeps, and
//! `errors` says what a broker's answer means. `cluster` knows the brokers and the partitions' leaders, and `connection`
//! talks to one broker.

mod cluster;
mod connection;
mod errors;
mod message;
mod partition;
mod producer;
mod sasl;

pub use message::Message;
use opgate_bus::{Failure, Fault, Outcome};
use opgate_config::Kafka;
use opgate_event::Event;
use tokio::sync::Mutex;

use self::{cluster::Cluster, producer::Producer};
use crate::{content::Content, rounds::rounds};

pub struct KafkaSink {
    options: Kafka,
    content: Content,
    producer: Mutex<Producer>,
}

impl KafkaSink {
    pub fn open(options: &Kafka) -> Result<Self, Fault> {
        let producer = Mutex::new(Producer::new(Cluster::new(options)?, options));
        let content = Content::open(&options.message, &options.topic)?;
        Ok(Self { options: options.clone(), content, producer })
    }

    pub async fn deliver(&self, events: &[Event]) -> Vec<Outcome> {
        let mut outcomes = vec![Outcome::Done; events.len()];
        let (mut messages, mut places) = (Vec::<Message>::new(), Vec::<usize>::new());
        for (at, event) in events.iter().enumerate() {
            match Message::of(event, &self.options, &self.content) {
                Ok(Some(message)) => {
                    messages.push(message);
                    places.push(at);
                }
                Ok(None) => outcomes[at] = Outcome::Skipped,
                Err(fault) => outcomes[at] = Failure::DeadLetter(fault).into(),
            }
        }
        let channels = messages.iter().map(|message| (message.topic.as_str(), message.key.as_deref()));
        let rounds = rounds(places.iter().map(|at| &events[*at]).zip(channels), self.options.message.order_by.as_ref());
        let sent = self.producer.lock().await.send(&messages, rounds).await;
        for (at, outcome) in places.into_iter().zip(sent) {
            outcomes[at] = outcome;
        }
        outcomes
    }
}

/// Logs in, and looks the topic up if its name is fixed. It creates none.
pub async fn probe(options: &Kafka) -> Result<(), Fault> {
    Content::open(&options.message, &options.topic)?;
    let topic = options.topic.as_literal().map(opgate_debezium::topic_name);
    Cluster::new(options)?.check(topic.as_deref()).await.map_err(|failure| failure.fault().clone())
}
