//! Reads documents back: by address, which sees every write, and by search, which needs a refresh first.

use std::collections::HashMap;

use opgate_bus::{Failure, Fault};
use opgate_http::Method;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    Cluster, not_a_cluster,
    refusal::{self, ServerError},
};
use crate::{layout::Address, names::served_name};

const LENIENT: &str = "ignore_unavailable=true&allow_no_indices=true";
const KEEP_ALIVE: &str = "5m";

/// One stored copy.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Hit {
    #[serde(rename = "_index")]
    pub index: String,
    #[serde(rename = "_id")]
    pub id: String,
    #[serde(rename = "_routing")]
    pub routing: Option<String>,
    #[serde(rename = "_version")]
    pub version: u64,
    #[serde(rename = "_seq_no")]
    pub seq_no: u64,
    #[serde(rename = "_primary_term")]
    pub primary_term: u64,
    /// Byte for byte as it was indexed. None unless it was asked for and the mapping keeps it.
    #[serde(rename = "_source")]
    pub source: Option<Box<RawValue>>,
    found: bool,
    error: Option<ServerError>,
}

impl Hit {
    pub fn address(&self) -> Address {
        Address { index: served_name(&self.index).to_owned(), id: self.id.clone(), routing: self.routing.clone() }
    }
}

/// A snapshot of the documents that matched when it was opened.
pub struct Scroll<'c> {
    cluster: &'c Cluster,
    first: Option<Vec<Hit>>,
    id: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Page {
    #[serde(rename = "_scroll_id")]
    id: Option<String>,
    #[serde(rename = "_shards")]
    shards: Shards,
    hits: Hits,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Shards {
    failed: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Hits {
    hits: Vec<Hit>,
}

impl Cluster {
    /// The current copy at each address. `suffix` is added to the index's name.
    pub async fn get(&self, addresses: &[&Address], suffix: &str, source: bool) -> Result<Vec<Option<Hit>>, Failure> {
        let names = addresses.iter().filter(|_| suffix.is_empty()).map(|address| address.index.as_str()).collect();
        let backings = self.backings(names).await?;
        let direct: Vec<_> = addresses.iter().copied().filter(|at| !backings.contains_key(&at.index)).collect();
        let mut direct = self.multi_get(&direct, suffix, source).await?.into_iter();
        let mut behind = HashMap::new();
        for (name, backing) in &backings {
            let own: Vec<_> = addresses.iter().copied().filter(|address| address.index == *name).collect();
            behind.insert(name, self.copies(backing, &own, source).await?.into_iter());
        }
        let next = |address: &&Address| match behind.get_mut(&address.index) {
            Some(copies) => copies.next()?.into_iter().next(),
            None => direct.next()?,
        };
        Ok(addresses.iter().map(next).collect())
    }

    /// As [`Self::get`], for names that each stand for one index.
    pub(super) async fn multi_get(
        &self,
        addresses: &[&Address],
        suffix: &str,
        source: bool,
    ) -> Result<Vec<Option<Hit>>, Failure> {
        #[derive(Deserialize)]
        struct Answer {
            docs: Vec<Hit>,
        }
        let mut found = Vec::with_capacity(addresses.len());
        for addresses in addresses.chunks(500) {
            let wanted = addresses.iter().map(|Address { index, id, routing }| match routing {
                Some(routing) => json!({"_index": format!("{index}{suffix}"), "_id": id, "routing": routing}),
                None => json!({"_index": format!("{index}{suffix}"), "_id": id}),
            });
            // Without the source, OpenSearch gives the routing only if asked.
            let query = if source { "" } else { "_source=false&stored_fields=_routing" };
            let body = json!({"docs": wanted.collect::<Vec<_>>()});
            let answer = self.json::<Answer>(Method::POST, &["_mget"], query, Some(&body)).await?;
            for hit in answer.filter(|answer| answer.docs.len() == addresses.len()).ok_or_else(not_a_cluster)?.docs {
                match hit.error.as_ref().map(|error| (error.kind.as_str(), error)) {
                    None | Some(("index_not_found_exception" | "routing_missing_exception", _)) => {}
                    Some(("security_exception", error)) => return Err(refusal::of_item(403, error)),
                    Some((_, error)) => return Err(refusal::of_item(503, error)),
                }
                found.push(hit.found.then_some(hit));
            }
        }
        Ok(found)
    }

    pub async fn refresh(&self, pattern: &str) -> Result<(), Failure> {
        let page = self.json::<Page>(Method::POST, &[pattern, "_refresh"], LENIENT, None).await?;
        page.unwrap_or_default().complete().map(drop)
    }

    /// Whether the indexes hold no document at all.
    pub async fn is_empty(&self, pattern: &str) -> Result<bool, Failure> {
        self.refresh(pattern).await?;
        let query = format!("{LENIENT}&size=1&_source=false&terminate_after=1");
        let page = self.json::<Page>(Method::GET, &[pattern, "_search"], &query, None).await?;
        Ok(page.unwrap_or_default().complete()?.hits.hits.is_empty())
    }

    /// Everything written so far to the indexes, or only the copies with these ids. Hits have no source.
    pub async fn scroll(&self, pattern: &str, ids: Option<&[&str]>) -> Result<Scroll<'_>, Failure> {
        self.refresh(pattern).await?;
        let query = ids.map_or_else(|| json!({"match_all": {}}), |ids| json!({"ids": {"values": ids}}));
        let body = json!({"query": query, "size": 5000, "sort": ["_doc"], "_source": false, "version": true});
        let options = format!("{LENIENT}&scroll={KEEP_ALIVE}&allow_partial_search_results=false");
        let page = self.json::<Page>(Method::POST, &[pattern, "_search"], &options, Some(&body)).await?;
        let page = page.unwrap_or_default().complete()?;
        Ok(Scroll { cluster: self, first: Some(page.hits.hits), id: page.id })
    }
}

impl Scroll<'_> {
    pub async fn next(&mut self) -> Result<Option<Vec<Hit>>, Failure> {
        let hits = match (self.first.take(), &self.id) {
            (Some(hits), _) => hits,
            (None, None) => Vec::new(),
            (None, Some(id)) => {
                let body = json!({"scroll": KEEP_ALIVE, "scroll_id": id});
                let page = self.cluster.json::<Page>(Method::POST, &["_search", "scroll"], "", Some(&body)).await?;
                let page = page.ok_or_else(|| incomplete("the cluster forgot a search half-way"))?.complete()?;
                self.id = page.id;
                page.hits.hits
            }
        };
        if hits.is_empty() {
            self.close().await;
            return Ok(None);
        }
        Ok(Some(hits))
    }

    /// Frees the snapshot early. If that fails, the server frees it when it expires.
    pub async fn close(&mut self) {
        if let Some(id) = self.id.take() {
            let body = json!({"scroll_id": id});
            self.cluster.json::<Value>(Method::DELETE, &["_search", "scroll"], "", Some(&body)).await.ok();
        }
    }
}

impl Page {
    fn complete(self) -> Result<Self, Failure> {
        if self.shards.failed == 0 { Ok(self) } else { Err(incomplete("some shards of the index did not answer")) }
    }
}

fn incomplete(cause: &str) -> Failure {
    Failure::Outage(Fault::new(cause).fix("check the cluster's health"))
}
