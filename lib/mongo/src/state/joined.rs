//! What each document of a route has joined, so that a change on the other side can find it.
//!
//! A record lists links: hashes of the values that the document looked for, and of the ids that it found. The processor
//! writes them, and the tailer searches them. Two rules keep a refresh from being missed:
//!
//! - A result is used only if its links were recorded before it was read. So any later change finds the record.
//! - A link that a look-up no longer has is kept, with the time of that look-up. Changes up to that time still find the
//!   record, since the look-up's event may be lost in a crash, be refused as old, or be for only one sink.

use std::collections::{BTreeMap, BTreeSet};

use bson::{RawArrayBuf, RawDocument, RawDocumentBuf, rawdoc};
use futures::future::try_join;
use opgate_config::EnvString;
use opgate_event::{Value, text};
use tokio::sync::OnceCell;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Key, Record, StateError, Table, Write};
use crate::{
    Collection, after_key,
    client::{Pool, connect_pool},
    connect,
};

/// A day of cluster time, which is far longer than a crash goes back.
const FORMER_KEPT_FOR: u64 = (24 * 3600) << 32;
const MAX_FORMER: usize = 2 * Link::MAX_IDS;

/// A hash that is stored, so it must never be computed in another way. A collision only causes a needless refresh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link(pub i64);

impl Link {
    /// A document that joins more than this is linked to [`Self::any_id`] instead, which keeps its record small.
    pub const MAX_IDS: usize = 20_000;

    /// To the documents that have this value in `foreign_field`. `db` is their database.
    pub fn value(db: &str, value: Value<'_>) -> Self {
        Self(hash(value, xxh3_64_with_seed(db.as_bytes(), 1), 0) as i64)
    }

    pub fn id(db: &str, id: Value<'_>) -> Self {
        Self(hash(id, xxh3_64_with_seed(db.as_bytes(), 2), 0) as i64)
    }

    /// To every document that is deleted, or whose `foreign_field` changes.
    pub fn any_id(db: &str) -> Self {
        Self(xxh3_64_with_seed(db.as_bytes(), 3) as i64)
    }
}

/// Equal for values that a join takes as equal: numbers of any type, and an ObjectId and its hex string.
fn hash(value: Value<'_>, seed: u64, depth: usize) -> u64 {
    if value.is_document() || value.is_array() {
        let inner = value.items().take_while(|_| depth < opgate_event::MAX_DEPTH);
        return inner.fold(seed, |seed, item| hash(item, seed, depth + 1));
    }
    let mut text = text(value);
    if value.is_number() && text.contains('.') {
        text.truncate(text.trim_end_matches('0').trim_end_matches('.').len());
    } else if text.len() == 24 {
        text.make_ascii_lowercase();
    }
    xxh3_64_with_seed(text.as_bytes(), seed)
}

/// One document's record.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Links {
    pub now: BTreeSet<Link>,
    /// Each with the last cluster time at which a change concerns it.
    former: BTreeMap<Link, u64>,
    version: u64,
}

impl Links {
    /// False if the document has no record.
    pub fn is_stored(&self) -> bool {
        self.version > 0
    }

    /// Makes these the current links. They are from a look-up no later than `read_at`, for an event of this version.
    pub fn replace(&mut self, now: BTreeSet<Link>, version: u64, read_at: u64) {
        self.former.retain(|link, until| !now.contains(link) && until.saturating_add(FORMER_KEPT_FOR) > version);
        self.former.extend(self.now.difference(&now).map(|link| (*link, read_at)));
        if let Some(excess) = self.former.len().checked_sub(MAX_FORMER + 1) {
            let mut times = Vec::from_iter(self.former.values().copied());
            let oldest = *times.select_nth_unstable(excess).1;
            self.former.retain(|_, until| *until > oldest || *until == read_at);
        }
        // After a seek or a restore, events are older than the record. The write must still count.
        (self.now, self.version) = (now, self.version.max(version));
    }

    fn read(record: &Record) -> Self {
        let list = |name| Value::from(&*record.value).get(name).into_iter().flat_map(Value::items);
        let former =
            |entry: Value<'_>| Some((Link(entry.get("link")?.as_i64()?), entry.get("until")?.as_i64()? as u64));
        Self {
            now: list("now").filter_map(Value::as_i64).map(Link).collect(),
            former: list("former").filter_map(former).collect(),
            version: record.version,
        }
    }

    pub fn write(&self, key: Key) -> Write {
        let now: RawArrayBuf = self.now.iter().map(|link| link.0).collect();
        let former = self.former.iter().map(|(link, until)| rawdoc! {"link": link.0, "until": *until as i64});
        Write::Put {
            key,
            version: self.version,
            value: rawdoc! {"now": now, "former": former.collect::<RawArrayBuf>()},
        }
    }
}

