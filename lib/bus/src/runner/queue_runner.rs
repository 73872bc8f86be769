//! One session of a queue's owner: read, run, write, until told to stop.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use opgate_config::Plan;
use opgate_event::Event;
use opgate_proto::bus::Refusal;
use tokio::time::{Instant, sleep_until};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    added_steps::{AddedSteps, Results},
    dispatcher::Dispatcher,
    extension::Extension,
    holding::{Arrival, Holding},
    intake::Intake,
    outputs::{Boundary, Original, Outputs},
    parking::Parking,
    rematch::Rematch,
    replays::Replays,
    skips::Skips,
    window::{Sizes, Window, WorkBatch},
};
use crate::{
    Fault, Health, Limits, Outcome, Queue, Revision, Role, Stage, UnitId, Worker,
    log::{Advance, Delivery, Reader, Receipt},
    owner::{EventCounts, Handled, InHand, Session, Waiting},
    store::ParkedEvents,
};

/// Buffer two batches for each concurrent call, but at least 2 MiB and at most 12 MiB.
const WINDOW_BYTES: (usize, usize) = (2 << 20, 12 << 20);
/// A queue may park as much as it may hold, and at least this, which is a few of the largest events.
const PARKED_BYTES: u64 = 64 << 20;
/// Below this, spreading a few events over more cores costs more than it gains.
const SMALLEST_SPREAD: usize = 8;
/// How long a stopping owner goes on sending, and how long it waits on a full queue.
const GRACE: Duration = Duration::from_secs(2);

pub(super) async fn run<S: Stage>(stage: &S, mut session: Session) -> Result<(), Fault> {
    let UnitId::Queue(queue) = session.unit.clone() else { unreachable!("a stage owns only queues") };
    let revision = session.bus.next_revision(&session.deployed, &queue).await?;
    if session.deployed.pauses_under(&session.unit, revision.number) {
        session.reporter.working(Health::Paused);
        session.stop.cancelled().await;
        return Ok(());
    }
    let plan = session.deployed.plan_for(&queue, revision);
    session.revision = revision.number;
    let move_on = async {
        session.revision_ends(&queue).await;
        session.stop.cancel();
        std::future::pending().await
    };
    tokio::select! { ended = run_under(stage, &session, &plan, &queue, revision) => ended, ended = move_on => ended }
}

async fn run_under<S: Stage>(
    stage: &S,
    session: &Session,
    plan: &Arc<Plan>,
    queue: &Queue,
    revision: &Revision,
) -> Result<(), Fault> {
    let open = async {
        let worker = stage.open(&session.bus, plan, queue).await?;
        let host_script = queue.sink_in(plan).and_then(|(_, sink)| sink.kind.host_script());
        let (reader, mut saved) =
            Reader::open(session, queue, host_script.map_or(0, |text| xxh3_64(text.as_bytes()))).await?;
        let holding = Box::pin(Holding::open(stage, session, plan, queue, revision, &mut saved.position)).await?;
        let dispatcher = Dispatcher::new(session, S::ROLE, worker);
        let Limits { max_events, max_bytes, concurrency, .. } = dispatcher.limits;
        let sizes = Sizes { capacity: WINDOW_BYTES.0, max_events, max_bytes, concurrency };
        let mut window = Window::new(sizes, may_park(plan, queue));
        let order_by = queue.sink_in(plan).and_then(|(_, sink)| sink.kind.order_by());
        let defers_order = order_by.is_some() && !saved.position.parked.is_empty();
        window.order_by(order_by.filter(|_| !defers_order));
        let (store, max_parked) =
            (session.bus.parked_events(queue), session.deployed.queue_limit(queue).max(PARKED_BYTES));
        Ok(QueueRunner {
            parking: Parking::open(store, max_parked, &saved.position.parked, &mut window, Instant::now()),
            intake: Intake::new(&dispatcher.worker, session.reporter.clone()),
            dispatcher,
            spreads: S::ROLE.forwards(),
            passes_on: S::ROLE == Role::Router,
            reader,
            outputs: Outputs::open(session, plan, queue, saved).await?,
            replays: Replays::open(&session.bus, &session.unit).await?,
            skips: Skips::default(),
            added_steps: AddedSteps::new(session, queue),
            rematch: Rematch::new(&session.deployed, queue, session.revision),
            holding,
            window,
            defers_order,
            waiting: None,
            alone: false,
            later: None,
            extension: Extension::new(session, S::IGNORES_OTHER_ROUTES),
            queue: queue.clone(),
            session: session.clone(),
        })
    };
    let mut queue_runner = session.with_shutdown_timeout(Duration::ZERO, open).await?;
    session.reporter.working(Health::Running);
    let ended = queue_runner.run().await;
    queue_runner.dispatcher.join().await;
    ended
}

