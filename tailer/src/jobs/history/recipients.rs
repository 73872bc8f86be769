//! What each kind of sink gets for a replayed change. No I/O.
//!
//! - One that keeps documents gets the document as it is now, so it never goes back to an old state. It gets a
//!   delete only for a replayed delete, so it keeps what `on_drop` has kept.
//! - One that counts events gets the change under its own id, by which it knows whether it has counted it.
//! - Any other gets the change, with a new id if that was asked for. Only these get collection events.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use opgate_config::{Route, Sink};
use opgate_event::{Event, EventId, Namespace, Op, Recipients};
use opgate_proto::bus::MatchJob;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

pub(super) fn rereads(route: &Route, all: &Recipients, events: &[Event]) -> Vec<(Recipients, MatchJob)> {
    let Some(to) = among(route, all, Sink::keeps_documents) else { return Vec::new() };
    let mut keys = HashMap::<(&Namespace, bool), Vec<Bytes>>::new();
    for event in events {
        let key = event.key.as_ref().map(|key| Bytes::copy_from_slice(key.as_bytes()));
        keys.entry((&event.namespace, event.op != Op::Delete)).or_default().extend(key);
    }
    let job = |((Namespace { db, collection, .. }, skips_missing), values): ((&Namespace, bool), _)| {
        let (db, collection, field) = (db.clone(), collection.clone(), "_id".to_owned());
        // Sinks take a read that names a job for part of a scan.
        (
            Recipients { job: String::new(), ..to.clone() },
            MatchJob { db, collection, field, values, skips_missing, ..MatchJob::default() },
        )
    };
    keys.into_iter().map(job).collect()
}

pub(super) fn events(route: &Route, all: &Recipients, new_ids: bool, events: Vec<Event>) -> Vec<Event> {
    let group = |chosen: fn(&Sink) -> bool| among(route, all, chosen).map(Arc::new);
    let (counts, others) = (group(Sink::counts_events), group(|sink| !sink.keeps_documents() && !sink.counts_events()));
    let (both, seed) = (group(|sink| !sink.keeps_documents()), xxh3_64(all.job.as_bytes()));
    let mut sent = Vec::with_capacity(events.len());
    for event in events {
        let mut send = |to: &Option<Arc<Recipients>>, id| {
            sent.extend(to.clone().map(|to| Event { id, recipients: Some(to), replayed: true, ..event.clone() }));
        };
        if new_ids {
            send(&others, EventId(xxh3_128_with_seed(&event.id.0.to_le_bytes(), seed)));
        }
        match (event.op.is_document(), new_ids) {
            (true, true) => send(&counts, event.id),
            (true, false) => send(&both, event.id),
            (false, true) => {}
            (false, false) => send(&others, event.id),
        }
    }
    sent
}

/// The recipients that are `chosen`, if there are any.
fn among(route: &Route, all: &Recipients, chosen: impl Fn(&Sink) -> bool) -> Option<Recipients> {
    let sinks = crate::context::sinks(route, |sink| chosen(sink) && all.sinks.contains(&route.address(sink)));
    (!sinks.is_empty()).then(|| Recipients { sinks, ..all.clone() })
}