/// The records of one `join` step.
pub struct JoinRecords {
    uri: EnvString,
    database: String,
    name: String,
    indexed: OnceCell<()>,
}

impl JoinRecords {
    /// Does no I/O.
    pub fn new(uri: &EnvString, database: &str, name: &str) -> Self {
        Self { uri: uri.clone(), database: database.to_owned(), name: name.to_owned(), indexed: OnceCell::new() }
    }

    /// One for each key. It is empty if there is no record.
    pub async fn get(&self, keys: &[Key]) -> Result<Vec<Links>, StateError> {
        let records = self.table().await?.get(keys).await?;
        Ok(keys.iter().map(|key| records.get(key).map(Links::read).unwrap_or_default()).collect())
    }

    /// `new` are the writes for documents that had no record.
    pub async fn write(&self, new: &[Write], others: &[Write]) -> Result<(), StateError> {
        let table = self.table().await?;
        let index = async || {
            table.index("now", false).await?;
            table.index("former.link", true).await
        };
        self.indexed.get_or_try_init(index).await?;
        try_join(table.write_new(new), table.write(others)).await.map(drop)
    }

    /// The collection to search, and the stages that give `{_id: key}` for each record that had one of the links at the
    /// cluster time `since` or later. They come in order, beginning after the record `after`.
    pub async fn search(
        &self,
        links: RawArrayBuf,
        since: u64,
        after: Option<&RawDocument>,
    ) -> Result<(Collection, Vec<RawDocumentBuf>), StateError> {
        let former = rawdoc! {"$elemMatch": {"link": {"$in": links.clone()}, "until": {"$gte": since as i64}}};
        let mut stages = vec![
            rawdoc! {"$match": {"$or": [{"value.now": {"$in": links}}, {"value.former": former}]}},
            // Without this, MongoDB may read every record in order of `_id`, to avoid the sort.
            rawdoc! {"$group": {"_id": "$_id"}},
        ];
        stages.extend(after.and_then(after_key));
        stages.push(rawdoc! {"$sort": {"_id": 1}});
        let mongo = connect(&resolve(&self.uri)?).await.map_err(|error| StateError::Unavailable(error.cause))?;
        Ok((mongo.collection(&self.database, &self.name).on_primary(), stages))
    }

    async fn table(&self) -> Result<Table, StateError> {
        let mongo = connect(&resolve(&self.uri)?).await.map_err(|error| StateError::Unavailable(error.cause))?;
        Ok(Table::new(&mongo, &self.database, &self.name))
    }
}

/// A cluster time no earlier than any change that this process's finders have seen on the source.
pub async fn last_search_time(source: &EnvString) -> Result<u64, StateError> {
    let mongo = connect_pool(&resolve(source)?, Pool::Searches).await;
    Ok(mongo.map_err(|error| StateError::Unavailable(error.cause))?.last_read_time())
}

fn resolve(uri: &EnvString) -> Result<String, StateError> {
    uri.resolve().map_err(|error| StateError::Unavailable(error.to_string()))
}

#[cfg(test)]
mod tests {
    use bson::{Decimal128, oid::ObjectId};

    use super::*;

    #[test]
    fn values_that_join_have_one_link() {
        let (id, ten) = (ObjectId::from_bytes([0xab; 12]), "10.00".parse::<Decimal128>().unwrap());
        let groups = rawdoc! {
            "numbers": [10, 10_i64, 10.0, ten],
            "others": [1, 1.0],
            "ids": [id, id.to_hex(), id.to_hex().to_uppercase()],
            "documents": [{"a": 1}, {"a": 1.0}],
        };
        for group in Value::from(&*groups).items() {
            assert_eq!(BTreeSet::from_iter(group.items().map(|value| Link::value("shop", value))).len(), 1);
        }
    }

    #[test]
    fn a_lost_link_is_kept_for_a_day() {
        let mut links = Links::default();
        links.replace([Link(1), Link(2)].into(), 5, 6);
        links.replace([Link(2)].into(), 3, 9);
        assert_eq!((&links.former, links.version), (&[(Link(1), 9)].into(), 5));
        let Write::Put { version, value, .. } = links.write(Key(Vec::new())) else { panic!("not a put") };
        assert_eq!(Links::read(&Record { version, value, retired: false, mark: None }), links);
        links.replace([Link(3)].into(), 9 + FORMER_KEPT_FOR, 10 + FORMER_KEPT_FOR);
        assert_eq!(Vec::from_iter(links.former.into_keys()), [Link(2)]);
    }
}
