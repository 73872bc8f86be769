//! The sinks of `publisher-stream`, as the suite sees them.

use std::time::Duration;

use async_nats::jetstream::stream::Config;
use mongodb::Database;
use opgate_tests::{JetStream, KafkaConsumer, Mongo, Opgate, Relay};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{SECRET, Subject};

pub struct Kafka(opgate_tests::Kafka, KafkaConsumer);

impl Subject for Kafka {
    async fn open(_: &Mongo, _: &Database) -> Self {
        let kafka = opgate_tests::Kafka::start(3).await;
        kafka.create_topic("items", 4);
        let consumer = kafka.consumer("items", 4);
        Self(kafka, consumer)
    }

    fn config(&self) -> (String, String) {
        let options = "topic: items, headers: {token: '${TARGET}'}, max_record_size: 3MiB";
        (format!("kafka: {{brokers: '{}', {options}}}", self.0.brokers()), SECRET.into())
    }

    async fn events(&self, _: &Opgate) -> Vec<Value> {
        self.1.values()
    }

    fn set_reachable(&self, reachable: bool) -> bool {
        self.0.set_up(reachable);
        true
    }
}

pub struct Nats {
    stream: JetStream,
    relay: Relay,
    _server: opgate_tests::Nats,
}

impl Subject for Nats {
    async fn open(_: &Mongo, _: &Database) -> Self {
        let settings = NamedTempFile::new().unwrap();
        std::fs::write(&settings, "max_payload: 4MB").unwrap();
        let server =
            opgate_tests::Nats::with_arguments(&["--auth", SECRET, "-c", settings.path().to_str().unwrap()]).await;
        let address = server.url().replace("nats://", "");
        // The suite expects a replay to come again, so the stream must have forgotten its ids.
        let config = Config { duplicate_window: Duration::from_millis(100), ..JetStream::config("shop") };
        let stream = JetStream::create(&format!("nats://{SECRET}@{address}"), config).await;
        Self { stream, relay: Relay::before(&address).await, _server: server }
    }

    fn config(&self) -> (String, String) {
        let sink = "nats: {url: '${TARGET}', subject: 'shop.{collection}.{op}'}";
        (sink.into(), format!("nats://{SECRET}@{}", self.relay.address))
    }

    async fn events(&self, _: &Opgate) -> Vec<Value> {
        self.stream.values()
    }

    fn set_reachable(&self, reachable: bool) -> bool {
        self.relay.set_open(reachable);
        true
    }
}
