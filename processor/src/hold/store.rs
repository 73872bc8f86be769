//! Where a holding step keeps its records and reads its documents.

use std::collections::HashMap;

use opgate_bus::Fault;
use opgate_config::{Plan, Source};
use opgate_event::{Doc, Event, Namespace};
use opgate_mongo::{
    document_key, read_stages,
    state::{HeldTables, Key, Record, Removed, StateError, Write},
};

/// The records that are read at once, and the documents.
const MAX_BYTES: usize = 8 << 20;

/// The methods are those of [`HeldTables`].
pub trait Store: Send + Sync {
    /// None if there are several keys, and their records are too large together.
    fn get(&self, keys: &[Key]) -> impl Future<Output = Result<Option<HashMap<Key, Record>>, Fault>> + Send;

    fn write(&self, writes: &[Write]) -> impl Future<Output = Result<(), Fault>> + Send;

    fn waiting(
        &self,
        until: i64,
        only: Option<&Removed>,
        limit: usize,
    ) -> impl Future<Output = Result<Vec<(Key, i64, usize)>, Fault>> + Send;

    fn count_waiting(&self) -> impl Future<Output = Result<u64, Fault>> + Send;

    fn store_released(&self, number: u64, batch: &[u8]) -> impl Future<Output = Result<(), Fault>> + Send;

    fn released_after(&self, number: u64) -> impl Future<Output = Result<Option<(u64, Vec<u8>)>, Fault>> + Send;

    /// For each event, its document as it is now, or `Some(None)` if that is gone. To bound memory, some may be left unread,
    /// but never the first.
    fn documents(&self, events: &[&Event]) -> impl Future<Output = Result<Vec<Option<Option<Doc>>>, Fault>> + Send;

    fn damaged(&self) -> Fault;
}

pub struct MongoStore {
    tables: HeldTables,
    source: Source,
}

impl MongoStore {
    pub async fn open(plan: &Plan, source: &Source, name: &str) -> Result<Self, Fault> {
        let mongo = opgate_mongo::connect(&plan.state_uri(source).resolve().map_err(Fault::new)?).await?;
        let tables = HeldTables::open(&mongo, &plan.state.database, name).await.map_err(fault)?;
        Ok(Self { tables, source: source.clone() })
    }

    pub async fn forget_released(&self, up_to: u64) -> Result<(), Fault> {
        self.tables.forget_released(up_to).await.map_err(fault)
    }
}

impl Store for MongoStore {
    async fn get(&self, keys: &[Key]) -> Result<Option<HashMap<Key, Record>>, Fault> {
        self.tables.get(keys, if keys.len() > 1 { MAX_BYTES } else { usize::MAX }).await.map_err(fault)
    }

    async fn write(&self, writes: &[Write]) -> Result<(), Fault> {
        self.tables.write(writes).await.map_err(fault)
    }

    async fn waiting(&self, until: i64, only: Option<&Removed>, limit: usize) -> Result<Vec<(Key, i64, usize)>, Fault> {
        self.tables.waiting(until, only, limit).await.map_err(fault)
    }

    async fn count_waiting(&self) -> Result<u64, Fault> {
        self.tables.count_waiting().await.map_err(fault)
    }

    async fn store_released(&self, number: u64, batch: &[u8]) -> Result<(), Fault> {
        self.tables.store_released(number, batch).await.map_err(fault)
    }

    async fn released_after(&self, number: u64) -> Result<Option<(u64, Vec<u8>)>, Fault> {
        self.tables.released_after(number).await.map_err(fault)
    }

    async fn documents(&self, events: &[&Event]) -> Result<Vec<Option<Option<Doc>>>, Fault> {
        let (mut documents, mut bytes) = (vec![None; events.len()], 0);
        while let Some(first) = documents.iter().position(Option::is_none).filter(|_| bytes < MAX_BYTES / 4) {
            let Namespace { db, collection, .. } = &*events[first].namespace;
            let is_wanted = |at: &usize| documents[*at].is_none() && events[*at].namespace == events[first].namespace;
            let wanted: Vec<_> = (first..events.len()).filter(is_wanted).collect();
            let keys: Vec<_> = wanted
                .iter()
                .map(|at| events[*at].key.clone().ok_or_else(|| self.damaged()))
                .collect::<Result<_, _>>()?;
            let mongo = opgate_mongo::connect(&self.source.uri.resolve().map_err(Fault::new)?).await?;
            let stages = read_stages(&self.source, db, collection).await?;
            // Only a read with a cluster time waits for a move between shards that one of them has yet to commit.
            let stored = mongo.collection(db, collection).after(events[first].version);
            let found = stored.on_primary().through(stages).by_ids(&keys).await?;
            for ((at, key), found) in wanted.into_iter().zip(&keys).zip(found) {
                // Two shards may hold the same `_id`, and the shard key may have changed since the timer was set.
                let document = document_key::select(&found, key, None).or(found.first()).cloned();
                bytes += document.as_ref().map_or(0, |document| document.as_bytes().len());
                documents[at] = Some(document);
            }
        }
        Ok(documents)
    }

    fn damaged(&self) -> Fault {
        fault(self.tables.damaged())
    }
}

fn fault(error: StateError) -> Fault {
    Fault::new(format!("step 1 needs the state database: {error}")).fix(error.fix())
}
