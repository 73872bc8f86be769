//! The tailer's side of the bus: it writes a source's queue, and its checkpoint is saved behind what NATS confirmed.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use opgate_config::{Plan, Source};
use opgate_event::Event;
use opgate_service::spans::Sampler;

use crate::{
    Bus, Fault, Handover, Health, Inbox, Name, Queue, Report, Request, Role,
    log::{Advance, Outlet, Saved},
    owner::{Duty, Session, Tally, supervise},
    store::Mailbox,
    trace::Tracer,
};

pub trait Producer: Send + Sync + 'static {
    /// Reads the source until [`Feed::stopping`]. It is run again, from the saved checkpoint, after an error, a config
    /// change or a lost connection. It may be dropped at any await.
    fn produce(&self, feed: &mut Feed) -> impl Future<Output = Result<(), Fault>> + Send;
}

pub struct Feed {
    session: Session,
    source: Name,
    handovers: Vec<Handover>,
    checkpoint: Option<Bytes>,
    outlet: Outlet,
    mailbox: Mailbox,
    tracing: Option<(Tracer, Sampler)>,
}

impl Feed {
    pub fn bus(&self) -> &Bus {
        &self.session.bus
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.session.deployed.plan
    }

    pub fn source(&self) -> &Source {
        self.plan().source_by_id(&self.source.id).expect("a source is owned only while the plan has it")
    }

    /// As it was saved when this run began. None only on a source's first run.
    pub fn checkpoint(&self) -> Option<Bytes> {
        self.checkpoint.clone()
    }

    /// The routes that have moved to this source since that checkpoint.
    pub fn handovers(&self) -> &[Handover] {
        &self.handovers
    }

    pub fn stopping(&self) -> impl Future<Output = ()> + Send + use<> {
        self.session.stop.clone().cancelled_owned()
    }

    /// Queues the events, waiting for room. The checkpoint is saved once NATS has confirmed them and all before them.
    /// Call it with no events too, at least every half minute, or the source counts as stalled.
    pub async fn ship(&mut self, mut events: Vec<Event>, checkpoint: impl Into<Bytes>) -> Result<(), Fault> {
        if let Some((tracer, sampler)) = &mut self.tracing {
            tracer.begin(sampler, &mut events, SystemTime::now());
        }
        let alone = events.iter().any(|event| !event.op.is_document());
        if alone {
            self.outlet.settle().await?;
        }
        let tally = Tally { done: events.len() as u64, ..Tally::default() };
        self.outlet.send(0, events).await?;
        self.outlet.advance(Advance::Checkpoint(checkpoint.into())).await?;
        self.session.reporter.progress(tally);
        if alone { self.outlet.settle().await } else { Ok(()) }
    }

    /// Returns once all that was shipped is confirmed and saved. The first call makes the source ready, so make it
    /// when the stream is open.
    pub async fn settle(&mut self) -> Result<(), Fault> {
        self.outlet.settle().await?;
        self.session.reporter.working(Health::Running);
        Ok(())
    }

    /// The oldest requests that are not yet finished. Does no I/O.
    pub fn requests(&mut self) -> Vec<Request> {
        self.mailbox.pending()
    }

    /// Returns when [`Feed::requests`] has something new.
    pub fn requested(&self) -> impl Future<Output = ()> + Send + use<> {
        self.mailbox.arrival()
    }

    /// Call it once a saved checkpoint holds the request's effect.
    pub async fn finish(&mut self, id: &str) -> Result<(), Fault> {
        self.mailbox.finish(id).await
    }

    /// For `lag_ms`, `scans` and `gaps`. The bus fills in the rest.
    pub fn report(&self, change: impl FnOnce(&mut Report)) {
        self.session.reporter.edit(change);
    }

    /// Reports `oplog_seconds_left` from another task, since it matters most while [`Feed::ship`] waits.
    pub fn headroom_gauge(&self) -> impl Fn(i64) + Send + use<> {
        let reporter = self.session.reporter.clone();
        move |seconds| reporter.edit(|report| report.oplog_seconds_left = Some(seconds))
    }
}

impl Bus {
    /// Runs the producer for this replica's share of the sources, until shutdown.
    pub async fn produce(&self, producer: impl Producer) {
        supervise(self, Role::Tailer, Arc::new(Producing(producer))).await;
    }
}

struct Producing<P>(P);

impl<P: Producer> Duty for Producing<P> {
    async fn run(&self, session: Session) -> Result<(), Fault> {
        let Inbox::Source(source) = session.unit.clone() else { unreachable!("a tailer owns only sources") };
        // Others take a source with no owner to be done with earlier revisions, so it must not start under one.
        if session.bus.load().await?.is_none_or(|stored| stored.revision() != session.revision) {
            return Ok(());
        }
        let queue = Queue::Changes(source.clone());
        let mut saved = Saved::load(&session).await?;
        if session.bus.last_sequence(&queue, saved.position.sequence).await?.lost_data {
            saved.record_gap(&session, &queue);
        }
        let mut feed = Feed {
            handovers: session.briefly(Duration::ZERO, session.handovers(&source, saved.position.revision)).await?,
            source,
            checkpoint: Some(saved.position.checkpoint.clone()).filter(|checkpoint| !checkpoint.is_empty()),
            outlet: Outlet::open(&session, saved, &[queue]).await?,
            mailbox: Mailbox::open(&session.bus, &session.unit).await?,
            tracing: Tracer::new(Role::Tailer, &session.unit).map(|tracer| (tracer, Sampler::from_env())),
            session: session.clone(),
        };
        let produced = session.briefly(Duration::from_millis(1500), self.0.produce(&mut feed)).await;
        let settled = tokio::time::timeout(Duration::from_secs(2), feed.outlet.settle()).await;
        produced.and(settled.unwrap_or(Ok(())))
    }
}
