//! What a dropped or renamed collection does to its indexes.

use std::{collections::BTreeSet, pin::pin};

use futures::{StreamExt, TryStreamExt};
use opgate_bus::{Failure, Outcome};
use opgate_config::OnDrop;
use opgate_event::{Event, Namespace};
use opgate_mongo::state::Write;
use opgate_proto::bus::IndexClaims;

use super::rebuild;
use crate::{locations::addresses_in, sink::Sink};

pub async fn collection_gone(sink: &Sink, event: &Event) -> Result<Outcome, Failure> {
    // The source may have had another name when the event was read.
    let gone = &sink.namespace(&event.namespace.db, &event.namespace.collection);
    if sink.options().on_drop != OnDrop::Delete || !sink.route.matcher.covers(&gone.db, &gone.collection) {
        return Ok(Outcome::Skipped);
    }
    let claimed = sink.claimed().await?.into_iter().filter(|(_, namespace)| namespace == gone);
    let indexes: BTreeSet<_> = claimed.map(|(index, _)| index).chain(sink.layout.index_of(gone)).collect();
    let jobs = sink.jobs().await?;
    for index in &indexes {
        if let Some(reason) = obstacle(sink, index, gone).await? {
            tracing::warn!(
                sink = %sink.label, %index, namespace = %gone,
                "left the index and the documents of the dropped collection in it, because {reason}"
            );
            continue;
        }
        let rebuilt = rebuild::filling(&jobs).map(|rebuild| format!("{index}{}", rebuild.suffix));
        // With no uuid on record, its absence starts no backfill.
        sink.edit_state(index, |state| state.uuid.clear()).await?;
        for real in sink.cluster.resolve(index).await?.into_keys().chain(rebuilt) {
            sink.cluster.delete(&real).await?;
        }
        forget_places(sink, index).await?;
        let forget = |record: &mut IndexClaims| {
            record.claims.retain(|claim| !sink.made(claim));
            record.states.retain(|state| state.sink != sink.address);
        };
        sink.update_index_record(index, forget).await?;
        tracing::info!(sink = %sink.label, %index, namespace = %gone, "deleted the index of a dropped collection");
    }
    sink.update_jobs(|jobs| jobs.epoch += 1).await?;
    Ok(Outcome::Done)
}

async fn obstacle(sink: &Sink, index: &str, gone: &Namespace) -> Result<Option<String>, Failure> {
    let claims = sink.claims(index).await?;
    let mut claimed =
        claims.iter().filter(|claim| sink.made(claim)).map(|claim| sink.namespace(&claim.db, &claim.collection));
    if let Some(other) = claimed.find(|namespace| namespace != gone) {
        return Ok(Some(format!("`{other}` feeds it too")));
    }
    // Check whether the route's patterns send other collections here. Wildcards that the index name uses are replaced
    // by the dropped collection's names.
    for pattern in sink.route.matcher.bounds() {
        let part = |root, written: &'_ str, own: &'_ str| {
            if written.contains('*') && sink.layout.index_uses(root) { own.to_owned() } else { written.to_owned() }
        };
        let (db, collection) = pattern.parts();
        let other = sink.namespace(&part("db", db, &gone.db), &part("collection", collection, &gone.collection));
        if other != *gone && sink.layout.index_of(&other).as_deref() == Some(index) {
            return Ok(Some(format!("the route sends `{pattern}` to it")));
        }
    }
    sink.sharer(index, std::slice::from_ref(gone)).await
}

async fn forget_places(sink: &Sink, index: &str) -> Result<(), Failure> {
    let Some(table) = &sink.locations else { return Ok(()) };
    let mut pages = pin!(table.older_than(u64::MAX).await?.try_chunks(1000));
    while let Some(page) = pages.next().await {
        let records = page.map_err(|error| error.1)?.into_iter();
        let emptied =
            records.filter(|(_, record)| addresses_in(&record.value).iter().all(|address| address.index == index));
        let removals: Vec<_> = emptied.map(|(key, record)| Write::Remove { key, version: record.version }).collect();
        table.write(&removals).await?;
    }
    Ok(())
}
