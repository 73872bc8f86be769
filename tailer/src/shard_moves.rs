//! A document that changes shards is deleted on one and inserted on the other, and the delete may come last. This keeps
//! routes and mirrors, which know a document by its `_id`, from losing it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use bson::rawdoc;
use bytes::Bytes;
use opgate_config::Route;
use opgate_event::{Doc, Event, Namespace, Op, Recipients};
use opgate_mongo::{Change, complete_moves, read_stages};
use opgate_proto::bus::MatchJob;

use crate::{
    checkpoint::Checkpoint,
    context::{Context, sinks},
};

/// Adds an insert after each late delete, for the routes that remember documents. The changes end at cluster time `end`.
pub(crate) async fn repeat_inserts(context: &Context, changes: &mut Vec<Change>, end: u64) -> opgate_mongo::Result<()> {
    let deletes = changes.iter().filter(|change| change.may_be_move());
    let namespaces: HashSet<Arc<Namespace>> = deletes.map(|change| change.event.namespace.clone()).collect();
    for namespace in namespaces {
        let Namespace { db, collection, .. } = &*namespace;
        let sinks: Vec<String> = context.routes_covering(db, collection).flat_map(addresses).collect();
        if sinks.is_empty() {
            continue;
        }
        let stages = read_stages(&context.source, db, collection).await?;
        complete_moves(changes, &namespace, &context.mongo.collection(db, collection).after(end).through(stages))
            .await?;
        let recipients = Arc::new(Recipients { sinks, ..Recipients::default() });
        for Change { event, .. } in changes.iter_mut() {
            if event.has_moved && event.op == Op::Insert && event.namespace == namespace {
                event.recipients = Some(recipients.clone());
            }
        }
    }
    Ok(())
}

/// The route's recipients of an added insert.
fn addresses(route: &Route) -> Vec<String> {
    let has_join = route.steps.iter().any(|step| step.as_join().is_some());
    let is_needed = route.matcher.has_state() || route.has_timer() || route.unwinds() || has_join;
    let mut addresses = sinks(route, |sink| is_needed && !sink.mirrors());
    // If the route's own sink made the move, `own_writes` removes its other addresses. `when` must still see the insert.
    addresses.extend(route.matcher.has_transitions().then(|| format!("{}/", route.id)));
    addresses
}

/// A delete whose `_id` still exists goes only to the other sinks, and the mirrors are sent the stored document.
pub(crate) async fn spare_mirrors(
    context: &Context,
    checkpoint: &mut Checkpoint,
    events: &mut Vec<Event>,
) -> opgate_mongo::Result<()> {
    let mut deletes = HashMap::<Arc<Namespace>, Vec<(usize, Doc)>>::new();
    for (index, event) in events.iter().enumerate().filter(|(_, event)| event.op == Op::Delete) {
        if let Some(id) = event.id_key().filter(|_| event.has_shard_key()) {
            deletes.entry(event.namespace.clone()).or_default().push((index, id));
        }
    }
    for (namespace, deletes) in deletes {
        let Namespace { db, collection, .. } = &*namespace;
        let recipients = |mirrors: bool| {
            let chosen = context
                .routes_covering(db, collection)
                .flat_map(|route| sinks(route, |sink| sink.mirrors() == mirrors));
            Recipients { sinks: chosen.collect(), ..Recipients::default() }
        };
        let (mirrors, others) = (recipients(true), Arc::new(recipients(false)));
        if mirrors.sinks.is_empty() {
            continue;
        }
        let stored = context.mongo.collection(db, collection).after(checkpoint.position.time());
        let stored = stored.through(vec![rawdoc! {"$project": {"_id": 1}}]);
        let (indexes, keys): (Vec<usize>, Vec<Doc>) = deletes.into_iter().unzip();
        let mut found = Vec::new();
        while found.len() < keys.len() {
            found.extend(stored.by_ids(&keys[found.len()..]).await?);
        }
        let mut values = Vec::new();
        for (&index, key) in indexes.iter().zip(found).filter_map(|(index, key)| Some((index, key.into_iter().next()?)))
        {
            events[index].recipients = Some(others.clone());
            values.push(Bytes::copy_from_slice(key.as_bytes()));
        }
        let (field, first) = ("_id".to_owned(), &events[indexes[0]]);
        let job = MatchJob { db: db.clone(), collection: collection.clone(), field, values, ..MatchJob::default() };
        checkpoint.jobs.add_matching(format!("moved-{}", first.id), Some(mirrors), first.version, job);
    }
    events.retain(|event| event.recipients.as_ref().is_none_or(|recipients| !recipients.sinks.is_empty()));
    Ok(())
}
