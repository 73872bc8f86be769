//! What a broker's error code means, and how to fix it.

use kafka_protocol::ResponseError;
use opgate_bus::{Failure, Fault};

const NO_KEY: &str = "see the broker's log. A compacted topic refuses a collection event, which has no key";

/// `lacks_key` says whether the batch has a record with no key.
pub fn of_batch(topic: &str, error: ResponseError, lacks_key: bool) -> Failure {
    match error {
        // A compacted topic answers so before Kafka 2.4. Otherwise the batch was damaged on its way.
        ResponseError::CorruptMessage if lacks_key => Failure::SplitBatch(answered(topic, error).fix(NO_KEY)),
        _ => of_topic(topic, error),
    }
}

pub fn of_topic(topic: &str, error: ResponseError) -> Failure {
    use ResponseError::*;
    let fault = answered(topic, error);
    match error {
        MessageTooLarge => Failure::SplitBatch(
            fault.fix("raise the topic's `max.message.bytes`, or make the event smaller with a step"),
        ),
        RecordListTooLarge => {
            Failure::SplitBatch(fault.fix("raise the topic's `segment.bytes`, or make the event smaller with a step"))
        }
        InvalidRecord => Failure::SplitBatch(fault.fix(NO_KEY)),
        InvalidTopicException => Failure::DeadLetter(
            fault.fix("change `topic`: Kafka keeps this name for itself, or has one that differs only in `.` and `_`"),
        ),
        UnknownTopicOrPartition => Failure::Outage(
            Fault::new(format!("the Kafka topic `{topic}` does not exist"))
                .fix("create it, or set `auto.create.topics.enable` on the brokers"),
        ),
        InvalidReplicationFactor | InvalidPartitions | PolicyViolation => {
            Failure::Outage(fault.fix("create the topic yourself: the brokers cannot create it with their defaults"))
        }
        TopicAuthorizationFailed => {
            Failure::Denied(fault.fix("allow the user to write to the topic, and create the topic if it is missing"))
        }
        UnsupportedCompressionType => Failure::Denied(fault.fix("choose another `compression`")),
        UnsupportedForMessageFormat => {
            Failure::Denied(fault.fix("raise the topic's `message.format.version` to 0.11 or later"))
        }
        InvalidTimestamp => Failure::Outage(fault.fix("check the clocks of this machine and the broker")),
        NotEnoughReplicas | NotEnoughReplicasAfterAppend => {
            Failure::Outage(fault.fix("bring back enough brokers for the topic's `min.insync.replicas`"))
        }
        _ => of_cluster(fault, error),
    }
}

fn answered(topic: &str, error: ResponseError) -> Fault {
    Fault::new(format!("Kafka answered {error} for the topic `{topic}`"))
}

pub fn of_producer_id(error: ResponseError) -> Failure {
    of_cluster(Fault::new(format!("Kafka answered {error} when it was asked for a producer id")), error)
}

fn of_cluster(fault: Fault, error: ResponseError) -> Failure {
    match error {
        ResponseError::ClusterAuthorizationFailed => Failure::Denied(
            fault.fix("allow the user to write to the topic, and before Kafka 2.8 `IdempotentWrite` on the cluster"),
        ),
        _ => Failure::Outage(fault.fix("if it lasts, see the brokers' logs")),
    }
}

/// Whether the broker will never accept this producer's next sequence number, as after it has lost its log's end.
pub fn breaks_sequence(error: ResponseError) -> bool {
    use ResponseError::*;
    matches!(error, OutOfOrderSequenceNumber | DuplicateSequenceNumber | UnknownProducerId)
}

/// Whether the broker will accept nothing more from this producer id.
pub fn breaks_id(error: ResponseError) -> bool {
    use ResponseError::*;
    matches!(error, InvalidProducerEpoch | ProducerFenced | InvalidProducerIdMapping | InvalidTxnState)
}
