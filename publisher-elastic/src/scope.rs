//! Decides which indexes hold only this sink's documents. When in doubt, an index counts as shared.

use std::collections::BTreeMap;

use opgate_bus::Failure;
use opgate_config::{Elastic, OnDrop, Route, SinkKind, WriteMode};
use opgate_event::{Event, Namespace};

use crate::{cluster::Cluster, layout::Layout, sink::Sink};

/// What a scan says about a sink's indexes.
pub struct Scope {
    /// The collections that exist, and were read.
    scanned: Vec<Namespace>,
    /// Each index that the sink now writes to, and the collections that feed it.
    pub indexes: BTreeMap<String, Vec<Namespace>>,
}

impl Scope {
    /// `marker` is the scan's start or finish event.
    pub async fn of(sink: &Sink, marker: &Event) -> Result<Self, Failure> {
        let listed = marker.details.as_ref().and_then(|details| details.value().get("namespaces"));
        let scanned: Vec<_> = (listed.into_iter().flat_map(|list| list.items()))
            .filter_map(|name| Some(sink.namespace(&name.get("db")?.as_str()?, &name.get("collection")?.as_str()?)))
            .collect();
        let mut indexes = BTreeMap::<String, Vec<Namespace>>::new();
        for namespace in scanned.iter().cloned().chain(named_by(&sink.route)) {
            if let Some(index) =
                sink.layout.index_of(&namespace).filter(|_| scanned.contains(&namespace) || !keeps_what_is_gone(sink))
            {
                indexes.entry(index).or_default().push(namespace);
            }
        }
        for (index, namespace) in sink.claimed().await? {
            indexes.entry(index).or_default().push(namespace);
        }
        Ok(Self { scanned, indexes })
    }

    /// Whether the scan left a collection out because it is gone, and `on_drop` protects its documents.
    pub fn keeps(&self, sink: &Sink, namespace: &Namespace) -> bool {
        keeps_what_is_gone(sink) && !self.scanned.contains(namespace)
    }

    /// Why the scan does not account for everything in an index, if it does not.
    pub async fn obstacle(&self, sink: &Sink, index: &str) -> Result<Option<String>, Failure> {
        if sink.options().write == WriteMode::Update {
            return Ok(Some("other programs write to it too (`write: update`)".to_owned()));
        }
        let feeders = self.indexes.get(index).map_or(&[][..], Vec::as_slice);
        if let Some(gone) = feeders.iter().find(|namespace| self.keeps(sink, namespace)) {
            return Ok(Some(format!("it holds `{gone}`, which is gone, and `on_drop` keeps its documents")));
        }
        sink.other_writer(index, feeders, true).await
    }
}

impl Sink {
    /// The indexes that this sink has written to and, by its config, still would; each with a collection.
    pub async fn claimed(&self) -> Result<Vec<(String, Namespace)>, Failure> {
        let mut claimed = Vec::new();
        for index in self.claimed_names().await? {
            for claim in self.claims(&index).await?.iter().filter(|claim| self.made(claim)) {
                let namespace = self.namespace(&claim.db, &claim.collection);
                if self.route.matcher.covers(&claim.db, &claim.collection) && self.layout.may_use(&namespace, &index) {
                    claimed.push((index.clone(), namespace));
                }
            }
        }
        Ok(claimed)
    }

    /// Describes who else writes to an index, under any of its names. `feeders` are this sink's collections in it.
    pub async fn sharer(&self, index: &str, feeders: &[Namespace]) -> Result<Option<String>, Failure> {
        self.other_writer(index, feeders, false).await
    }

