//! Makes an index ready for a collection's documents.
//!
//! Before its first write, a collection records a claim on the index. The claims show whether an index is shared, and
//! detect two collections whose names are normalized to the same index name.

use std::{
    sync::PoisonError,
    time::{Duration, Instant},
};

use opgate_bus::{Failure, Fault};
use opgate_config::SinkKind;
use opgate_event::Event;
use opgate_proto::bus::{IndexClaim, IndexClaims, IndexJobs};

use crate::{repair::rebuild, sink::Sink};

/// How long a prepared index is cached, unless it is found deleted before.
const TRUSTED_FOR: Duration = Duration::from_secs(10);
const REMEMBERED: usize = 10_000;
/// Up to this many indexes, each batch asks whether those with `create` still exist. It costs a request for each.
const ALWAYS_CHECKED: usize = 8;

impl Sink {
    /// Claims `index` for the event's collection, and creates it if it is missing. A name collision is a dead letter.
    pub async fn prepare(&self, jobs: &IndexJobs, index: &str, event: &Event) -> Result<(), Failure> {
        self.watched.add(index);
        let cache = || self.prepared.0.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (index.to_owned(), event.namespace.clone());
        let is_cached =
            cache().get(&key).is_some_and(|(epoch, since)| *epoch == jobs.epoch && since.elapsed() < TRUSTED_FOR);
        // A write would bring a deleted index back without `create`, and `repair::remake` cannot always undo that.
        let is_checked = self.options().create.is_some() && cache().len() <= ALWAYS_CHECKED;
        if is_cached && (!is_checked || self.cluster.exists(index).await?) {
            return Ok(());
        }
        self.inspect(index, Some(event.version)).await?;
        self.claim(index, event).await?;
        if let Some(definition) = &self.options().create
            && !self.cluster.exists(index).await?
        {
            self.cluster.create(index, definition).await?;
        }
        if let Some(rebuild) = rebuild::filling(jobs) {
            rebuild::create(self, rebuild, index).await?;
        }
        let mut cache = cache();
        if cache.len() >= REMEMBERED {
            cache.clear();
        }
        cache.insert(key, (jobs.epoch, Instant::now()));
        Ok(())
    }

    async fn claim(&self, index: &str, event: &Event) -> Result<(), Failure> {
        let by_script = event.location.as_ref().is_some_and(|location| location.index.is_some());
        let by_namespace = !by_script && (self.layout.index_uses("db") || self.layout.index_uses("collection"));
        let ours = IndexClaim {
            route: self.route.id.clone(),
            sink: self.id.clone(),
            db: event.namespace.db.clone(),
            collection: event.namespace.collection.clone(),
            wanted: by_namespace.then(|| self.layout.wanted_index(event).ok()).flatten().unwrap_or_default(),
        };
        let rival = self.update_index_record(index, |IndexClaims { claims, .. }| {
            if claims
                .iter()
                .any(|claim| self.made(claim) && (&claim.db, &claim.collection) == (&ours.db, &ours.collection))
            {
                return None;
            }
            let rival = claims.iter().find(|claim| self.collides(&ours, claim)).cloned();
            claims.extend(rival.is_none().then(|| ours.clone()));
            rival
        });
        rival.await?.map_or(Ok(()), |IndexClaim { db, collection, .. }| {
            let cause = format!("`{}` and `{db}.{collection}` both get the index name `{index}`", event.namespace);
            let fix = "exclude one of them from the route, and give it a route with an `index` of its own";
            Err(Failure::DeadLetter(Fault::new(cause).fix(fix)))
        })
    }

    /// Collections may share an index if their templates give one name. Names equal only after normalizing collide.
    fn collides(&self, ours: &IndexClaim, theirs: &IndexClaim) -> bool {
        let still_writes_here = self.plan.route_by_id(&theirs.route).is_some_and(|route| {
            let here =
                |sink: &opgate_config::Sink| matches!(&sink.kind, SinkKind::Elastic(other) if self.shares_url(other));
            route.matcher.covers(&theirs.db, &theirs.collection) && route.sink_by_id(&theirs.sink).is_some_and(here)
        });
        let both_named = !ours.wanted.is_empty() && !theirs.wanted.is_empty();
        let same_collection = (&ours.db, &ours.collection) == (&theirs.db, &theirs.collection);
        both_named && ours.wanted != theirs.wanted && !same_collection && still_writes_here
    }
}
