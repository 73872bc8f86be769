//! Majority reads of one collection or view: look-ups by key, pages in `_id` order, and pipelines.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use bson::{RawArrayBuf, RawBson, RawDocument, RawDocumentBuf, rawdoc};
use opgate_event::{Doc, DocBuilder, Event, Value};

use crate::{Cursor, Error, ErrorKind, Mongo, Result, cursor::size_of_all, deployment::timestamp, document_key};

/// A look-up that finds more than this is repeated with fewer keys.
const LOOKUP_BYTES: usize = 8 << 20;
/// Codes for a snapshot that is too old, or older than the collection or its chunks.
const NO_SNAPSHOT: [i32; 4] = [239, 246, 250, 272];

#[derive(Clone)]
pub struct Collection {
    mongo: Mongo,
    db: String,
    name: String,
    after: u64,
    /// Reads see the state at `after`, and no later write.
    snapshot: bool,
    primary: bool,
    stages: Vec<RawDocumentBuf>,
}

/// Documents in `_id` order.
pub struct Page {
    pub documents: Vec<Doc>,
    /// `{_id: …}`, where the next page begins. None once the collection is exhausted.
    pub last: Option<Doc>,
    /// How many documents were read, including those that the stages filtered out.
    pub read: usize,
}

impl Mongo {
    pub fn collection(&self, db: &str, name: &str) -> Collection {
        Collection {
            mongo: self.clone(),
            db: db.to_owned(),
            name: name.to_owned(),
            after: 0,
            snapshot: false,
            primary: false,
            stages: Vec::new(),
        }
    }
}

impl Error {
    /// For a read with [`Collection::at`]: whether MongoDB no longer has that state, or never keeps any.
    pub fn is_missing_snapshot(&self) -> bool {
        self.code.is_some_and(|code| NO_SNAPSHOT.contains(&code)) || self.kind == ErrorKind::Refused
    }
}

impl Collection {
    /// Reads see every write up to this cluster time, such as an event's `version`.
    pub fn after(self, cluster_time: u64) -> Self {
        Self { after: cluster_time, ..self }
    }

    /// Reads see the state at this cluster time, and no later write. By default MongoDB keeps that for five minutes.
    pub fn at(self, cluster_time: u64) -> Self {
        Self { after: cluster_time, snapshot: true, ..self }
    }

    /// Reads go to the primary, whichever servers the URI prefers.
    pub fn on_primary(self) -> Self {
        Self { primary: true, ..self }
    }

    /// Look-ups and pages pass their documents through these stages, which must keep `_id`.
    pub fn through(self, stages: Vec<RawDocumentBuf>) -> Self {
        Self { stages, ..self }
    }

    pub async fn aggregate(&self, stages: &[RawDocumentBuf], batch_size: u32) -> Result<Cursor> {
        let concern = match self.after {
            0 => rawdoc! {"level": "majority"},
            time if self.snapshot => rawdoc! {"level": "snapshot", "atClusterTime": timestamp(time)},
            time => rawdoc! {"level": "majority", "afterClusterTime": timestamp(time)},
        };
        let command = rawdoc! {
            "aggregate": self.name.as_str(),
            "pipeline": stages.iter().collect::<RawArrayBuf>(),
            "cursor": {"batchSize": i64::from(batch_size)},
            "allowDiskUse": true,
            "readConcern": concern,
        };
        let cursor = self.mongo.open(&self.db, command, self.mongo.options(Some(batch_size), self.primary)).await;
        cursor.map_err(|error| error.needing(&format!("the role `read` on `{}`", self.db)))
    }

    /// The document of each update, by its whole key, or None if it is gone. Like [`Self::by_ids`], it may return
    /// results for only a prefix of the updates.
    pub async fn by_updates(&self, updates: &[&Event]) -> Result<Vec<Option<Doc>>> {
        let keys: Vec<Doc> = updates.iter().filter_map(|update| update.key.clone()).collect();
        let mut documents = Vec::with_capacity(keys.len());
        for ((update, key), found) in updates.iter().zip(&keys).zip(self.by_ids(&keys).await?) {
            documents.push(match document_key::select(&found, key, update.changes.as_deref()) {
                None if !found.is_empty() => self.as_updated(update, key).await?,
                own => own.cloned(),
            });
        }
        Ok(documents)
    }

