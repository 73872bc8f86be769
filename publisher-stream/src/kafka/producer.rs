//! An idempotent producer, with `acks=all` and one batch in flight for each partition.
//!
//! A batch that may or may not be stored is sent again with the same records and sequence numbers, in this call or a
//! later one, so the broker stores it once. Nothing else goes to its partition until then, which keeps the order.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use kafka_protocol::{
    ResponseError,
    messages::{
        InitProducerIdRequest, ProduceRequest, ProduceResponse,
        produce_request::{PartitionProduceData, TopicProduceData},
    },
};
use opgate_bus::{Failure, Outcome};
use opgate_config::{Compression, Kafka};
use tokio::time::Instant;

use super::{
    cluster::{Cluster, topic_name},
    errors,
    message::{Message, Sequence, encode_batch},
    partition::Partition,
};

/// A little under a broker's default limit for a batch. It is the limit for a request too, as in the Java client, since a
/// broker that finds a request too large only closes the connection.
const BATCH_BYTES: usize = 1_000_000;
/// The most that a batch adds to a request, apart from its records and its topic's name.
const BATCH_OVERHEAD: usize = 100;
/// The pauses between a call's attempts. They cover a change of leader, so that it does not show as an outage.
const PAUSES_MS: [u64; 5] = [0, 50, 100, 200, 400];
/// Beyond this, the producer starts afresh with a new id.
const MAX_PARTITIONS: usize = 50_000;
const ALL_REPLICAS: i16 = -1;

pub struct Producer {
    cluster: Cluster,
    compression: Compression,
    timeout: Duration,
    /// What a partition starts with. Those that have started keep their own producer id when this one is replaced.
    start: Option<Sequence>,
    partitions: HashMap<(String, usize), Partition>,
}

/// What one attempt has left to send to one partition, as indexes into the call's messages.
struct Backlog {
    partition: (String, usize),
    leader: i32,
    messages: Vec<usize>,
    /// How many of them the batch in flight holds. 0 if the leader's request had no room for one.
    sent: usize,
    /// Whether that batch was sent before, and so may be stored whatever the answer is now.
    is_repeat: bool,
    /// Lowered while a refused record is looked for.
    batch_bytes: usize,
}

/// The request for one broker, and at least its size.
#[derive(Default)]
struct Pending {
    request: ProduceRequest,
    bytes: usize,
}

impl Producer {
    pub fn new(cluster: Cluster, options: &Kafka) -> Self {
        let Kafka { compression, timeout, .. } = *options;
        Self { cluster, compression, timeout, start: None, partitions: HashMap::new() }
    }

    /// Returns one outcome for each message. After one that is an outage, the later ones of its partition are too, and so
    /// are all in later rounds.
    pub async fn send(&mut self, messages: &[Message], rounds: Vec<Vec<usize>>) -> Vec<Outcome> {
        let (mut outcomes, mut outage) = (vec![Outcome::Done; messages.len()], None::<Outcome>);
        for round in rounds {
            if let Some(outage) = &outage {
                round.into_iter().for_each(|at| outcomes[at] = outage.clone());
                continue;
            }
            self.send_round(messages, round.clone(), &mut outcomes).await;
            let is_over = |at: &usize| matches!(outcomes[*at], Outcome::Done | Outcome::Failed(Failure::DeadLetter(_)));
            outage = round.into_iter().find(|at| !is_over(at)).map(|at| outcomes[at].clone());
        }
        outcomes
    }

    async fn send_round(&mut self, messages: &[Message], mut open: Vec<usize>, outcomes: &mut [Outcome]) {
        let (started, mut pauses) = (Instant::now(), PAUSES_MS.into_iter());
        while !open.is_empty() {
            match self.backlogs(messages, &open, outcomes).await {
                Ok(backlogs) => self.drain(backlogs, messages, outcomes).await,
                Err(failure) => open.iter().for_each(|at| outcomes[*at] = failure.clone().into()),
            }
            open.retain(|at| matches!(outcomes[*at], Outcome::Failed(Failure::Outage(_))));
            match pauses.next().filter(|_| !open.is_empty() && started.elapsed() < self.timeout) {
                Some(pause) => tokio::time::sleep(Duration::from_millis(pause)).await,
                None => break,
            }
        }
        if !open.is_empty() {
            self.cluster.ask_another();
        }
    }

