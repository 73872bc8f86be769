//! Writes the results of finished events, in order: forwarded events, dead letters, and then the cursor past them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use opgate_config::Plan;
use opgate_event::Event;
use opgate_proto::bus::Letter;

use super::window::{Retired, Window};
use crate::{
    DeadLetters, Failure, Fault, Outcome, Queue, Target,
    log::{Advance, CommitWriter, Receipt, Saved},
    owner::Session,
};

/// Ends a run of events in the window, and says where they came from: a queue message or a replay request.
pub(super) enum Boundary {
    Message(Receipt, Option<Original>),
    Replay { request: String, letter: Box<Letter> },
}

/// A message as it was read. A queue that gets exactly these events gets the same bytes, with no re-encoding.
pub(super) struct Original {
    pub events: Vec<Event>,
    pub stored: Bytes,
}

pub(super) struct Outputs {
    session: Session,
    plan: Arc<Plan>,
    queue: Queue,
    pub commit_writer: CommitWriter,
    output_of: HashMap<Target, usize>,
    /// The events to send to each output queue. `touched` lists the outputs that have any.
    gathered: Vec<Vec<Event>>,
    touched: Vec<usize>,
    /// The letters being replayed, each with whether its event has failed again.
    pub replaying: HashMap<String, bool>,
}

impl Outputs {
    pub async fn open(session: &Session, plan: &Arc<Plan>, queue: &Queue, mut saved: Saved) -> Result<Self, Fault> {
        let (mut targets, mut queues) = (Vec::new(), Vec::new());
        for (at, route) in plan.routes.iter().enumerate() {
            let to_sinks = match queue {
                Queue::Changes(source) if source.id == route.source_id && !route.steps.is_empty() => {
                    targets.push(Target::Steps { route: at });
                    queues.push(Queue::Steps(route.into()));
                    false
                }
                Queue::Changes(source) => source.id == route.source_id,
                Queue::Steps(name) => name.id == route.id,
                Queue::Sink(..) => false,
            };
            for (sink, options) in route.sinks.iter().enumerate().filter(|_| to_sinks) {
                targets.push(Target::Sink { route: at, sink });
                queues.push(Queue::sink(route, options));
            }
        }
        // Save before waiting, because two routers that have swapped routes each wait for the other's saved revision.
        saved.position.revision = saved.position.revision.max(session.revision);
        saved.save(session).await?;
        session.wait_for_predecessors(queue, &queues).await?;
        Ok(Self {
            session: session.clone(),
            plan: plan.clone(),
            queue: queue.clone(),
            commit_writer: CommitWriter::open(session, saved, &queues).await?,
            output_of: targets.into_iter().zip(0..).collect(),
            gathered: vec![Vec::new(); queues.len()],
            touched: Vec::new(),
            replaying: HashMap::new(),
        })
    }

    /// Writes the window's finished events, and returns the finished replays. If cancelled, the session must end.
    pub async fn retire(&mut self, window: &mut Window<Boundary>) -> Result<Vec<String>, Fault> {
        let (mut receipts, mut replays) = (Vec::new(), Vec::new());
        // A message that may be forwarded as is leaves only when all finished, so its outputs can be compared with it.
        let may_leave = |window: &Window<Boundary>| !matches!(window.unfinished(), Some(Boundary::Message(_, Some(_))));
        let mut open = may_leave(window);
        while open && let Some(retired) = window.retire() {
            if matches!(retired, Retired::Boundary(_)) {
                open = may_leave(window);
            }
            match retired {
                Retired::Event(outcome, event) => {
                    let rejected = self.gather(outcome);
                    for ((route, fault), event) in rejected.iter().zip(event.iter().cycle()) {
                        self.dead_letter(route, event, fault).await?;
                    }
                }
                Retired::Boundary(Boundary::Message(receipt, original)) => {
                    if let Some(original) = original {
                        self.forward_stored(original).await?;
                    }
                    receipts.push(receipt);
                }
                Retired::Boundary(Boundary::Replay { request, letter }) => replays.push((request, letter)),
            }
        }
        for output in std::mem::take(&mut self.touched) {
            self.commit_writer.send(output, std::mem::take(&mut self.gathered[output])).await?;
        }
        for receipt in receipts {
            self.commit_writer.advance(Advance::Cursor(receipt)).await?;
        }
        if !replays.is_empty() {
            self.commit_writer.flush().await?;
        }
        for (_, letter) in &replays {
            if self.replaying.remove(&letter.id) == Some(false) {
                self.session.bus.dead_letters().discard(letter).await?;
            }
        }
        Ok(replays.into_iter().map(|(request, _)| request).collect())
    }

    /// For each queue whose gathered events end with the message's events, sends the earlier ones and then the message.
    async fn forward_stored(&mut self, Original { events, stored }: Original) -> Result<(), Fault> {
        for output in
            self.touched.extract_if(.., |output| self.gathered[*output].ends_with(&events)).collect::<Vec<_>>()
        {
            let mut earlier = std::mem::take(&mut self.gathered[output]);
            earlier.truncate(earlier.len() - events.len());
            self.commit_writer.send(output, earlier).await?;
            self.commit_writer.forward_stored(output, stored.clone()).await?;
        }
        Ok(())
    }

    /// Adds forwarded events to `gathered`. Returns the ids of the routes for which the event is a dead letter.
    fn gather(&mut self, outcome: Outcome) -> Vec<(String, Fault)> {
        match outcome {
            Outcome::Forward(forward) => {
                for (target, event) in forward.to {
                    let output = self.output_of[&target];
                    if self.gathered[output].is_empty() {
                        self.touched.push(output);
                    }
                    self.gathered[output].push(event);
                }
                forward.rejected
            }
            Outcome::Failed(Failure::DeadLetter(fault)) => match &self.queue {
                Queue::Steps(route) | Queue::Sink(route, _) => vec![(route.id.clone(), fault)],
                Queue::Changes(source) => {
                    let routes = self.plan.routes.iter().filter(|route| route.source_id == source.id);
                    routes.map(|route| (route.id.clone(), fault.clone())).collect()
                }
            },
            _ => Vec::new(),
        }
    }

    async fn dead_letter(&mut self, route: &str, event: &Event, fault: &Fault) -> Result<(), Fault> {
        let Session { bus, reporter, unit, .. } = &self.session;
        let id = DeadLetters::id_of(&self.queue, route, event);
        let mut waiting = None;
        while !bus.dead_letters().store(&self.queue, route, event, fault).await? {
            let full = Fault::new("the dead-letter store is full").fix("make room with `opgate dead-letters discard`");
            waiting.get_or_insert_with(|| reporter.wait(&full));
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let route = self.plan.route_by_id(route).map_or(route, |route| &route.name);
        tracing::warn!(%unit, route, %id, event = %event.id, "dead letter: {fault}");
        reporter.note_error(fault);
        self.replaying.entry(id).and_modify(|failed| *failed = true);
        Ok(())
    }
}
