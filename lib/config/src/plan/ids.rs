//! The ids under which sources, routes and sinks are stored. An id is the original name, and survives a rename.

use std::{collections::HashMap, sync::Arc};

use super::{Plan, Route, Sink, Source};

/// A set of names that must differ from each other.
#[derive(Clone, Copy)]
pub enum NameScope<'r> {
    Sources,
    Routes,
    SinksOf { route_id: &'r str },
}

impl NameScope<'_> {
    /// The key of a name in the map of [`Plan::assign_ids`]. It is stored, so its form must not change.
    pub fn key(self, name: &str) -> String {
        match self {
            Self::Sources => format!("source {name}"),
            Self::Routes => format!("route {name}"),
            Self::SinksOf { route_id } => format!("sink {route_id}/{name}"),
        }
    }

    pub fn id_of(self, name: &str, ids: &HashMap<String, String>) -> String {
        ids.get(&self.key(name)).map_or(name, String::as_str).to_owned()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RoutePositions(Arc<HashMap<String, usize>>);

impl RoutePositions {
    pub(crate) fn of(routes: &[Route]) -> Self {
        Self(Arc::new(routes.iter().map(|route| route.id.clone()).zip(0..).collect()))
    }
}

impl Plan {
    /// Sets every id. The map lists those that differ from their names.
    pub fn assign_ids(&mut self, ids: &HashMap<String, String>) {
        for source in &mut self.sources {
            source.id = NameScope::Sources.id_of(&source.name, ids);
        }
        for route in &mut self.routes {
            route.id = NameScope::Routes.id_of(&route.name, ids);
            route.source_id = NameScope::Sources.id_of(&route.source, ids);
            for sink in &mut route.sinks {
                sink.id = NameScope::SinksOf { route_id: &route.id }.id_of(&sink.name, ids);
            }
        }
        self.route_positions = RoutePositions::of(&self.routes);
    }

    pub fn source_by_id(&self, id: &str) -> Option<&Source> {
        self.sources.iter().find(|source| source.id == id)
    }

    pub fn route_by_id(&self, id: &str) -> Option<&Route> {
        // A caller may have edited `routes` since the positions were noted.
        let noted = self.route_positions.0.get(id).and_then(|at| self.routes.get(*at));
        noted.into_iter().chain(&self.routes).find(|route| route.id == id)
    }

    /// The sink with this [`Route::address`].
    pub fn sink_at(&self, address: &str) -> Option<(&Route, &Sink)> {
        let (route, sink) = address.split_once('/')?;
        let route = self.route_by_id(route)?;
        Some((route, route.sink_by_id(sink)?))
    }

    /// Converts a [`Route::address`] to the `route/sink` names that users know.
    pub fn name_of(&self, address: &str) -> String {
        self.sink_at(address).map_or(address.to_owned(), |(route, sink)| format!("{}/{}", route.name, sink.name))
    }
}

impl Route {
    pub fn sink_by_id(&self, id: &str) -> Option<&Sink> {
        self.sinks.iter().find(|sink| sink.id == id)
    }

    /// `route/sink` by ids, which is how a sink is listed in an event's recipients.
    pub fn address(&self, sink: &Sink) -> String {
        format!("{}/{}", self.id, sink.id)
    }
}
