//! The Kafka cluster and the NATS server that the `kafka` and `nats` sinks write to. The ledger judges what they hold.

use std::time::Duration;

use opgate_tests::ledger::Ledger;
use opgate_tests::{JetStream, Kafka, KafkaConsumer, Nats, Webhook};
use serde_json::json;
use tokio::time::sleep;

/// The names of the routes, the topic and the stream.
pub const KAFKA: &str = "kafka";
pub const NATS: &str = "nats";
/// The mock keeps about 5 MB of each, which must cover the longest that the consumer is behind.
const PARTITIONS: usize = 24;
const PRODUCE: i32 = 0;
const NOT_ENOUGH_REPLICAS: i32 = 19;

pub struct Streams {
    pub kafka: Kafka,
    pub nats: Nats,
    _readers: (KafkaConsumer, Webhook, JetStream),
}

impl Streams {
    pub async fn start(ledger: &Ledger) -> Self {
        let (kafka, nats, hook) = tokio::join!(Kafka::start(3), Nats::start(), Webhook::start());
        [KAFKA, NATS].iter().for_each(|sink| ledger.open(sink));
        kafka.create_topic(KAFKA, PARTITIONS);
        ledger.watch(&hook);
        let (consumer, ledger) = (kafka.forward(KAFKA, PARTITIONS, &format!("{}/{KAFKA}", hook.url())), ledger.clone());
        let stream = JetStream::follow(&nats.url(), JetStream::config(NATS), move |message| {
            ledger.receive(NATS, &serde_json::from_slice(&message.payload).unwrap());
        })
        .await;
        Self { _readers: (consumer, hook, stream), kafka, nats }
    }

    /// A broker refuses a batch and goes down, and the partitions get other leaders. The NATS server hangs meanwhile.
    pub async fn fail(&self, outage: Duration, random: &mut fastrand::Rng) {
        let broker = random.i32(1..=3);
        self.nats.node(0).freeze();
        self.kafka.call(json!(["broker_push_request_error_rtts", broker, PRODUCE, 1, NOT_ENOUGH_REPLICAS, 0]));
        sleep(outage / 4).await;
        self.kafka.call(json!(["broker_set_down", broker]));
        sleep(outage / 2).await;
        for partition in 0..PARTITIONS {
            self.kafka.call(json!(["partition_set_leader", KAFKA, partition, random.i32(1..=3)]));
        }
        sleep(outage / 4).await;
        self.kafka.call(json!(["broker_set_up", broker]));
        self.nats.node(0).thaw();
    }
}
