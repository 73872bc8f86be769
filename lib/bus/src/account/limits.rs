//! The account's limits, and whether a config's queues fit in them.

use std::collections::HashMap;

use serde_json::Value;

use super::{growth::FIRST_SIZE, mebibytes};
use crate::{Bus, Deployed, Fault, nats::Nats};

/// None stands for no limit.
#[derive(Default)]
pub(super) struct AccountLimits {
    max_streams: Option<u64>,
    max_storage: Option<u64>,
    pub max_stream_bytes: Option<u64>,
    requires_max_bytes: bool,
    /// The limits are those for one number of replicas, and count a stream's size once.
    is_tiered: bool,
    streams: u64,
}

/// What a config asks of the account.
struct Demand {
    new_streams: u64,
    queues: u64,
    largest_queue: u64,
    /// The sizes of the config's queues, and of all other streams, as the account counts them.
    queue_bytes: u64,
    other_bytes: u64,
    /// How many times a queue's size counts.
    copies: u64,
}

impl AccountLimits {
    /// Whether streams should have a size. One that has none could take the room that the others have reserved.
    pub fn limits_storage(&self) -> bool {
        self.requires_max_bytes || self.max_storage.is_some() || self.max_stream_bytes.is_some()
    }

    fn check(&self, demand: &Demand) -> Result<(), Fault> {
        if let Some(limit) = self.max_stream_bytes.filter(|limit| demand.largest_queue > *limit) {
            let (size, limit) = (mebibytes(demand.largest_queue), limit >> 20);
            let cause = format!("a queue may hold {size}, but the NATS account allows a stream {limit}MiB");
            return Err(Fault::new(cause).fix(format!(
                "lower `bus.max_queue_size` and each sink's `max_queue_size` to {limit}MiB, or raise the account's \
                 `disk_max_stream_bytes`"
            )));
        }
        let (used, new) = (self.streams, demand.new_streams);
        if let Some(limit) = self.max_streams.filter(|limit| used + new > *limit) {
            let cause = format!("the config needs {new} more streams, but the NATS account has {used} of its {limit}");
            return Err(Fault::new(cause).fix(format!(
                "raise the account's `max_streams` to {}, and by two for each queue that may get dead letters; or use \
                 fewer routes and sinks",
                used + new
            )));
        }
        let Demand { queues, queue_bytes, other_bytes, copies, .. } = *demand;
        let Some(limit) = self.max_storage.filter(|limit| queue_bytes + other_bytes > *limit) else { return Ok(()) };
        let free = limit.saturating_sub(other_bytes);
        let cause = format!(
            "the config's {queues} queues reserve {}, but the NATS account has {}MiB left of its {}MiB",
            mebibytes(queue_bytes),
            free >> 20,
            limit >> 20
        );
        // Half is left for dead letters and parked events.
        let fix = match (free / 2 / queues / copies) >> 20 {
            0 => "raise the account's `max_file`: even a much lower `bus.max_queue_size` leaves too little".to_owned(),
            size => format!("set `bus.max_queue_size` to {size}MiB, or raise the account's `max_file`"),
        };
        Err(Fault::new(cause).fix(fix))
    }
}

impl Nats {
    /// No limits if NATS does not tell them. It then refuses whatever exceeds one.
    pub(super) async fn account_limits(&self, replicas: usize) -> AccountLimits {
        let Ok(Some(info)) = self.call("INFO".to_owned(), Value::Null).await else { return AccountLimits::default() };
        let tier = info["tiers"].get(format!("R{replicas}"));
        let usage = tier.unwrap_or(&info);
        let limit = |name: &str| usage["limits"][name].as_u64().filter(|limit| *limit > 0);
        AccountLimits {
            max_streams: limit("max_streams"),
            max_storage: limit("max_storage"),
            max_stream_bytes: limit("storage_max_stream_bytes"),
            requires_max_bytes: usage["limits"]["max_bytes_required"] == true,
            is_tiered: tier.is_some(),
            streams: usage["streams"].as_u64().unwrap_or_default(),
        }
    }

    /// The size that a stream begins with if the config gives it none. None if it needs no size.
    pub(super) async fn first_size(&self, replicas: usize) -> Option<u64> {
        let limits = self.account_limits(replicas).await;
        limits.limits_storage().then(|| FIRST_SIZE.min(limits.max_stream_bytes.unwrap_or(u64::MAX)))
    }
}

impl Bus {
    /// Fails if the config's new queues cannot all be created. Creating only some would take room to no purpose.
    pub async fn check_account_limits(&self, deployed: &Deployed) -> Result<(), Fault> {
        let replicas = deployed.plan.bus.replicas as u64;
        let limits = self.nats.account_limits(deployed.plan.bus.replicas).await;
        if !limits.limits_storage() && limits.max_streams.is_none() {
            return Ok(());
        }
        let mut reserved = HashMap::new();
        for config in self.list_streams(">", |mut info| info["config"].take()).await {
            let copies = config["num_replicas"].as_u64().unwrap_or(1);
            let counts = config["storage"] == "file" && (!limits.is_tiered || copies == replicas);
            let size = config["max_bytes"].as_u64().filter(|_| counts).unwrap_or_default();
            let name = config["name"].as_str().unwrap_or_default().to_owned();
            reserved.insert(name, if limits.is_tiered { size } else { size * copies });
        }
        let is_new = |queue: &&crate::Queue| reserved.remove(&queue.stream(&self.nats.prefix)).is_none();
        let new_streams = deployed.queues().filter(is_new).count() as u64;
        if new_streams == 0 {
            return Ok(());
        }
        let sizes: Vec<u64> = deployed.queues().map(|queue| deployed.queue_limit(queue)).collect();
        let copies = if limits.is_tiered { 1 } else { replicas };
        limits.check(&Demand {
            new_streams,
            queues: sizes.len() as u64,
            largest_queue: sizes.iter().copied().max().unwrap_or_default(),
            queue_bytes: sizes.iter().sum::<u64>() * copies,
            other_bytes: reserved.values().sum(),
            copies,
        })
    }

    /// In a full account NATS 2.9 replaces a key's value, and then deletes the new value for being over the limit. Only
    /// `max_bytes_required` keeps the account's other users from filling it. 2.10.27 was seen to refuse the write.
    pub(super) async fn storage_warning(&self) -> Option<Fault> {
        if self.nats.client.is_server_compatible(2, 10, 27) {
            return None;
        }
        let replicas = self.deployed().ok()?.plan.bus.replicas;
        let limits = self.nats.account_limits(replicas).await;
        (limits.max_storage.is_some() && !limits.requires_max_bytes).then(|| {
            let version = self.nats.client.server_info().version;
            Fault::new(format!("NATS {version} can delete Opgate's checkpoints if other streams fill the account"))
                .fix("set `max_bytes_required` on the account, or upgrade NATS to 2.10.27 or later")
        })
    }
}