/// Parking lets later documents overtake, which a sink that needs all events in order cannot allow. The router does not
/// need it, since no document makes it fail or wait.
fn may_park(plan: &Plan, queue: &Queue) -> bool {
    match queue.sink_in(plan) {
        Some((_, sink)) => sink.allows_overtaking(),
        None => queue.route_in(plan).is_some_and(|route| route.sinks.iter().all(|sink| sink.allows_overtaking())),
    }
}

struct QueueRunner<W> {
    session: Session,
    queue: Queue,
    dispatcher: Dispatcher<W>,
    /// Whether batches only cost CPU, so that smaller ones on more cores are better.
    spreads: bool,
    /// Whether most events leave unchanged, so that their message can be forwarded without re-encoding.
    passes_on: bool,
    reader: Reader,
    outputs: Outputs,
    replays: Replays,
    skips: Skips,
    rematch: Option<Rematch>,
    added_steps: AddedSteps,
    holding: Holding,
    window: Window<Boundary>,
    intake: Intake<W, Boundary>,
    parking: Parking<ParkedEvents>,
    /// An earlier revision parked events by document, so `order_by` begins with a new session once they are finished.
    defers_order: bool,
    /// Why parked events hold the queue up, while they do.
    waiting: Option<(&'static str, Waiting)>,
    /// The window holds an event that concerns no document.
    alone: bool,
    /// The revision of the next message, if it is later than this session's.
    later: Option<u64>,
    extension: Extension,
}

impl<W: Worker> QueueRunner<W> {
    async fn run(&mut self) -> Result<(), Fault> {
        let session = self.session.clone();
        let mut stopping = std::pin::pin!(session.stop.cancelled());
        loop {
            session.with_shutdown_timeout(GRACE, self.move_on()).await?;
            // While a dead letter has no room, only replays enter the window.
            let is_full = self.outputs.letters.is_waiting();
            // If this process does not have that revision yet, its arrival ends the session.
            let later = self.later.filter(|later| *later <= session.deployed.revision());
            let is_done = self.is_drained() && self.intake.is_empty() && !is_full;
            if is_done && self.holding.is_closed() {
                self.outputs.commit_writer.advance(Advance::HoldClosed).await?;
                if let Some(later) = later {
                    self.outputs.commit_writer.advance(Advance::Revision(later)).await?;
                }
                return session.with_shutdown_timeout(GRACE, self.outputs.commit_writer.flush()).await;
            }
            if let Some(later) = later
                && is_done
                && self.holding.may_move_on()
            {
                self.outputs.commit_writer.advance(Advance::Revision(later)).await?;
                return session.with_shutdown_timeout(GRACE, self.outputs.commit_writer.flush()).await;
            }
            // An extended session ends once that repeats nothing, so that its plan does not stay in memory.
            if (self.defers_order && self.parking.is_empty()) || (is_done && self.extension.is_extended()) {
                session.stop.cancel();
            }
            let reads = self.wants_more();
            let releases = self.holding.is_wanted(self.intake.has_room() && !is_full, self.later.is_some());
            // A dead letter is replayed under the newest config, which is where its cause was fixed. A runner that
            // waits for room would never get there, so control gives it that config's settings.
            let replays = session.revision == session.deployed.revision()
                || (is_full && session.deployed.has_newest_settings(&self.queue, session.revision));
            let now = Instant::now();
            let due = self.dispatcher.free_replica().and_then(|_| self.window.next_due(now));
            let due = due.into_iter().chain(self.parking.next_due(&self.window, now).filter(|_| !is_full)).min();
            self.report();
            tokio::select! {
                biased;
                () = &mut stopping => break,
                finished = self.dispatcher.finished() => {
                    self.let_other_calls_finish().await;
                    self.finish(Some(finished?));
                }
                () = self.intake.split() => {}
                (results, receipt) = self.added_steps.finished() => self.arrive_from_steps(results, receipt),
                arrival = self.holding.next(), if releases => self.arrive_from_hold(arrival?),
                early = self.extension.changed() => self.extend(early),
                delivery = self.reader.next(), if reads => self.arrive(delivery?),
                () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => {}
                () = self.outputs.letters.retry() => {}
                () = self.replays.arrival(replays) => session.with_shutdown_timeout(GRACE, self.take_requests(replays)).await?,
                fault = self.outputs.commit_writer.failed() => return Err(fault),
            }
        }
        self.holding.stop();
        self.window.close();
        let (deadline, mut waiting) = (Instant::now() + GRACE, None);
        loop {
            if Instant::now() < deadline {
                self.dispatch();
            }
            if self.dispatcher.is_idle() {
                return session.with_shutdown_timeout(GRACE, self.outputs.commit_writer.flush()).await;
            }
            tokio::select! {
                biased;
                finished = self.dispatcher.finished() => self.finish(Some(finished?)),
                () = sleep_until(deadline), if waiting.is_none() => {
                    let reason = Fault::new("it must finish its requests in flight before it can pause, stop or change config")
                        .fix("nothing need be done: it goes on by itself when they are answered or time out");
                    waiting = Some(session.reporter.wait(&reason));
                }
            }
            session.with_shutdown_timeout(GRACE, self.retire()).await?;
        }
    }

