//! `join`: which of a route's documents to read again because a joined collection has changed.
//!
//! A changed document concerns those that want the value that it has now, and those that had joined it. The first are
//! found by a query on `local_field` where that is possible. All others are found in the records that the processor keeps.

use bson::rawdoc;
use bytes::Bytes;
use opgate_config::{LiveJoin, Lookup, NamespacePattern, Plan, Route, Source};
use opgate_event::{DocBuilder, Event, Namespace, Op, Recipients, Value, join_values, touches};
use opgate_mongo::state::Link;
use opgate_proto::bus::MatchJob;

use crate::{
    checkpoint::Checkpoint,
    context::{Context, sinks},
    links::Earlier,
    mirrors::job_name,
    own_writes::OwnChanges,
};

pub(crate) struct WatchedJoin {
    /// The route's index in the plan.
    route: usize,
    join: LiveJoin,
    namespaces: Vec<NamespacePattern>,
    /// None if every field is used.
    used_paths: Option<Vec<String>>,
}

pub(crate) fn watched(plan: &Plan, source: &Source) -> Vec<WatchedJoin> {
    let mut joins = Vec::new();
    for (index, route) in plan.routes.iter().enumerate().filter(|(_, route)| route.source == source.name) {
        for join in plan.live_joins(route) {
            let (namespaces, used_paths) = (join.namespaces(route), join.options.used_paths());
            joins.push(WatchedJoin { route: index, join, namespaces, used_paths });
        }
    }
    joins
}

/// Queues the jobs that a batch of the stream calls for.
pub(crate) fn queue(
    context: &Context,
    checkpoint: &mut Checkpoint,
    events: &[Event],
    own: &OwnChanges,
    earlier: &Earlier,
) {
    for watched in &context.joins {
        let route = watched.route(context);
        if events.iter().any(|event| watched.is_replaced_by(event)) {
            checkpoint.jobs.add_rescan(job_name("rescan", route, checkpoint), sinks(route, |_| true));
        }
        let changes = events.iter().filter(|event| watched.is_changed_by(event));
        let (by_route, by_others): (Vec<_>, Vec<_>) = changes.partition(|event| own.is_by(route, event));
        // A route's own write refreshes only its sinks that keep documents, or it would trigger itself.
        for (changes, is_own) in [(by_others, false), (by_route, true)] {
            let Some(first) = changes.first() else { continue };
            let recipients =
                Recipients { sinks: sinks(route, |sink| !is_own || sink.keeps_documents()), ..Recipients::default() };
            if recipients.sinks.is_empty() {
                continue;
            }
            for (index, job) in watched.jobs(context, &changes, earlier).into_iter().enumerate() {
                let id = format!("join-{}-{}-{index}-{}", route.id, watched.join.step, first.id);
                // A document that is gone has a delete of its own.
                let job = MatchJob { is_refresh: true, skips_missing: true, ..job };
                checkpoint.jobs.add_matching(id, Some(recipients.clone()), first.version, job);
            }
        }
    }
}

impl WatchedJoin {
    pub(crate) fn route<'c>(&self, context: &'c Context) -> &'c Route {
        &context.plan.routes[self.route]
    }

    /// Whether the change may take away a value of `foreign_field`, and does not tell which.
    pub(crate) fn may_unlink(&self, event: &Event) -> bool {
        self.join.records_ids()
            && event.op != Op::Insert
            && self.is_changed_by(event)
            && may_change(event, &self.join.options.lookup.foreign_field)
    }

    /// Whether an update's key does not tell its `foreign_field`.
    pub(crate) fn needs_documents(&self) -> bool {
        self.join.records_ids()
    }

    fn reads(&self, Namespace { db, collection, .. }: &Namespace) -> bool {
        *collection == self.join.options.lookup.collection
            && self.namespaces.iter().any(|it| it.matches(db, collection))
    }

    /// A drop or a rename changes many documents with no event for any of them.
    fn is_replaced_by(&self, event: &Event) -> bool {
        matches!(event.op, Op::Drop | Op::Rename)
            && (self.reads(&event.namespace) || event.renamed_to().is_some_and(|to| self.reads(&to)))
    }

    fn is_changed_by(&self, event: &Event) -> bool {
        event.op.is_document()
            && self.reads(&event.namespace)
            && self.used_paths.as_ref().is_none_or(|paths| paths.iter().any(|path| may_change(event, path)))
    }

    fn jobs(&self, context: &Context, changes: &[&Event], earlier: &Earlier) -> Vec<MatchJob> {
        let Lookup { db: fixed_db, local_field, .. } = &self.join.options.lookup;
        let (route, mut jobs) = (self.route(context), Vec::new());
        for own in self.join.searched.iter().flatten().filter(|own| context.covers(route, &own.db, &own.collection)) {
            let beside = changes.iter().filter(|event| fixed_db.is_some() || event.namespace.db == own.db);
            let mut values = Vec::new();
            for value in beside.flat_map(|event| self.values(event, earlier)) {
                values.push(Bytes::from(DocBuilder::new().with("_id", value).finish().into_bytes()));
                // A search on any other field adds the other form itself.
                values.extend(value.other_id_form().filter(|_| local_field == "_id").map(|key| key.into_bytes()));
            }
            let (db, collection, field) = (own.db.clone(), own.collection.clone(), local_field.clone());
            jobs.push(MatchJob { db, collection, field, values, ..MatchJob::default() });
        }
        let mut links = Vec::new();
        for event in changes {
            let db = &event.namespace.db;
            if self.join.searched.is_none() {
                links.extend(self.values(event, earlier).into_iter().map(|value| Link::value(db, value)));
            }
            if self.may_unlink(event) {
                links.extend(event.document_id().map(|id| Link::id(db, id)));
                links.push(Link::any_id(db));
            }
        }
        let values = links.into_iter().map(|link| rawdoc! {"_id": link.0}.into_bytes().into()).collect();
        jobs.push(MatchJob { join_table: self.join.table.clone(), values, ..MatchJob::default() });
        jobs
    }

    /// The changed document's values of `foreign_field`: those that it has, and those that it is known to have had.
    /// An update's document may be newer than the update, or gone. The later change then has its own event.
    fn values<'e>(&self, event: &'e Event, earlier: &'e Earlier) -> Vec<Value<'e>> {
        let new = if self.join.records_ids() { event.document.as_ref() } else { event.key.as_ref() };
        let holders = new.into_iter().chain(earlier.get(&event.document_hash()));
        holders.flat_map(|holder| join_values(holder.value(), &self.join.options.lookup.foreign_field)).collect()
    }
}

fn may_change(event: &Event, path: &str) -> bool {
    event.op != Op::Update || event.changes.as_ref().is_none_or(|changes| touches(changes, path))
}
