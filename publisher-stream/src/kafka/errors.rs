//! What a broker's error code means, and how to fix it.

use kafka_protocol::ResponseError;
use opgate_bus::{Failure, Fault};

/// For an error about a topic, or about a batch for one of its partitions.
pub fn of_topic(topic: &str, error: ResponseError) -> Failure {
    use ResponseError::*;
    let fault = Fault::new(format!("Kafka answered {error} for the topic `{topic}`"));
    match error {
        MessageTooLarge | RecordListTooLarge => Failure::SplitBatch(
            fault.fix("raise the topic's `max.message.bytes`, or make the event smaller with a step"),
        ),
        InvalidRecord => Failure::SplitBatch(
            fault.fix("see the broker's log. A compacted topic refuses a collection event, which has no key"),
        ),
        InvalidTopicException => Failure::DeadLetter(
            fault.fix("change `topic`: Kafka keeps this name for itself, or has one that differs only in `.` and `_`"),
        ),
        UnknownTopicOrPartition => Failure::Outage(
            Fault::new(format!("the Kafka topic `{topic}` does not exist"))
                .fix("create it, or set `auto.create.topics.enable` on the brokers"),
        ),
        TopicAuthorizationFailed => Failure::Denied(fault.fix("allow the user to write to the topic")),
        UnsupportedCompressionType => Failure::Denied(fault.fix("choose another `compression`")),
        UnsupportedForMessageFormat => {
            Failure::Denied(fault.fix("raise the topic's `message.format.version` to 0.11 or later"))
        }
        CorruptMessage => Failure::Outage(fault.fix(
            "before Kafka 2.4, a compacted topic answers so to a collection event, which has no key: use `opgate skip`",
        )),
        InvalidTimestamp => Failure::Outage(fault.fix("check the clocks of this machine and the broker")),
        NotEnoughReplicas | NotEnoughReplicasAfterAppend => {
            Failure::Outage(fault.fix("bring back enough brokers for the topic's `min.insync.replicas`"))
        }
        _ => of_cluster(fault, error),
    }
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
    matches!(error, OutOfOrderSequenceNumber | UnknownProducerId | InvalidProducerEpoch | ProducerFenced)
}