    /// Reads everything that is ready before making batches, so that they are as full as possible without waiting.
    async fn move_on(&mut self) -> Result<(), Fault> {
        self.finish(None);
        self.retire().await?;
        loop {
            self.admit().await?;
            if !self.wants_more() {
                break;
            }
            let Some(delivery) = self.reader.next().now_or_never() else { break };
            self.arrive(delivery?);
        }
        if !self.outputs.letters.is_waiting() {
            self.parking.load(&mut self.window, Instant::now()).await?;
        }
        if !self.skips.is_empty() {
            self.skip().await?;
        }
        self.dispatch();
        // A message with no events leaves at once.
        self.retire().await
    }

    /// Whether every event that has entered the window is finished.
    fn is_drained(&self) -> bool {
        self.window.is_empty() && self.parking.is_empty()
    }

    fn wants_more(&mut self) -> bool {
        let twice = |each: usize| each.saturating_mul(2 * self.dispatcher.slots());
        let Limits { max_events, max_bytes, .. } = self.dispatcher.limits;
        let busy = if self.window.ready() < twice(max_events) { twice(max_bytes) } else { 0 };
        self.window.sizes.capacity = busy.clamp(WINDOW_BYTES.0, WINDOW_BYTES.1);
        let is_full = self.parking.is_full() || self.outputs.letters.is_waiting();
        self.window.has_room()
            && self.intake.has_room()
            && !is_full
            && self.later.is_none()
            && !self.added_steps.is_busy()
            && self.holding.has_room()
    }

