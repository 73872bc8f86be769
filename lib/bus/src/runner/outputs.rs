//! Writes the results of finished events, in order: forwarded events, dead letters, and then the cursor past them.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use opgate_config::Plan;
use opgate_event::{Event, EventId};
use opgate_proto::bus::Letter;

use super::{
    letters::Letters,
    window::{Retired, Window},
};
use crate::{
    Failure, Fault, Outcome, Queue, Target,
    log::{Advance, CommitWriter, Receipt, Saved},
    owner::Session,
};

/// Ends a run of events in the window, and says where they came from: a queue message, a replay request or a
/// holding step.
pub(super) enum Boundary {
    Message(Receipt, Option<Original>),
    /// The number of a batch that the step has released, or 0 if it stored none for these events.
    Released(u64),
    /// `ends` is the id of the request, if this is its last letter.
    Replay {
        letter: Box<Letter>,
        event: EventId,
        ends: Option<String>,
    },
}

/// A message as it was read. A queue that gets exactly these events gets the same bytes, with no re-encoding.
pub(super) struct Original {
    pub events: Vec<Event>,
    pub stored: Bytes,
}

pub(super) struct Outputs {
    plan: Arc<Plan>,
    queue: Queue,
    pub commit_writer: CommitWriter,
    output_of: HashMap<Target, usize>,
    /// The events to send to each output queue. `touched` lists the outputs that have any.
    gathered: Vec<Vec<Event>>,
    touched: Vec<usize>,
    pub letters: Letters,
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
            plan: plan.clone(),
            queue: queue.clone(),
            commit_writer: CommitWriter::open(session, saved, &queues).await?,
            output_of: targets.into_iter().zip(0..).collect(),
            gathered: vec![Vec::new(); queues.len()],
            touched: Vec::new(),
            letters: Letters::new(session, plan),
        })
    }

    /// Writes the window's finished events, and returns the finished replays. If cancelled, the session must end.
    pub async fn retire(&mut self, window: &mut Window<Boundary>) -> Result<Vec<String>, Fault> {
        let (mut advances, mut replayed, mut requests) = (Vec::new(), Vec::new(), Vec::new());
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
                        self.letters.add(&self.queue, route, event, fault);
                    }
                }
                Retired::Boundary(Boundary::Message(receipt, original)) => {
                    if let Some(original) = original {
                        self.forward_stored(original).await?;
                    }
                    advances.push(Advance::Cursor(receipt));
                }
                Retired::Boundary(Boundary::Released(number)) => advances.push(Advance::Released(number)),
                Retired::Boundary(Boundary::Replay { letter, event, ends }) => {
                    replayed.push((*letter, event));
                    requests.extend(ends);
                }
            }
        }
        for output in std::mem::take(&mut self.touched) {
            self.commit_writer.send(output, std::mem::take(&mut self.gathered[output])).await?;
        }
        self.letters.store().await?;
        if self.letters.is_waiting() {
            self.commit_writer.hold();
        } else {
            self.commit_writer.release().await?;
        }
        for advance in advances {
            self.commit_writer.advance(advance).await?;
        }
        if !replayed.is_empty() {
            self.commit_writer.flush().await?;
        }
        self.letters.end_replays(replayed).await?;
        Ok(requests)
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
}
