//! The owner's side of a step that holds events. See [`crate::hold`].

use std::{collections::VecDeque, sync::Arc, time::Duration};

use opgate_config::{Plan, Route, Step};
use opgate_event::Event;
use opgate_proto::bus::Position;
use tokio::{sync::mpsc, task::JoinSet};
use xxhash_rust::xxh3::xxh3_64;

use super::outputs::Boundary;
use crate::{Fault, HoldInput, HoldLink, HoldOutput, Queue, Revision, Stage, owner::Session};

/// The messages that arrive during one write to the state database make up the next.
const MAX_PENDING_BYTES: usize = 2 << 20;
const MAX_PENDING: usize = 4096;
const POLL: Duration = Duration::from_millis(100);

/// None if the queue has no such step.
pub(super) struct Holding(Option<Running>);

struct Running {
    inputs: mpsc::UnboundedSender<HoldInput>,
    outputs: mpsc::Receiver<HoldOutput>,
    task: JoinSet<Result<(), Fault>>,
    /// Ends when the queue has no more input under this revision, if the step must then be closed.
    input_end: JoinSet<()>,
    pending: VecDeque<Pending>,
    pending_bytes: usize,
    closes: bool,
    is_closing: bool,
    is_closed: bool,
}

/// An input that the step has not finished.
struct Pending {
    boundary: Boundary,
    events: usize,
    bytes: usize,
    /// The time of its first event.
    time: Option<i64>,
}

#[derive(Default)]
pub(super) struct Arrival {
    /// How many events the step has kept, or merged into others.
    pub kept: usize,
    pub messages: Vec<(Vec<Event>, Boundary)>,
    pub rejected: Vec<(Event, Fault)>,
}

impl Holding {
    /// Notes the step in `position`, which must be saved before any message is offered.
    pub async fn open<S: Stage>(
        stage: &S,
        session: &Session,
        plan: &Arc<Plan>,
        queue: &Queue,
        revision: &Revision,
        position: &mut Position,
    ) -> Result<Self, Fault> {
        let Queue::Steps(_) = queue else { return Ok(Self(None)) };
        let (bus, deployed) = (&session.bus, &session.deployed);
        session.reporter.edit(|report| (report.waiting_documents, report.next_due) = (None, 0));
        let own = queue.route_in(plan).and_then(Route::holding_step).map_or("", Step::name);
        let closes = deployed.closes_hold(queue, revision);
        if position.hold.is_empty()
            && (own.is_empty() || (closes && bus.has_no_input(deployed, queue, revision).await?))
        {
            return Ok(Self(None));
        }
        // What a former step still holds is older than anything in the queue, so that step is closed first.
        // So is one in a former state database, unless the `uri` is new too: that database may then be out of reach.
        let uri = xxh3_64(plan.state.uri.as_ref().map_or("", |uri| uri.written()).as_bytes());
        let has_moved = position.hold_uri == uri && position.hold_database != plan.state.database;
        let is_former = !position.hold.is_empty() && (position.hold != own || has_moved);
        let step = if is_former { position.hold.clone() } else { own.to_owned() };
        let mut plan = plan.clone();
        if is_former && has_moved {
            Arc::make_mut(&mut plan).state.database.clone_from(&position.hold_database);
        }
        let start = stage.open_hold(bus, &plan, queue, &step).await?;
        (position.hold, position.hold_database, position.hold_uri) = (step, plan.state.database.clone(), uri);
        let ((inputs, received), (sender, outputs)) = (mpsc::unbounded_channel(), mpsc::channel(1));
        let mut input_end = JoinSet::new();
        if closes && !is_former {
            let (bus, deployed, queue, revision) = (bus.clone(), deployed.clone(), queue.clone(), revision.clone());
            input_end.spawn(async move {
                while !bus.has_no_input(&deployed, &queue, &revision).await.unwrap_or(false) {
                    tokio::time::sleep(POLL).await;
                }
            });
        }
        let mut running = Running {
            inputs,
            outputs,
            task: JoinSet::new(),
            input_end,
            pending: VecDeque::new(),
            pending_bytes: 0,
            closes,
            is_closing: false,
            is_closed: false,
        };
        if is_former {
            running.close();
        }
        let link = HoldLink { session: session.clone(), queue: queue.clone(), outputs: sender };
        running.task.spawn(session.lease_deadline.guard(start(link, received)));
        Ok(Self(Some(running)))
    }