    fn arrive(&mut self, delivery: Delivery) {
        let Session { deployed, revision: own, .. } = &self.session;
        let revision = self.extension.revision_of(delivery.revision);
        let is_later = revision > deployed.revision() || deployed.revision_for(&self.queue, revision).number > *own;
        self.later = is_later.then_some(revision);
        if self.later.is_some() {
            self.holding.end_input();
            self.extension.keep(delivery);
        } else {
            let Delivery { mut events, receipt, stored, .. } = delivery;
            if let Some(rematch) = &self.rematch {
                events = events.into_iter().map(|event| rematch.defer(event)).collect();
            }
            let stored = stored.filter(|_| self.passes_on && revision == self.session.revision);
            let original = stored.map(|stored| Original { events: events.clone(), stored });
            if let Some((events, receipt)) = self.added_steps.offer(events, receipt) {
                self.enter(events, Boundary::Message(receipt, original));
            }
        }
    }

    /// A failing sink restarts even so. That reads its TLS files again, which may have been corrected.
    fn extend(&mut self, early: Option<Delivery>) {
        if self.window.trouble().is_some() {
            self.session.stop.cancel();
        } else if let Some(delivery) = early {
            self.arrive(delivery);
        }
    }

    fn enter(&mut self, events: Vec<Event>, boundary: Boundary) {
        if let Some((events, boundary)) = self.holding.offer(events, boundary) {
            self.intake.push(events, boundary);
        }
    }

    fn arrive_from_hold(&mut self, Arrival { kept, messages, rejected }: Arrival) {
        let Queue::Steps(route) = &self.queue else { unreachable!("only steps hold events") };
        for (event, fault) in &rejected {
            self.outputs.letters.add(&self.queue, &route.id, event, fault);
        }
        let counts = EventCounts { skipped: kept as u64, dead: rejected.len() as u64, ..EventCounts::default() };
        self.note(Handled { counts, failures: rejected.into_iter().map(|(_, fault)| fault).collect(), retried: None });
        for (events, boundary) in messages {
            self.intake.push(events, boundary);
        }
    }

    fn arrive_from_steps(&mut self, Results { passed, rejected }: Results, receipt: Receipt) {
        for (steps, event, fault) in rejected {
            let Queue::Steps(route) = &steps else { unreachable!("they are letters of the steps") };
            self.outputs.letters.add(&steps, &route.id, &event, &fault);
        }
        self.note(Handled::default());
        self.intake.push(passed, Boundary::Message(receipt, None));
    }

    /// Moves arrivals into the window. Saves before and after an event with no document, so a replay never crosses it.
    async fn admit(&mut self) -> Result<(), Fault> {
        loop {
            let is_full = self.outputs.letters.is_waiting();
            if is_full && !self.intake.bring_forward(|boundary| matches!(boundary, Boundary::Replay { .. })) {
                return Ok(());
            }
            let next = self.intake.next_goes_alone();
            if self.alone || next == Some(true) {
                self.retire().await?;
                if !self.is_drained() || (!is_full && self.outputs.letters.is_waiting()) {
                    return Ok(());
                }
                self.outputs.commit_writer.flush().await?;
            }
            self.alone = next == Some(true);
            let Some((events, boundary)) = self.intake.pop() else { return Ok(()) };
            self.parking.admit(&mut self.window, events, boundary, Instant::now());
        }
    }

    fn dispatch(&mut self) {
        let (limits, now) = (self.dispatcher.limits, Instant::now());
        let even = self.window.ready().div_ceil(self.dispatcher.slots()).max(SMALLEST_SPREAD);
        let per_host = self.dispatcher.worker.worker.concurrency_per_host();
        self.window.sizes.concurrency = per_host.unwrap_or(self.dispatcher.slots());
        self.window.sizes.max_events = if self.spreads { limits.max_events.min(even) } else { limits.max_events };
        while let Some(replica) = self.dispatcher.free_replica()
            && let Some(work) = self.window.take(now)
        {
            self.dispatcher.add(replica, work);
        }
        self.dispatcher.start();
    }

    /// Records the outcomes of `first` and of every other call that has finished, and reports them together.
    fn finish(&mut self, first: Option<(WorkBatch, Vec<Outcome>)>) {
        let now = Instant::now();
        let finished = first.into_iter().chain(std::iter::from_fn(|| self.dispatcher.try_finished()));
        let handled = finished.map(|(work, outcomes)| self.window.finish(work, outcomes, now));
        if let Some(handled) = handled.reduce(Handled::and) {
            self.note(handled);
        }
    }

