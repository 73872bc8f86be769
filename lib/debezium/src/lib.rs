//! `format: debezium`: the keys and values of Debezium's MongoDB connector with Kafka Connect's JSON converter, byte
//! for byte, written straight from raw BSON. `tests/tests/e2e/debezium` compares them with the real connector's.
//! Also the import of a connector's config.

mod embedded;
mod encoder;
mod envelope;
mod flat;
mod import;
mod java;
mod shape;
#[cfg(test)]
mod tests;

pub use encoder::{Encoder, has_record, topic_name};
pub use import::import;
