//! The notes for the settings that were not carried over.

use opgate_import::Notes;

use super::settings::Settings;

/// Values that change nothing.
const DEFAULTS: &[(&str, &str)] = &[
    ("provide.transaction.metadata", "false"),
    ("schema.name.adjustment.mode", "none"),
    ("field.name.adjustment.mode", "none"),
    ("topic.delimiter", "."),
    ("mongodb.ssl.invalid.hostname.allowed", "false"),
    ("cursor.oversize.handling.mode", "fail"),
    ("cursor.oversize.handling.mode", "split"),
    ("debezium.sink.type", "kafka"),
    ("producer.override.key.serializer", "org.apache.kafka.common.serialization.StringSerializer"),
    ("producer.override.value.serializer", "org.apache.kafka.common.serialization.StringSerializer"),
];

/// Space-separated keys that do not change the records, and why they are not needed. A dot at the end stands for any rest.
const REASONS: &[(&str, &str)] = &[
    (
        "tasks.max max.batch.size max.queue.size max.queue.size.in.bytes poll.interval.ms query.fetch.size \
         snapshot.fetch.size snapshot.max.threads snapshot.delay.ms streaming.delay.ms cursor.max.await.time.ms \
         incremental.snapshot. producer.override.batch.size producer.override.linger.ms producer.override.buffer.memory",
        "Opgate sizes and times its own batches",
    ),
    (
        "producer.override.acks producer.override.enable.idempotence",
        "the producer is always idempotent, with `acks=all`",
    ),
    (
        "errors. retriable.restart.connector.wait.ms event.processing.failure.handling.mode connect.backoff. \
         connect.max.attempts producer.override.retries",
        "an outage is always waited out, and a refused record becomes a dead letter",
    ),
    (
        "mongodb.connect.timeout.ms mongodb.socket.timeout.ms mongodb.server.selection.timeout.ms \
         mongodb.heartbeat.frequency.ms mongodb.poll.interval.ms mongodb.members.auto.discover mongodb.connection.mode",
        "the connection string takes the driver's options",
    ),
    ("offset.", "Opgate saves its own position"),
    ("heartbeat. topic.heartbeat.prefix", "no heartbeats are written; the position moves on without them"),
    ("signal. notification.", "run `opgate backfill ROUTE` for a snapshot, and `opgate status` to follow it"),
    ("topic.creation.", "the brokers create a missing topic with their own defaults, or else Opgate waits for it"),
    ("extended.headers.enabled", "these headers are not written"),
    ("custom.metric.tags quarkus.", "see `/metrics` and `opgate run --help`"),
    ("schema.history. database.history.", "the MongoDB connector does not use it"),
];

/// What to do about a key that changes the records.
const ADVICE: &[(&str, &str)] = &[
    (
        "provide.transaction.metadata",
        "`transaction` will be null and its topic is not written; `source` has `lsid` and `txnNumber`",
    ),
    ("field.renames", "fields keep their names; a `map` step can rename them in `after`"),
    ("cursor.pipeline cursor.pipeline.order", "put the stages under the source's `pipeline.stream`"),
    ("capture.start.op.time", "give the source a `start`"),
    (
        "snapshot.include.collection.list snapshot.collection.filter.",
        "the backfill reads all that the route matches; split the route, or use the source's `pipeline.read`",
    ),
    (
        "mongodb.ssl.",
        "put the option in the connection string, with PEM files as `tlsCAFile` and `tlsCertificateKeyFile`",
    ),
    ("producer.override.ssl.", "give the sink's `tls` the same as PEM files"),
    ("topic.naming.strategy topic.delimiter", "topics have their default names; change the sink's `topic`"),
    ("debezium.sink.", "the sink is `kafka`; `nats` and `rest` take `format: debezium` too"),
    ("predicates predicates.", "the transform applies to every collection; make a route for each kind of record"),
];

pub fn note(Settings { remaining, mut notes, .. }: Settings) -> Notes {
    for (key, value) in &remaining {
        if DEFAULTS.iter().any(|(known, default)| known == key && default.eq_ignore_ascii_case(value)) {
            continue;
        }
        // A line that is not `key=value` may be a part of a secret.
        let is_key =
            key.contains('.') && key.len() < 128 && key.chars().all(|c| c.is_alphanumeric() || "._-".contains(c));
        match (find(REASONS, key), find(ADVICE, key)) {
            (Some(reason), _) => notes.left_out(key, reason),
            (None, Some(advice)) => notes.undecided(&format!("{key}: {advice}")),
            (None, None) if is_key => {
                notes.undecided(&format!("{key}: Opgate has no such option, and runs as without it"))
            }
            (None, None) => notes.undecided("the file has a line that is not a setting of a connector"),
        }
    }
    notes
}

fn find(table: &[(&str, &'static str)], key: &str) -> Option<&'static str> {
    let is_key = |known: &str| known == key || (known.ends_with('.') && key.starts_with(known));
    table.iter().find(|(keys, _)| keys.split(' ').any(is_key)).map(|(_, text)| *text)
}
