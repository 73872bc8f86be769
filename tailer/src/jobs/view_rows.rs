//! Remembers the value by which each row of a view is related, in the state database.
//!
//! A search of the view finds only the rows that have a value now. The records add those that had it, so that a row that
//! has left the view becomes a delete. A record is written before its event is sent, so it also keeps the row's previous
//! values, and is retired and not removed: after a crash the same search finds it again.

use std::{collections::HashSet, pin::pin, sync::Once};

use bson::RawArrayBuf;
use futures::TryStreamExt;
use opgate_config::{EnvString, Route};
use opgate_event::{Doc, DocBuilder, Value, join_values};
use opgate_mongo::{
    Collection, Error, ErrorKind, Result,
    state::{Key, Record, StateError, Table, Write},
};
use xxhash_rust::xxh3::xxh3_64;

use crate::context::Context;

#[derive(Clone)]
pub(super) struct ViewRows {
    uri: EnvString,
    database: String,
    source_id: String,
    db: String,
    view: String,
    fields: Vec<String>,
    /// The view as it is stored, if the source's `pipeline` may remove those fields.
    unshaped: Option<Collection>,
}

impl ViewRows {
    /// None unless a mirror has the view, and a relation finds its rows by a field other than `_id`.
    pub(super) fn of(context: &Context, db: &str, view: &str) -> Option<Self> {
        let relations = context.source.relate.iter().filter(|it| it.to.is(db, view) && it.to_field != "_id");
        let fields: Vec<_> = relations.map(|relation| relation.to_field.clone()).collect();
        (!fields.is_empty() && context.routes_covering(db, view).any(Route::is_mirrored)).then(|| Self {
            uri: context.plan.state_uri(&context.source).clone(),
            database: context.plan.state.database.clone(),
            source_id: context.source.id.clone(),
            db: db.to_owned(),
            view: view.to_owned(),
            fields,
            unshaped: context.source.pipeline.as_ref().map(|_| context.mongo.collection(db, view).on_primary()),
        })
    }

    /// Records the rows that were read, and retires the records of the keys that are `gone`.
    pub(super) async fn record(&self, mut rows: Vec<Doc>, gone: &[Doc], version: u64) -> Result<()> {
        if let Some(view) = &self.unshaped {
            let mut found = Vec::new();
            while found.len() < rows.len() {
                found.extend(view.by_ids(&rows[found.len()..]).await?);
            }
            rows = found.concat();
        }
        let keys: Vec<Key> = rows.iter().chain(gone).map(|row| self.key(row)).collect();
        for field in &self.fields {
            let Some(table) = self.table(field).await? else { return Ok(()) };
            let Some(records) = unless_forbidden(table.get(&keys).await)? else { return Ok(()) };
            let (mut seen, mut writes) = (HashSet::new(), Vec::new());
            for (position, key) in keys.iter().enumerate().filter(|(_, key)| seen.insert(*key)) {
                writes.extend(write(key, records.get(key), rows.get(position), field, version));
            }
            unless_forbidden(table.write(&writes).await)?;
        }
        Ok(())
    }

    /// Sends the keys of the rows that had one of the values in `field`, except those that left before `since`.
    pub(super) async fn former(
        &self,
        field: &str,
        values: RawArrayBuf,
        since: u64,
        keys: tokio::sync::mpsc::Sender<Doc>,
    ) -> Result<()> {
        let Some(table) = self.table(field).await? else { return Ok(()) };
        let Some(records) = unless_forbidden(table.with_value("all", values).await)? else { return Ok(()) };
        let mut records = pin!(records);
        while let Some((key, record)) = unless_forbidden(records.try_next().await)?.flatten() {
            let id = key.parts().map(|(.., id)| Doc::from(id.to_owned()));
            if let Some(id) = id.filter(|_| !record.retired || record.version >= since) {
                let _ = keys.send(id).await;
            }
        }
        Ok(())
    }

    fn key(&self, row: &Doc) -> Key {
        let id = DocBuilder::new().with("_id", row.value().get("_id").unwrap_or(Value::NULL)).finish();
        Key::new(&self.db, &self.view, &id)
    }

    async fn table(&self, field: &str) -> Result<Option<Table>> {
        let Ok(uri) = self.uri.resolve().inspect_err(|error| warn(error, "set it for the tailer")) else {
            return Ok(None);
        };
        let hash = xxh3_64([self.db.as_str(), &self.view, field].join("\0").as_bytes());
        let name = format!("rows.{}.{hash:016x}", self.source_id);
        Ok(Some(Table::new(&opgate_mongo::connect(&uri).await?, &self.database, &name)))
    }
}

/// The write that brings a record up to date, if it needs one. `row` is None if it has left the view.
fn write(key: &Key, record: Option<&Record>, row: Option<&Doc>, field: &str, version: u64) -> Option<Write> {
    let (key, version) = (key.clone(), record.map_or(version, |record| record.version.max(version)));
    let Some(row) = row else {
        return record.filter(|it| !it.retired).map(|it| Write::Retire { key, version, value: it.value.clone() });
    };
    let now = join_values(row.value(), field);
    let before = record.and_then(|record| Value::from(record.value.as_ref()).get("now"));
    let before: Vec<_> = before.into_iter().flat_map(Value::items).collect();
    if before == now && record.is_none_or(|record| !record.retired) {
        return None;
    }
    let mut value = DocBuilder::new();
    value.array("now", now.iter().copied());
    value.array("all", now.iter().chain(&before).copied());
    Some(Write::Put { key, version, value: value.finish() })
}

/// A user that may only read still gets the view's other changes.
fn unless_forbidden<T>(result: Result<T, StateError>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error @ StateError::Forbidden { .. }) => {
            warn(&error, error.fix());
            Ok(None)
        }
        Err(error) => Err(Error::new(ErrorKind::Refused, error.to_string(), error.fix())),
    }
}

fn warn(cause: &dyn std::fmt::Display, fix: &str) {
    static WARNING: Once = Once::new();
    WARNING.call_once(|| tracing::warn!(fix, "rows that leave a related view stay in its mirrors: {cause}"));
}
