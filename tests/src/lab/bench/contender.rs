//! Who is measured, and how each is configured.

use std::time::Duration;

use anyhow::{Result, ensure};
use bson::{Timestamp, doc};
use opgate_tests::{Opgate, Process, Usage};
use serde_json::json;
use tokio::task::JoinSet;

use super::backlog::{Backlog, MONTH, PROBES, order};
use super::kafka::TOPIC;
use super::peers::Peer;
use super::receiver::{Receiver, SharedTally};
use super::{Rig, relay};

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    /// The driver reading raw BSON and delivering nothing: the limit of every tool built on change streams.
    Bare {
        update_lookup: bool,
    },
    /// See [`relay`].
    Relay,
    Opgate(Reader, Work),
    Peer(Peer),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    Stream,
    Oplog,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Batched,
    OneByOne,
    Mapped,
    HundredRoutes,
    Traced,
    Kafka,
    /// Every insert enters a route with `when`.
    Transitions,
    /// Into buckets of the events' own time, as on a live system.
    CountedLive,
    /// Into the buckets of a whole month.
    CountedMonth,
}

pub enum Running {
    Bare(JoinSet<Result<()>>),
    Opgate(Box<Opgate>),
    Peer(Process),
}

impl Contender {
    pub fn name(self) -> String {
        match self {
            Self::Bare { update_lookup: false } => "Bare change stream".into(),
            Self::Bare { update_lookup: true } => "Bare `updateLookup` stream".into(),
            Self::Relay => "Bare relay, one request an event".into(),
            Self::Peer(peer) => peer.name().into(),
            Self::Opgate(reader, work) => {
                let reader = if reader == Reader::Oplog { "oplog" } else { "change stream" };
                let work = match work {
                    Work::Batched => "",
                    Work::OneByOne => ", one request an event",
                    Work::Mapped => ", `map` script",
                    Work::HundredRoutes => ", 100 routes",
                    Work::Traced => ", tracing",
                    Work::Kafka => ", to Kafka",
                    Work::Transitions => ", `when`",
                    Work::CountedLive => ", `stats` sink",
                    Work::CountedMonth => ", `stats` sink over a month",
                };
                format!("Opgate, {reader}{work}")
            }
        }
    }

    /// Starts it at the beginning of the backlog. A peer needs [`Peer::mark`] to have run before that.
    pub fn start(self, rig: &Rig, backlog: &Backlog, receiver: &Receiver) -> Result<Running> {
        Ok(match self {
            Self::Bare { update_lookup } => {
                let start = Timestamp { time: backlog.start, increment: 0 };
                let mut reader = JoinSet::new();
                reader.spawn(read_bare(backlog.orders(), start, update_lookup, receiver.tally.clone()));
                Running::Bare(reader)
            }
            Self::Relay => Running::Peer(relay::spawn(rig, backlog, receiver)?),
            Self::Peer(peer) => Running::Peer(peer.resume(rig, backlog, receiver)?),
            Self::Opgate(reader, work) => {
                let mut opgate = Opgate::new(&config(rig, backlog, receiver, reader, work));
                if work == Work::Traced {
                    opgate = opgate.env("OTEL_EXPORTER_OTLP_ENDPOINT", &receiver.url);
                    opgate = opgate.env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf");
                }
                Running::Opgate(Box::new(opgate.spawn()))
            }
        })
    }
}

/// The `sources` of a config that reads this backlog.
pub fn sources(rig: &Rig, backlog: &Backlog, reader: Reader) -> String {
    let read = if reader == Reader::Oplog { "oplog" } else { "change_stream" };
    let start = jiff::Timestamp::from_second(backlog.start.into()).expect("a recent time");
    let uri = backlog.proxy_uri.as_deref().unwrap_or(rig.mongo.uri());
    format!("sources: {{shop: {{uri: '{uri}', read: {read}, start: '{start}'}}}}\n")
}

