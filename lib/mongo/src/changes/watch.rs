//! Which changes to read, and how.

use bson::RawDocumentBuf;
use opgate_config::{Documents, NamespacePattern, Plan, Read, Route, Sink, Source};
use opgate_event::{Doc, Event, Op, Value, compare};

use crate::{Deployment, Error, ErrorKind, Result, is_internal, pipeline};

pub(super) const DOCUMENT_OPS: [Op; 4] = [Op::Insert, Op::Update, Op::Replace, Op::Delete];

#[derive(Clone, Debug, PartialEq)]
pub struct Watch {
    /// The `source` of its events.
    pub source: String,
    /// Part of each event's id, which a rename of the source must not change.
    pub source_id: String,
    /// At least one.
    pub namespaces: Vec<NamespacePattern>,
    pub ops: Vec<Op>,
    /// If there are any, only the documents with these `{_id: …}`, and events about no document.
    pub keys: Vec<Doc>,
    /// Never captured, or Opgate would read its own writes as changes.
    pub state_database: String,
    pub read: Read,
    pub documents: Documents,
    pub before: bool,
    /// With `Documents::Lookup`, ask for post-images. The reader turns it on once a watched collection keeps them.
    pub post_images: bool,
    /// Run by MongoDB on each change event.
    pub stages: Vec<RawDocumentBuf>,
    /// Keep MongoDB's own form of each event.
    pub raw: bool,
    /// Record each change's transaction. See [`Event::provenance`].
    pub provenance: bool,
    /// A route must know its own writes, so no stage may remove a change's session.
    pub needs_sessions: bool,
}

impl Watch {
    /// Every kind of event, from a change stream, with updates' documents looked up.
    pub fn new(source: &str, namespaces: Vec<NamespacePattern>) -> Self {
        Self {
            source: source.to_owned(),
            source_id: source.to_owned(),
            namespaces,
            ops: Op::public().collect(),
            keys: Vec::new(),
            state_database: String::new(),
            read: Read::ChangeStream,
            documents: Documents::Lookup,
            before: false,
            post_images: false,
            stages: Vec::new(),
            raw: false,
            provenance: false,
            needs_sessions: false,
        }
    }

    /// What a source's routes, joins and relations need between them. [`Self::prepare`] completes it.
    pub fn of_source(plan: &Plan, source: &Source) -> Self {
        let (mut namespaces, mut ops) = (Vec::new(), Vec::new());
        for route in plan.routes_of(&source.name) {
            namespaces.extend(route.matcher.bounds());
            ops.extend(&route.matcher.ops);
            if source.documents == Documents::Lookup && route.needs_post_images() {
                // These reveal that the document looked up for an earlier update had been replaced or deleted by then.
                ops.extend([Op::Replace, Op::Delete]);
            }
            if needs_drops(route) || route.matcher.has_state() || route.unwinds() {
                // A dropped database first drops each collection, so that event is no reason to widen the scope.
                ops.extend(DOCUMENT_OPS.into_iter().chain([Op::Drop, Op::Rename]));
            }
            for join in plan.live_joins(route) {
                namespaces.extend(join.namespaces(route));
                ops.extend(DOCUMENT_OPS.into_iter().chain([Op::Drop, Op::Rename]));
            }
        }
        for relation in &source.relate {
            namespaces.extend(relation.from.to_string().parse().ok());
            ops.extend(DOCUMENT_OPS.into_iter().chain([Op::Drop, Op::Rename]));
        }
        namespaces.sort_by(|a: &NamespacePattern, b| a.parts().cmp(&b.parts()));
        namespaces.dedup();
        let mirrored = plan.routes_of(&source.name).any(needs_drops);
        let mut watch = Self {
            source_id: source.id.clone(),
            state_database: plan.state.database.clone(),
            read: source.read,
            documents: source.documents,
            before: source.before,
            provenance: plan.routes_of(&source.name).flat_map(|route| &route.sinks).any(|sink| sink.needs.provenance),
            needs_sessions: plan.routes_of(&source.name).any(Route::may_see_own_writes),
            ops,
            ..Self::new(&source.name, namespaces)
        };
        if mirrored && watch.only_collection().is_none() {
            watch.ops.push(Op::DropDatabase);
        }
        watch.ops.sort();
        watch.ops.dedup();
        watch
    }

    /// Adds the stages of the source's `pipeline`, and widens the scope if the source reads views.
    pub async fn prepare(&mut self, source: &Source, has_views: bool) -> Result<()> {
        let extent = self.only_collection().unwrap_or((self.only_database().unwrap_or_default(), ""));
        self.stages = pipeline::stages(source, extent, true).await?;
        if self.needs_sessions {
            self.stages = super::sessions::keep(&self.stages)?;
        }
        // No stream opens on a view, and asking for this event widens the scope to the view's database.
        if has_views && !self.ops.contains(&Op::DropDatabase) {
            self.ops.push(Op::DropDatabase);
        }
        Ok(())
    }

    pub(super) fn only_database(&self) -> Option<&str> {
        let db = self.namespaces.first()?.db()?;
        self.namespaces.iter().all(|pattern| pattern.db() == Some(db)).then_some(db)
    }

    pub(super) fn only_collection(&self) -> Option<(&str, &str)> {
        match self.namespaces.as_slice() {
            [only] => only.db().zip(only.collection()),
            _ => None,
        }
    }

    /// An empty `collection` stands for the database itself.
    pub(super) fn covers(&self, db: &str, collection: &str) -> bool {
        db != self.state_database
            && !is_internal(db, collection)
            && self.namespaces.iter().any(|pattern| pattern.matches(db, collection))
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = Value<'_>> {
        self.keys.iter().filter_map(|key| key.value().get("_id"))
    }

    pub(super) fn has_document_of(&self, event: &Event) -> bool {
        self.keys.is_empty() || event.document_id().is_none_or(|own| self.ids().any(|id| compare(id, own).is_eq()))
    }

    /// Fails if this deployment or this reader does not support one of the options, and names that option.
    pub(crate) fn check(&self, deployment: &Deployment) -> Result<()> {
        let refuse = |cause: String, fix| Err(Error::new(ErrorKind::Unsupported, cause, fix));
        let images = match self.documents {
            Documents::Exact => Some("`documents: exact`"),
            _ => self.before.then_some("`before: true`"),
        };
        let beyond_oplog = images.or((!self.stages.is_empty()).then_some("`pipeline.stream`"));
        match (self.read, beyond_oplog, images) {
            (Read::Oplog, ..) if deployment.sharded => {
                refuse("`read: oplog` cannot work through mongos".to_owned(), "use `read: change_stream`")
            }
            (Read::Oplog, Some(option), _) => {
                refuse(format!("`read: oplog` cannot serve {option}"), "use `read: change_stream`")
            }
            (_, _, Some(option)) if !deployment.has_images() => {
                refuse(format!("{option} needs MongoDB 6.0 or later"), "upgrade MongoDB, or remove the option")
            }
            _ => Ok(()),
        }
    }
}

/// Whether the route needs drop events. An index acts on drops even where it ignores deletes.
fn needs_drops(route: &Route) -> bool {
    route.sinks.iter().any(Sink::keeps_documents) || route.has_timer()
}
