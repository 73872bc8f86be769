//! The brokers, a connection to each that is in use, and the leader of each partition.

use std::{collections::HashMap, time::Duration};

use futures::future::join_all;
use kafka_protocol::{
    ResponseError,
    messages::{
        MetadataRequest, ProduceRequest, ProduceResponse, TopicName, metadata_request::MetadataRequestTopic,
        metadata_response::MetadataResponseTopic,
    },
    protocol::StrBytes,
};
use opgate_bus::{Failure, Fault};
use opgate_config::{Kafka, broker_addresses};
use tokio::time::Instant;

use super::{
    connection::{Address, Api, Connection, Settings},
    errors,
};

/// How soon new partitions are noticed. All topics are forgotten then, which also bounds their number.
const METADATA_AGE: Duration = Duration::from_secs(60);

pub struct Cluster {
    settings: Settings,
    /// Those in `brokers`.
    seeds: Vec<Address>,
    brokers: HashMap<i32, Address>,
    connections: HashMap<i32, Connection>,
    /// For requests that any broker answers, and how many attempts at such a connection have failed.
    any: Option<Connection>,
    failures: usize,
    /// By topic, the leader of each partition. It is -1 while there is none.
    leaders: HashMap<String, Vec<i32>>,
    leaders_since: Instant,
}

impl Cluster {
    pub fn new(options: &Kafka) -> Result<Self, Fault> {
        let mut seeds = Vec::new();
        for text in &options.brokers {
            let invalid = || Fault::new("`brokers` is not a list of addresses").fix("write `host:port,host:port`");
            for (host, port) in broker_addresses(&text.resolve().map_err(Fault::new)?).ok_or_else(invalid)? {
                let shown = if text.written().contains("${") { text.origin() } else { format!("{host}:{port}") };
                seeds.push(Address { host, port, shown, fix: "check `brokers`, and that Kafka is up" });
            }
        }
        let (brokers, connections, leaders) = Default::default();
        let (settings, leaders_since) = (Settings::new(options)?, Instant::now());
        Ok(Self { settings, seeds, brokers, connections, any: None, failures: 0, leaders, leaders_since })
    }

