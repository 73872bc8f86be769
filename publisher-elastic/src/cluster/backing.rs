//! What a name stands for: one index, or the backing indexes of an alias or a data stream.
//!
//! The server sends every write for an alias to its write index. After a rollover that makes a second copy of an older
//! document, and a delete misses. So requests name the backing index that holds the copy. An alias is looked up again
//! for each request, because another replica may already have written to an index that is newer than any cached list.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use futures::future::try_join_all;
use opgate_bus::Failure;
use opgate_http::Method;
use serde::Deserialize;

use super::{Cluster, Hit};
use crate::{layout::Address, names::served_name};

const TRUSTED_FOR: Duration = Duration::from_secs(10);
const REMEMBERED: usize = 10_000;

pub struct Backing {
    indexes: Vec<String>,
    /// None if an alias of several indexes has no write index.
    pub(super) write_index: Option<String>,
    /// The alias's own routing, which applies to a document that has none.
    routing: Option<String>,
    pub is_data_stream: bool,
}

/// When each name was last seen to stand for one index for good.
#[derive(Default)]
pub(super) struct SingleIndexes(Mutex<HashMap<String, Instant>>);

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Description {
    aliases: HashMap<String, Alias>,
    data_stream: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Alias {
    is_write_index: Option<bool>,
    index_routing: Option<String>,
}

impl Cluster {
    /// The real indexes behind a name. None if nothing has that name.
    pub(super) async fn describe(&self, name: &str) -> Result<Option<BTreeMap<String, Description>>, Failure> {
        // Every index has a uuid, so the filter leaves none out.
        self.json(Method::GET, &[name], "filter_path=*.aliases,*.data_stream,*.settings.index.uuid", None).await
    }

    /// Those of the names that are aliases or data streams, with what is behind them now.
    pub async fn backings(&self, names: HashSet<&str>) -> Result<HashMap<String, Backing>, Failure> {
        let unknown = self.single_indexes.unknown(names);
        let mut backings = HashMap::new();
        for names in unknown.chunks(8) {
            let lookups: Vec<_> = names.iter().map(|name| self.backing(name)).collect();
            for (name, backing) in names.iter().zip(try_join_all(lookups).await?) {
                backings.extend(backing.map(|backing| (name.clone(), backing)));
            }
        }
        Ok(backings)
    }

    async fn backing(&self, name: &str) -> Result<Option<Backing>, Failure> {
        let backing = match self.describe(name).await {
            Ok(Some(found)) => Backing::of(name, &found),
            Ok(None) => return Ok(None),
            // Writing to a single index does not need `view_index_metadata`.
            Err(Failure::Denied(fault)) => {
                tracing::debug!(index = name, "cannot tell whether the index is an alias: {fault}");
                None
            }
            Err(failure) => return Err(failure),
        };
        if backing.is_none() {
            self.single_indexes.insert(name);
        }
        Ok(backing)
    }

    /// For each address, its copies in all the backing indexes, the highest version first.
    pub(super) async fn copies(
        &self,
        backing: &Backing,
        addresses: &[&Address],
        source: bool,
    ) -> Result<Vec<Vec<Hit>>, Failure> {
        let mut copies: Vec<Vec<Hit>> = addresses.iter().map(|_| Vec::new()).collect();
        for index in &backing.indexes {
            let there: Vec<_> = addresses.iter().map(|address| backing.address_in(index, address)).collect();
            let there: Vec<_> = there.iter().collect();
            let hits = self.multi_get(&there, "", source).await?;
            copies.iter_mut().zip(hits).for_each(|(copies, hit)| copies.extend(hit));
        }
        copies.iter_mut().for_each(|copies| copies.sort_by_key(|hit| std::cmp::Reverse(hit.version)));
        Ok(copies)
    }
}

impl Backing {
    /// None for an index, and for the alias that a reindex left in an index's place.
    fn of(name: &str, found: &BTreeMap<String, Description>) -> Option<Self> {
        if found.len() <= 1 && found.keys().all(|index| index == name || served_name(index) == name) {
            return None;
        }
        let marked = |index: &Description| index.aliases.get(name).and_then(|alias| alias.is_write_index);
        let write = found.iter().find(|(_, index)| marked(index).unwrap_or(found.len() == 1));
        Some(Self {
            indexes: found.keys().cloned().collect(),
            write_index: write.map(|(name, _)| name.clone()),
            routing: write.and_then(|(_, index)| index.aliases.get(name)?.index_routing.clone()),
            is_data_stream: found.values().any(|index| index.data_stream.is_some()),
        })
    }

    pub(super) fn address_in(&self, index: &str, address: &Address) -> Address {
        let routing = address.routing.clone().or_else(|| self.routing.clone());
        Address { index: index.to_owned(), id: address.id.clone(), routing }
    }
}

impl SingleIndexes {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn unknown(&self, names: HashSet<&str>) -> Vec<String> {
        let known = self.lock();
        let is_unknown = |name: &&str| known.get(*name).is_none_or(|since| since.elapsed() > TRUSTED_FOR);
        names.into_iter().filter(is_unknown).map(str::to_owned).collect()
    }

    fn insert(&self, name: &str) {
        let mut known = self.lock();
        if known.len() >= REMEMBERED {
            known.clear();
        }
        known.insert(name.to_owned(), Instant::now());
    }
}
