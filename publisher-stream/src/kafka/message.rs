//! An event's records, their partition, and a batch of them as Kafka stores it. No I/O.

use bytes::{Bytes, BytesMut};
use kafka_protocol::{
    protocol::StrBytes,
    records::{self, NO_PARTITION_LEADER_EPOCH, Record, RecordBatchEncoder, RecordEncodeOptions, TimestampType},
};
use opgate_bus::Fault;
use opgate_config::{Compression, Kafka, TOPIC_RULE, is_topic};
use opgate_event::{Event, EventId, Op};

use crate::content::{Content, render};

/// The most that Kafka's format adds to a record, and to each of its headers.
const RECORD_OVERHEAD: usize = 32;
const HEADER_OVERHEAD: usize = 10;

/// An event's record, and its tombstone if it has one. They always go in one batch.
pub struct Message {
    pub id: EventId,
    pub topic: String,
    /// None for an event that concerns no document.
    pub key: Option<Bytes>,
    pub headers: Vec<(String, String)>,
    value: Option<Bytes>,
    has_tombstone: bool,
}

/// What makes a batch idempotent: a broker stores it only if it follows the producer's previous one.
#[derive(Clone, Copy)]
pub struct Sequence {
    pub producer_id: i64,
    pub producer_epoch: i16,
    /// The number of the next record in the partition.
    pub next: i32,
}

impl Message {
    /// None if the event is not sent. An error is the cause of a dead letter.
    pub fn of(event: &Event, options: &Kafka, content: &Content) -> Result<Option<Self>, Fault> {
        if !content.is_sent(event) {
            return Ok(None);
        }
        let mut topic = render("topic", &options.topic, event)?;
        if content.debezium.is_some() && !is_topic(&topic) {
            topic = opgate_debezium::topic_name(&topic).into_owned();
        }
        if !is_topic(&topic) {
            let cause = format!("`topic` gives this event an illegal name: {TOPIC_RULE}");
            return Err(Fault::new(cause).fix("correct the value, or change `topic`"));
        }
        let key = match (&options.key, &content.debezium) {
            _ if !event.op.is_document() => None,
            (Some(template), _) => Some(render("key", template, event)?.into()),
            (None, Some(encoder)) => {
                let mut key = Vec::new();
                encoder.key(&mut key, event);
                Some(key.into())
            }
            (None, None) => event.document_id().map(|id| opgate_event::text(id).into()),
        };
        let has_tombstone = options.tombstones
            && content.debezium.as_ref().map_or(event.op == Op::Delete, |encoder| encoder.has_tombstone(event));
        let (headers, value) = (content.headers(event), content.value(event)?);
        let message = Self { id: event.id, topic, key, headers, value, has_tombstone };
        if message.bytes() > options.max_record_size {
            let cause = format!("the record has {} bytes, which is more than `max_record_size`", message.bytes());
            return Err(Fault::new(cause)
                .fix("raise that and the topic's `max.message.bytes`, or make the event smaller with a step"));
        }
        Ok(Some(message))
    }

    /// One for each record.
    pub fn values(&self) -> impl Iterator<Item = Option<Bytes>> + use<> {
        std::iter::once(self.value.clone()).chain(self.has_tombstone.then_some(None))
    }

    pub fn records(&self) -> usize {
        1 + usize::from(self.has_tombstone)
    }

    /// At least its size in a batch, before compression.
    pub fn bytes(&self) -> usize {
        let headers: usize = self.headers.iter().map(|(name, value)| name.len() + value.len() + HEADER_OVERHEAD).sum();
        let each = RECORD_OVERHEAD + headers + self.key.as_ref().map_or(0, Bytes::len);
        each * self.records() + self.value.as_ref().map_or(0, Bytes::len)
    }

    /// The one that the Java client chooses. Records with no key go to the first, which keeps them in order.
    pub fn partition(&self, partitions: usize) -> usize {
        self.key.as_ref().map_or(0, |key| (murmur2(key) & 0x7fff_ffff) as usize % partitions)
    }
}

/// `time` is the records' timestamp, in epoch milliseconds.
pub fn encode_batch<'m>(
    messages: impl Iterator<Item = &'m Message>,
    sequence: Sequence,
    compression: Compression,
    time: i64,
) -> Result<Bytes, Fault> {
    let (mut records, mut bytes) = (Vec::new(), 128);
    for message in messages {
        bytes += message.bytes();
        for value in message.values() {
            let header =
                |(name, value): &(String, String)| (StrBytes::from_string(name.clone()), Some(value.clone().into()));
            records.push(Record {
                transactional: false,
                control: false,
                delete_horizon: false,
                partition_leader_epoch: NO_PARTITION_LEADER_EPOCH,
                producer_id: sequence.producer_id,
                producer_epoch: sequence.producer_epoch,
                timestamp_type: TimestampType::Creation,
                offset: records.len() as i64,
                sequence: sequence.next.wrapping_add(records.len() as i32),
                timestamp: time,
                key: message.key.clone(),
                value,
                headers: message.headers.iter().map(header).collect(),
            });
        }
    }
    let compression = match compression {
        Compression::None => records::Compression::None,
        Compression::Gzip => records::Compression::Gzip,
        Compression::Snappy => records::Compression::Snappy,
        Compression::Lz4 => records::Compression::Lz4,
        Compression::Zstd => records::Compression::Zstd,
    };
    let mut batch = BytesMut::with_capacity(bytes);
    RecordBatchEncoder::encode(&mut batch, &records, &RecordEncodeOptions { version: 2, compression })
        .map_err(|error| Fault::new(format!("cannot encode a batch of records: {error}")))?;
    Ok(batch.freeze())
}

/// MurmurHash2, with Kafka's seed.
fn murmur2(bytes: &[u8]) -> u32 {
    const MIX: u32 = 0x5bd1_e995;
    let mut hash = 0x9747_b28c ^ bytes.len() as u32;
    let (words, rest) = bytes.as_chunks::<4>();
    for word in words {
        let word = u32::from_le_bytes(*word).wrapping_mul(MIX);
        hash = hash.wrapping_mul(MIX) ^ (word ^ (word >> 24)).wrapping_mul(MIX);
    }
    if !rest.is_empty() {
        let word = rest.iter().rev().fold(0, |word, byte| (word << 8) | u32::from(*byte));
        hash = (hash ^ word).wrapping_mul(MIX);
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(MIX);
    hash ^ (hash >> 15)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_hash_as_in_the_java_client() {
        for (key, hash) in [
            ("21", -973_932_308),
            ("abc", 479_470_107),
            ("foobar", -790_332_482),
            ("a-little-bit-long-string", -985_981_536),
        ] {
            assert_eq!(murmur2(key.as_bytes()) as i32, hash, "{key}");
        }
    }
}
