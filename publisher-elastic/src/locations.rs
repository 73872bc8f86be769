//! The state database's record of where a document's copies are, for `deletes: stateful`.

use std::collections::HashMap;

use bson::RawDocument;
use opgate_bus::{Failure, Fault};
use opgate_config::{Plan, Route};
use opgate_event::Event;
use opgate_mongo::state::{Key, Table, Write};
use serde::{Deserialize, Serialize};

use crate::{layout::Address, sink::Sink};

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    #[serde(rename = "places")]
    addresses: Vec<Address>,
}

/// The records of one of the route's sinks.
pub async fn table(plan: &Plan, route: &Route, sink_id: &str) -> Result<Table, Fault> {
    state_table(plan, route, &format!("locations.{}.{sink_id}", route.id)).await
}

pub async fn state_table(plan: &Plan, route: &Route, name: &str) -> Result<Table, Fault> {
    let source = plan.source(&route.source).ok_or_else(|| Fault::new("the config has no such source"))?;
    let uri = plan.state_uri(source).resolve().map_err(|error| Fault::new(error.to_string()))?;
    let mongo = opgate_mongo::connect(&uri).await.map_err(|error| Fault::new(error.cause).fix(error.fix))?;
    Ok(Table::new(&mongo, &plan.state.database, name))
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
