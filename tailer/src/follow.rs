//! The tailer's loop: batches of the stream, chunks of jobs and requests, one at a time.

use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use opgate_bus::{Fault, SourceWriter};
use opgate_config::Documents;
use opgate_event::{Event, Op};
use opgate_mongo::{Batch, Changes, ErrorKind, Position, Watch};
use tokio::time::{Instant, sleep_until};

use crate::{
    checkpoint::Checkpoint,
    context::Context,
    jobs::{Chunk, StreamState},
    joins, links, members, mirrors,
    opening::{Opened, open_stream},
    oplog_window::OplogWindow,
    progress::Progress,
    relate, reloads,
    repeats::Repeats,
    requests,
    schedules::Clock,
    shard_moves,
    state_mark::MarkWatch,
    undecided::Auditor,
};

/// A NATS message holds 1 MiB. If pending jobs make a checkpoint larger than this, it is not saved until they have run.
const MAX_CHECKPOINT_BYTES: usize = 512 << 10;
const JOB_RETRY: Duration = Duration::from_secs(3);
const IDLE: Duration = Duration::from_secs(1);

pub(crate) struct Follower<'f> {
    writer: &'f mut SourceWriter,
    context: Context,
    watch: Watch,
    changes: Option<Changes>,
    checkpoint: Checkpoint,
    /// The last checkpoint that was small enough to save, and whether it is the current one.
    saved: (Bytes, bool),
    /// Every change up to this cluster time is sent.
    complete: u64,
    repeats: Repeats,
    /// Until this time the stream has priority over jobs, so that it gets as much time as the last chunk took.
    stream_first_until: Instant,
    progress: Progress,
    auditor: Auditor,
    clock: Clock,
    mark: MarkWatch,
    oplog_window: Option<OplogWindow>,
}

impl<'f> Follower<'f> {
    pub(crate) fn new(writer: &'f mut SourceWriter, opened: Opened) -> Self {
        let Opened { context, mut checkpoint, watch, changes } = opened;
        let mark = MarkWatch::start(&context, &mut checkpoint.state_mark);
        let report = writer.oplog_window_gauge();
        let watch_oplog = || OplogWindow::watch(context.mongo.clone(), checkpoint.position.time(), report);
        Self {
            saved: (writer.checkpoint().unwrap_or_default(), false),
            complete: 0,
            repeats: Repeats::up_to(context.deployment.time),
            stream_first_until: Instant::now(),
            progress: Progress::new(&context.source.name),
            auditor: Auditor::new(&context),
            clock: Clock::new(&checkpoint),
            oplog_window: (!context.deployment.sharded).then(watch_oplog),
            mark,
            writer,
            context,
            watch,
            changes,
            checkpoint,
        }
    }

    /// Returns the stream, which is still open, once the run is to stop.
    pub(crate) async fn run(mut self) -> Result<Option<Changes>, Fault> {
        self.send(Vec::new()).await?;
        self.writer.flush().await?;
        let mut stopping = std::pin::pin!(self.writer.stopping());
        let mut stream_is_owed = true;
        while (&mut stopping).now_or_never().is_none() {
            self.report();
            if self.checkpoint.jobs.is_full() {
                self.run_job().await?;
                continue;
            }
            if self.take_requests().await? {
                continue;
            }
            if self.mark.update(&self.context, &mut self.checkpoint) {
                self.send(Vec::new()).await?;
                self.writer.flush().await?;
                self.mark = MarkWatch::start(&self.context, &mut self.checkpoint.state_mark);
            }
            if self.clock.start_runs(self.writer.bus(), &self.context, &mut self.checkpoint) {
                self.send(Vec::new()).await?;
                self.writer.flush().await?;
            }
            let (now, next_run) = (Instant::now(), self.clock.0);
            let due = self.checkpoint.jobs.next().map(|index| self.checkpoint.jobs.at(index).due);
            let stream_is_ready = self.changes.as_mut().is_some_and(Changes::is_ready);
            let stream_goes_first = stream_is_ready && (stream_is_owed || now < self.stream_first_until);
            if due.is_some_and(|due| due <= now) && !stream_goes_first {
                self.run_job().await?;
                stream_is_owed = true;
            } else if stream_is_ready {
                self.read_stream().await?;
                stream_is_owed = false;
            } else if let Some(changes) = &mut self.changes {
                tokio::select! {
                    biased;
                    () = changes.ready() => stream_is_owed = true,
                    () = &mut stopping => break,
                    () = self.writer.requested() => {}
                    () = sleep_until(due.unwrap_or(now)), if due.is_some() => {}
                    () = sleep_until(next_run.unwrap_or(now)), if next_run.is_some() => {}
                }
            } else {
                // No route reads the source. Keep the position current, so a route added later starts about then.
                self.checkpoint.position = Position::after(self.context.mongo.deployment().await?.time);
                self.send(Vec::new()).await?;
                tokio::select! { () = &mut stopping => break, () = sleep_until(next_run.unwrap_or(now + IDLE)) => {} }
            }
        }
        Ok(self.changes)
    }

