//! Where the parents' records are kept, and how a parent is read again.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use futures::{TryStreamExt, future::try_join};
use opgate_bus::{Bus, Failure, Name, Request, UnitId};
use opgate_config::Route;
use opgate_event::Recipients;
use opgate_mongo::state::{
    Key, Write,
    items::{self, Span},
};
use opgate_proto::bus::{Reread, request::Action};

use super::owners::Owners;
use crate::state::StateTable;

/// Keeps a request well under a NATS message.
const REQUEST_BYTES: usize = 64 << 10;
/// How many ids one query looks for.
const QUERY_IDS: usize = 10_000;
/// After this many records, a query is asked again without the ids that have been found.
const QUERY_RECORDS: usize = 1000;

pub enum Store {
    Database(Box<StateTable>, Box<Bus>),
    /// For `opgate test` and `opgate explain`.
    Memory(Arc<Mutex<Memory>>),
}

#[derive(Default)]
pub struct Memory {
    pub parents: HashMap<Key, Parent>,
    pub rereads: Vec<(Key, Recipients)>,
}

#[derive(Clone, Default)]
pub struct Parent {
    pub spans: Vec<Span>,
    pub version: u64,
    pub is_changed: bool,
    /// Whether the state database has a record of it.
    pub is_stored: bool,
}

impl Store {
    pub async fn load(&self, keys: &[Key]) -> Result<HashMap<Key, Parent>, Failure> {
        let mut parents = HashMap::with_capacity(keys.len());
        match self {
            Self::Database(state, _) => {
                for (key, record) in state.table().await?.get(keys).await? {
                    let spans = items::decode(&record.value)?;
                    parents.insert(key, Parent { spans, version: record.version, is_changed: false, is_stored: true });
                }
            }
            Self::Memory(memory) => {
                let memory = lock(memory);
                parents.extend(keys.iter().filter_map(|key| Some((key.clone(), memory.parents.get(key)?.clone()))));
            }
        }
        Ok(parents)
    }

    /// Shows `owners` the records that concern it, apart from those of `loaded`.
    pub async fn find_owners(&self, owners: &mut Owners, loaded: &HashMap<Key, Parent>) -> Result<(), Failure> {
        let state = match self {
            Self::Database(state, _) => state,
            Self::Memory(memory) => {
                let memory = lock(memory);
                let others = memory.parents.iter().filter(|(key, _)| !loaded.contains_key(*key));
                others.for_each(|(key, parent)| _ = owners.note(key, &parent.spans));
                return Ok(());
            }
        };
        for chunk in owners.sought().chunks(QUERY_IDS) {
            let mut ids: Vec<&str> = chunk.iter().map(String::as_str).collect();
            // With a badly chosen `id`, every parent has the same few items. One owner of each is enough.
            'query: while !ids.is_empty() {
                let mut records = pin!(items::with_ids(state.table().await?, &ids).await?);
                let (mut count, mut has_found) = (0, false);
                while let Some((key, record)) = records.try_next().await? {
                    has_found |= !loaded.contains_key(&key) && owners.note(&key, &items::decode(&record.value)?);
                    count += 1;
                    if has_found && count >= QUERY_RECORDS {
                        ids.retain(|id| owners.is_sought(id));
                        continue 'query;
                    }
                }
                break;
            }
        }
        Ok(())
    }

    pub async fn save(&self, parents: HashMap<Key, Parent>) -> Result<(), Failure> {
        let changed = parents.into_iter().filter(|(_, parent)| parent.is_changed);
        let state = match self {
            Self::Database(state, _) => state,
            Self::Memory(memory) => {
                lock(memory).parents.extend(changed.map(|(key, parent)| (key, Parent { is_changed: false, ..parent })));
                return Ok(());
            }
        };
        let write = |(key, Parent { spans, version, .. }): (Key, Parent)| {
            let value = items::encode(&spans);
            match spans.iter().any(|span| span.end.is_none()) {
                true => Write::Put { key, version, value },
                false => Write::Retire { key, version, value },
            }
        };
        let (stored, new): (Vec<_>, Vec<_>) = changed.partition(|(_, parent)| parent.is_stored);
        let [stored, new] = [stored, new].map(|parents| Vec::from_iter(parents.into_iter().map(write)));
        let table = state.table().await?;
        try_join(table.write(&stored), table.write_new(&new)).await?;
        Ok(())
    }

    /// Asks the route's source to send these parents as they are now.
    pub async fn reread(&self, route: &Route, parents: HashSet<Key>, to: Recipients) -> Result<(), Failure> {
        let bus = match self {
            Self::Database(_, bus) => bus,
            Self::Memory(memory) => {
                lock(memory).rereads.extend(parents.into_iter().map(|key| (key, to.clone())));
                return Ok(());
            }
        };
        let mut collections = BTreeMap::<_, Vec<_>>::new();
        for (db, collection, id) in parents.iter().filter_map(Key::parts) {
            collections.entry((db, collection)).or_default().push(id.as_bytes());
        }
        for ((db, collection), ids) in collections {
            let longest = ids.iter().map(|id| id.len()).max().unwrap_or(1);
            for ids in ids.chunks((REQUEST_BYTES / longest).max(1)) {
                let job = format!("reread-{:016x}", fastrand::u64(..));
                let recipients = Some(Recipients { job: job.clone(), ..to.clone() });
                let keys = ids.iter().map(|id| id.to_vec().into()).collect();
                let reread = Reread { recipients, db: db.into(), collection: collection.into(), keys };
                let request = Request { id: job, action: Some(Action::Reread(reread)) };
                bus.request(&UnitId::Source(Name::source_of(route)), request).await?;
            }
        }
        Ok(())
    }
}

fn lock(memory: &Mutex<Memory>) -> MutexGuard<'_, Memory> {
    memory.lock().unwrap_or_else(PoisonError::into_inner)
}