    pub fn has_room(&self) -> bool {
        let has_room = |it: &Running| it.pending_bytes < MAX_PENDING_BYTES && it.pending.len() < MAX_PENDING;
        self.0.as_ref().is_none_or(|it| !it.is_closing && has_room(it))
    }

    /// Takes a message, or returns it if there is no step to pass.
    pub fn offer(&mut self, events: Vec<Event>, boundary: Boundary) -> Option<(Vec<Event>, Boundary)> {
        let Some(running) = self.0.as_mut().filter(|running| !running.is_closing) else {
            return Some((events, boundary));
        };
        let (bytes, time) = (events.iter().map(Event::size).sum(), events.first().map(|event| event.time));
        let is_replay = matches!(boundary, Boundary::Replay { .. });
        running.pending.push_back(Pending { boundary, events: events.len(), bytes, time });
        // If the task has failed, `next` reports why.
        drop(running.inputs.send(if is_replay { HoldInput::Replay(events) } else { HoldInput::Message(events) }));
        running.pending_bytes += bytes;
        None
    }

    /// Call it when the queue's next message is of a later revision.
    pub fn end_input(&mut self) {
        self.0.iter_mut().filter(|running| running.closes).for_each(Running::close);
    }

    /// Whether the session may end for a later revision. What the step has released meanwhile comes again under that one.
    pub fn may_move_on(&self) -> bool {
        self.0.as_ref().is_none_or(|running| running.pending.is_empty() && !running.is_closing)
    }

    /// Whether the step was closed, and all that it released has arrived.
    pub fn is_closed(&self) -> bool {
        self.0.as_ref().is_some_and(|running| running.is_closed)
    }

    /// Whether to call [`Self::next`]. A replay needs no room, since it may be what makes room for dead letters.
    pub fn is_wanted(&self, has_room: bool, input_has_ended: bool) -> bool {
        let Some(running) = self.0.as_ref().filter(|running| !running.is_closed) else { return false };
        let has_replay = || running.pending.iter().any(|input| matches!(input.boundary, Boundary::Replay { .. }));
        !(input_has_ended && self.may_move_on()) && (has_room || has_replay())
    }

    /// The time of the oldest change that the step has yet to store.
    pub fn oldest(&self) -> Option<i64> {
        self.0.as_ref()?.pending.iter().find_map(|input| input.time)
    }

    /// Ends the task where it is, as a crash would.
    pub fn stop(&mut self) {
        self.0 = None;
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Arrival, Fault> {
        let Some(running) = &mut self.0 else { return std::future::pending().await };
        let output = loop {
            tokio::select! {
                output = running.outputs.recv() => break output,
                Some(_) = running.input_end.join_next() => running.close(),
            }
        };
        let Some(HoldOutput { events, rejected, batch, inputs }) = output else {
            running.task.join_next().await.transpose().map_err(Fault::new)?.transpose()?;
            running.is_closed = true;
            return Ok(Arrival::default());
        };
        let mut boundaries = Vec::from_iter((batch > 0 || inputs == 0).then_some(Boundary::Released(batch)));
        let mut taken = 0;
        for input in running.pending.drain(..inputs) {
            running.pending_bytes -= input.bytes;
            taken += input.events;
            boundaries.push(input.boundary);
        }
        let kept = taken.saturating_sub(events.len() + rejected.len());
        let mut events = Some(events);
        let messages = boundaries.into_iter().map(|boundary| (events.take().unwrap_or_default(), boundary)).collect();
        Ok(Arrival { kept, messages, rejected })
    }
}

impl Running {
    fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closing, true) {
            drop(self.inputs.send(HoldInput::Close));
        }
    }
}