    /// Sorts the `open` messages by partition. Those whose topic cannot be written to get their outcome.
    async fn backlogs(
        &mut self,
        messages: &[Message],
        open: &[usize],
        outcomes: &mut [Outcome],
    ) -> Result<Vec<Backlog>, Failure> {
        let topics: Vec<_> = open.iter().map(|at| messages[*at].topic.as_str()).collect();
        let refused = self.cluster.look_up(topics.into_iter()).await?;
        let mut sorted = BTreeMap::<_, Vec<usize>>::new();
        for &at in open {
            let topic = messages[at].topic.as_str();
            match self.cluster.leaders(topic) {
                Some(leaders) => {
                    let index = messages[at].partition(leaders.len());
                    sorted.entry((topic, index, leaders[index])).or_default().push(at);
                }
                None => outcomes[at] = refused[topic].clone().into(),
            }
        }
        if self.partitions.len() > MAX_PARTITIONS {
            (self.partitions, self.start) = (HashMap::new(), None);
        }
        let mut backlogs = Vec::with_capacity(sorted.len());
        for ((topic, index, leader), mut own) in sorted {
            let partition = (topic.to_owned(), index);
            if self.partitions.get(&partition).is_some_and(|state| !state.arrange(&mut own, |at| messages[at].id)) {
                self.restart(&partition);
            }
            if !self.partitions.contains_key(&partition) {
                let state = Partition { sequence: self.start().await?, in_doubt: Vec::new(), batch_bytes: BATCH_BYTES };
                self.partitions.insert(partition.clone(), state);
            }
            backlogs.push(Backlog {
                partition,
                leader,
                messages: own,
                sent: 0,
                is_repeat: false,
                batch_bytes: BATCH_BYTES,
            });
        }
        Ok(backlogs)
    }

    async fn start(&mut self) -> Result<Sequence, Failure> {
        if let Some(start) = self.start {
            return Ok(start);
        }
        let request =
            InitProducerIdRequest::default().with_transactional_id(None).with_transaction_timeout_ms(i32::MAX);
        let response = self.cluster.ask_any(&request).await?;
        if let Some(error) = ResponseError::try_from_code(response.error_code) {
            return Err(errors::of_producer_id(error));
        }
        let start = Sequence { producer_id: response.producer_id.0, producer_epoch: response.producer_epoch, next: 0 };
        Ok(*self.start.insert(start))
    }

    /// The partition's numbers start again, in a new epoch if there is one.
    fn restart(&mut self, partition: &(String, usize)) {
        if !self.partitions.get_mut(partition).is_some_and(Partition::begin_epoch) {
            self.replace_id(partition);
        }
    }

    fn replace_id(&mut self, partition: &(String, usize)) {
        self.partitions.remove(partition);
        self.start = None;
    }

    /// Sends one request at a time to each leader, until each partition has sent all its messages or has failed.
    async fn drain(&mut self, mut backlogs: Vec<Backlog>, messages: &[Message], outcomes: &mut [Outcome]) {
        while !backlogs.is_empty() {
            let mut requests = HashMap::<i32, Pending>::new();
            backlogs.retain_mut(|backlog| match self.add_batch(&mut requests, backlog, messages) {
                Ok(()) => true,
                Err(failure) => {
                    backlog.settle(backlog.messages.len(), &failure.into(), outcomes);
                    false
                }
            });
            let requests = HashMap::from_iter(requests.into_iter().map(|(id, pending)| (id, pending.request)));
            let responses = self.cluster.produce(requests).await;
            for backlog in &mut backlogs {
                let result = match &responses[&backlog.leader] {
                    Ok(_) if backlog.sent == 0 => Ok(()),
                    Ok(response) => self.record(backlog, error_in(response, &backlog.partition), messages, outcomes),
                    Err(failure) => Err(failure.clone()),
                };
                if let Err(failure) = result {
                    self.cluster.forget(&backlog.partition.0);
                    backlog.settle(backlog.messages.len(), &failure.into(), outcomes);
                }
            }
            backlogs.retain(|backlog| !backlog.messages.is_empty());
        }
    }