    async fn read_stream(&mut self) -> Result<(), Fault> {
        let Some(changes) = &mut self.changes else { return Ok(()) };
        let Batch { mut changes, position, history, complete } = match changes.next().await {
            Err(error) if error.kind == ErrorKind::HistoryLost => return self.reopen().await,
            batch => batch?,
        };
        // An empty batch from mongos may mean that one shard is stalled, so there only the position counts.
        if !self.context.deployment.sharded {
            let has_moved = !changes.is_empty() || position.time() != self.checkpoint.position.time();
            self.repeats.note_batch(has_moved, Instant::now());
        }
        self.auditor.observe(&changes, &mut self.checkpoint.undecided);
        if self.context.deployment.sharded {
            shard_moves::repeat_inserts(&self.context, &mut changes, position.time()).await?;
        }
        let limits = self.checkpoint.starts.limits(&self.context, &changes);
        let own_writes = self.context.own_writes.among(&self.context, &changes).await?;
        self.checkpoint.starts.forget_reached(&position);
        let mut events: Vec<Event> = changes.into_iter().map(|change| change.event).collect();
        members::send_earlier_states(self.writer, &self.saved.0, &self.context, &mut self.checkpoint, &events).await?;
        let earlier = links::earlier(&self.context, &mut self.checkpoint, &events).await?;
        let lag = events.last().map_or(0, |last| (opgate_bus::now_ms() - last.time).max(0) as u64);
        self.writer.report(|report| report.lag_ms = lag);
        (self.checkpoint.position, self.checkpoint.history, self.complete) = (position, history, complete);
        let (context, checkpoint) = (&self.context, &mut self.checkpoint);
        checkpoint.jobs.note_changes(&events);
        relate::queue(context, checkpoint, &events, None);
        joins::queue(context, checkpoint, &events, &own_writes, &earlier);
        reloads::follow(context, checkpoint, &events);
        if let [alone] = events.as_slice() {
            mirrors::after_collection_event(context, checkpoint, alone);
            members::after_collection_event(context, checkpoint, alone);
            links::after_collection_event(context, checkpoint, alone);
            if alone.op.is_removal() && !alone.op.is_document() {
                checkpoint.jobs.abandon_reads(&alone.namespace.db);
            }
        }
        if context.deployment.sharded {
            shard_moves::spare_mirrors(context, checkpoint, &mut events).await?;
        }
        if context.source.documents == Documents::None {
            // These documents were looked up only for a relation or a join.
            events.iter_mut().filter(|event| event.op == Op::Update).for_each(|event| event.document = None);
        }
        limits.apply(&mut events);
        own_writes.limits.apply(&mut events);
        self.send(events).await
    }

