//! Finishes the matches that the router deferred, since a holding step gets events before the route's worker does.

use std::sync::Arc;

use opgate_bus::{Bus, Failure, Fault, Forward, Limits, Outcome, Queue, Role, Stage, Target, Worker};
use opgate_config::Plan;
use opgate_event::Event;
use opgate_match::Matching;

pub struct Deferred(<Matching<PassOn> as Stage>::Worker);

/// Forwards each event that the match lets through.
pub struct PassOn;

impl Deferred {
    pub async fn open(bus: &Bus, plan: &Arc<Plan>, queue: &Queue) -> Result<Self, Fault> {
        Ok(Self(Matching(PassOn).open(bus, plan, queue).await?))
    }

    /// The events that go on, and those whose match failed.
    pub async fn finish(&self, events: Vec<Event>) -> Result<(Vec<Event>, Vec<(Event, Fault)>), Fault> {
        if !events.iter().any(|event| event.deferred) {
            return Ok((events, Vec::new()));
        }
        let (mut passed, mut rejected, mut done) = (Vec::new(), Vec::new(), 0);
        while done < events.len() {
            let began = done;
            for (event, outcome) in events[began..].iter().zip(self.0.handle(&events[began..]).await) {
                match outcome {
                    Outcome::Done | Outcome::Skipped => {}
                    Outcome::Forward(forward) => {
                        passed.extend(forward.to.into_iter().map(|(_, event)| event));
                        rejected.extend(forward.rejected.into_iter().map(|(_, fault)| (event.clone(), fault)));
                    }
                    Outcome::Failed(Failure::DeadLetter(fault)) => rejected.push((event.clone(), fault)),
                    // A slow match leaves the rest for another call.
                    Outcome::Failed(_) | Outcome::FailedAfterMatch { .. } if done > began => break,
                    Outcome::Failed(failure) | Outcome::FailedAfterMatch { failure, .. } => {
                        return Err(failure.fault().clone());
                    }
                }
                done += 1;
            }
        }
        Ok((passed, rejected))
    }
}

impl Stage for PassOn {
    const ROLE: Role = Role::Processor;
    type Worker = Self;

    async fn open(&self, _: &Bus, _: &Arc<Plan>, _: &Queue) -> Result<Self, Fault> {
        Ok(Self)
    }
}

impl Worker for PassOn {
    fn limits(&self) -> Limits {
        Limits::computing()
    }

    async fn handle(&self, events: &[Event]) -> Vec<Outcome> {
        let forward =
            |event: &Event| Forward { to: vec![(Target::Steps { route: 0 }, event.clone())], rejected: Vec::new() };
        events.iter().map(forward).map(Outcome::Forward).collect()
    }
}