    /// Adds the backlog's next batch to its leader's request, if that has room.
    fn add_batch(
        &mut self,
        requests: &mut HashMap<i32, Pending>,
        backlog: &mut Backlog,
        messages: &[Message],
    ) -> Result<(), Failure> {
        let state = self.partitions.get_mut(&backlog.partition).expect("each backlog has its partition");
        let own = backlog.messages.iter().map(|at| &messages[*at]);
        backlog.is_repeat = !state.in_doubt.is_empty();
        let count = if backlog.is_repeat {
            state.in_doubt.len()
        } else {
            let (limit, mut bytes) = (backlog.batch_bytes.min(state.batch_bytes), 0);
            let fitting = own.clone().take_while(|message| {
                let is_first = bytes == 0;
                bytes += message.bytes();
                is_first || bytes <= limit
            });
            fitting.count()
        };
        let (own, (topic, index)) = (own.take(count), &backlog.partition);
        let bytes = BATCH_OVERHEAD + topic.len() + own.clone().map(Message::bytes).sum::<usize>();
        if requests.get(&backlog.leader).is_some_and(|pending| pending.bytes + bytes > BATCH_BYTES) {
            backlog.sent = 0;
            return Ok(());
        }
        let batch = encode_batch(own.clone(), state.sequence, self.compression, opgate_bus::now_ms())?;
        state.in_doubt = own.map(|message| message.id).collect();
        backlog.sent = count;

        let pending = requests.entry(backlog.leader).or_default();
        pending.bytes += bytes;
        pending.request.acks = ALL_REPLICAS;
        // The broker gives up on its replicas a little before this client gives up on the broker.
        pending.request.timeout_ms = i32::try_from(self.timeout.as_millis() * 9 / 10).unwrap_or(i32::MAX);
        let topics = &mut pending.request.topic_data;
        let data = PartitionProduceData::default().with_index(*index as i32).with_records(Some(batch));
        // Backlogs are sorted by topic.
        match topics.last_mut().filter(|last| last.name.0.as_str() == topic) {
            Some(last) => last.partition_data.push(data),
            None => {
                topics.push(TopicProduceData::default().with_name(topic_name(topic)).with_partition_data(vec![data]))
            }
        }
        Ok(())
    }

    /// Takes the answer to a backlog's batch. An error applies to all that the backlog has left.
    fn record(
        &mut self,
        backlog: &mut Backlog,
        error: Option<ResponseError>,
        messages: &[Message],
        outcomes: &mut [Outcome],
    ) -> Result<(), Failure> {
        let state = self.partitions.get_mut(&backlog.partition).expect("each backlog has its partition");
        let batch = backlog.messages[..backlog.sent].iter().map(|at| &messages[*at]);
        // A batch that is sent for the first time can only be the duplicate of another.
        let is_stored = |error: &ResponseError| *error == ResponseError::DuplicateSequenceNumber && backlog.is_repeat;
        let Some(error) = error.filter(|error| !is_stored(error)) else {
            state.confirm(batch.map(Message::records).sum());
            backlog.settle(backlog.sent, &Outcome::Done, outcomes);
            return Ok(());
        };
        let lacks_key = batch.clone().any(|message| message.key.is_none());
        let fault = match errors::of_batch(&backlog.partition.0, error, lacks_key) {
            // A broker checks a batch's size before it looks for a repeat. If the first copy is stored, it would take the
            // next batch with these numbers for another repeat, and confirm it without storing it.
            Failure::SplitBatch(fault) if backlog.is_repeat => {
                self.restart(&backlog.partition);
                return Err(Failure::Outage(fault));
            }
            Failure::SplitBatch(fault) => fault,
            failure => {
                // If it refuses even the first number of an epoch, another epoch will not help.
                if errors::breaks_id(error) || (errors::breaks_sequence(error) && state.sequence.next == 0) {
                    self.replace_id(&backlog.partition);
                } else if errors::breaks_sequence(error) {
                    self.restart(&backlog.partition);
                }
                return Err(failure);
            }
        };
        // The broker stored none of it, so the next batch takes its numbers.
        state.in_doubt.clear();
        if backlog.sent == 1 {
            backlog.batch_bytes = BATCH_BYTES;
            backlog.settle(1, &Failure::DeadLetter(fault).into(), outcomes);
            return Ok(());
        }
        backlog.batch_bytes = batch.map(Message::bytes).sum::<usize>() / 2;
        if matches!(error, ResponseError::MessageTooLarge | ResponseError::RecordListTooLarge) {
            state.batch_bytes = backlog.batch_bytes;
        }
        Ok(())
    }
}

impl Backlog {
    /// Gives its first `count` messages their outcome.
    fn settle(&mut self, count: usize, outcome: &Outcome, outcomes: &mut [Outcome]) {
        self.messages.drain(..count).for_each(|at| outcomes[at] = outcome.clone());
    }
}

/// A response that leaves the partition out confirms nothing.
fn error_in(response: &ProduceResponse, (topic, index): &(String, usize)) -> Option<ResponseError> {
    let topics = response.responses.iter().filter(|found| found.name.0.as_str() == topic);
    let partition = topics.flat_map(|topic| &topic.partition_responses).find(|found| found.index as usize == *index);
    partition.map_or(Some(ResponseError::UnknownServerError), |found| ResponseError::try_from_code(found.error_code))
}
