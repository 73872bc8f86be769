//! The account's other deployments, by which a mistyped or forgotten prefix is noticed.
//!
//! They are known only from the account's list of streams. None of their messages is read.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::{Bus, Deployed, Fault, Prefix, Queue};

/// Begins the description of a `state` bucket, which goes on with the ids of the config files that were applied.
const FILES: &str = "Opgate config files:";
/// A description holds 4 KiB.
const LISTED_FILES: usize = 100;
/// In a rolling deploy with a wrong prefix, the former replicas stop after the new ones have started.
const ROLLOUT: SignedDuration = SignedDuration::from_hours(1);

/// The streams of the account's buckets.
struct Buckets(Vec<Value>);

impl Buckets {
    fn info(&self, prefix: &Prefix, bucket: &str) -> &Value {
        let name = prefix.bucket_stream(bucket);
        self.0.iter().find(|info| info["config"]["name"] == name).unwrap_or(&Value::Null)
    }

    fn created(&self, prefix: &Prefix) -> Option<Timestamp> {
        self.info(prefix, "state")["created"].as_str()?.parse().ok()
    }

    /// When its last lease was written. None while it has one.
    fn stopped(&self, prefix: &Prefix) -> Option<Timestamp> {
        let leases = &self.info(prefix, "leases")["state"];
        leases["last_ts"].as_str().filter(|_| leases["messages"] == 0)?.parse().ok()
    }

    fn files(&self, prefix: &Prefix) -> Vec<u64> {
        let description = self.info(prefix, "state")["config"]["description"].as_str().unwrap_or_default();
        let ids = description.strip_prefix(FILES).unwrap_or_default().split_whitespace();
        ids.filter_map(|id| u64::from_str_radix(id, 16).ok()).collect()
    }
}

impl Bus {
    /// Fails if the config file with this id, which is new to `stored`, seems to be another
    /// deployment's. `is_unrelated` means that the two configs have no route in common.
    ///
    /// The outer error comes from NATS.
    pub async fn check_prefix(
        &self,
        stored: &Deployed,
        file: u64,
        is_unrelated: bool,
    ) -> Result<Result<(), Fault>, Fault> {
        let (own, others, applied) = (&self.nats.prefix, self.other_prefixes().await?, &stored.record.applied_files);
        if others.is_empty() {
            return Ok(Ok(()));
        }
        let buckets = self.list_buckets().await;
        let force = "To replace this deployment's config with it, use `opgate apply` or --force";
        for other in &others {
            let files = buckets.files(other);
            // Two deployments that have run the same file before, such as staging and production, may do so again.
            if files.contains(&file) && !files.iter().any(|file| applied.contains(file)) {
                let cause = format!("it is the config of the deployment with {other}, but this process has {own}");
                return Ok(Err(Fault::new(cause).fix(format!("start it {}. {force}", other.flag()))));
            }
        }
        if !is_unrelated {
            return Ok(Ok(()));
        }
        let cause = format!(
            "it would remove every route of the deployment with {own}, and the NATS account has {}",
            list(&others)
        );
        Ok(Err(Fault::new(cause).fix(format!("check --nats-prefix. {force}"))))
    }

    /// Lets a process that has lost this deployment's prefix recognize its config file.
    pub async fn list_applied_files(&self, deployed: &Deployed) -> Result<(), Fault> {
        if !self.nats.prefix.is_set() {
            return Ok(());
        }
        let ids = deployed.record.applied_files.iter().rev().take(LISTED_FILES);
        let description = ids.fold(FILES.to_owned(), |text, id| format!("{text} {id:x}"));
        let (stream, read_at) = (self.nats.prefix.bucket_stream("state"), std::time::Instant::now());
        let Some(mut info) = self.nats.call(format!("STREAM.INFO.{stream}"), Value::Null).await? else { return Ok(()) };
        if info["config"]["description"] != description {
            info["config"]["description"] = description.into();
            self.nats.update_stream(info["config"].take(), read_at).await?.map_err(crate::refusals::refused)?;
        }
        Ok(())
    }

    /// Why there is no config, if the prefix may be the reason.
    pub(crate) async fn missing_config(&self) -> Result<Option<Fault>, Fault> {
        let others = self.other_prefixes().await?;
        Ok((!others.is_empty()).then(|| {
            let (own, others) = (&self.nats.prefix, list(&others));
            Fault::new(format!("no config is stored yet with {own}, and the NATS account has {others}"))
                .fix("check --nats-prefix. For a new deployment, start control with `-c FILE`, or run `opgate apply`")
        }))
    }

    /// One for each earlier deployment that has a queue of the same name, and that stopped as this one began.
    pub(super) async fn prefix_warnings(&self) -> Result<Vec<Fault>, Fault> {
        let (own, others) = (&self.nats.prefix, self.other_prefixes().await?);
        let Some(deployed) = self.deployed().ok().filter(|_| !others.is_empty()) else { return Ok(Vec::new()) };
        let (buckets, streams) = (self.list_buckets().await, self.stream_names("opgate.>").await?);
        let Some(began) = buckets.created(own) else { return Ok(Vec::new()) };
        let warning = |other: &Prefix| {
            if buckets.created(other)? >= began || buckets.stopped(other)?.duration_since(began) > ROLLOUT {
                return None;
            }
            let shared: &Queue = deployed.queues().find(|queue| streams.contains(&queue.stream(other)))?;
            let cause = format!(
                "the deployment with {other} has stopped, and this newer one with {own} has the same queue {shared}. If \
                 the prefix is a mistake, that deployment's backlog and the changes since it stopped are not being \
                 delivered"
            );
            Some(Fault::new(cause).fix(format!(
                "restart {}, which goes on from its checkpoints. If that deployment is no longer wanted, delete its streams",
                other.flag()
            )))
        };
        Ok(others.iter().filter_map(warning).collect())
    }

    async fn other_prefixes(&self) -> Result<Vec<Prefix>, Fault> {
        let streams = self.stream_names("$KV.>").await?;
        let prefixes = streams.iter().filter_map(|stream| Prefix::of_bucket_stream(stream, "state"));
        Ok(prefixes.filter(|prefix| *prefix != self.nats.prefix).collect())
    }

    async fn list_buckets(&self) -> Buckets {
        Buckets(self.list_streams("$KV.>", |info| info).await)
    }
}

fn list(prefixes: &[Prefix]) -> String {
    Vec::from_iter(prefixes.iter().map(|prefix| format!("a deployment with {prefix}"))).join(", and ")
}
