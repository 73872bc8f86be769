//! Small named values that replicas and services share, such as the state of a job.

use bytes::Bytes;
use prost::Message;

use super::Put;
use crate::{Bus, Fault, nats::Expect};

/// A name is any text of up to a few hundred bytes. A value is under 1 MB, and carries its own format version.
#[derive(Clone, Copy)]
pub struct Records<'b>(&'b Bus);

#[derive(Clone, Debug)]
pub struct Record {
    pub value: Bytes,
    pub revision: u64,
}

impl Bus {
    pub fn records(&self) -> Records<'_> {
        Records(self)
    }
}

impl Records<'_> {
    pub async fn get(self, name: &str) -> Result<Option<Record>, Fault> {
        let entry = self.0.state().get(&key(name)).await?;
        Ok(entry.map(|entry| Record { value: entry.value, revision: entry.revision }))
    }

    /// Writes only if the record is at `revision`, 0 meaning absent. Returns the new revision, or None on a conflict.
    pub async fn swap(self, name: &str, revision: u64, value: impl Into<Bytes>) -> Result<Option<u64>, Fault> {
        match self.0.state().put(&key(name), &value.into(), Expect::Subject(revision)).await? {
            Put::At(revision) => Ok(Some(revision)),
            Put::Conflict => Ok(None),
            Put::Full => Err(Fault::new("NATS has no room for a record").fix("give its store more space")),
        }
    }

    /// Reads a record as a protobuf message. An absent record reads as the default.
    pub async fn read<M: Message + Default>(self, name: &str) -> Result<M, Fault> {
        Ok(self.decoded(name).await?.0)
    }

    /// Edits a protobuf record. `edit` runs again if another writer changed the record meanwhile.
    pub async fn update<M, T>(self, name: &str, mut edit: impl FnMut(&mut M) -> T) -> Result<T, Fault>
    where
        M: Message + Default + Clone + PartialEq,
    {
        loop {
            let (before, revision) = self.decoded::<M>(name).await?;
            let mut after = before.clone();
            let result = edit(&mut after);
            if after == before || self.swap(name, revision, after.encode_to_vec()).await?.is_some() {
                return Ok(result);
            }
        }
    }

    /// Like [`Self::read`], with the revision for [`Self::swap`].
    pub(crate) async fn decoded<M: Message + Default>(self, name: &str) -> Result<(M, u64), Fault> {
        let Some(Record { value, revision }) = self.get(name).await? else { return Ok(Default::default()) };
        Ok((M::decode(value).map_err(|cause| Fault::damaged(&format!("the record `{name}`"), cause))?, revision))
    }

    /// The names that begin with `prefix`.
    pub async fn names(self, prefix: &str) -> Result<Vec<String>, Fault> {
        let keys = self.0.state().keys("record.*").await?;
        let names =
            keys.iter().filter_map(|key| String::from_utf8(hex::decode(key.strip_prefix("record.")?).ok()?).ok());
        Ok(names.filter(|name| name.starts_with(prefix)).collect())
    }

    pub async fn delete(self, name: &str) -> Result<(), Fault> {
        self.0.state().purge(&key(name)).await
    }
}

fn key(name: &str) -> String {
    format!("record.{}", hex::encode(name))
}