fn config(rig: &Rig, backlog: &Backlog, receiver: &Receiver, reader: Reader, work: Work) -> String {
    let (database, url) = (backlog.database.name(), &receiver.url);
    let batched = format!("rest: {{url: '{url}/orders', batch: {{max_events: 1000}}}}");
    let dimensions = "dimensions: {client: client, region: region, channel: channel}";
    let sink = match work {
        Work::OneByOne => format!("rest: {{url: '{url}/orders'}}"),
        Work::Kafka => format!("kafka: {{brokers: '{}', topic: {TOPIC}, format: debezium}}", receiver.brokers()),
        Work::CountedLive => format!("stats: {{{dimensions}}}"),
        Work::CountedMonth => format!("stats: {{{dimensions}, time: placed}}"),
        Work::Batched | Work::Mapped | Work::HundredRoutes | Work::Traced | Work::Transitions => batched.clone(),
    };
    let steps = match work {
        Work::Mapped => "{map: {script: 'doc => { doc.large = doc.total > 100; delete doc.channel; return doc }'}}",
        _ => "",
    };
    let mut config = sources(rig, backlog, reader);
    config += &format!("state: {{database: {}}}\nroutes:\n", opgate_tests::unique("state"));
    if work == Work::HundredRoutes {
        for n in 1..100 {
            let other = match n % 2 {
                0 => format!("namespace: {database}.other{n}"),
                _ => format!("namespace: {database}.orders, query: {{status: other{n}}}"),
            };
            config += &format!("  - {{name: other{n}, match: {{{other}}}, sinks: [{{{batched}}}]}}\n");
        }
    }
    let when = if work == Work::Transitions { ", query: {status: paid}, when: [enter, leave]" } else { "" };
    config += &format!(
        "  - {{name: orders, match: {{namespace: {database}.orders{when}}}, steps: [{steps}], sinks: [{{{sink}}}]}}\n"
    );
    config
}

async fn read_bare(
    orders: mongodb::Collection<bson::Document>,
    start: Timestamp,
    update_lookup: bool,
    tally: SharedTally,
) -> Result<()> {
    let full_document = if update_lookup { "updateLookup" } else { "default" };
    let stage = doc! {"$changeStream": {"startAtOperationTime": start, "fullDocument": full_document}};
    let mut changes = orders.aggregate([stage]).await?;
    while changes.advance().await? {
        tally.scan(changes.current().get_document("fullDocument")?.get_str("note")?.as_bytes());
    }
    Ok(())
}

impl Running {
    /// The tool's own process, then its children: for Opgate, NATS.
    pub fn processes(&self) -> Vec<Usage> {
        let main = match self {
            Self::Bare(_) => return vec![Usage(std::process::id())],
            Self::Opgate(opgate) => Usage(opgate.id()),
            Self::Peer(process) => Usage(process.id()),
        };
        [vec![main], main.descendants()].concat()
    }

    pub fn check(&mut self) -> Result<()> {
        let process: &Process = match self {
            Self::Bare(reader) => return reader.try_join_next().transpose()?.unwrap_or(Ok(())),
            Self::Opgate(opgate) => opgate,
            Self::Peer(process) => process,
        };
        ensure!(process.status().is_none(), "it ended: {}", self.last_words());
        Ok(())
    }

    pub fn last_words(&self) -> String {
        let logs = match self {
            Self::Bare(_) => String::new(),
            Self::Opgate(opgate) => opgate.logs(),
            Self::Peer(process) => process.logs(),
        };
        logs[logs.ceil_char_boundary(logs.len().saturating_sub(1500))..].to_owned()
    }

    /// Writes probes until one arrives, which shows that it is following the collection.
    pub async fn listening(&mut self, backlog: &Backlog, receiver: &Receiver) -> Result<()> {
        for _ in 0..600 {
            let mut probe = order(PROBES, 1);
            probe.remove("_id");
            backlog.orders().insert_one(probe).await?;
            tokio::time::sleep(Duration::from_millis(200)).await;
            self.check()?;
            if receiver.tally.get().probes > 0 {
                return Ok(());
            }
        }
        anyhow::bail!("it delivers nothing: {}", self.last_words())
    }

    /// The rows of a `stats` sink, in buckets of `size`, over the month or over all time.
    pub async fn statistics(&self, path: &str, size: &str, month: bool) -> Result<Vec<serde_json::Value>> {
        let Self::Opgate(opgate) = self else { anyhow::bail!("only Opgate counts") };
        let now = bson::DateTime::now().timestamp_millis();
        let range = if month { MONTH } else { now - 2 * 86_400_000..now + 86_400_000 };
        let query = json!({"lowerTime": range.start, "upperTime": range.end, "size": size});
        let reply = opgate_tests::http().post(opgate.url(path)).json(&query).send().await?;
        ensure!(reply.status().is_success(), "{path}: {}", reply.text().await?);
        Ok(reply.json().await?)
    }
}