    /// Yields if each event is a call of its own and there is a backlog, so that one pass of the runner's loop handles
    /// several finished calls. Tokio would otherwise run the loop after each, which costs most on a single thread.
    async fn let_other_calls_finish(&mut self) {
        let Limits { max_events, concurrency, .. } = self.dispatcher.limits;
        if max_events == 1 && self.window.ready() >= concurrency {
            tokio::task::yield_now().await;
        }
    }

    fn note(&self, Handled { counts, failures, retried }: Handled) {
        let reporter = &self.session.reporter;
        reporter.progress(counts);
        // The router's failures are those of single routes.
        if !self.passes_on {
            reporter.outcomes(counts.done, &failures);
        }
        match (self.window.trouble(), retried) {
            (Some(fault), _) => reporter.fail(fault),
            (None, retried) => {
                reporter.working(Health::Running);
                retried.iter().for_each(|fault| reporter.note_error(fault));
            }
        }
    }

    /// Writes what is finished. Events are parked, and that is recorded, before the cursor passes them. A parked event
    /// is recorded as done after its results.
    async fn retire(&mut self) -> Result<(), Fault> {
        loop {
            self.parking.write(&mut self.window, Instant::now()).await?;
            self.outputs.letters.note_parked(self.parking.take_replayed());
            self.save_parked().await?;
            for request in self.outputs.retire(&mut self.window).await? {
                self.replays.finish(&request).await?;
            }
            if !self.parking.record(&mut self.window, Instant::now()) {
                return Ok(());
            }
        }
    }

    async fn save_parked(&mut self) -> Result<(), Fault> {
        let Some(changes) = self.parking.take_changes() else { return Ok(()) };
        self.outputs.commit_writer.advance(Advance::Parked(changes)).await
    }

    fn report(&mut self) {
        let (reporter, queued) = (&self.session.reporter, self.window.oldest().or(self.holding.oldest()));
        reporter.set_in_hand(InHand {
            oldest: queued.into_iter().chain(self.parking.oldest()).min(),
            should_move: queued.is_some() || self.window.trouble().is_some(),
            failing_documents: self.parking.totals().failing,
        });
        let reason = match self.parking.is_empty() {
            true => None,
            false if self.parking.is_full() || (self.parking.room() == 0 && !self.window.has_room()) => {
                Some("no more events can be parked")
            }
            false if self.later.is_some() => Some("the new config waits for the parked events"),
            false => (self.intake.next_goes_alone() == Some(true))
                .then_some("a collection event or the end of a scan waits for the parked events"),
        };
        if reason != self.waiting.as_ref().map(|(reason, _)| *reason) {
            let fix = "see the last error. Once the sink has accepted another event, those that fail become dead letters after `retry.for`";
            self.waiting = reason.map(|reason| (reason, reporter.wait(&Fault::new(reason).fix(fix))));
        }
    }

    async fn skip(&mut self) -> Result<(), Fault> {
        let (handled, ended) = self.skips.run(&mut self.window, &mut self.parking).await?;
        if handled.counts.dead > 0 {
            self.note(handled);
            self.retire().await?;
            self.outputs.commit_writer.flush().await?;
        }
        for skip in ended {
            if !skip.was_found {
                let refusal = Refusal { request: skip.request.clone(), reason: "it is not being retried".to_owned() };
                self.session.bus.refuse(&self.queue.id(), refusal).await?;
            }
            self.replays.finish(&skip.request).await?;
        }
        Ok(())
    }

    async fn take_requests(&mut self, may_replay: bool) -> Result<(), Fault> {
        for (events, boundary) in self.replays.take(may_replay, &mut self.outputs.letters, &mut self.skips).await? {
            self.enter(events, boundary);
        }
        Ok(())
    }
}
