//! The tailer's side of the bus: writes a source's queue, and saves the checkpoint once NATS has confirmed the writes.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use opgate_config::{Plan, Source};
use opgate_event::Event;
use opgate_service::spans::Sampler;

use crate::{
    Bus, Depth, Fault, Handover, Health, Name, Queue, Report, Request, Role, UnitId,
    log::{Advance, CommitWriter, MAX_OPEN_BYTES, Saved},
    owner::{EventCounts, Session, UnitTask, supervise},
    store::Inbox,
    trace::Tracer,
};

pub trait SourceReader: Send + Sync + 'static {
    /// Reads the source until [`SourceWriter::stopping`]. It is run again, from the saved checkpoint, after an error, a config
    /// change or a lost connection. It may be dropped at any await.
    fn read(&self, source_writer: &mut SourceWriter) -> impl Future<Output = Result<(), Fault>> + Send;
}

pub struct SourceWriter {
    session: Session,
    source: Name,
    handovers: Vec<Handover>,
    checkpoint: Option<Bytes>,
    commit_writer: CommitWriter,
    /// For each send of a job's events that may be unconfirmed: how many batches were sent by its end, and their size.
    job_sends: VecDeque<(u64, usize)>,
    inbox: Inbox,
    tracing: Option<(Tracer, Sampler)>,
}

impl SourceWriter {
    pub fn bus(&self) -> &Bus {
        &self.session.bus
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.session.deployed.plan
    }

    pub fn source(&self) -> &Source {
        self.plan().source_by_id(&self.source.id).expect("a source is owned only while the plan has it")
    }

    /// The checkpoint as it was saved when this run began. None only on a source's first run.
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
    pub async fn send(&mut self, mut events: Vec<Event>, checkpoint: impl Into<Bytes>) -> Result<(), Fault> {
        if let Some((tracer, sampler)) = &mut self.tracing {
            tracer.begin(sampler, &mut events, SystemTime::now());
        }
        let alone = events.iter().any(|event| !event.op.is_document());
        if alone {
            self.commit_writer.flush().await?;
        }
        let counts = EventCounts { done: events.len() as u64, ..EventCounts::default() };
        let job_bytes = events.iter().filter(|event| event.is_from_job()).map(Event::size).sum();
        self.commit_writer.send(0, events).await?;
        if job_bytes > 0 {
            let (sent, confirmed) = self.commit_writer.progress(0);
            self.job_sends.retain(|(end, _)| *end > confirmed);
            self.job_sends.push_back((sent, job_bytes));
        }
        self.commit_writer.advance(Advance::Checkpoint(checkpoint.into())).await?;
        self.session.reporter.progress(counts);
        if alone { self.commit_writer.flush().await } else { Ok(()) }
    }

    /// Returns once all that was sent is confirmed and saved. The first call makes the source ready, so make it
    /// when the stream is open.
    pub async fn flush(&mut self) -> Result<(), Fault> {
        self.commit_writer.flush().await?;
        self.session.reporter.working(Health::Running);
        Ok(())
    }

    /// How many batches this run has sent, as `written`, and how many are confirmed, as `settled`. The rest may be in the
    /// memory of later stages, where no queue's depth shows them. Does no I/O.
    pub fn depth(&self) -> Depth {
        let (written, settled) = self.commit_writer.progress(0);
        Depth { written, settled, ..Depth::default() }
    }

    /// Whether the unconfirmed events of jobs take less than two thirds of the writer's memory. The rest is meant for
    /// live changes. Does no I/O.
    pub fn has_room_for_job(&self) -> bool {
        let (_, confirmed) = self.commit_writer.progress(0);
        let unconfirmed = self.job_sends.iter().filter(|(end, _)| *end > confirmed).map(|(_, bytes)| bytes);
        unconfirmed.sum::<usize>() < MAX_OPEN_BYTES / 3 * 2
    }

    /// The oldest requests that are not yet finished. Does no I/O.
    pub fn requests(&mut self) -> Vec<Request> {
        self.inbox.pending()
    }

    /// Returns when [`SourceWriter::requests`] has something new.
    pub fn requested(&self) -> impl Future<Output = ()> + Send + use<> {
        self.inbox.arrival()
    }

    /// Removes the request from the inbox. Call it only once a saved checkpoint includes the request's effect.
    pub async fn finish(&mut self, id: &str) -> Result<(), Fault> {
        self.inbox.finish(id).await
    }

    /// Edits the report's `lag_ms`, `scans` and `gaps`. The bus fills in the rest.
    pub fn report(&self, change: impl FnOnce(&mut Report)) {
        self.session.reporter.edit(change);
    }

    /// Reports `oplog_seconds_left` from another task, since it matters most while [`SourceWriter::send`] waits.
    pub fn oplog_window_gauge(&self) -> impl Fn(i64) + Send + use<> {
        let reporter = self.session.reporter.clone();
        move |seconds| reporter.edit(|report| report.oplog_seconds_left = Some(seconds))
    }
}

impl Bus {
    /// Runs the reader for this replica's share of the sources, until shutdown.
    pub async fn read_sources(&self, reader: impl SourceReader) {
        supervise(self, Role::Tailer, Arc::new(ReadSource(reader))).await;
    }
}

fn lost_config(revision: u64) -> Fault {
    Fault::new(format!("NATS has lost revision {revision} of the config"))
        .fix("restore the store of NATS, or restart Opgate with its config file")
}

struct ReadSource<P>(P);

impl<P: SourceReader> UnitTask for ReadSource<P> {
    async fn run(&self, session: Session) -> Result<(), Fault> {
        let UnitId::Source(source) = session.unit.clone() else { unreachable!("a tailer owns only sources") };
        // Other stages assume that an unowned source has finished earlier revisions, so never start under one.
        match session.bus.load().await?.map(|stored| stored.revision()) {
            Some(stored) if stored == session.revision => {}
            Some(stored) if stored > session.revision => return Ok(()),
            _ => return Err(lost_config(session.revision)),
        }
        let queue = Queue::Changes(source.clone());
        let mut saved = Saved::load(&session).await?;
        if session.bus.last_sequence(&queue, saved.position.sequence).await?.lost_data {
            saved.record_gap(&session, &queue);
        }
        let mut source_writer = SourceWriter {
            handovers: session
                .with_shutdown_timeout(Duration::ZERO, session.handovers(&source, saved.position.revision))
                .await?,
            source,
            checkpoint: Some(saved.position.checkpoint.clone()).filter(|checkpoint| !checkpoint.is_empty()),
            commit_writer: CommitWriter::open(&session, saved, &[queue]).await?,
            job_sends: VecDeque::new(),
            inbox: Inbox::open(&session.bus, &session.unit).await?,
            tracing: Tracer::new(Role::Tailer, &session.unit).map(|tracer| (tracer, Sampler::from_env())),
            session: session.clone(),
        };
        let produced =
            session.with_shutdown_timeout(Duration::from_millis(1500), self.0.read(&mut source_writer)).await;
        let settled = tokio::time::timeout(Duration::from_secs(2), source_writer.commit_writer.flush()).await;
        produced.and(settled.unwrap_or(Ok(())))
    }
}
