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
use opgate_event::EventId;
use tokio::time::Instant;

use super::{
    cluster::{Cluster, topic_name},
    errors,
    message::{Message, Sequence, encode_batch},
};

/// A little under a broker's default limit.
const BATCH_BYTES: usize = 1_000_000;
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

struct Partition {
    sequence: Sequence,
    /// The events of the batch that was sent last, unless it was confirmed or refused.
    in_doubt: Vec<EventId>,
    /// Lowered if the topic allows less.
    batch_bytes: usize,
}

/// What one attempt has left to send to one partition, as indexes into the call's messages.
struct Backlog {
    partition: (String, usize),
    leader: i32,
    messages: Vec<usize>,
    /// How many of them the batch in flight holds.
    sent: usize,
    /// Whether that batch was sent before, and so may be stored whatever the answer is now.
    is_repeat: bool,
    /// Lowered while a refused record is looked for.
    batch_bytes: usize,
}

impl Producer {
    pub fn new(cluster: Cluster, options: &Kafka) -> Self {
        let Kafka { compression, timeout, .. } = *options;
        Self { cluster, compression, timeout, start: None, partitions: HashMap::new() }
    }

    /// Returns one outcome for each message. After one that is an outage, the later ones of its partition are too.
    pub async fn send(&mut self, messages: &[Message]) -> Vec<Outcome> {
        let (mut outcomes, mut open) = (vec![Outcome::Done; messages.len()], Vec::from_iter(0..messages.len()));
        let (started, mut pauses) = (Instant::now(), PAUSES_MS.into_iter());
        while !open.is_empty() {
            match self.backlogs(messages, &open, &mut outcomes).await {
                Ok(backlogs) => self.drain(backlogs, messages, &mut outcomes).await,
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
        outcomes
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
        for ((topic, index, leader), own) in sorted {
            let partition = (topic.to_owned(), index);
            // After `opgate skip`, or with more partitions, the batch in doubt cannot be made again.
            let is_next = |ids: &[EventId]| own.iter().map(|at| &messages[*at].id).take(ids.len()).eq(ids);
            if self.partitions.get(&partition).is_some_and(|state| !is_next(&state.in_doubt)) {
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

    /// The partition's next batch has a new producer id, since a broker may take its numbers for those of an earlier one.
    fn restart(&mut self, partition: &(String, usize)) {
        self.partitions.remove(partition);
        self.start = None;
    }

    /// Sends rounds of one batch for each partition, until each has sent all its messages or has failed.
    async fn drain(&mut self, mut backlogs: Vec<Backlog>, messages: &[Message], outcomes: &mut [Outcome]) {
        while !backlogs.is_empty() {
            let mut requests = HashMap::new();
            backlogs.retain_mut(|backlog| match self.add_batch(&mut requests, backlog, messages) {
                Ok(()) => true,
                Err(failure) => {
                    backlog.settle(backlog.messages.len(), &failure.into(), outcomes);
                    false
                }
            });
            let responses = self.cluster.produce(requests).await;
            for backlog in &mut backlogs {
                let result = match &responses[&backlog.leader] {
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

    fn add_batch(
        &mut self,
        requests: &mut HashMap<i32, ProduceRequest>,
        backlog: &mut Backlog,
        messages: &[Message],
    ) -> Result<(), Failure> {
        let state = self.partitions.get_mut(&backlog.partition).expect("each backlog has its partition");
        let own = backlog.messages.iter().map(|at| &messages[*at]);
        backlog.is_repeat = !state.in_doubt.is_empty();
        if !backlog.is_repeat {
            let (limit, mut bytes) = (backlog.batch_bytes.min(state.batch_bytes), 0);
            let fitting = own.clone().take_while(|message| {
                let is_first = bytes == 0;
                bytes += message.bytes();
                is_first || bytes <= limit
            });
            state.in_doubt = fitting.map(|message| message.id).collect();
        }
        backlog.sent = state.in_doubt.len();
        let batch = encode_batch(own.take(backlog.sent), state.sequence, self.compression, opgate_bus::now_ms())?;

        // The broker gives up on its replicas a little before this client gives up on the broker.
        let timeout_ms = i32::try_from(self.timeout.as_millis() * 9 / 10).unwrap_or(i32::MAX);
        let empty = || ProduceRequest::default().with_acks(ALL_REPLICAS).with_timeout_ms(timeout_ms);
        let (topics, (topic, index)) =
            (&mut requests.entry(backlog.leader).or_insert_with(empty).topic_data, &backlog.partition);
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
        let Some(error) = error.filter(|error| *error != ResponseError::DuplicateSequenceNumber) else {
            let records: usize = batch.map(Message::records).sum();
            // After the largest number comes 0.
            state.sequence.next = state.sequence.next.wrapping_add(records as i32) & i32::MAX;
            state.in_doubt.clear();
            backlog.settle(backlog.sent, &Outcome::Done, outcomes);
            return Ok(());
        };
        let fault = match errors::of_topic(&backlog.partition.0, error) {
            // A broker checks a batch's size before it looks for a repeat. If the first copy is stored, it would take the
            // next batch with these numbers for another repeat, and confirm it without storing it.
            Failure::SplitBatch(fault) if backlog.is_repeat => {
                self.restart(&backlog.partition);
                return Err(Failure::Outage(fault));
            }
            Failure::SplitBatch(fault) => fault,
            failure => {
                if errors::breaks_sequence(error) {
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
        if error != ResponseError::InvalidRecord {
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
