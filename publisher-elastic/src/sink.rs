//! One `elastic` sink, with all that it is connected to.

use std::sync::{Arc, atomic::AtomicU64};

use opgate_bus::{Bus, Fault, Queue};
use opgate_config::{Deletes, Documents, Elastic, Plan, Route, SinkKind};
use opgate_event::{Event, Namespace};
use opgate_mongo::state::Table;
use xxhash_rust::xxh3::xxh3_64;

use crate::{cluster::Cluster, layout::Layout, ownership::Prepared};

pub struct Sink {
    pub bus: Bus,
    pub plan: Arc<Plan>,
    pub route: Route,
    pub name: String,
    pub id: String,
    /// `route/sink`, for the log.
    pub label: String,
    pub layout: Layout,
    pub cluster: Cluster,
    /// Where each document's copies are. Only with `deletes: stateful`.
    pub locations: Option<Table>,
    /// An update comes without its document only if a delete follows.
    pub looks_up: bool,
    pub prepared: Prepared,
    /// The highest version that this replica has written.
    pub newest: AtomicU64,
}

impl Sink {
    pub async fn open(bus: &Bus, plan: &Arc<Plan>, queue: &Queue) -> Result<Self, Fault> {
        let configured = || {
            let (route, sink) = queue.sink_in(plan)?;
            let SinkKind::Elastic(options) = &sink.kind else { return None };
            Some((plan.source(&route.source)?, route, sink, options))
        };
        let (source, route, sink, options) = configured().ok_or_else(|| Fault::new("the config has no such sink"))?;
        let mut locations = None;
        if options.deletes == Deletes::Stateful {
            let uri = plan.state_uri(source).resolve().map_err(|error| Fault::new(error.to_string()))?;
            let mongo = opgate_mongo::connect(&uri).await.map_err(|error| Fault::new(error.cause).fix(error.fix))?;
            let table = format!("locations.{}.{}", route.id, sink.id);
            locations = Some(Table::new(&mongo, &plan.state.database, &table));
        }
        Ok(Self {
            bus: bus.clone(),
            plan: plan.clone(),
            route: route.clone(),
            name: sink.name.clone(),
            id: sink.id.clone(),
            label: format!("{}/{}", route.name, sink.name),
            layout: Layout::new(route, options)?,
            cluster: Cluster::new(options)?,
            locations,
            looks_up: source.documents == Documents::Lookup,
            prepared: Prepared::default(),
            newest: AtomicU64::new(0),
        })
    }

    pub fn options(&self) -> &Elastic {
        &self.layout.options
    }

    pub fn namespace(&self, db: &str, collection: &str) -> Namespace {
        Namespace { source: self.route.source.clone(), db: db.to_owned(), collection: collection.to_owned() }
    }

    /// Changes with the options that decide where documents go. A scan that spans such a change proves nothing.
    pub fn fingerprint(&self) -> u64 {
        let Elastic { urls, index, id, routing, join, deletes, .. } = self.options();
        xxh3_64(format!("{:?}", (&self.route.source_id, urls, index, id, routing, join, deletes)).as_bytes())
    }
}

/// The scan or re-read that an event belongs to; empty for a change.
pub fn job_of(event: &Event) -> &str {
    event.recipients.as_ref().map_or("", |recipients| &recipients.job)
}
