//! One session of a queue's owner: read, run, write, until told to stop.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures::FutureExt;
use opgate_config::Plan;
use opgate_event::Event;
use opgate_proto::bus::request::Action;
use tokio::time::{Instant, sleep_until};

use super::{
    crew::Crew,
    outputs::{Mark, Original, Outputs},
    window::{Piece, Window},
};
use crate::{
    Fault, Health, Inbox, Limits, Outcome, Queue, Role, Stage, Worker,
    log::{Advance, Delivery, Reader},
    owner::Session,
    store::Mailbox,
};

/// The window holds what keeps every place busy twice over, within these bounds.
const WINDOW_BYTES: (usize, usize) = (2 << 20, 12 << 20);
/// Below this, spreading a few events over more cores costs more than it gains.
const SMALLEST_SPREAD: usize = 8;
/// How long a stopping owner goes on sending, and how long it waits on a full queue.
const GRACE: Duration = Duration::from_secs(2);

pub(super) async fn run<S: Stage>(stage: &S, mut session: Session) -> Result<(), Fault> {
    let Inbox::Queue(queue) = session.unit.clone() else { unreachable!("a stage owns only queues") };
    let revision = session.bus.next_revision(&session.deployed, &queue).await?;
    let plan = session.deployed.plan_for(&queue, revision);
    session.revision = revision.number;
    let move_on = async {
        session.revision_ends(&queue).await;
        session.stop.cancel();
        std::future::pending().await
    };
    tokio::select! { ended = run_under(stage, &session, &plan, &queue) => ended, ended = move_on => ended }
}

async fn run_under<S: Stage>(stage: &S, session: &Session, plan: &Arc<Plan>, queue: &Queue) -> Result<(), Fault> {
    let open = async {
        let worker = stage.open(&session.bus, plan, queue).await?;
        let (reader, saved) = Reader::open(session, queue).await?;
        Ok(Pump {
            crew: Crew::new(session, S::ROLE, worker),
            spreads: S::ROLE.forwards(),
            passes_on: S::ROLE == Role::Router,
            reader,
            outputs: Outputs::open(session, plan, queue, saved).await?,
            mailbox: Mailbox::open(&session.bus, &session.unit).await?,
            window: Window::new(),
            arrived: VecDeque::new(),
            alone: false,
            later: None,
            queue: queue.clone(),
            session: session.clone(),
        })
    };
    let mut pump = session.briefly(Duration::ZERO, open).await?;
    session.reporter.working(Health::Running);
    let ended = pump.run().await;
    pump.crew.disband().await;
    ended
}

struct Pump<W> {
    session: Session,
    queue: Queue,
    crew: Crew<W>,
    /// Whether a piece is only a unit of computing, so that smaller ones on more cores are better.
    spreads: bool,
    /// Whether events mostly leave as they came, so that their message can too.
    passes_on: bool,
    reader: Reader,
    outputs: Outputs,
    mailbox: Mailbox,
    window: Window<Mark>,
    /// Read, and not yet in the window.
    arrived: VecDeque<(Vec<Event>, Mark)>,
    /// The window holds an event that concerns no document.
    alone: bool,
    /// The revision of the next message, if it is later than this session's.
    later: Option<u64>,
}

impl<W: Worker> Pump<W> {
    async fn run(&mut self) -> Result<(), Fault> {
        let session = self.session.clone();
        let mut stopping = std::pin::pin!(session.stop.cancelled());
        loop {
            session.briefly(GRACE, self.move_on()).await?;
            // If this process does not have that revision yet, its arrival ends the session.
            if let Some(later) = self.later.filter(|later| *later <= session.deployed.revision())
                && self.window.is_empty()
                && self.arrived.is_empty()
            {
                self.outputs.outlet.advance(Advance::Revision(later)).await?;
                return session.briefly(GRACE, self.outputs.outlet.settle()).await;
            }
            let reads = self.wants_more();
            // A dead letter is replayed under the newest config, which is where its cause was fixed.
            let replays = session.revision == session.deployed.revision();
            let due = self.crew.free_place().and_then(|_| self.window.next_due(Instant::now()));
            tokio::select! {
                biased;
                () = &mut stopping => break,
                finished = self.crew.finished() => self.finish(finished?),
                delivery = self.reader.next(), if reads => self.arrive(delivery?),
                () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => {}
                () = self.mailbox.arrival(), if replays => session.briefly(GRACE, self.take_replays()).await?,
                fault = self.outputs.outlet.failed() => return Err(fault),
            }
        }
        self.window.close();
        let deadline = Instant::now() + GRACE;
        loop {
            if Instant::now() < deadline {
                self.dispatch();
            }
            if self.crew.is_idle() {
                return session.briefly(GRACE, self.outputs.outlet.settle()).await;
            }
            let finished = self.crew.finished().await?;
            self.finish(finished);
            session.briefly(GRACE, self.retire()).await?;
        }
    }

