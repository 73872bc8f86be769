//! Decides which routes each change belongs to.
//!
//! [`Routes`] makes the decision, and does I/O only through the finder that it is given for scripts. The state of
//! followed documents is read before it runs, and written before any of its events are forwarded. A match that is
//! slow or fails is left to its route's own queue; see `opgate_match`.

mod budget;
mod route_index;
mod routes;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use opgate_bus::{Bus, Failure, Fault, Forward, Limits, Outcome, Queue, Role, Serving, Stage, Worker};
use opgate_config::Plan;
use opgate_event::Event;
pub use opgate_match::Followed;
use opgate_match::Store;
pub use routes::Routes;

pub fn serve(bus: Bus) -> Serving {
    Box::pin(async move { bus.serve(Router).await })
}

struct Router;

struct SourceWorker {
    routes: Routes,
    store: Store,
}

impl Stage for Router {
    const ROLE: Role = Role::Router;
    type Worker = SourceWorker;

    async fn open(&self, _: &Bus, plan: &Arc<Plan>, queue: &Queue) -> Result<SourceWorker, Fault> {
        let source = queue.source_in(plan).ok_or_else(|| Fault::new("the config has no source for this queue"))?;
        let routes = Routes::new(plan, &source.name, || opgate_mongo::source_finder(&source.uri)).deferring();
        Ok(SourceWorker { store: Store::open(plan, source, &routes.rules).await?, routes })
    }
}

impl Worker for SourceWorker {
    fn limits(&self) -> Limits {
        Limits::computing()
    }

    async fn handle(&self, events: &[Event]) -> Vec<Outcome> {
        match self.route(events).await {
            Ok(routed) => routed.into_iter().map(Outcome::Forward).collect(),
            Err(fault) => vec![Outcome::Failed(Failure::Outage(fault)); events.len()],
        }
    }
}

impl SourceWorker {
    async fn route(&self, events: &[Event]) -> Result<Vec<Forward>, Fault> {
        let mut followed = self.store.load(events).await?;
        let routed = self.routes.decide(events, &mut followed).await?;
        self.store.save(followed).await?;
        self.store.end_with_collections(events).await?;
        Ok(routed)
    }
}
