//! Bucket values that do not fit in one NATS message, such as a large config on a server with a low `max_payload`.
//!
//! Such a value is written in parts, as `large.<id>.<part>.<key>`, and then its key gets a pointer to them. So the value
//! changes at once, and compare-and-set works as for any other. Each write has a new id.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use bytes::Bytes;
use opgate_proto::bus::Versioned;
use prost::Message;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    Put,
    bucket::{self, Bucket},
};
use crate::{Bus, Fault, nats::Expect};

/// The `Versioned.format` of a pointer. A build that does not know pointers refuses it as too new.
const POINTER_FORMAT: u32 = 100;
/// Parts that no key has pointed to for this long are deleted.
const UNUSED_FOR: Duration = Duration::from_secs(600);
/// A writer that has taken this long gives up, well before its parts could count as unused.
const LONGEST_WRITE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct Pointer {
    #[prost(fixed64, tag = "1")]
    id: u64,
    #[prost(uint32, tag = "2")]
    parts: u32,
}

/// The pointer that this process last saw at each subject, so that replacing a value needs no read to find its parts.
#[derive(Default)]
pub(crate) struct KnownPointers(Mutex<HashMap<String, Pointer>>);

impl KnownPointers {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, Pointer>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Pointer {
    /// None if the message holds a value.
    pub fn read(payload: &Bytes) -> Option<Self> {
        let wrapped = Versioned::decode(payload.clone()).ok().filter(|wrapped| wrapped.format == POINTER_FORMAT)?;
        Self::decode(wrapped.value).ok()
    }

    fn part_key(self, part: u32, key: &str) -> String {
        format!("large.{:x}.{part}.{key}", self.id)
    }
}

impl Bucket<'_> {
    /// Writes a wrapped value of any size, and deletes the parts of the one that it replaces.
    pub(super) async fn write(self, key: &str, wrapped: Bytes, expect: Expect) -> Result<Put, Fault> {
        let subject = self.subject(key);
        let former = self.nats.pointers.lock().get(&subject).copied();
        let (mut payload, mut pointer) = (wrapped, None);
        if payload.len() > self.nats.max_data() {
            let Some(written) = self.write_parts(key, &payload).await? else { return Ok(Put::Full) };
            (payload, pointer) = (bucket::wrap(POINTER_FORMAT, &written), Some(written));
        }
        let put = self.nats.publish(subject.clone(), payload, expect).await?;
        let (current, unused) = if matches!(put, Put::At(_)) { (pointer, former) } else { (former, pointer) };
        match current {
            Some(current) => self.nats.pointers.lock().insert(subject, current),
            None => self.nats.pointers.lock().remove(&subject),
        };
        if let Some(unused) = unused {
            // What this leaves is deleted later, with the parts of a writer that crashed.
            drop(self.delete_parts(unused.id).await);
        }
        Ok(put)
    }

    /// None if the bucket is full.
    async fn write_parts(self, key: &str, wrapped: &Bytes) -> Result<Option<Pointer>, Fault> {
        let (mut pointer, began) = (Pointer { id: fastrand::u64(..), parts: 0 }, Instant::now());
        for data in wrapped.chunks(self.nats.max_data()) {
            let subject = self.subject(&pointer.part_key(pointer.parts, key));
            let Put::At(_) = self.nats.publish(subject, wrapped.slice_ref(data), Expect::Anything).await? else {
                return Ok(None);
            };
            pointer.parts += 1;
        }
        if began.elapsed() > LONGEST_WRITE {
            return Err(crate::nats::failed("a large value took too long to write"));
        }
        Ok(Some(pointer))
    }

    /// The wrapped value that the pointer at `subject` leads to. None if a part is gone, as after a newer write.
    pub(super) async fn read_parts(self, subject: &str, pointer: Pointer) -> Result<Option<Bytes>, Fault> {
        let (key, mut wrapped) = (subject.strip_prefix(&self.subject("")).unwrap_or(subject), Vec::new());
        for part in 0..pointer.parts {
            let query = json!({"last_by_subj": self.subject(&pointer.part_key(part, key))});
            let Some(message) = self.nats.message(&self.stream(), query).await? else { return Ok(None) };
            wrapped.extend_from_slice(&message.payload);
        }
        self.nats.pointers.lock().insert(subject.to_owned(), pointer);
        Ok(Some(wrapped.into()))
    }

    async fn delete_parts(self, id: u64) -> Result<(), Fault> {
        self.purge(&format!("large.{id:x}.>")).await
    }

    /// Deletes the parts that are unused now, and whose ids are in `were_unused`. Returns the other unused ids.
    async fn delete_unused_parts(self, were_unused: &HashSet<u64>) -> Result<HashSet<u64>, Fault> {
        let parse = |part: &String| {
            let (id, rest) = part.strip_prefix("large.")?.split_once('.')?;
            Some((u64::from_str_radix(id, 16).ok()?, rest.split_once('.')?.1.to_owned()))
        };
        let values: HashMap<u64, String> = self.keys("large.>").await?.iter().filter_map(parse).collect();
        let mut unused = HashSet::new();
        for (id, key) in values {
            let message = self.nats.message(&self.stream(), json!({"last_by_subj": self.subject(&key)})).await?;
            if message.and_then(|message| Pointer::read(&message.payload)).is_some_and(|pointer| pointer.id == id) {
                continue;
            }
            if were_unused.contains(&id) {
                self.delete_parts(id).await?;
            } else {
                unused.insert(id);
            }
        }
        Ok(unused)
    }
}

impl Bus {
    /// Deletes the parts of values that were removed, or never written whole. Those among the leases expire, and
    /// parked events come in frames that fit.
    pub async fn keep_deleting_unused_parts(&self) -> Infallible {
        let mut buckets = [(self.state(), HashSet::new()), (self.positions(), HashSet::new())];
        loop {
            for (bucket, unused) in &mut buckets {
                if let Ok(found) = bucket.delete_unused_parts(unused).await {
                    *unused = found;
                }
            }
            sleep(UNUSED_FOR).await;
        }
    }
}
