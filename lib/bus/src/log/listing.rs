//! The streams of many queues, read with one request for each few hundred.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::{Bus, Deployed, Prefix, Queue};

#[derive(Clone, Copy, Default)]
pub(crate) struct ListedQueue {
    pub last_sequence: u64,
    pub messages: u64,
    pub max_bytes: u64,
    pub replicas: u64,
}

impl ListedQueue {
    fn read(info: &Value, prefix: &Prefix) -> Option<(String, Self)> {
        let (config, state) = (&info["config"], &info["state"]);
        let listed = Self {
            last_sequence: state["last_seq"].as_u64()?,
            messages: state["messages"].as_u64()?,
            max_bytes: config["max_bytes"].as_u64()?,
            replicas: config["num_replicas"].as_u64()?,
        };
        Some((prefix.strip_stream(config["name"].as_str()?)?.to_owned(), listed))
    }
}

impl Bus {
    /// The queues whose ids match, by [`Queue::token`]. Any may be left out, for example one that has no leader in a
    /// cluster, or all after an error. The caller must then ask about that queue alone.
    pub(crate) async fn list_queues(&self, ids: &str) -> HashMap<String, ListedQueue> {
        let prefix = &self.nats.prefix;
        let queues = self.list_streams(&prefix.subject(ids), |info| ListedQueue::read(&info, prefix)).await;
        queues.into_iter().flatten().collect()
    }

    /// What `keep` takes from the config and state of each stream in the account whose subjects match. Any may be left
    /// out, as above.
    pub(crate) async fn list_streams<T>(&self, subjects: &str, keep: impl Fn(Value) -> T) -> Vec<T> {
        let mut streams = Vec::new();
        loop {
            let query = json!({"subject": subjects, "offset": streams.len()});
            let Ok(Some(mut page)) = self.nats.call("STREAM.LIST".into(), query).await else { return streams };
            let Value::Array(found) = page["streams"].take() else { return streams };
            let is_empty = found.is_empty();
            streams.extend(found.into_iter().map(&keep));
            if is_empty || Some(streams.len() as u64) >= page["total"].as_u64() {
                return streams;
            }
        }
    }

    /// The config's queues that may have to be created or resized.
    pub async fn queues_to_provide<'d>(&self, deployed: &'d Deployed) -> Vec<&'d Queue> {
        let listed = self.list_queues(">").await;
        let differs = |queue: &&Queue| {
            let wanted = (deployed.queue_limit(queue), deployed.plan.bus.replicas as u64);
            listed.get(&queue.token()).is_none_or(|it| (it.max_bytes, it.replicas) != wanted)
        };
        deployed.queues().filter(differs).collect()
    }
}
