//! A source's config and deployment, which are fixed for one run, and values derived from them.

use std::sync::Arc;

use opgate_config::{Matcher, Plan, Route, Sink, Source};
use opgate_event::{Namespace, Recipients};
use opgate_mongo::{Deployment, Mongo, is_internal};
use xxhash_rust::xxh3::Xxh3;

pub(crate) struct Context {
    pub(crate) plan: Arc<Plan>,
    pub(crate) source: Source,
    pub(crate) mongo: Mongo,
    pub(crate) deployment: Deployment,
    /// `(db, name)` of the views that the config names.
    pub(crate) views: Vec<(String, String)>,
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

    /// A hash of which documents belong in a mirror, in what form, and in which index. It is stored, so it must not vary
    /// by build.
    pub(crate) fn selection(&self, route: &Route, sink: &Sink) -> u64 {
        let mut hash = Xxh3::new();
        let earlier = self.routes().take_while(|earlier| earlier.name != route.name);
        let deciding = earlier.filter(|earlier| earlier.stop).chain([route]);
        let keys = route.steps.iter().filter_map(|step| Some([vec![step.name().to_owned()], step.rescan_key()?]));
        let steps = keys.flatten().flatten().map(String::into_bytes);
        for part in deciding.flat_map(|deciding| conditions(&deciding.matcher)).chain(steps) {
            hash.update(&part.len().to_le_bytes()[..4]);
            hash.update(&part);
        }
        hash.update(sink.kind.location().as_bytes());
        hash.digest()
    }
}

fn conditions(matcher: &Matcher) -> [Vec<u8>; 6] {
    let listed: Vec<String> = matcher.listed().map(ToString::to_string).collect();
    let regexes = [&matcher.namespace_regex, &matcher.exclude_regex];
    let [included, excluded] = regexes.map(|regex| regex.as_ref().map_or("", |regex| regex.as_str()).into());
    [
        listed.join("\0").into(),
        included,
        excluded,
        matcher.query.as_ref().map_or(&[][..], |query| query.source().as_bytes()).into(),
        bson::doc! {"ids": &matcher.ids}.to_vec().unwrap_or_default(),
        matcher.script.as_ref().map_or("", |script| script.source()).into(),
    ]
}

pub(crate) fn route_of(sink: &str) -> &str {
    sink.split_once('/').map_or(sink, |(route, _)| route)
}

/// The address of each of the route's sinks that is `chosen`.
pub(crate) fn sinks(route: &Route, chosen: impl Fn(&Sink) -> bool) -> Vec<String> {
    route.sinks.iter().filter(|sink| chosen(sink)).map(|sink| route.address(sink)).collect()
}
