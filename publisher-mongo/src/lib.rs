//! Writes events to MongoDB: appends them, mirrors their documents, or runs a script's updates.
//!
//! [`planner`] turns each event into statements, and [`writer`] runs a batch of them in one transaction. The same
//! transaction holds the sink's position: [`applied`] for the modes that must not repeat an event, and [`mirror`]'s
//! journal for the one that may.

mod applied;
mod mirror;
mod planner;
mod preview;
mod refusal;
mod size_limit;
mod statement;
mod store;
mod target;
mod update;
mod writer;

use std::sync::Arc;

use opgate_bus::{Bus, Failure, Fault, Limits, Outcome, Queue, Role, Serving, Stage, Worker};
use opgate_config::Plan;
use opgate_event::Event;
use opgate_mongo::exactly_once::head::SourceName;
use opgate_script::Finder;
pub use preview::client;
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    applied::{Applied, Arrival},
    mirror::Mirror,
    planner::Planner,
    writer::Writer,
};

pub fn serve(bus: Bus) -> Serving {
    Box::pin(async move { bus.serve(opgate_match::Matching(Publisher)).await })
}

struct Publisher;

enum SinkWorker {
    Once { planner: Box<Planner>, finder: Arc<dyn Finder>, writer: Box<Mutex<Writer<Applied>>> },
    Mirror { mirror: Arc<Mirror>, _tasks: [AbortOnDropHandle<()>; 2] },
}

impl Stage for Publisher {
    const ROLE: Role = Role::Mongo;
    type Worker = SinkWorker;

    async fn open(&self, bus: &Bus, plan: &Arc<Plan>, queue: &Queue) -> Result<SinkWorker, Fault> {
        let unknown = || Fault::new("the config has no `mongo` sink for this queue");
        let (route, sink) = queue.sink_in(plan).ok_or_else(unknown)?;
        let (options, source) = sink.kind.mongo_writes().zip(plan.source(&route.source)).ok_or_else(unknown)?;
        let planner = Planner::new(plan, options)?;
        let session = store::open(plan, route, &sink.id, options).await?;
        if options.is_mirror() {
            let mirror = Arc::new(Mirror::open(bus, plan, (source, route, sink), planner, session).await?);
            let sweeper = AbortOnDropHandle::new(tokio::spawn(mirror.clone().keep_sweeping()));
            let watched = mirror.clone();
            let refiller = AbortOnDropHandle::new(tokio::spawn(async move { watched.keep_refilling().await }));
            return Ok(SinkWorker::Mirror { mirror, _tasks: [sweeper, refiller] });
        }
        let arrival = if route.holding_step().is_some() { Arrival::Delayed } else { Arrival::InOrder };
        let applied = Applied::new(SourceName { name: source.id.clone(), origin: source.uri.origin() }, arrival);
        Ok(SinkWorker::Once {
            planner: Box::new(planner),
            finder: opgate_mongo::source_finder(&source.uri),
            writer: Box::new(Mutex::new(Writer::new(bus, route, session, applied))),
        })
    }
}

impl Worker for SinkWorker {
    fn limits(&self) -> Limits {
        Limits { max_events: 4000, max_bytes: 4 << 20, concurrency: 1, shareable: false }
    }

    async fn handle(&self, events: &[Event]) -> Vec<Outcome> {
        let outcomes = match self {
            Self::Mirror { mirror, .. } => mirror.handle(events).await,
            Self::Once { planner, finder, writer } => match planner.plan(events, finder).await {
                Ok(plans) => Ok(writer.lock().await.write(events, plans).await),
                Err(fault) => Err(fault),
            },
        };
        outcomes.unwrap_or_else(|fault| vec![Outcome::Failed(Failure::Outage(fault)); events.len()])
    }
}
