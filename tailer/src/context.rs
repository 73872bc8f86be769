//! A source's config and deployment, which are fixed for one run, and values derived from them.

use std::sync::Arc;

use opgate_config::{Plan, Route, Sink, Source};
use opgate_event::{Namespace, Recipients};
use opgate_mongo::{Deployment, Mongo, is_internal};

use crate::joins::WatchedJoin;

pub(crate) struct Context {
    pub(crate) plan: Arc<Plan>,
    pub(crate) source: Source,
    pub(crate) own_writes: crate::own_writes::OwnWrites,
    pub(crate) mongo: Mongo,
    pub(crate) deployment: Deployment,
    /// `(db, name)` of the views that the config names.
    pub(crate) views: Vec<(String, String)>,
    pub(crate) joins: Vec<WatchedJoin>,
}

impl Context {
    pub(crate) fn routes(&self) -> impl Iterator<Item = &Route> {
        self.plan.routes_of(&self.source.name)
    }

    pub(crate) fn routes_covering<'c>(&'c self, db: &'c str, collection: &'c str) -> impl Iterator<Item = &'c Route> {
        self.routes().filter(move |route| self.covers(route, db, collection))
    }

    pub(crate) fn covers(&self, route: &Route, db: &str, collection: &str) -> bool {
        db != self.plan.state.database && !is_internal(db, collection) && route.matcher.covers(db, collection)
    }

    pub(crate) fn routes_of<'c>(&'c self, recipients: &'c Recipients) -> impl Iterator<Item = &'c Route> {
        let includes = |route: &Route| recipients.sinks.iter().any(|sink| route_of(sink) == route.id);
        self.routes().filter(move |route| includes(route))
    }

    /// Whether the sink at this address is one of this source's.
    pub(crate) fn has_sink(&self, address: &str) -> bool {
        self.plan.sink_at(address).is_some_and(|(route, _)| route.source_id == self.source.id)
    }

    pub(crate) fn namespace(&self, db: &str, collection: &str) -> Arc<Namespace> {
        Arc::new(Namespace { source: self.source.name.clone(), db: db.to_owned(), collection: collection.to_owned() })
    }
}

pub(crate) fn route_of(sink: &str) -> &str {
    sink.split_once('/').map_or(sink, |(route, _)| route)
}

/// The address of each of the route's sinks that is `chosen`.
pub(crate) fn sinks(route: &Route, chosen: impl Fn(&Sink) -> bool) -> Vec<String> {
    route.sinks.iter().filter(|sink| chosen(sink)).map(|sink| route.address(sink)).collect()
}
