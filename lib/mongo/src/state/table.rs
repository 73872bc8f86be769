//! One collection of records, read and written in batches.

use std::{collections::HashMap, time::Duration};

use bson::{
    DateTime, RawArrayBuf, RawDocument, RawDocumentBuf,
    raw::{CString, cstr},
    rawdoc,
};
use futures::{Stream, TryStreamExt, stream};
use opgate_event::DocBuilder;
use tokio::sync::OnceCell;

use super::{FORMAT, Key, RETIRED_FOR, Record, StateError, Write};
use crate::{Cursor, Error, ErrorKind, Mongo};

const NO_SUCH_HINT: i32 = 2;
const UNAUTHORIZED: i32 = 13;
const DUPLICATE_KEY: i32 = 11000;
/// Keeps a command well under MongoDB's 16 MB, and its reply too if every statement fails.
const COMMAND_BYTES: usize = 4 << 20;
const COMMAND_STATEMENTS: usize = 5000;

/// Reads and writes go to the primary at majority, so a failover loses no record that a write confirmed.
pub struct Table {
    mongo: Mongo,
    database: String,
    name: String,
    expiry: OnceCell<()>,
    has_marks: bool,
}

impl Table {
    /// Does no I/O. `name` becomes the collection's name: say what it holds and for whom, as in `follow.<route>`.
    pub fn new(mongo: &Mongo, database: &str, name: &str) -> Self {
        Self {
            mongo: mongo.clone(),
            database: database.to_owned(),
            name: name.to_owned(),
            expiry: OnceCell::new(),
            has_marks: false,
        }
    }

    /// A table in which writing a record's value leaves its mark as it is.
    pub fn with_marks(self) -> Self {
        Self { has_marks: true, ..self }
    }

    /// The records that exist for these keys, which may repeat.
    pub async fn get(&self, keys: &[Key]) -> Result<HashMap<Key, Record>, StateError> {
        let mut found = HashMap::new();
        for ids in commands(keys.iter().map(|key| key.bson())) {
            let mut cursor = self.find(rawdoc! {"_id": {"$in": ids}}, COMMAND_STATEMENTS as u32 + 1).await?;
            while let Some(batch) = cursor.next_batch().await.map_err(|error| self.error(error))? {
                for raw in batch {
                    let (key, record) = self.read(&raw)?;
                    found.insert(key, record);
                }
            }
        }
        Ok(found)
    }

