//! Keeps the changes that a route's `mongo` sinks made from triggering that route.
//!
//! Such a sink records its session on the bus before it writes, and both readers report each transaction's session. So
//! a session that is not on record once its change has been read is not the route's.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, PoisonError},
};

use opgate_bus::{Bus, Fault};
use opgate_config::{Plan, Route, Source};
use opgate_event::{Event, EventId};
use opgate_mongo::Change;

use crate::{
    context::{Context, sinks},
    starts::Limits,
};

const KNOWN_SESSIONS: usize = 50_000;

#[derive(Clone)]
pub(crate) struct OwnWrites {
    bus: Bus,
    /// The routes that may write to a collection that they watch or join.
    routes: Arc<[Route]>,
    /// By a route's index and a session, whether it is that route's.
    known: Arc<Mutex<HashMap<(usize, u64), bool>>>,
}

/// The changes of one batch that routes made themselves.
pub(crate) struct OwnChanges {
    /// The sinks that get each. A sink of the same route that keeps documents does, or it would go stale.
    pub(crate) limits: Limits,
    /// The id of the route that made each.
    writers: HashMap<EventId, String>,
}

impl OwnChanges {
    pub(crate) fn is_by(&self, route: &Route, event: &Event) -> bool {
        self.writers.get(&event.id) == Some(&route.id)
    }
}

impl OwnWrites {
    pub(crate) fn new(bus: &Bus, plan: &Plan, source: &Source) -> Self {
        let routes = plan.routes_of(&source.name).filter(|route| route.may_see_own_writes()).cloned().collect();
        Self { bus: bus.clone(), routes, known: Arc::default() }
    }

    pub(crate) async fn among(&self, context: &Context, changes: &[Change]) -> Result<OwnChanges, Fault> {
        let (mut limits, mut writers) = (HashMap::new(), HashMap::new());
        for (at, writer) in self.find(changes).await? {
            let event = &changes[at].event;
            writers.insert(event.id, writer.id.clone());
            let routes = context.routes_covering(&event.namespace.db, &event.namespace.collection);
            let others = routes.flat_map(|route| sinks(route, |sink| route.id != writer.id || sink.keeps_documents()));
            // An address with no sink keeps the change on its way to the router, where `when` must see it.
            let own = writer.matcher.has_transitions().then(|| format!("{}/", writer.id));
            limits.insert(event.id, others.chain(own).collect());
        }
        Ok(OwnChanges { limits: Limits(limits), writers })
    }

    /// Removes the changes that this route made.
    pub(crate) async fn remove(&self, route_id: &str, changes: &mut Vec<Change>) -> Result<(), Fault> {
        let found = self.find(changes).await?.into_iter().filter(|(_, writer)| writer.id == route_id);
        let own: HashSet<_> = found.map(|(at, _)| changes[at].event.id).collect();
        changes.retain(|change| !own.contains(&change.event.id));
        Ok(())
    }

    /// The index of each change that a route made, with that route.
    async fn find(&self, changes: &[Change]) -> Result<Vec<(usize, &Route)>, Fault> {
        let mut found = Vec::new();
        for (index, route) in self.routes.iter().enumerate() {
            let mut recorded = None;
            for (at, Change { session, .. }) in changes.iter().enumerate().filter(|(_, change)| change.session != 0) {
                let known = self.known.lock().unwrap_or_else(PoisonError::into_inner).get(&(index, *session)).copied();
                if known.is_none() && recorded.is_none() {
                    recorded = Some(self.bus.write_sessions(&route.id).await?);
                }
                let is_own =
                    known.unwrap_or_else(|| self.learn((index, *session), recorded.as_deref().unwrap_or_default()));
                found.extend(is_own.then_some((at, route)));
            }
        }
        Ok(found)
    }

    fn learn(&self, key: (usize, u64), recorded: &[u64]) -> bool {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if known.len() >= KNOWN_SESSIONS {
            known.clear();
        }
        *known.entry(key).or_insert(recorded.contains(&key.1))
    }
}
