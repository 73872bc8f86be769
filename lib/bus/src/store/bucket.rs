//! Key-value buckets of versioned protobuf values.
//!
//! They are NATS KV buckets, used through their streams: the KV client reads from followers, and cannot remove a key
//! without leaving a marker.

use std::time::Duration;

use async_nats::jetstream::{
    message::StreamMessage,
    stream::{Config, DiscardPolicy},
};
use bytes::Bytes;
use opgate_proto::bus::Versioned;
use prost::Message;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::large::Pointer;
pub(crate) use crate::nats::Published as Put;
use crate::{
    Bus, Fault,
    nats::{Expect, Nats, OVERHEAD_BYTES},
    owner::LEASE,
};

/// The newest format that this build reads. A value is written as format 1, unless a build that knows only that would
/// misread it.
const FORMAT: u32 = 2;

/// As the first release set it. See `dead::legacy`.
const DEAD_MESSAGES: i64 = 100_000;
/// How often a value in parts is read again, because it was replaced while it was being read.
const READ_ATTEMPTS: usize = 20;

#[derive(Clone, Copy)]
pub(crate) struct Bucket<'b> {
    pub(super) nats: &'b Nats,
    name: &'static str,
    format: u32,
}

pub(crate) struct Entry<T> {
    pub value: T,
    pub revision: u64,
}

impl Bus {
    /// The config, inboxes and records.
    pub(crate) fn state(&self) -> Bucket<'_> {
        Bucket::new(&self.nats, "state")
    }

    pub(crate) fn positions(&self) -> Bucket<'_> {
        Bucket::new(&self.nats, "positions")
    }

    pub(crate) fn leases(&self) -> Bucket<'_> {
        Bucket::new(&self.nats, "leases")
    }

    /// Where the first release kept dead letters.
    pub(crate) fn dead(&self) -> Bucket<'_> {
        Bucket::new(&self.nats, "dead")
    }

    pub(crate) fn parked(&self) -> Bucket<'_> {
        Bucket::new(&self.nats, "parked")
    }

    /// Creates the buckets, or changes their replicas.
    pub async fn provide_buckets(&self, replicas: usize) -> Result<(), Fault> {
        let base = |bucket: Bucket| Config {
            name: bucket.stream(),
            subjects: vec![bucket.subject(">")],
            max_messages_per_subject: 1,
            discard: DiscardPolicy::New,
            num_replicas: replicas,
            ..Config::default()
        };
        let mut configs = vec![
            Config { max_age: LEASE, duplicate_window: Duration::from_secs(1), ..base(self.leases()) },
            base(self.parked()),
            base(self.positions()),
            base(self.state()),
        ];
        // The first release had no prefixes.
        if !self.nats.prefix.is_set() {
            configs.insert(0, Config { max_messages: DEAD_MESSAGES, ..base(self.dead()) });
        }
        for config in configs {
            self.nats.provide_growing(config).await?;
        }
        Ok(())
    }
}

impl<'b> Bucket<'b> {
    fn new(nats: &'b Nats, name: &'static str) -> Self {
        Self { nats, name, format: 1 }
    }

    /// Writes values in that format.
    pub fn in_format(self, format: u32) -> Self {
        Self { format, ..self }
    }

    pub async fn get<T: Message + Default>(self, key: &str) -> Result<Option<Entry<T>>, Fault> {
        self.read(json!({"last_by_subj": self.subject(key)})).await
    }

    /// The entry that was written first after revision `after`, among the keys that match.
    pub async fn next<T: Message + Default>(self, filter: &str, after: u64) -> Result<Option<Entry<T>>, Fault> {
        self.read(json!({"seq": after + 1, "next_by_subj": self.subject(filter)})).await
    }

    async fn read<T: Message + Default>(self, query: Value) -> Result<Option<Entry<T>>, Fault> {
        for _ in 0..READ_ATTEMPTS {
            let Some(message) = self.nats.message(&self.stream(), query.clone()).await? else { return Ok(None) };
            let Some(pointer) = Pointer::read(&message.payload) else { return entry(message).map(Some) };
            if let Some(payload) = Box::pin(self.read_parts(&message.subject, pointer)).await? {
                return entry(StreamMessage { payload, ..message }).map(Some);
            }
            // A lease's parts expire just before its key.
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Err(Fault::damaged(&format!("a large value in {}", self.stream()), "a part of it is missing"))
    }

    pub async fn keys(self, filter: &str) -> Result<Vec<String>, Fault> {
        let query = json!({"subjects_filter": self.subject(filter)});
        let info = self.nats.call(format!("STREAM.INFO.{}", self.stream()), query).await?.unwrap_or_default();
        let prefix = self.subject("");
        let subjects = info["state"]["subjects"].as_object().into_iter().flat_map(|subjects| subjects.keys());
        Ok(subjects.filter_map(|subject| Some(subject.strip_prefix(&prefix)?.to_owned())).collect())
    }

    pub async fn put(self, key: &str, value: &impl Message, expect: Expect) -> Result<Put, Fault> {
        let wrapped = wrap(self.format, value);
        let messages = 1 + wrapped.len().div_ceil(self.nats.max_data()) as u64;
        let bytes = wrapped.len() as u64 + messages * (OVERHEAD_BYTES + key.len() as u64);
        let _room = Box::pin(self.nats.reserve(&self.stream(), bytes)).await?;
        Box::pin(self.write(key, wrapped, expect)).await
    }

    /// Removes exactly that revision, so a later write to its key stays.
    pub async fn remove(self, revision: u64) -> Result<(), Fault> {
        self.nats.delete(&self.stream(), revision).await
    }

    /// Removes the keys that match, one at a time.
    pub async fn purge(self, filter: &str) -> Result<(), Fault> {
        self.purge_up_to(filter, u64::MAX).await
    }

    /// Like [`Self::purge`], but later revisions stay.
    pub async fn purge_up_to(self, filter: &str, revision: u64) -> Result<(), Fault> {
        self.nats.delete_matching(&self.stream(), &self.subject(filter), revision).await
    }

    pub(super) fn stream(self) -> String {
        self.nats.prefix.bucket_stream(self.name)
    }

    pub(super) fn subject(self, key: &str) -> String {
        format!("$KV.{}.{key}", self.nats.prefix.bucket(self.name))
    }
}

pub(super) fn wrap(format: u32, value: &impl Message) -> Bytes {
    let value = value.encode_to_vec();
    Versioned { format, checksum: xxh3_64(&value), value: value.into() }.encode_to_vec().into()
}

pub(super) fn entry<T: Message + Default>(message: StreamMessage) -> Result<Entry<T>, Fault> {
    let what = message.subject.trim_start_matches("$KV.");
    let wrapped = Versioned::decode(message.payload).map_err(|cause| Fault::damaged(what, cause))?;
    if wrapped.format > FORMAT {
        return Err(Fault::newer_format(what, wrapped.format, FORMAT));
    }
    if wrapped.checksum != xxh3_64(&wrapped.value) {
        return Err(Fault::damaged(what, "its checksum is wrong"));
    }
    let value = T::decode(wrapped.value).map_err(|cause| Fault::damaged(what, cause))?;
    Ok(Entry { value, revision: message.sequence })
}

/// Whether untrusted text is safe to use as one token of a key.
pub(crate) fn is_token(text: &str) -> bool {
    (1..=200).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}
