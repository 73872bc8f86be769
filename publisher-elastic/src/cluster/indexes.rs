//! Creates, finds, measures, copies, renames and removes whole indexes.

use std::collections::BTreeMap;

use opgate_http::Method;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Cluster, not_a_cluster, refusal};
use opgate_bus::{Failure, Fault};

/// An index's aliases, each with its filter and routing.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Aliases {
    pub aliases: Map<String, Value>,
}

impl Cluster {
    /// Whether an index, an alias or a data stream has this name.
    pub async fn exists(&self, name: &str) -> Result<bool, Failure> {
        Ok(self.describe(name).await?.is_some())
    }

    /// Creates an index. If it already exists, it is left unchanged.
    pub async fn create(&self, name: &str, definition: &Value) -> Result<(), Failure> {
        let body = Some(("application/json", definition.to_string().into()));
        let reply = self.send(Method::PUT, &[name], "", body).await?;
        let lost_a_race = || refusal::error_in(&reply).kind == "resource_already_exists_exception";
        if reply.status == 200 || lost_a_race() { Ok(()) } else { Err(refusal::of_request(&reply)) }
    }

    /// The real indexes behind a name, an alias or a wildcard.
    pub async fn resolve(&self, name: &str) -> Result<BTreeMap<String, Aliases>, Failure> {
        Ok(self.json(Method::GET, &[name, "_alias"], "expand_wildcards=all", None).await?.unwrap_or_default())
    }

    /// The body that would create another index like this one: its mappings, and the settings that a user chooses.
    pub async fn definition(&self, name: &str) -> Result<Value, Failure> {
        let found: Option<Map<String, Value>> = self.json(Method::GET, &[name], "", None).await?;
        let Some((_, mut index)) = found.into_iter().flatten().next() else { return Ok(json!({})) };
        if let Some(settings) = index["settings"]["index"].as_object_mut() {
            let assigned =
                ["uuid", "version", "creation_date", "provided_name", "history", "resize", "blocks", "hidden"];
            settings.retain(|name, _| !assigned.contains(&name.as_str()));
        }
        Ok(json!({"settings": index["settings"], "mappings": index["mappings"]}))
    }

    /// A wildcard skips a hidden index, unless it matches one of the index's aliases.
    pub async fn set_hidden(&self, index: &str, hidden: bool) -> Result<(), Failure> {
        let body = json!({"index.hidden": hidden.then_some(true)});
        self.json::<Value>(Method::PUT, &[index, "_settings"], "", Some(&body)).await.map(drop)
    }

    /// Takes the exact name of a real index.
    pub async fn delete(&self, index: &str) -> Result<(), Failure> {
        self.json::<Value>(Method::DELETE, &[index], "", None).await.map(drop)
    }

    /// Applies all the actions or none.
    pub async fn change_aliases(&self, actions: Vec<Value>) -> Result<(), Failure> {
        let body = json!({"actions": actions});
        self.json::<Value>(Method::POST, &["_aliases"], "", Some(&body)).await?.map(drop).ok_or_else(not_a_cluster)
    }
}

/// A real index.
pub struct Instance {
    pub name: String,
    pub uuid: String,
    /// Epoch milliseconds.
    pub created: i64,
}

impl Cluster {
    /// The index with this name, or the newest behind it if it is an alias.
    pub async fn instance(&self, name: &str) -> Result<Option<Instance>, Failure> {
        let path = [name, "_settings", "index.uuid,index.creation_date"];
        let found = self.json::<BTreeMap<String, Value>>(Method::GET, &path, "", None).await?;
        let instances = found.into_iter().flatten().map(|(name, index)| {
            let setting = |key: &str| index["settings"]["index"][key].as_str().unwrap_or_default();
            Instance { name, uuid: setting("uuid").to_owned(), created: setting("creation_date").parse().unwrap_or(0) }
        });
        Ok(instances.max_by_key(|instance| instance.created))
    }

    /// How many documents have been written to an index so far.
    pub async fn count(&self, index: &str) -> Result<u64, Failure> {
        self.refresh(index).await?;
        let answer = self.json::<Value>(Method::GET, &[index, "_count"], "", None).await?.unwrap_or_default();
        if answer["_shards"]["failed"].as_u64().is_some_and(|failed| failed > 0) {
            let fault = Fault::new("some shards of the index did not answer");
            return Err(Failure::Outage(fault.fix("check the cluster's health")));
        }
        Ok(answer["count"].as_u64().unwrap_or(0))
    }

    /// Makes a hidden copy of a real index, which takes no writes meanwhile. Safe to repeat from any point.
    pub async fn clone_index(&self, index: &str, copy: &str) -> Result<(), Failure> {
        let cloned = async {
            if !self.exists(copy).await? {
                self.block_writes(index, true).await?;
                let body = json!({"settings": {"index.blocks.write": null, "index.hidden": true}});
                self.json::<Value>(Method::POST, &[index, "_clone", copy], "", Some(&body)).await?;
            }
            // A search fails until every shard has been copied, and only then may the original be deleted.
            let answer = self.json::<Value>(Method::GET, &[copy, "_count"], "", None).await?.unwrap_or_default();
            let shards = &answer["_shards"];
            if shards.is_null() || shards["successful"] != shards["total"] {
                return Err(Failure::Outage(Fault::new(format!("the copy `{copy}` is not complete yet"))));
            }
            self.set_hidden(copy, true).await?;
            self.block_writes(copy, false).await
        };
        match cloned.await {
            Err(failure) if failure.is_transient() => Err(failure),
            result => self.block_writes(index, false).await.and(result),
        }
    }

    async fn block_writes(&self, index: &str, blocked: bool) -> Result<(), Failure> {
        let body = json!({"index.blocks.write": blocked.then_some(true)});
        self.json::<Value>(Method::PUT, &[index, "_settings"], "", Some(&body)).await.map(drop)
    }
}
