//! Gets from the items of a route with `unwind` to their parents, and back. Everything else treats an item as a document.

use std::collections::HashSet;

use opgate_bus::Failure;
use opgate_config::Route;
use opgate_event::Event;
use opgate_mongo::state::{Key, Table, items};

use crate::{locations::state_table, sink::Sink};

/// The documents to read from MongoDB in order to get these.
pub async fn stored_keys(sink: &Sink, route: &Route, keys: &[Key]) -> Result<Vec<Key>, Failure> {
    if !route.unwinds() || keys.is_empty() {
        return Ok(keys.to_vec());
    }
    // A former parent sends the item's delete again.
    let found = items::parents(&table(sink, route).await?, keys, true).await?;
    Ok(found.into_iter().map(|(_, parent)| parent).collect::<HashSet<_>>().into_iter().collect())
}

/// Those of the route's items that some parent has.
pub async fn existing(sink: &Sink, route: &Route, keys: &[Key]) -> Result<HashSet<Key>, Failure> {
    let is_text = |key: &&Key| key.parts().is_some_and(|(_, _, id)| id.get_str("_id").is_ok());
    let keys: Vec<Key> = keys.iter().filter(is_text).cloned().collect();
    if keys.is_empty() {
        return Ok(HashSet::new());
    }
    let found = items::parents(&table(sink, route).await?, &keys, false).await?;
    Ok(found.into_iter().map(|(item, _)| item).collect())
}

/// The event itself, or for a parent that did not get through the steps, an event for each item that it had.
pub async fn stand_ins(sink: &Sink, event: Event) -> Result<Vec<Event>, Failure> {
    if !sink.route.unwinds() || event.parent_key().is_some() {
        return Ok(vec![event]);
    }
    Ok(items::stand_ins(&table(sink, &sink.route).await?, &event).await?)
}

async fn table(sink: &Sink, route: &Route) -> Result<Table, Failure> {
    Ok(state_table(&sink.plan, route, &items::table_name(&route.id)).await?)
}
