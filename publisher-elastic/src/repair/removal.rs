//! The entries of a stored sweep, and carrying them out.

use bson::RawDocument;
use bytes::Bytes;
use opgate_bus::{Failure, Fault};
use opgate_config::WriteMode;
use opgate_mongo::state::{Key, Write};
use serde::{Deserialize, Serialize};

use crate::{
    cluster::{Bulk, Item},
    layout::Address,
    sink::Sink,
    write::uncontested,
};

#[derive(Serialize, Deserialize)]
pub enum Removal {
    /// A copy, if it still has this version.
    Copy(Address, u64),
    /// The record of a document's copies, unless it has a later version by then. `id` is `{_id: …}`.
    Record { db: String, collection: String, id: Vec<u8>, version: u64 },
    /// Nothing but the sink's own documents is left in this index.
    Swept(String),
}

impl Removal {
    pub fn encode(&self) -> Bytes {
        serde_json::to_vec(self).expect("it holds only text and numbers").into()
    }
}

/// Removes what the sink's sweep may remove now, if it has one.
pub async fn carry_out(sink: &Sink) -> Result<(), Failure> {
    sink.sweeps().carry_out(|entries| remove(sink, entries)).await
}

async fn remove(sink: &Sink, entries: Vec<Bytes>) -> Result<(), Failure> {
    let (mut listed, mut records, mut swept) = (Vec::new(), Vec::new(), Vec::new());
    for entry in entries {
        match serde_json::from_slice(&entry).map_err(|_| Fault::damaged("a stored sweep", "an entry is unreadable"))? {
            Removal::Copy(address, version) => listed.push((address, version)),
            Removal::Record { db, collection, id, version } => {
                let key = RawDocument::from_bytes(&id).ok().map(|id| Key::new(&db, &collection, id));
                records.extend(key.map(|key| Write::Remove { key, version }));
            }
            Removal::Swept(index) => swept.push(index),
        }
    }
    let copies = match sink.options().write {
        WriteMode::Replace => uncontested(sink, unchanged(sink, listed).await?).await?,
        // Another writer's edit raises the version too, so the recorded documents are read again whatever it is.
        WriteMode::Update => unchanged(sink, uncontested(sink, listed).await?).await?,
    };
    let mut bulk = Bulk::default();
    copies.iter().for_each(|(address, version)| bulk.delete(address, "", *version));
    bulk.send(&sink.cluster).await.into_iter().try_for_each(|item| match item {
        Item::Failed(failure) => Err(failure),
        _ => Ok(()),
    })?;
    if let Some(table) = &sink.locations {
        table.write(&records).await?;
    }
    for index in swept {
        sink.edit_state(&index, |state| (state.is_exclusive, state.is_recorded) = (true, sink.locations.is_some()))
            .await?;
    }
    Ok(())
}

/// The copies that are still the ones that the scan found. The index may have been deleted or replaced since, and a
/// versioned delete would create it again, or remove another copy that has a lower version.
async fn unchanged(sink: &Sink, listed: Vec<(Address, u64)>) -> Result<Vec<(Address, u64)>, Failure> {
    let addresses: Vec<_> = listed.iter().map(|(address, _)| address).collect();
    let versions = sink.cluster.get(&addresses, "", false).await?.into_iter().map(|hit| hit.map(|hit| hit.version));
    Ok(listed.into_iter().zip(versions).filter(|(copy, found)| *found == Some(copy.1)).map(|(copy, _)| copy).collect())
}
