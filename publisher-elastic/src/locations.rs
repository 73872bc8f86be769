//! The state database's record of where a document's copies are, for `deletes: stateful`.

use std::collections::HashMap;

use bson::RawDocument;
use opgate_bus::Failure;
use opgate_event::Event;
use opgate_mongo::state::{Key, Write};
use serde::{Deserialize, Serialize};

use crate::{layout::Address, sink::Sink};

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    #[serde(rename = "places")]
    addresses: Vec<Address>,
}

pub fn addresses_in(record: &RawDocument) -> Vec<Address> {
    bson::deserialize_from_slice::<Stored>(record.as_bytes()).unwrap_or_default().addresses
}

/// The recorded addresses of the events' documents. Empty unless the sink is `stateful`.
pub async fn stored_addresses(sink: &Sink, events: &[&Event]) -> Result<HashMap<Key, Vec<Address>>, Failure> {
    let Some(table) = &sink.locations else { return Ok(HashMap::new()) };
    let keys: Vec<_> = events.iter().filter_map(|event| Key::of(event)).collect();
    Ok(table.get(&keys).await?.into_iter().map(|(key, record)| (key, addresses_in(&record.value))).collect())
}

pub fn record(key: &Key, version: u64, addresses: &[Address]) -> Write {
    if addresses.is_empty() {
        return Write::Remove { key: key.clone(), version };
    }
    let value =
        bson::serialize_to_raw_document_buf(&Stored { addresses: addresses.to_vec() }).expect("addresses are text");
    Write::Put { key: key.clone(), version, value }
}