    /// For an `_id` found only under other shard keys: the document may have moved, or those may be other documents. So
    /// this reads it as it was at the update, which MongoDB can do for five minutes by default.
    async fn as_updated(&self, update: &Event, key: &Doc) -> Result<Option<Doc>> {
        let then = self.clone().at(update.version);
        match then.by_ids(std::slice::from_ref(key)).await {
            Ok(found) => Ok(document_key::select(&found.concat(), key, update.changes.as_deref()).cloned()),
            Err(error) if error.is_missing_snapshot() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// For each event, the documents that had its `_id` at its cluster time, or the present ones if MongoDB no longer has
    /// that snapshot. An `_id` that is gone now gets none, which saves a query for each ordinary delete. Like
    /// [`Self::by_ids`], it may return results for only a prefix of the events.
    pub(crate) async fn remaining_at(&self, events: &[&Event]) -> Result<Vec<Vec<Doc>>> {
        let keys: Vec<Doc> = events.iter().filter_map(|event| event.key.clone()).collect();
        let mut all = self.by_ids(&keys).await?;
        for ((found, event), key) in all.iter_mut().zip(events).zip(keys).filter(|((found, _), _)| !found.is_empty()) {
            match self.clone().at(event.version).by_ids(&[key]).await {
                Ok(then) => *found = then.concat(),
                Err(error) if error.is_missing_snapshot() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(all)
    }

    /// The documents that have each key's `_id`: on a sharded collection there may be several. To bound memory it may
    /// return results for only a prefix of the keys, but at least one. Ask again for the rest.
    pub async fn by_ids(&self, mut keys: &[Doc]) -> Result<Vec<Vec<Doc>>> {
        'fewer: loop {
            // For each key, the index of the first key that has its `_id`.
            let (mut firsts, mut distinct) = (Vec::with_capacity(keys.len()), HashMap::with_capacity(keys.len()));
            let (mut ids, mut bytes) = (Vec::with_capacity(keys.len()), 0);
            for (index, key) in keys.iter().enumerate() {
                let id = self.id_of(key)?;
                let first = *distinct.entry(Id::of(id)).or_insert(index);
                firsts.push(first);
                if first == index {
                    ids.push(id);
                    bytes += id.bytes().len();
                }
                if bytes > LOOKUP_BYTES / 2 {
                    break;
                }
            }
            let mut among = DocBuilder::new();
            among.array("$in", ids);
            let stages = [vec![rawdoc! {"$match": {"_id": among.finish()}}], self.stages.clone()].concat();
            let mut cursor = self.aggregate(&stages, firsts.len() as u32 + 1).await?;
            let mut found = Vec::with_capacity(distinct.len());
            while let Some(reply) = cursor.next_reply().await? {
                found.extend(reply.documents()?);
                if !reply.is_last() && distinct.len() > 1 && size_of_all(&found) > LOOKUP_BYTES {
                    keys = &keys[..(found.len() / 2).clamp(1, firsts.len() / 2)];
                    continue 'fewer;
                }
            }
            let mut by_key = vec![Vec::new(); firsts.len()];
            for document in &found {
                if let Some(&first) = distinct.get(&Id::of(self.id_of(document)?)) {
                    by_key[first].reserve_exact(1);
                    by_key[first].push(document.clone());
                }
            }
            for (index, first) in firsts.into_iter().enumerate().filter(|(index, first)| index != first) {
                by_key[index] = by_key[first].clone();
            }
            return Ok(by_key);
        }
    }

    /// About `limit` documents after the key `after`, across `_id` types. A short page is not the last. Documents that
    /// share an `_id` are on one page, since the next begins after that `_id`.
    pub async fn page(&self, after: Option<&RawDocument>, limit: usize) -> Result<Page> {
        let mut stages = Vec::from_iter(after.and_then(after_key));
        // Read one extra document, to see whether more documents share the page's last `_id`.
        stages.extend([rawdoc! {"$sort": {"_id": 1}}, rawdoc! {"$limit": limit as i64 + 1}]);
        // Stages may filter out the last document of a page, so the ids are read first.
        if !self.stages.is_empty() {
            stages.push(rawdoc! {"$project": {"_id": 1}});
        }
        let mut cursor = self.aggregate(&stages, limit as u32 + 2).await?;
        let mut read = Vec::new();
        while read.is_empty() {
            let Some(batch) = cursor.next_batch().await? else { break };
            read = batch;
        }
        let same_id = |a: &Doc, b: &Doc| a.value().get("_id").map(Id::of) == b.value().get("_id").map(Id::of);
        let mut look_up = !self.stages.is_empty();
        if read.len() > limit || !cursor.is_over() {
            match read.len() - read.chunk_by(same_id).next_back().map_or(0, <[Doc]>::len) {
                0 => look_up = true,
                whole => read.truncate(whole),
            }
        }
        let mut found = None;
        if look_up && !read.is_empty() {
            read.dedup_by(|a, b| same_id(a, b));
            let by_id = self.by_ids(&read).await?;
            read.truncate(by_id.len());
            found = Some(by_id.into_iter().flatten().collect());
        }
        let last = read.last().map(|document| self.key_of(document)).transpose()?;
        Ok(Page { read: read.len(), documents: found.unwrap_or(read), last })
    }

    /// MongoDB's estimate of a collection's size, which costs nothing. On a view it runs the view.
    pub async fn count(&self) -> Result<u64> {
        let reply = self.mongo.ask(&self.db, rawdoc! {"count": self.name.as_str()}).await?;
        Ok(reply.get_i32("n").map(i64::from).or_else(|_| reply.get_i64("n"))?.max(0) as u64)
    }

    /// `{_id: …}`
    pub fn key_of(&self, document: &RawDocument) -> Result<Doc> {
        Ok(DocBuilder::new().with("_id", self.id_of(document)?).finish().into())
    }

    fn id_of<'d>(&self, document: &'d RawDocument) -> Result<Value<'d>> {
        Value::from(document).get("_id").ok_or_else(|| {
            let cause = format!("a document read from {}.{} has no `_id`", self.db, self.name);
            Error::new(ErrorKind::Refused, cause, "keep `_id` in the view or in the source's `pipeline`")
        })
    }
}

/// The stage that keeps the documents whose `_id` sorts after this key's. A plain `$gt` would see only its own type.
pub fn after_key(key: &RawDocument) -> Option<RawDocumentBuf> {
    let literal = DocBuilder::new().with("$literal", Value::from(key).get("_id")?).finish();
    Some(rawdoc! {"$match": {"$expr": {"$gt": ["$_id", literal]}}})
}

/// A hash of a key's or a document's `_id`. It is not for storing.
pub fn id_hash(document: &Doc) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(document.value().get("_id").map(Id::of))
}

/// Equal for `5`, `5.0` and `Long(5)`, as in MongoDB.
#[derive(PartialEq, Eq, Hash)]
enum Id<'a> {
    Whole(i64),
    Other(u8, &'a [u8]),
}

impl<'a> Id<'a> {
    fn of(id: Value<'a>) -> Self {
        whole_number(id).map_or(Self::Other(id.kind() as u8, id.bytes()), Self::Whole)
    }
}

pub(crate) fn whole_number(id: Value<'_>) -> Option<i64> {
    id.as_i64().or_else(|| match id.is_number().then(|| id.to_raw_bson())? {
        RawBson::Double(n) if n.fract() == 0.0 && n.abs() < 2f64.powi(63) => Some(n as i64),
        RawBson::Decimal128(n) => n.to_string().parse().ok(),
        _ => None,
    })
}
