//! Where each moved route starts, while that is ahead of its source's position.

use std::{collections::HashMap, sync::Arc};

use opgate_config::Route;
use opgate_event::{Event, EventId, Recipients};
use opgate_mongo::{Change, Position};
use opgate_proto::bus::RouteStart;

use crate::context::{Context, sinks};

/// By route id: a position ahead of the source's, up to which the route has already received the changes.
#[derive(Default)]
pub(crate) struct Starts(pub(crate) Vec<(String, Position)>);

/// The sinks that some events are limited to.
pub(crate) struct Limits(pub(crate) HashMap<EventId, Vec<String>>);

impl Starts {
    /// None if one is damaged.
    pub(crate) fn restore(stored: Vec<RouteStart>) -> Option<Self> {
        let start = |RouteStart { route, position }| Some((route, position.parse().ok()?));
        stored.into_iter().map(start).collect::<Option<_>>().map(Self)
    }

    pub(crate) fn stored(&self) -> Vec<RouteStart> {
        self.0.iter().map(|(route, from)| RouteStart { route: route.clone(), position: from.to_string() }).collect()
    }

    pub(crate) fn of(&self, route: &Route) -> Option<&Position> {
        self.0.iter().find(|(id, _)| *id == route.id).map(|(_, start)| start)
    }

    pub(crate) fn forget_reached(&mut self, position: &Position) {
        self.0.retain(|(_, start)| !position.includes(start));
    }

    /// For each change that some route has already received: the sinks of the other routes, which still need it.
    pub(crate) fn limits(&self, context: &Context, changes: &[Change]) -> Limits {
        let repeats = changes.iter().filter(|change| self.0.iter().any(|(_, start)| start.includes(&change.position)));
        let limit = |change: &Change| {
            let is_due = |route: &&Route| self.of(route).is_none_or(|start| !start.includes(&change.position));
            (change.event.id, context.routes().filter(is_due).flat_map(|route| sinks(route, |_| true)).collect())
        };
        Limits(repeats.map(limit).collect())
    }
}

impl Limits {
    pub(crate) fn apply(mut self, events: &mut Vec<Event>) {
        if self.0.is_empty() {
            return;
        }
        events.retain_mut(|event| {
            let Some(mut sinks) = self.0.remove(&event.id) else { return true };
            sinks.retain(|sink| event.recipients.as_ref().is_none_or(|recipients| recipients.sinks.contains(sink)));
            let is_wanted = !sinks.is_empty();
            event.recipients = Some(Arc::new(Recipients { sinks, ..Recipients::default() }));
            is_wanted
        });
    }
}