    /// With `may_roll_over`, the indexes behind an alias that has a write index count as one.
    async fn other_writer(
        &self,
        index: &str,
        feeders: &[Namespace],
        may_roll_over: bool,
    ) -> Result<Option<String>, Failure> {
        let behind = self.cluster.resolve(index).await?;
        let rolls_over =
            behind.values().filter_map(|found| found.aliases.get(index)).any(|it| it["is_write_index"] == true);
        if behind.len() > 1 && !(may_roll_over && rolls_over) {
            return Ok(Some("it is an alias of several indexes".to_owned()));
        }
        let mut names = vec![index.to_owned()];
        for (real, found) in behind {
            names.extend(found.aliases.into_iter().map(|(alias, _)| alias).chain([real]).filter(|name| name != index));
        }
        for name in &names {
            let claims = self.claims(name).await?;
            // Check the config as well as the claims: documents that another tool wrote for a route have no claim.
            for (route, sink, options) in self.other_sinks() {
                let claimed = claims.iter().any(|claim| claim.route == route.id && claim.sink == sink.id);
                if (claimed || would_write(route, options, feeders, name)) && self.shares_cluster(options).await {
                    return Ok(Some(format!("it is shared with `{}/{}`", route.name, sink.name)));
                }
            }
            // A replaced route leaves its claims behind. Ignore those on collections that this route covers.
            let is_configured = |route: &str, sink: &str| {
                self.plan.route_by_id(route).and_then(|route| route.sink_by_id(sink)).is_some()
            };
            let mut retired = claims.iter().filter(|claim| !is_configured(&claim.route, &claim.sink));
            if let Some(claim) = retired.find(|claim| !self.route.matcher.covers(&claim.db, &claim.collection)) {
                return Ok(Some(format!("it holds documents of the former sink `{}/{}`", claim.route, claim.sink)));
            }
        }
        Ok(None)
    }

    fn other_sinks(&self) -> Vec<(&Route, &opgate_config::Sink, &Elastic)> {
        let sinks = self.plan.routes.iter().flat_map(|route| route.sinks.iter().map(move |sink| (route, sink)));
        let others = sinks.filter(|(route, sink)| route.id != self.route.id || sink.id != self.id);
        others
            .filter_map(|(route, sink)| match &sink.kind {
                SinkKind::Elastic(options) => Some((route, sink, options)),
                _ => None,
            })
            .collect()
    }

    pub fn shares_url(&self, other: &Elastic) -> bool {
        self.options().urls.iter().any(|url| other.urls.contains(url))
    }

    async fn shares_cluster(&self, other: &Elastic) -> bool {
        let Some(theirs) = Cluster::new(other).ok().filter(|_| !self.shares_url(other)) else { return true };
        self.cluster.identity().await.zip(theirs.identity().await).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

/// A scan cannot tell a collection that was dropped from one that was renamed away.
fn keeps_what_is_gone(sink: &Sink) -> bool {
    sink.options().on_drop != OnDrop::Delete || sink.options().ignores_renames
}

/// The collections that a route names without a wildcard.
pub fn named_by(route: &Route) -> Vec<Namespace> {
    let named = route.matcher.listed().filter_map(|pattern| pattern.db().zip(pattern.collection()));
    named
        .filter(|(db, collection)| route.matcher.covers(db, collection))
        .map(|(db, collection)| Namespace {
            source: route.source.clone(),
            db: db.into(),
            collection: collection.into(),
        })
        .collect()
}

fn would_write(route: &Route, options: &Elastic, ours: &[Namespace], index: &str) -> bool {
    let Ok(layout) = Layout::new(route, options) else { return true };
    let common = ours.iter().filter(|namespace| route.matcher.covers(&namespace.db, &namespace.collection));
    // Treat a wildcard as a literal name. This is exact when the index name does not use that part.
    let bounds = route.matcher.bounds().into_iter().map(|pattern| {
        let (db, collection) = pattern.parts();
        Namespace { source: route.source.clone(), db: db.into(), collection: collection.into() }
    });
    (common.map(|namespace| Namespace { source: route.source.clone(), ..namespace.clone() }).chain(bounds))
        .any(|namespace| layout.index_of(&namespace).as_deref() == Some(index))
}