    /// Looks up those of the topics that are not known. Returns the ones that cannot be written to. As for the Java
    /// client, the brokers create a missing topic if their settings allow it.
    pub async fn look_up<'t>(
        &mut self,
        topics: impl Iterator<Item = &'t str>,
    ) -> Result<HashMap<String, Failure>, Failure> {
        if self.leaders_since.elapsed() > METADATA_AGE {
            (self.leaders, self.leaders_since) = (HashMap::new(), Instant::now());
        }
        let mut unknown: Vec<_> = topics.filter(|topic| !self.leaders.contains_key(*topic)).collect();
        unknown.sort_unstable();
        unknown.dedup();
        if unknown.is_empty() { Ok(HashMap::new()) } else { self.fetch(&unknown, true).await }
    }

    /// None if the topic has not been looked up.
    pub fn leaders(&self, topic: &str) -> Option<&[i32]> {
        self.leaders.get(topic).map(Vec::as_slice)
    }

    /// The next look-up asks for it again.
    pub fn forget(&mut self, topic: &str) {
        self.leaders.remove(topic);
    }

    /// A broker that is cut off from the others still answers, with leaders that are out of date.
    pub fn ask_another(&mut self) {
        self.failures += usize::from(self.any.take().is_some());
    }

    /// Connects to each broker at the address that it advertises, and checks that the topic exists.
    pub async fn check(&mut self, topic: Option<&str>) -> Result<(), Failure> {
        if let Some(failure) = self.fetch(topic.as_slice(), false).await?.into_values().next() {
            return Err(failure);
        }
        let opened = join_all(self.brokers.values().map(|address| Connection::open(address, &self.settings))).await;
        opened.into_iter().try_for_each(|opened| opened.map(drop))
    }

    async fn fetch(&mut self, topics: &[&str], may_create: bool) -> Result<HashMap<String, Failure>, Failure> {
        let named = topics.iter().map(|topic| MetadataRequestTopic::default().with_name(Some(topic_name(topic))));
        let request =
            MetadataRequest::default().with_topics(Some(named.collect())).with_allow_auto_topic_creation(may_create);
        let response = self.ask_any(&request).await?;
        let brokers = response.brokers.into_iter().map(|broker| {
            let (host, port) = (broker.host.as_str().to_owned(), broker.port as u16);
            let fix = "check that this broker is up, and that its `advertised.listeners` can be reached from here";
            (broker.node_id.0, Address { shown: format!("{host}:{port}"), host, port, fix })
        });
        let former = std::mem::replace(&mut self.brokers, brokers.collect());
        let shown = |brokers: &HashMap<i32, Address>, id: &i32| brokers.get(id).map(|address| address.shown.clone());
        self.connections.retain(|id, _| shown(&former, id) == shown(&self.brokers, id));

        let mut refused = HashMap::new();
        for &topic in topics {
            let found = response.topics.iter().find(|it| it.name.as_ref().is_some_and(|name| name.0.as_str() == topic));
            match found.ok_or(ResponseError::UnknownTopicOrPartition).and_then(leaders_of) {
                Ok(leaders) => _ = self.leaders.insert(topic.to_owned(), leaders),
                Err(error) => _ = refused.insert(topic.to_owned(), errors::of_topic(topic, error)),
            }
        }
        Ok(refused)
    }

    /// Tries each broker once, beginning after the last one that failed.
    pub async fn ask_any<R: Api>(&mut self, request: &R) -> Result<R::Response, Failure> {
        if let Some(mut connection) = self.any.take().filter(Connection::is_usable) {
            if let Ok(response) = connection.call(request).await {
                self.any = Some(connection);
                return Ok(response);
            }
            self.failures += 1;
        }
        let (addresses, started) = (Vec::from_iter(self.seeds.iter().chain(self.brokers.values())), Instant::now());
        let mut left = addresses.len();
        loop {
            let failure = match call(None, addresses[self.failures % addresses.len()], &self.settings, request).await {
                Ok((connection, response)) => {
                    self.any = Some(connection);
                    return Ok(response);
                }
                Err(failure) => failure,
            };
            (self.failures, left) = (self.failures + 1, left - 1);
            if left == 0 || !failure.is_transient() || started.elapsed() > self.settings.timeout {
                return Err(failure);
            }
        }
    }

    /// Sends each broker its request, all at once.
    pub async fn produce(
        &mut self,
        requests: HashMap<i32, ProduceRequest>,
    ) -> HashMap<i32, Result<ProduceResponse, Failure>> {
        let (settings, brokers, mut calls) = (&self.settings, &self.brokers, Vec::new());
        for (id, request) in requests {
            let connection = self.connections.remove(&id).filter(Connection::is_usable);
            calls.push(async move {
                let Some(address) = brokers.get(&id) else {
                    let fault = Fault::new("a Kafka partition has no leader").fix("bring its brokers back");
                    return (id, Err(Failure::Outage(fault)));
                };
                (id, call(connection, address, settings, &request).await)
            });
        }
        let mut responses = HashMap::new();
        for (id, result) in join_all(calls).await {
            let keep = |(mut connection, response): (Connection, ProduceResponse)| {
                connection.throttle(response.throttle_time_ms);
                self.connections.insert(id, connection);
                response
            };
            responses.insert(id, result.map(keep));
        }
        responses
    }
}

pub fn topic_name(topic: &str) -> TopicName {
    TopicName(StrBytes::from_string(topic.to_owned()))
}

/// Gives the connection back only if it is still good.
async fn call<R: Api>(
    connection: Option<Connection>,
    address: &Address,
    settings: &Settings,
    request: &R,
) -> Result<(Connection, R::Response), Failure> {
    let mut connection = match connection {
        Some(connection) => connection,
        None => Connection::open(address, settings).await?,
    };
    let response = connection.call(request).await?;
    Ok((connection, response))
}

fn leaders_of(topic: &MetadataResponseTopic) -> Result<Vec<i32>, ResponseError> {
    if let Some(error) = ResponseError::try_from_code(topic.error_code) {
        return Err(error);
    }
    let mut leaders = vec![-1; topic.partitions.len()];
    for partition in &topic.partitions {
        if let Some(leader) = leaders.get_mut(partition.partition_index as usize) {
            *leader = partition.leader_id.0;
        }
    }
    if leaders.is_empty() { Err(ResponseError::LeaderNotAvailable) } else { Ok(leaders) }
}