    async fn run_job(&mut self) -> Result<(), Fault> {
        let (jobs, began) = (&mut self.checkpoint.jobs, Instant::now());
        let (is_full, Some(index)) = (jobs.is_full(), jobs.next()) else { return Ok(()) };
        let job = jobs.at(index);
        if let Some(pause) = job.await_joins(&self.context, self.writer).await? {
            job.due = Instant::now() + pause;
            return Ok(());
        }
        if let Some(pace) = job.pace(&self.context).filter(|_| !is_full)
            && let Some(pause) = pace.hold(self.writer).await?
        {
            job.due = Instant::now() + pause;
            return Ok(());
        }
        let related_since = job.recipients.is_none().then_some(job.caused_at);
        let position = &self.checkpoint.position;
        let now =
            StreamState { position, complete: self.complete, is_repeating: self.repeats.go_beyond(position.time()) };
        let next_chunk = jobs.run(index, &self.context, now).await;
        self.stream_first_until = Instant::now() + began.elapsed();
        match next_chunk {
            Ok(Chunk::Read(mut events) | Chunk::Last(mut events)) => {
                reloads::leave_unswept(&self.context, &self.checkpoint, &mut events);
                if related_since.is_some() {
                    relate::queue(&self.context, &mut self.checkpoint, &events, related_since);
                }
                members::note_finished(&mut self.checkpoint);
                links::note_finished(&mut self.checkpoint, &events);
                self.announce(&events);
                return self.send(events).await;
            }
            Ok(Chunk::Wait(pause)) if is_full => tokio::time::sleep(pause).await,
            Ok(Chunk::Wait(_)) => {}
            Err(error) if is_full => return Err(error.into()),
            // One collection that cannot be read must not stop the changes of the others.
            Err(error) => {
                let job = jobs.at(index);
                if job.failure.as_ref() != Some(&error) {
                    tracing::warn!(source = self.context.source.name, job = job.id, fix = error.fix, "{}", error.cause);
                }
                (job.failure, job.due) = (Some(error), Instant::now() + JOB_RETRY);
            }
        }
        Ok(())
    }

    /// Acts on inbox requests. True if there were any. Each is removed only once a saved checkpoint has its effect.
    async fn take_requests(&mut self) -> Result<bool, Fault> {
        let (mut taken, mut moved, reached) = (Vec::new(), false, self.checkpoint.position.time());
        for request in requests::pending(self.writer, &self.context, &self.watch, &self.checkpoint.requests).await? {
            if self.checkpoint.jobs.is_full() {
                break;
            }
            taken.push(request.id.clone());
            moved |= requests::admit(&self.context, &mut self.checkpoint, request).await?;
        }
        if taken.is_empty() {
            self.checkpoint.requests.clear();
            return Ok(false);
        }
        if moved {
            self.repeats.extend_to(reached);
            self.reopen().await?;
        }
        self.send(Vec::new()).await?;
        while !self.saved.1 && self.checkpoint.jobs.is_full() {
            self.run_job().await?;
        }
        self.writer.flush().await?;
        for id in &taken {
            self.writer.finish(id).await?;
        }
        self.checkpoint.requests.retain(|id| !taken.contains(id));
        Ok(true)
    }

    async fn reopen(&mut self) -> Result<(), Fault> {
        (self.changes, self.complete) = (None, 0);
        self.checkpoint.jobs.discard_pages();
        self.changes = open_stream(&self.context, &self.watch, &mut self.checkpoint, None).await?;
        Ok(())
    }

    async fn send(&mut self, events: Vec<Event>) -> Result<(), Fault> {
        let encoded = self.checkpoint.encode();
        self.saved.1 = encoded.len() <= MAX_CHECKPOINT_BYTES;
        if self.saved.1 {
            self.saved.0 = encoded;
        }
        self.oplog_window.iter().for_each(|oplog_window| oplog_window.moved_to(self.checkpoint.position.time()));
        // A full queue can block the send for hours, so update status first. But show a scan until its end is stored.
        if events.last().is_none_or(|last| last.op != Op::ScanFinished) {
            self.report();
        }
        self.writer.send(events, self.saved.0.clone()).await
    }

    fn announce(&self, events: &[Event]) {
        let [Event { op: op @ (Op::ScanStarted | Op::ScanFinished), recipients: Some(to), .. }] = events else {
            return;
        };
        let what = if *op == Op::ScanStarted { "scan started" } else { "scan finished" };
        let sinks: Vec<_> = to.sinks.iter().map(|address| self.context.plan.name_of(address)).collect();
        tracing::info!(source = self.context.source.name, job = to.job, sinks = sinks.join(", "), "{what}");
    }

    fn report(&mut self) {
        self.progress.report(self.writer, &self.checkpoint);
    }
}
