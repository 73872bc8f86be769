//! Creates, finds, renames and removes whole indexes.

use std::collections::BTreeMap;

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Cluster, not_a_cluster, refusal};
use opgate_bus::Failure;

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
