//! What the tailer and the processor must agree on to keep a `join` current.

use opgate_event::Op;
use xxhash_rust::xxh3::xxh3_64;

use super::{Collection, JoinStep, Lookup, NamespacePattern, Plan, Route};

/// A `join` step whose route is refreshed when the other collection changes.
#[derive(Clone, Debug)]
pub struct LiveJoin {
    /// Its index in the route's steps.
    pub step: usize,
    pub options: JoinStep,
    /// The route's collections, if a query on `local_field` finds the documents that want a value. None if an earlier
    /// step or the source's `pipeline` may make that field, or the route has a wildcard. The values are then recorded.
    pub searched: Option<Vec<Collection>>,
    /// The name of its records in the state database.
    pub table: String,
}

impl LiveJoin {
    /// Whether the ids of the joined documents are recorded, because a delete does not tell their `foreign_field`.
    pub fn records_ids(&self) -> bool {
        self.options.lookup.foreign_field != "_id"
    }

    pub fn has_records(&self) -> bool {
        self.records_ids() || self.searched.is_none()
    }

    /// Patterns that include every collection that it reads.
    pub fn namespaces(&self, route: &Route) -> Vec<NamespacePattern> {
        let Lookup { db, collection, .. } = &self.options.lookup;
        let beside = |own: &NamespacePattern| format!("{}.{collection}", db.as_deref().unwrap_or(own.parts().0));
        route.matcher.bounds().iter().filter_map(|own| beside(own).parse().ok()).collect()
    }
}

impl Plan {
    /// None for a route whose `ops` lack `read`, since that is how a refresh arrives. None also for a route that sends
    /// its documents at set times, and joins them then: a refresh would start a timer, or a run.
    pub fn live_joins(&self, route: &Route) -> Vec<LiveJoin> {
        let takes_refreshes = route.matcher.has_op(Op::Read) && !route.has_timer() && route.schedule.is_none();
        let has_pipeline = || self.source(&route.source).is_some_and(|source| source.pipeline.is_some());
        let mut joins = Vec::<LiveJoin>::new();
        for (at, step) in route.steps.iter().enumerate() {
            let Some(options) = step.as_join().filter(|_| takes_refreshes) else { continue };
            let Lookup { db, collection, local_field, foreign_field, into, .. } = &options.lookup;
            let is_stored = !has_pipeline() && !route.steps[..at].iter().any(|earlier| earlier.may_set(local_field));
            // The records outlast an edit of the other options, or of other steps.
            let identity = [db.as_deref().unwrap_or_default(), collection, local_field, foreign_field, into].join("\0");
            let mut table = format!("join.{}.{:016x}", route.id, xxh3_64(identity.as_bytes()));
            if joins.iter().any(|earlier| earlier.table == table) {
                table = format!("{table}.{at}");
            }
            let searched = named_collections(route).filter(|_| is_stored);
            joins.push(LiveJoin { step: at, options: options.clone(), searched, table });
        }
        joins
    }
}

impl Route {
    /// Whether the step at this index must run for the route's joins to record a document.
    pub fn links_depend_on(&self, at: usize) -> bool {
        let makes_local_field = |at: usize| {
            let mut later = self.steps[at + 1..].iter().filter_map(|step| step.as_join());
            self.steps[at].as_join().is_none() && later.any(|join| self.steps[at].may_set(&join.lookup.local_field))
        };
        self.steps[at].as_join().is_some() || (at..self.steps.len()).any(makes_local_field)
    }
}

/// None if the route has a wildcard or only a regex.
fn named_collections(route: &Route) -> Option<Vec<Collection>> {
    let named = |pattern: &NamespacePattern| {
        Some(Collection { db: pattern.db()?.to_owned(), collection: pattern.collection()?.to_owned() })
    };
    route.matcher.bounds().iter().map(named).collect()
}
