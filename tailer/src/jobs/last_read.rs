//! Marks the last document of a scan, for the sinks that say where a snapshot ends.

use opgate_event::{Event, provenance};

use super::reads::Reads;

pub(super) fn is_wanted(reads: &Reads<'_>) -> bool {
    let addresses = reads.recipients.iter().filter(|to| to.due == 0).flat_map(|recipients| &recipients.sinks);
    addresses.filter_map(|address| reads.context.plan.sink_at(address)).any(|(_, sink)| sink.needs.provenance)
}

/// Marks the chunk's last event if no document follows it in the scan's `collections`, which are sorted. If a query
/// fails, nothing is marked.
pub(super) async fn mark(reads: &Reads<'_>, chunk: &mut [Event], collections: Vec<(&str, &str)>) {
    let Some(event) = chunk.last_mut() else { return };
    let own = (event.namespace.db.as_str(), event.namespace.collection.as_str());
    for &(db, collection) in &collections[collections.partition_point(|name| *name < own)..] {
        // A view can be slow, and the source's changes wait for this.
        if reads.context.views.iter().any(|view| view.0 == db && view.1 == collection) {
            return;
        }
        let after = if (db, collection) == own { event.id_key() } else { None };
        let stored = reads.context.mongo.collection(db, collection).after(reads.version);
        if !stored.page(after.as_deref(), 1).await.is_ok_and(|page| page.read == 0) {
            return;
        }
    }
    event.details = Some(provenance::of_last_read());
}
