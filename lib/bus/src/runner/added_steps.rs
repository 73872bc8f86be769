//! Passes a sink's backlog through the steps that its route gained during a pause.
//!
//! The route had no steps, so those events went straight to the sink's queue. They must stay in order there, so the
//! queue's owner sends each message to a processor, as it would to a helper, and delivers what comes back.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use opgate_event::{Event, Recipients};
use tokio::time::Instant;

use super::{dispatcher::ask, retry::RETRY_FOR};
use crate::{Failure, Fault, Outcome, Queue, Role, backoff, log::Receipt, owner::Session};

#[derive(Default)]
pub(super) struct AddedSteps {
    /// None if the route gained no steps.
    steps: Option<Arc<Steps>>,
    running: Option<BoxFuture<'static, (Results, Receipt)>>,
}

struct Steps {
    session: Session,
    queue: Queue,
    /// The sink's id, and its `route/sink`.
    sink: String,
    address: String,
}

#[derive(Default)]
pub(super) struct Results {
    pub passed: Vec<Event>,
    /// Dead letters of the steps' queue, so that a replay passes the steps too.
    pub rejected: Vec<(Queue, Event, Fault)>,
}

impl AddedSteps {
    pub fn new(session: &Session, queue: &Queue) -> Self {
        let deployed = &session.deployed;
        let has_gained = deployed.gained_steps(queue, deployed.revision_for(queue, session.revision));
        let steps = queue.sink_in(&deployed.plan).filter(|_| has_gained).map(|(route, sink)| {
            let (queue, address) = (Queue::Steps(route.into()), route.address(sink));
            Arc::new(Steps { session: session.clone(), queue, sink: sink.id.clone(), address })
        });
        Self { steps, running: None }
    }

    /// No message may be read while this is true.
    pub fn is_busy(&self) -> bool {
        self.running.is_some()
    }

    /// Takes a message, or returns it if there are no steps to pass.
    pub fn offer(&mut self, events: Vec<Event>, receipt: Receipt) -> Option<(Vec<Event>, Receipt)> {
        let Some(steps) = self.steps.clone() else { return Some((events, receipt)) };
        self.running = Some(async move { (steps.run(events).await, receipt) }.boxed());
        None
    }

    /// Safe to cancel.
    pub async fn finished(&mut self) -> (Results, Receipt) {
        let Some(running) = &mut self.running else { return std::future::pending().await };
        let finished = running.await;
        self.running = None;
        finished
    }
}

impl Steps {
    async fn run(&self, events: Vec<Event>) -> Results {
        let mut events: Vec<_> = events.into_iter().map(|event| self.addressed(event)).collect();
        let (mut results, mut failures) = (Results::default(), 0);
        // Since when the first event has failed alone, perhaps through its own fault.
        let mut failing_since = None;
        while !events.is_empty() {
            // After a failure they go one by one, which finds an event that a step refuses.
            let size = if failures == 0 { events.len() } else { 1 };
            let (mut done, mut failure) = (0, None);
            for (event, outcome) in events.iter().zip(self.call(&events[..size]).await) {
                failure = self.record(event, outcome, &mut results).err();
                if failure.is_some() {
                    break;
                }
                done += 1;
            }
            events.drain(..done);
            let since = failing_since.take().unwrap_or_else(Instant::now);
            let Some(failure) = failure else { continue };
            if let (Failure::Retry(fault), 1) = (&failure, size) {
                // No other event can be tried meanwhile, so nothing shows whether the step works for those.
                if since.elapsed() >= fault.retry_limit().unwrap_or(RETRY_FOR) {
                    self.reject(&events.remove(0), fault.clone(), &mut results);
                    continue;
                }
                failing_since = Some(since);
            }
            self.session.reporter.fail(failure.fault());
            failures += 1;
            tokio::time::sleep(backoff::after(failures, backoff::LONGEST)).await;
        }
        results
    }

    /// The event as it left the router, for this sink alone.
    fn addressed(&self, event: Event) -> Event {
        let earlier = event.recipients.as_deref().cloned().unwrap_or_default();
        let recipients = Some(Arc::new(Recipients { sinks: vec![self.address.clone()], ..earlier }));
        Event { recipients, ..event.before_steps().unwrap_or(event) }
    }

    async fn call(&self, events: &[Event]) -> Vec<Outcome> {
        let Self { session, queue, .. } = self;
        let processor = fastrand::choice(session.bus.members(Role::Processor).await.unwrap_or_default());
        let answer = match processor {
            Some(processor) => ask(session, &processor, queue, session.deployed.revision(), events).await,
            None => None,
        };
        let silent = Fault::new("no processor runs the steps that were added during the pause")
            .fix("start `opgate-processor`, or see the state of the route's steps");
        answer.unwrap_or_else(|| vec![Failure::Outage(silent).into()])
    }

    /// Fails if the event must be tried again.
    fn record(&self, event: &Event, outcome: Outcome, results: &mut Results) -> Result<(), Failure> {
        let rejected = match outcome {
            Outcome::Done | Outcome::Skipped => None,
            Outcome::Forward(mut forward) => {
                results.passed.extend(forward.to.into_iter().map(|(_, event)| event));
                forward.rejected.pop().map(|(_, fault)| fault)
            }
            Outcome::Failed(failure) | Outcome::FailedAfterMatch { failure, .. } => match failure {
                Failure::DeadLetter(fault) => Some(fault),
                Failure::Outage(_) | Failure::Denied(_) | Failure::Retry(_) | Failure::SplitBatch(_) => {
                    return Err(failure);
                }
            },
        };
        if let Some(fault) = rejected {
            self.reject(event, fault, results);
        }
        Ok(())
    }

    fn reject(&self, event: &Event, fault: Fault, results: &mut Results) {
        // The job gives each sink's letter an id of its own.
        let to = event.recipients.as_deref().cloned().unwrap_or_default();
        let recipients = Some(Arc::new(Recipients { job: format!("{}-steps-{}", to.job, self.sink), ..to }));
        results.rejected.push((self.queue.clone(), Event { recipients, replayed: true, ..event.clone() }, fault));
    }
}
