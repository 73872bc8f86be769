//! What a step that holds documents keeps: a record for each, found by its time, and the batches that it has released.
//!
//! A record's value has `time` while its document waits, `bytes` as its weight in a batch, and `ns`, its namespace.

use std::collections::HashMap;

use bson::{Binary, RawArrayBuf, RawDocumentBuf, raw::cstr, rawdoc, spec::BinarySubtype};
use opgate_event::Doc;

use super::{Key, Record, StateError, Table, Write};
use crate::{ErrorKind, Mongo};

/// A released batch is stored in parts of this size, since one event may be larger than a document.
const PART_BYTES: usize = 8 << 20;

pub struct HeldTables {
    mongo: Mongo,
    database: String,
    name: String,
    records: Table,
    released: String,
}

/// The records of collections that were dropped or renamed at this version. A repeat of that event must spare later ones.
pub struct Removed {
    pub namespaces: Vec<String>,
    pub version: u64,
}

impl HeldTables {
    /// Creates the index, which also shows that the user may write. `name` is as for [`Table::new`].
    pub async fn open(mongo: &Mongo, database: &str, name: &str) -> Result<Self, StateError> {
        let (records, released) = (Table::new(mongo, database, name), format!("{name}.released"));
        records.index("time", true).await?;
        Ok(Self { mongo: mongo.clone(), database: database.to_owned(), name: name.to_owned(), records, released })
    }

    /// The records that exist for these keys. None if together they are over `max_bytes`.
    pub async fn get(&self, keys: &[Key], max_bytes: usize) -> Result<Option<HashMap<Key, Record>>, StateError> {
        let ids = RawArrayBuf::from_iter(keys.iter().map(Key::bson));
        let find = rawdoc! {"find": self.name.as_str(), "filter": {"_id": {"$in": ids}}};
        let Some(found) = self.find(find, keys.len(), max_bytes).await? else { return Ok(None) };
        found.iter().map(|raw| self.records.read(raw)).collect::<Result<_, _>>().map(Some)
    }

    pub async fn write(&self, writes: &[Write]) -> Result<(), StateError> {
        self.records.write(writes).await
    }

    /// The first `limit` waiting documents whose time is at most `until`, each with its time and weight.
    pub async fn waiting(
        &self,
        until: i64,
        only: Option<&Removed>,
        limit: usize,
    ) -> Result<Vec<(Key, i64, usize)>, StateError> {
        let find = rawdoc! {
            "find": self.name.as_str(), "filter": filter(until, only), "sort": {"value.time": 1}, "hint": {"value.time": 1},
            "projection": {"value.time": 1, "value.bytes": 1}, "limit": limit as i64,
        };
        let entry = |raw: &Doc| {
            let number = |path| raw.value().at(path)?.as_i64();
            Some((Key::of_record(raw)?, number("value.time")?, number("value.bytes")? as usize))
        };
        let found = self.find(find, limit, usize::MAX).await?.unwrap_or_default();
        found.iter().map(|raw| entry(raw).ok_or_else(|| self.damaged())).collect()
    }

    pub async fn count_waiting(&self) -> Result<u64, StateError> {
        // Through mongos, `count` fails if its hint is the name of an index.
        let count = rawdoc! {"count": self.name.as_str(), "query": filter(i64::MAX, None), "hint": {"value.time": 1}};
        let reply = self.mongo.command(&self.database, count).await.map_err(|error| self.records.error(error))?;
        Ok(opgate_event::get(&reply, "n").and_then(|count| count.as_i64()).unwrap_or(0) as u64)
    }

    pub async fn store_released(&self, number: u64, batch: &[u8]) -> Result<(), StateError> {
        let (number, parts) = (number as i64, batch.len().div_ceil(PART_BYTES) as i64);
        for (part, bytes) in (0_i64..).zip(batch.chunks(PART_BYTES)) {
            let data = Binary { subtype: BinarySubtype::Generic, bytes: bytes.to_vec() };
            let stored = rawdoc! {
                "_id": {"batch": number, "part": part}, "format": 1, "batch": number, "parts": parts, "data": data,
            };
            self.records.run(rawdoc! {"insert": self.released.as_str(), "documents": [stored]}).await?;
        }
        Ok(())
    }

    /// The first released batch with a higher number. It is empty if a crash left it incomplete.
    pub async fn released_after(&self, number: u64) -> Result<Option<(u64, Vec<u8>)>, StateError> {
        let parts = async |filter: RawDocumentBuf, limit: i64| {
            let find = rawdoc! {"find": self.released.as_str(), "filter": filter, "sort": {"_id": 1}, "limit": limit};
            self.find(find, 1, usize::MAX).await.map(Option::unwrap_or_default)
        };
        let Some(first) = parts(rawdoc! {"batch": {"$gt": number as i64}}, 1).await?.pop() else { return Ok(None) };
        if let Some(found) = first.get_i32("format").ok().filter(|found| *found > 1) {
            return Err(StateError::Newer { table: self.released.clone(), found });
        }
        let field = |name| first.get_i64(name).map_err(|_| self.damaged());
        let (number, count) = (field("batch")?, field("parts")?);
        let all = if count == 1 { vec![first.clone()] } else { parts(rawdoc! {"batch": number}, count).await? };
        let mut batch = Vec::new();
        for part in all.iter().filter(|_| all.len() as i64 == count) {
            batch.extend_from_slice(part.get_binary("data").map_err(|_| self.damaged())?.bytes);
        }
        Ok(Some((number as u64, batch)))
    }

    pub async fn forget_released(&self, up_to: u64) -> Result<(), StateError> {
        let delete = rawdoc! {"q": {"batch": {"$lte": up_to as i64}}, "limit": 0};
        self.records.run(rawdoc! {"delete": self.released.as_str(), "deletes": [delete]}).await
    }

    pub fn damaged(&self) -> StateError {
        StateError::Damaged { table: self.name.clone() }
    }

    /// None if the result is over `max_bytes`.
    async fn find(
        &self,
        mut find: RawDocumentBuf,
        count: usize,
        max_bytes: usize,
    ) -> Result<Option<Vec<Doc>>, StateError> {
        let size = count as u32 + 1;
        find.append(cstr!("batchSize"), i64::from(size));
        find.append(cstr!("readConcern"), rawdoc! {"level": "majority"});
        let cursor = self.mongo.open(&self.database, find, self.mongo.options(Some(size), true)).await;
        match cursor.map_err(|error| self.records.error(error))?.collect(max_bytes).await {
            Ok(found) => Ok(Some(found)),
            Err(error) if error.kind == ErrorKind::TooLarge && max_bytes < usize::MAX => Ok(None),
            Err(error) => Err(self.records.error(error)),
        }
    }
}

fn filter(until: i64, only: Option<&Removed>) -> RawDocumentBuf {
    let mut filter = rawdoc! {"value.time": {"$lte": until}};
    if let Some(Removed { namespaces, version }) = only {
        filter.append(cstr!("version"), rawdoc! {"$lte": *version as i64});
        filter
            .append(cstr!("value.ns"), rawdoc! {"$in": RawArrayBuf::from_iter(namespaces.iter().map(String::as_str))});
    }
    filter
}
