//! The streams of many queues, read with one request for each few hundred.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::{Bus, Deployed, Queue};

#[derive(Clone, Copy, Default)]
pub(crate) struct ListedQueue {
    pub last_sequence: u64,
    pub messages: u64,
    pub max_bytes: u64,
    pub replicas: u64,
}

impl ListedQueue {
    fn read(info: &Value) -> Option<(String, Self)> {
        let (config, state) = (&info["config"], &info["state"]);
        let listed = Self {
            last_sequence: state["last_seq"].as_u64()?,
            messages: state["messages"].as_u64()?,
            max_bytes: config["max_bytes"].as_u64()?,
            replicas: config["num_replicas"].as_u64()?,
        };
        Some((config["name"].as_str()?.strip_prefix("opgate~")?.to_owned(), listed))
    }
}

impl Bus {
    /// The queues whose subjects match, by [`Queue::token`]. Any may be left out, for example one that has no leader
    /// in a cluster, or all after an error. The caller must then ask about that queue alone.
    pub(crate) async fn list_queues(&self, subjects: &str) -> HashMap<String, ListedQueue> {
        let (mut queues, mut offset) = (HashMap::new(), 0);
        loop {
            let query = json!({"subject": subjects, "offset": offset});
            let Ok(Some(page)) = self.nats.call("STREAM.LIST".into(), query).await else { return queues };
            let streams = page["streams"].as_array().map_or(&[][..], Vec::as_slice);
            queues.extend(streams.iter().filter_map(ListedQueue::read));
            offset += streams.len() as u64;
            if streams.is_empty() || Some(offset) >= page["total"].as_u64() {
                return queues;
            }
        }
    }

    /// The config's queues that may have to be created or resized.
    pub async fn queues_to_provide<'d>(&self, deployed: &'d Deployed) -> Vec<&'d Queue> {
        let listed = self.list_queues("opgate.>").await;
        let differs = |queue: &&Queue| {
            let wanted = (deployed.queue_limit(queue), deployed.plan.bus.replicas as u64);
            listed.get(&queue.token()).is_none_or(|it| (it.max_bytes, it.replicas) != wanted)
        };
        deployed.queues().filter(differs).collect()
    }
}
