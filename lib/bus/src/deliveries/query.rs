//! Collects the attempts from every replica that may have made some: owners, former owners and helpers.

use std::{collections::HashMap, time::Duration};

use bson::RawDocument;
use futures::{StreamExt, future::join_all};
use opgate_event::{EventId, Value, compare};
use opgate_proto::bus::{Attempt, Attempts, AttemptsQuery, Batch};
use prost::Message;
use tokio::time::timeout;

use crate::{
    Bus, Fault, Role,
    log::frame::{self, Framed, Joiner},
};

/// A frozen replica holds up the answer for this long.
const PATIENCE: Duration = Duration::from_secs(3);

impl Framed for Attempts {
    fn batch(&self) -> Option<&Batch> {
        None
    }
}

impl Bus {
    /// The attempts, oldest first and numbered across replicas, and the names of the replicas that did not answer.
    pub async fn attempts(&self, query: &AttemptsQuery) -> Result<(Vec<Attempt>, Vec<String>), Fault> {
        let is_publisher = |stage: &str| {
            [Role::Rest, Role::Stream, Role::Elastic, Role::Stats, Role::Mongo].map(Role::name).contains(&stage)
        };
        let replicas = self.replicas().await?.into_iter().filter(|(stage, _)| is_publisher(stage));
        let mut processes: Vec<_> = replicas.map(|(_, process)| process).collect();
        processes.sort();
        processes.dedup();
        let asked =
            Vec::from_iter(processes.iter().map(|process| timeout(PATIENCE, self.ask_for_attempts(process, query))));
        let (mut attempts, mut silent) = (Vec::new(), Vec::new());
        for (replica, answer) in join_all(asked).await.into_iter().enumerate() {
            match answer.ok().flatten() {
                Some(answer) => attempts.extend(answer.attempts.into_iter().map(|attempt| (replica, attempt))),
                None => silent.push(processes[replica].clone()),
            }
        }
        Ok((merge(attempts), silent))
    }

    async fn ask_for_attempts(&self, process: &str, query: &AttemptsQuery) -> Option<Attempts> {
        let (client, mut joiner) = (&self.nats.client, Joiner::default());
        let inbox = client.new_inbox();
        let mut replies = client.subscribe(inbox.clone()).await.ok()?;
        client.publish_with_reply(subject(self, process), inbox, query.encode_to_vec().into()).await.ok()?;
        loop {
            let reply = replies.next().await.filter(|reply| reply.status.is_none())?;
            if let Some(whole) = joiner.push(frame::read(reply.payload).ok()?).ok()? {
                return Some(whole);
            }
        }
    }

    pub(crate) async fn answer_about_attempts(self) {
        let Ok(mut questions) = self.nats.client.subscribe(subject(&self, &self.name)).await else { return };
        while let Some(question) = questions.next().await {
            let (Some(reply), Ok(query)) = (question.reply, AttemptsQuery::decode(question.payload)) else { continue };
            for frame in frame::cut(&self.own_attempts(&query), self.nats.max_data()) {
                drop(self.nats.client.publish(reply.clone(), frame.encode_to_vec().into()).await);
            }
        }
    }

    fn own_attempts(&self, query: &AttemptsQuery) -> Attempts {
        let ids = Vec::from_iter(query.keys.iter().filter_map(|key| id_of(key)));
        let events = Vec::from_iter(query.events.iter().filter_map(|id| u128::from_str_radix(id, 16).ok()));
        let is_wanted = |event: EventId, key: &[u8]| {
            (query.keys.is_empty() && query.events.is_empty())
                || events.contains(&event.0)
                || id_of(key).is_some_and(|own| ids.iter().any(|id| compare(*id, own).is_eq()))
        };
        let mut attempts = Vec::new();
        for queue in &query.queues {
            let log = self.delivery_logs.lock().by_queue.get(queue).cloned();
            attempts.extend(log.into_iter().flat_map(|log| log.newest(queue, query.limit as usize, is_wanted)));
        }
        Attempts { attempts }
    }
}

fn id_of(key: &[u8]) -> Option<Value<'_>> {
    Value::from(RawDocument::from_bytes(key).ok()?).get("_id")
}

/// Each replica counts only its own tries of a request, so an attempt's number is the sum of their counts so far.
fn merge(mut attempts: Vec<(usize, Attempt)>) -> Vec<Attempt> {
    attempts.sort_by_key(|(_, attempt)| (attempt.time, attempt.number));
    let mut counts = HashMap::<_, HashMap<usize, u32>>::new();
    let renumber = |(replica, attempt): (usize, Attempt)| {
        let counts = counts.entry((attempt.queue.clone(), attempt.event_id.clone(), attempt.request)).or_default();
        counts.insert(replica, attempt.number);
        let number = counts.values().sum();
        if attempt.cause.is_empty() {
            counts.clear();
        }
        Attempt { number, ..attempt }
    };
    attempts.into_iter().map(renumber).collect()
}

fn subject(bus: &Bus, process: &str) -> String {
    bus.nats.prefix.subject(&format!("attempts.{process}"))
}