    /// Every record last written at a version below `version`, in no order.
    pub async fn older_than(
        &self,
        version: u64,
    ) -> Result<impl Stream<Item = Result<(Key, Record), StateError>> + '_, StateError> {
        let cursor = self.find(rawdoc! {"version": {"$lt": stored(version)}}, 1000).await?;
        Ok(self.records(cursor))
    }

    /// Every record whose value has one of `values` at `path`, in no order. The first call creates an index for it.
    pub async fn with_value(
        &self,
        path: &str,
        values: RawArrayBuf,
    ) -> Result<impl Stream<Item = Result<(Key, Record), StateError>> + use<'_>, StateError> {
        let field = format!("value.{path}");
        let among = rawdoc! {"$in": values};
        let find = rawdoc! {
            "find": self.name.as_str(), "filter": DocBuilder::new().with(&field, (&*among).into()).finish(),
            "hint": field.as_str(), "batchSize": 1000, "readConcern": {"level": "majority"},
        };
        let open = || self.mongo.open(&self.database, find.clone(), self.mongo.options(Some(1000), true));
        let mut cursor = open().await;
        if cursor.as_ref().is_err_and(|error| error.code == Some(NO_SUCH_HINT)) {
            self.index(path, false).await?;
            cursor = open().await;
        }
        Ok(self.records(cursor.map_err(|error| self.error(error))?))
    }

    /// Creates an index on a path of the records' values, unless it exists.
    pub(super) async fn index(&self, path: &str, is_sparse: bool) -> Result<(), StateError> {
        let (field, mut key) = (format!("value.{path}"), RawDocumentBuf::new());
        key.append(CString::try_from(field.as_str()).expect("a path has no NUL"), 1);
        let index = rawdoc! {"key": key, "name": field.as_str(), "sparse": is_sparse};
        let create = rawdoc! {"createIndexes": self.name.as_str(), "indexes": [index]};
        self.mongo.command(&self.database, create).await.map(drop).map_err(|error| self.error(error))
    }

    fn records(&self, cursor: Cursor) -> impl Stream<Item = Result<(Key, Record), StateError>> + '_ {
        let batches = stream::try_unfold(cursor, move |mut cursor| async move {
            let batch = cursor.next_batch().await.map_err(|error| self.error(error))?;
            let records = batch.map(|batch| batch.iter().map(|raw| self.read(raw)).collect::<Vec<_>>());
            Ok::<_, StateError>(records.map(|records| (stream::iter(records), cursor)))
        });
        batches.try_flatten()
    }

    async fn find(&self, filter: RawDocumentBuf, batch_size: u32) -> Result<Cursor, StateError> {
        let find = rawdoc! {
            "find": self.name.as_str(), "filter": filter,
            "batchSize": i64::from(batch_size), "readConcern": {"level": "majority"},
        };
        let cursor = self.mongo.open(&self.database, find, self.mongo.options(Some(batch_size), true)).await;
        cursor.map_err(|error| self.error(error))
    }

    /// Each key must appear only once. After an error any of the writes may have been applied.
    pub async fn write(&self, writes: &[Write]) -> Result<(), StateError> {
        let (mut updates, mut deletes) = (Vec::new(), Vec::new());
        for write in writes {
            match write {
                Write::Put { key, version, value } => updates.push(self.upsert(key, *version, value, None)),
                Write::Retire { key, version, value } => {
                    self.expiry.get_or_try_init(|| self.index_expiry()).await?;
                    updates.push(self.upsert(key, *version, value, Some(DateTime::now())));
                }
                Write::Remove { key, version } => deletes.push(rawdoc! {"q": no_newer(key, *version), "limit": 1}),
                Write::Mark { key, mark, first_value } => {
                    let update = rawdoc! {
                        "$set": {"format": FORMAT, "mark": mark.as_str()},
                        "$setOnInsert": {"version": 0_i64, "value": first_value.clone()},
                        "$unset": {"retired": ""},
                    };
                    updates.push(rawdoc! {"q": with_id(key, rawdoc! {}), "u": update, "upsert": true});
                }
                Write::Unmark { key, mark } => {
                    let update = rawdoc! {"$set": {"format": 1}, "$unset": {"mark": ""}};
                    updates.push(rawdoc! {"q": with_id(key, rawdoc! {"mark": mark.as_str()}), "u": update});
                    deletes.push(rawdoc! {"q": with_id(key, rawdoc! {"version": 0_i64, "mark": null}), "limit": 1});
                }
            }
        }
        for updates in commands(updates.iter().map(Into::into)) {
            self.run(rawdoc! {"update": self.name.as_str(), "updates": updates}).await?;
        }
        for deletes in commands(deletes.iter().map(Into::into)) {
            self.run(rawdoc! {"delete": self.name.as_str(), "deletes": deletes}).await?;
        }
        Ok(())
    }

    /// As [`Self::write`], and several times faster if none of the records exists yet.
    pub async fn write_new(&self, writes: &[Write]) -> Result<(), StateError> {
        let record = |write: &Write| {
            let Write::Put { key, version, value } = write else { return None };
            Some(with_id(key, rawdoc! {"version": stored(*version), "value": value.clone(), "format": 1}))
        };
        let (records, mut met_others) = (Vec::from_iter(writes.iter().filter_map(record)), false);
        for documents in commands(records.iter().map(Into::into)) {
            met_others |= self.run_statements(rawdoc! {"insert": self.name.as_str(), "documents": documents}).await?;
        }
        let rest: Vec<_> = writes.iter().filter(|it| met_others || !matches!(it, Write::Put { .. })).cloned().collect();
        self.write(&rest).await
    }

    fn upsert(&self, key: &Key, version: u64, value: &RawDocument, retired: Option<DateTime>) -> RawDocumentBuf {
        let mut record = rawdoc! {"version": stored(version), "value": value.to_owned()};
        if let Some(time) = retired {
            record.append(cstr!("retired"), time);
        }
        if self.has_marks {
            record = rawdoc! {"$set": record, "$setOnInsert": {"format": 1}};
            if retired.is_none() {
                record.append(cstr!("$unset"), rawdoc! {"retired": ""});
            }
        } else {
            record.append(cstr!("format"), 1);
        }
        rawdoc! {"q": no_newer(key, version), "u": record, "upsert": true}
    }

    async fn index_expiry(&self) -> Result<(), StateError> {
        let seconds = RETIRED_FOR.as_secs() as i32;
        let index = rawdoc! {"key": {"retired": 1}, "name": "retired_1", "expireAfterSeconds": seconds, "sparse": true};
        let create = rawdoc! {"createIndexes": self.name.as_str(), "indexes": [index]};
        self.mongo.command(&self.database, create).await.map(drop).map_err(|error| self.error(error))
    }

    pub(super) async fn run(&self, command: RawDocumentBuf) -> Result<(), StateError> {
        self.run_statements(command).await.map(drop)
    }

    /// True if a statement met a duplicate key.
    async fn run_statements(&self, mut command: RawDocumentBuf) -> Result<bool, StateError> {
        let patience = Duration::from_secs(30).as_millis() as i32;
        command.append(cstr!("ordered"), false);
        command.append(cstr!("writeConcern"), rawdoc! {"w": "majority", "wtimeout": patience});
        let reply = self.mongo.command(&self.database, command).await.map_err(|error| self.error(error))?;
        let refused = reply.get_array("writeErrors").into_iter().flatten().flatten().filter_map(|e| e.as_document());
        // A duplicate key is an upsert that met a newer record.
        let mut codes = refused.chain(reply.get_document("writeConcernError")).map(|e| e.get_i32("code").unwrap_or(0));
        match codes.find(|code| *code != DUPLICATE_KEY) {
            Some(code) => Err(StateError::Unavailable(format!("a write failed with MongoDB's error {code}"))),
            None => Ok(reply.get_array("writeErrors").is_ok_and(|errors| !errors.is_empty())),
        }
    }

    pub(super) fn read(&self, raw: &RawDocument) -> Result<(Key, Record), StateError> {
        let table = || self.name.clone();
        if let Some(found) = raw.get_i32("format").ok().filter(|found| *found > FORMAT) {
            return Err(StateError::Newer { table: table(), found });
        }
        let fields = || {
            let (version, value) = (raw.get_i64("version").ok()? as u64, raw.get_document("value").ok()?.to_owned());
            let mark = raw.get_str("mark").ok().map(str::to_owned);
            let record = Record { version, value, retired: raw.get_datetime("retired").is_ok(), mark };
            Some((Key::of_record(raw)?, record))
        };
        fields().ok_or_else(|| StateError::Damaged { table: table() })
    }

    pub(super) fn error(&self, error: Error) -> StateError {
        match (error.code, error.kind) {
            (Some(UNAUTHORIZED), _) => StateError::Forbidden { database: self.database.clone() },
            (Some(NO_SUCH_HINT), _) => StateError::Dropped { table: self.name.clone() },
            // MongoDB's own message may quote a record's key.
            (Some(code), ErrorKind::Refused) => StateError::Unavailable(format!("MongoDB answered with error {code}")),
            _ => StateError::Unavailable(error.cause),
        }
    }
}

fn stored(version: u64) -> i64 {
    i64::try_from(version).unwrap_or(i64::MAX)
}

fn no_newer(key: &Key, version: u64) -> RawDocumentBuf {
    with_id(key, rawdoc! {"version": {"$lte": stored(version)}})
}

fn with_id(key: &Key, mut filter: RawDocumentBuf) -> RawDocumentBuf {
    filter.append(cstr!("_id"), key.bson());
    filter
}

/// The values as arrays that each fit in one command.
fn commands<'v>(values: impl Iterator<Item = bson::RawBsonRef<'v>>) -> Vec<RawArrayBuf> {
    let mut arrays: Vec<RawArrayBuf> = Vec::new();
    for (position, value) in values.enumerate() {
        match arrays.last_mut() {
            Some(last) if position % COMMAND_STATEMENTS != 0 && last.as_bytes().len() < COMMAND_BYTES => {
                last.push(value);
            }
            _ => arrays.push(RawArrayBuf::from_iter([value])),
        }
    }
    arrays
}