    /// Takes all that is there before it makes pieces, so that they are as full as they can be without waiting.
    async fn move_on(&mut self) -> Result<(), Fault> {
        while let Some(finished) = self.crew.finished().now_or_never() {
            self.finish(finished?);
        }
        self.retire().await?;
        loop {
            self.admit().await?;
            let Some(delivery) = self.wants_more().then(|| self.reader.next().now_or_never()).flatten() else { break };
            self.arrive(delivery?);
        }
        self.dispatch();
        // A message with no events leaves at once.
        self.retire().await
    }

    fn wants_more(&self) -> bool {
        let twice = |each: usize| each.saturating_mul(2 * self.crew.places());
        let Limits { max_events, max_bytes, .. } = self.crew.limits;
        let busy = if self.window.ready() < twice(max_events) { twice(max_bytes) } else { 0 };
        let has_room = self.window.has_room(busy.clamp(WINDOW_BYTES.0, WINDOW_BYTES.1));
        has_room && self.arrived.is_empty() && self.later.is_none()
    }

    fn arrive(&mut self, Delivery { events, revision, receipt, stored }: Delivery) {
        let Session { deployed, revision: own, .. } = &self.session;
        let is_later = revision > deployed.revision() || deployed.revision_for(&self.queue, revision).number > *own;
        self.later = is_later.then_some(revision);
        if self.later.is_none() {
            let stored = stored.filter(|_| self.passes_on && revision == self.session.revision);
            let original = stored.map(|stored| Original { events: events.clone(), stored });
            self.arrived.push_back((events, Mark::Message(receipt, original)));
        }
    }

    /// Saves the position on both sides of an event that concerns no document, so a replay never crosses it.
    async fn admit(&mut self) -> Result<(), Fault> {
        loop {
            let next = self.arrived.front().map(|(events, _)| events.iter().any(|event| !event.op.is_document()));
            if self.alone || next == Some(true) {
                self.retire().await?;
                if !self.window.is_empty() {
                    return Ok(());
                }
                self.outputs.outlet.settle().await?;
            }
            self.alone = next == Some(true);
            let Some((events, mark)) = self.arrived.pop_front() else { return Ok(()) };
            self.window.admit(events, mark);
        }
    }

    fn dispatch(&mut self) {
        let (limits, now) = (self.crew.limits, Instant::now());
        let even = self.window.ready().div_ceil(self.crew.places()).max(SMALLEST_SPREAD);
        let max_events = if self.spreads { limits.max_events.min(even) } else { limits.max_events };
        while let Some(place) = self.crew.free_place()
            && let Some(piece) = self.window.take(max_events, limits.max_bytes, now)
        {
            self.crew.start(place, piece);
        }
    }

    fn finish(&mut self, (piece, outcomes): (Piece, Vec<Outcome>)) {
        let reporter = &self.session.reporter;
        let (tally, failure) = self.window.finish(piece, outcomes, Instant::now());
        reporter.progress(tally);
        match failure {
            Some(fault) => reporter.fail(&fault),
            None if !self.window.is_retrying() => reporter.working(Health::Running),
            None => {}
        }
    }

    async fn retire(&mut self) -> Result<(), Fault> {
        for request in self.outputs.retire(&mut self.window).await? {
            self.mailbox.finish(&request).await?;
        }
        self.session.reporter.in_hand(self.window.oldest());
        Ok(())
    }

    async fn take_replays(&mut self) -> Result<(), Fault> {
        let bus = self.session.bus.clone();
        for request in self.mailbox.pending() {
            let Some(Action::Replay(replay)) = request.action else { continue };
            if self.outputs.replaying.contains_key(&replay.letter) {
                continue;
            }
            if let Some(letter) = bus.dead_letters().get(&replay.letter).await?
                && let Some(event) = bus.dead_letters().event(&letter).await?
            {
                let audience = replay.audience.map(Arc::new).or(event.audience);
                self.outputs.replaying.insert(replay.letter, false);
                let mark = Mark::Replay { request: request.id, letter: Box::new(letter) };
                self.arrived.push_back((vec![Event { replayed: true, audience, ..event }], mark));
            } else {
                self.mailbox.finish(&request.id).await?;
            }
        }
        Ok(())
    }
}
