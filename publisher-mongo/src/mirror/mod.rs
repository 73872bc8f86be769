//! Keeps collections equal to a route.
//!
//! Copies hold nothing but their documents, so they have no version. Instead events are applied strictly in the queue's
//! order, by one writer, and a repeat therefore ends on the newest state.

mod extras;
mod journal;
mod refill;
mod sweep;
mod verify;

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
pub use journal::{JOURNAL, LISTED};
use opgate_bus::{Bus, Fault, Name, Outcome, Request, UnitId};
use opgate_config::{Documents, MongoMode, Plan, Route, Sink, Source};
use opgate_event::{Doc, Event, Namespace, Op, Purpose, Recipients};
use opgate_mongo::{
    Mongo,
    exactly_once::{POSITION, SinkStore},
};
use opgate_proto::bus::{IndexJobs, Reread, request::Action};
use tokio::sync::Mutex;

use self::{journal::Journal, verify::Comparison};
use crate::{planner::Planner, refusal::outage, store::Session, target::Target, writer::Writer};

/// Keeps a request well under a NATS message.
const REQUEST_BYTES: usize = 64 << 10;

pub struct Mirror {
    bus: Bus,
    plan: Arc<Plan>,
    route: Route,
    name: String,
    /// `route/sink`, by ids.
    address: String,
    /// The name of the record that it shares with control.
    jobs: String,
    scan_key: u64,
    /// The source looks documents up, so an update lacks its document only if a delete follows.
    looks_up: bool,
    /// The sink writes to the deployment that the route reads.
    is_at_source: bool,
    planner: Planner,
    mongo: Mongo,
    journal_name: String,
    list_name: String,
    position_name: String,
    writer: Mutex<Writer<Journal>>,
    /// Held while a sweep is drafted or carried out.
    sweeping: Mutex<()>,
    comparison: Mutex<Option<Comparison>>,
}

impl Mirror {
    pub async fn open(
        bus: &Bus,
        plan: &Arc<Plan>,
        (source, route, sink): (&Source, &Route, &Sink),
        planner: Planner,
        session: Session,
    ) -> Result<Self, Fault> {
        let mongo = session.store.mongo().clone();
        let [journal_name, list_name, position_name] =
            [JOURNAL, LISTED, POSITION].map(|part| session.store.collection(part));
        let is_at_source = route.may_see_own_writes() && is_same_deployment(&mongo, source).await?;
        let mut writer = Writer::new(bus, route, session, Journal::default());
        writer.save().await?;
        let (jobs, scan_key) = (IndexJobs::name(&route.id, &sink.id), plan.scan_key(route, sink).combined());
        let note_first_key = |jobs: &mut IndexJobs| {
            if jobs.scanned_key == 0 {
                jobs.scanned_key = scan_key;
            }
        };
        bus.records().update(&jobs, note_first_key).await?;
        Ok(Self {
            bus: bus.clone(),
            plan: plan.clone(),
            route: route.clone(),
            name: sink.name.clone(),
            address: route.address(sink),
            jobs,
            scan_key,
            looks_up: source.documents == Documents::Lookup,
            is_at_source,
            planner,
            mongo,
            journal_name,
            list_name,
            position_name,
            writer: Mutex::new(writer),
            sweeping: Mutex::default(),
            comparison: Mutex::default(),
        })
    }

    pub async fn handle(&self, events: &[Event]) -> Result<Vec<Outcome>, Fault> {
        self.writer.lock().await.position.resume();
        if let [event] = events
            && !event.op.is_document()
        {
            return Ok(vec![self.alone(event).await?]);
        }
        let (mut outcomes, compares) = (Vec::with_capacity(events.len()), |it: &Event| it.purpose() == Purpose::Verify);
        let runs: Vec<_> = events.chunk_by(|a, b| compares(a) == compares(b)).collect();
        for run in runs {
            if compares(&run[0]) {
                self.compare(run).await?;
                outcomes.resize(outcomes.len() + run.len(), Outcome::Skipped);
                continue;
            }
            outcomes.extend(self.write(run).await?);
            if let Some(failed @ Outcome::Failed(opgate_bus::Failure::Outage(_))) = outcomes.last().cloned() {
                outcomes.resize(events.len(), failed);
                break;
            }
        }
        Ok(outcomes)
    }

