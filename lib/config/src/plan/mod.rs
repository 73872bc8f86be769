//! A checked config. Two values are equal when the settings that they came from mean the same.

mod ids;
mod joins;
mod matcher;
mod max_sweep;
mod namespace;
mod recipients;
mod scan_key;
mod schedule;
mod selection;
mod sink;
mod source;
mod step;
mod test;

pub use ids::{NameScope, RoutePositions};
pub use joins::LiveJoin;
pub use matcher::{DEFAULT_OPS, Matcher, Pattern};
pub use max_sweep::MaxSweep;
pub use namespace::{NamespaceError, NamespacePattern};
pub use scan_key::ScanKey;
pub use schedule::Schedule;
pub use sink::*;
pub use source::*;
pub use step::*;
pub use test::*;

use crate::{EnvString, Warnings};

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub sources: Vec<Source>,
    pub routes: Vec<Route>,
    pub state: State,
    pub bus: BusOptions,
    pub tests: Vec<Test>,
    pub warnings: Warnings,
    /// Where each route's id is in `routes`.
    pub route_positions: RoutePositions,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub name: String,
    /// The key of its stored state. See [`Plan::assign_ids`].
    pub id: String,
    /// The name of one of the plan's sources.
    pub source: String,
    pub source_id: String,
    pub matcher: Matcher,
    /// With one, the route takes only the reads of its runs.
    pub schedule: Option<Schedule>,
    pub stop: bool,
    pub backfill: bool,
    pub steps: Vec<Step>,
    /// At least one, with distinct names.
    pub sinks: Vec<Sink>,
}

/// Where per-document state lives.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    /// None means on each route's own source; see [`Plan::state_uri`].
    pub uri: Option<EnvString>,
    pub database: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BusOptions {
    pub replicas: usize,
    /// Bytes; at least 1 MiB.
    pub max_queue_size: u64,
    /// Bytes, for each route; at least 1 MiB.
    pub max_dead_letter_size: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum WatchError {
    #[error("there is no route `{0}`")]
    NoRoute(String),
    #[error(transparent)]
    Namespace(#[from] NamespaceError),
}

impl Plan {
    pub fn source(&self, name: &str) -> Option<&Source> {
        self.sources.iter().find(|source| source.name == name)
    }

    pub fn route(&self, name: &str) -> Option<&Route> {
        self.routes.iter().find(|route| route.name == name)
    }

    /// The routes that read a source, in order.
    pub fn routes_of<'p>(&'p self, source: &'p str) -> impl Iterator<Item = &'p Route> {
        self.routes.iter().filter(move |route| route.source == source)
    }

    /// The deployment that holds the state of this source's routes.
    pub fn state_uri<'p>(&'p self, source: &'p Source) -> &'p EnvString {
        self.state.uri.as_ref().unwrap_or(&source.uri)
    }

    /// Adds a database (`shop`) or a namespace (`shop.orders`) to what a route watches. False if it was already listed.
    pub fn watch(&mut self, route_id: &str, namespace: &str) -> Result<bool, WatchError> {
        let pattern: NamespacePattern = namespace.trim().parse()?;
        let found = self.routes.iter_mut().find(|candidate| candidate.id == route_id);
        let matcher = &mut found.ok_or_else(|| WatchError::NoRoute(route_id.to_owned()))?.matcher;
        let new = !matcher.listed().any(|listed| *listed == pattern);
        matcher.added.extend(new.then_some(pattern));
        Ok(new)
    }
}

impl Route {
    pub fn sink(&self, name: &str) -> Option<&Sink> {
        self.sinks.iter().find(|sink| sink.name == name)
    }

    /// Whether the route is scanned again for this sink when changes alone would leave the sink stale.
    pub fn rescans(&self, sink: &Sink) -> bool {
        sink.keeps_documents() && self.matcher.has_op(opgate_event::Op::Read)
    }

    /// False only if no collection can belong to both routes.
    pub fn may_overlap(&self, other: &Self) -> bool {
        let theirs = other.matcher.bounds();
        self.matcher.bounds().iter().any(|own| theirs.iter().any(|pattern| own.may_overlap(pattern)))
    }

    /// Whether any of its sinks mirrors it.
    pub fn is_mirrored(&self) -> bool {
        self.sinks.iter().any(Sink::mirrors)
    }
}
