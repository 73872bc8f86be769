//! What the end-to-end tests, the demo and the benchmark stand on: real servers and Opgate as real processes.
//!
//! Everything listens on loopback, on a free port, and ends with the process that started it. A helper that cannot
//! do its job panics with the cause, so a missing server fails the test.

mod chart;
mod debezium;
mod disk;
mod embedder;
pub mod interface;
mod jetstream;
mod kafka;
pub mod ledger;
mod micromamba;
mod mongo;
mod names;
mod nats;
mod opgate;
mod process;
pub mod programs;
mod prometheus;
mod relay;
mod release;
mod s3;
mod search;
mod tls;
mod usage;
mod wait;
mod webhook;

pub use chart::Chart;
pub use debezium::{Debezium, DebeziumRecord};
pub use disk::SmallDisk;
pub use embedder::Embedder;
pub use jetstream::JetStream;
pub use kafka::{Kafka, KafkaConsumer};
pub use mongo::{Mongo, MongoOptions, ServerRules, StandIn};
pub use names::{fixture, free_port, repository, unique};
pub use nats::Nats;
pub use opgate::{Opgate, STAGES, binaries, opgate};
pub use process::{Output, Process, output, show_logs_only_on_panic};
pub use prometheus::Prometheus;
pub use relay::Relay;
pub use release::Release;
pub use s3::S3;
pub use search::Search;
pub use tls::Authority;
pub use usage::Usage;
pub use wait::{eventually, eventually_eq, until, within};
pub use webhook::{Reply, Request, Webhook};

/// An HTTP client that ignores proxy variables and gives up after a minute.
pub fn http() -> reqwest::Client {
    // Reading the system's trust store is slow, and loopback servers have no use for it.
    let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]);
    builder.timeout(std::time::Duration::from_secs(60)).build().expect("an HTTP client")
}