    async fn alone(&self, event: &Event) -> Result<Outcome, Fault> {
        let keeps_dropped = matches!(self.planner.mode, MongoMode::Mirror { keeps_dropped: true, .. });
        match (event.op, event.purpose()) {
            (Op::ScanStarted, Purpose::Deliver) => self.start_scan(event).await?,
            (Op::ScanFinished, Purpose::Deliver) => self.finish_scan(event).await?,
            (Op::ScanStarted, Purpose::Verify) => self.start_verify(event).await?,
            (Op::ScanFinished, Purpose::Verify) => self.finish_verify(event).await?,
            // MongoDB reports each collection of a dropped database by itself.
            (Op::Drop | Op::Rename, _) if !keeps_dropped => self.remove_collection(&event.namespace).await?,
            _ => return Ok(Outcome::Skipped),
        }
        Ok(Outcome::Done)
    }

    async fn write(&self, events: &[Event]) -> Result<Vec<Outcome>, Fault> {
        let mut plans = self.planner.copies(events);
        if self.is_at_source {
            plans.iter().flatten().flatten().try_for_each(|statement| self.check_target(&statement.target))?;
        }
        if !self.looks_up {
            let lacks_document =
                |it: &&Event| it.op == Op::Update && !it.excluded && it.document.is_none() && it.payload.is_none();
            let keys =
                events.iter().filter(lacks_document).filter_map(|it| Some((it.namespace.clone(), source_key(it)?)));
            self.reread(keys.collect()).await?;
        }
        let mut writer = self.writer.lock().await;
        if let Some(scan) = &writer.position.state.scan {
            // A scan removes nothing until it ends.
            let is_turned_away = |event: &Event| event.op == Op::Read && event.excluded && job_of(event) == scan.job;
            plans
                .iter_mut()
                .zip(events)
                .filter(|(_, event)| is_turned_away(event))
                .for_each(|(plan, _)| *plan = Ok(Vec::new()));
            // The journal must learn of a document that is selected and not written, or the sweep would remove it.
            for (plan, event) in plans.iter_mut().zip(events).filter(|(_, event)| is_skipped(event)) {
                *plan = self.planner.template.render(event).map(|target| vec![journal::no_write(target)]);
            }
        }
        let outcomes = writer.write(events, plans).await;
        drop(writer);
        self.note_writes(events).await;
        Ok(outcomes)
    }

    /// A mirror would overwrite a collection that it reads with older states, or copy its own copies.
    fn check_target(&self, target: &Target) -> Result<(), Fault> {
        if self.is_at_source && self.route.matcher.covers(&target.db, &target.collection) {
            return Err(Fault::new(format!("the sink would mirror into {target}, which its own route watches"))
                .fix("give the sink another `collection` or `uri`, or leave the copies out with `exclude_regex`"));
        }
        Ok(())
    }

    /// Asks the tailer to send this sink the documents as they are now.
    async fn reread(&self, keys: Vec<(Arc<Namespace>, Doc)>) -> Result<(), Fault> {
        let mut collections = BTreeMap::<_, Vec<Bytes>>::new();
        for (namespace, key) in keys {
            collections.entry((namespace.db.clone(), namespace.collection.clone())).or_default().push(key.into_bytes());
        }
        for ((db, collection), keys) in collections {
            let longest = keys.iter().map(Bytes::len).max().unwrap_or(1);
            for keys in keys.chunks((REQUEST_BYTES / longest).max(1)) {
                let id = format!("reread-{:016x}", fastrand::u64(..));
                let recipients =
                    Some(Recipients { sinks: vec![self.address.clone()], job: id.clone(), ..Recipients::default() });
                let reread = Reread { recipients, db: db.clone(), collection: collection.clone(), keys: keys.to_vec() };
                let source = UnitId::Source(Name::source_of(&self.route));
                self.bus.request(&source, Request { id, action: Some(Action::Reread(reread)) }).await?;
            }
        }
        Ok(())
    }
}

async fn is_same_deployment(mongo: &Mongo, source: &Source) -> Result<bool, Fault> {
    let theirs = opgate_mongo::connect_source(source).await?.deployment().await?.identity;
    let own = mongo.deployment().await.map_err(outage)?.identity;
    // Two sharded clusters whose ids cannot be read have only their addresses to tell them apart.
    let is_known = !own.hosts.is_empty() || !(own.id.is_empty() || theirs.id.is_empty());
    Ok(if is_known { own.is_same(&theirs) } else { own.addresses.iter().any(|it| theirs.addresses.contains(it)) })
}

/// The key by which the tailer reads the event's document again. For an item of `unwind`, that is its parent's.
fn source_key(event: &Event) -> Option<Doc> {
    event.parent_key().or_else(|| event.id_key())
}

/// Whether a step wants the copy neither written nor removed.
fn is_skipped(event: &Event) -> bool {
    event.location.as_ref().is_some_and(|location| location.skip)
}

fn job_of(event: &Event) -> &str {
    event.recipients.as_ref().map_or("", |recipients| &recipients.job)
}
