//! Which databases, collections and indexes exist.

use std::collections::BTreeSet;

use bson::{RawDocument, rawdoc};
use opgate_config::NamespacePattern;

use crate::{Mongo, Result, deployment::unless_refused, error::UNAUTHORIZED};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CollectionInfo {
    pub name: String,
    pub kind: CollectionKind,
    /// Whether it keeps pre- and post-images. None if the user may see only its name.
    pub images: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CollectionKind {
    Collection,
    View,
    TimeSeries,
}

/// Whether a collection belongs to MongoDB itself, or is where `$out` collects its result before renaming it.
pub fn is_internal(db: &str, collection: &str) -> bool {
    matches!(db, "admin" | "config" | "local")
        || collection.starts_with("system.")
        || collection.starts_with("tmp.agg_out.")
}

impl Mongo {
    /// The databases that the user may read, sorted.
    pub async fn databases(&self) -> Result<Vec<String>> {
        let list = rawdoc! {"listDatabases": 1, "nameOnly": true, "authorizedDatabases": true};
        let reply = self.ask("admin", list).await?;
        let databases = reply.get_array("databases")?.into_iter().flatten().filter_map(|value| value.as_document());
        let mut names = databases.map(|db| Ok(db.get_str("name")?.to_owned())).collect::<Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }

    /// The collections and views of a database that the user may read, sorted, without `system.*`.
    pub async fn collections(&self, db: &str) -> Result<Vec<CollectionInfo>> {
        let mut cursor = match self.cursor(db, rawdoc! {"listCollections": 1}, None).await {
            Err(denied) if denied.code == Some(UNAUTHORIZED) => {
                let names = rawdoc! {"listCollections": 1, "nameOnly": true, "authorizedCollections": true};
                self.cursor(db, names, None)
                    .await
                    .map_err(|error| error.needing(&format!("the role `read` on `{db}`")))?
            }
            cursor => cursor?,
        };
        let mut collections = Vec::new();
        while let Some(batch) = cursor.next_batch().await? {
            for entry in batch {
                collections.push(describe(&entry)?);
            }
        }
        collections.retain(|collection| !collection.name.starts_with("system."));
        collections.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(collections)
    }

    /// The collections and views that match any of the patterns, each with its database.
    pub async fn collections_in(&self, patterns: &[NamespacePattern]) -> Result<Vec<(String, CollectionInfo)>> {
        let mut databases: BTreeSet<String> =
            patterns.iter().filter_map(|pattern| pattern.db()).map(String::from).collect();
        if patterns.iter().any(|pattern| pattern.db().is_none()) {
            databases.extend(self.databases().await?);
        }
        let covers = |db: &str, collection: &str| patterns.iter().any(|pattern| pattern.matches(db, collection));
        let mut found = Vec::new();
        for db in databases.iter().filter(|db| covers(db, "") && !is_internal(db, "")) {
            let covered = self.collections(db).await?.into_iter().filter(|info| covers(db, &info.name));
            found.extend(covered.map(|info| (db.clone(), info)));
        }
        Ok(found)
    }

    /// Whether some index of a collection begins with this field. None for a view or a missing collection, and if
    /// the server does not list indexes.
    pub async fn is_indexed(&self, db: &str, collection: &str, field: &str) -> Result<Option<bool>> {
        let Some(cursor) = unless_refused(self.cursor(db, rawdoc! {"listIndexes": collection}, None).await)? else {
            return Ok(None);
        };
        let indexes = cursor.collect(usize::MAX).await?;
        let mut first_fields = indexes.iter().filter_map(|index| index.get_document("key").ok()?.iter().next()?.ok());
        let serves = |key: &str| key == field || key.strip_suffix("$**").is_some_and(|stem| field.starts_with(stem));
        Ok(Some(field == "_id" || first_fields.any(|(key, _)| serves(key.as_str()))))
    }
}

fn describe(entry: &RawDocument) -> Result<CollectionInfo> {
    let kind = match entry.get_str("type")? {
        "view" => CollectionKind::View,
        "timeseries" => CollectionKind::TimeSeries,
        _ => CollectionKind::Collection,
    };
    let images = entry.get_document("options").ok().map(|options| {
        options
            .get_document("changeStreamPreAndPostImages")
            .and_then(|images| images.get_bool("enabled"))
            .unwrap_or(false)
    });
    Ok(CollectionInfo { name: entry.get_str("name")?.to_owned(), kind, images })
}
