//! Wraps the reader of a route's queue, so that it gets only events that are decided.

use std::sync::Arc;

use opgate_bus::{Bus, DeliveryLog, Failure, Fault, Limits, Outcome, Queue, Role, Sending, Stage, Worker};
use opgate_config::{Plan, Sink};
use opgate_event::{Event, Purpose, Requests};

use crate::{
    finisher::{Finisher, LONGEST_CALL},
    line::Line,
    rule::Conclusion,
};

/// A stage that first finishes the match of deferred events. Every stage after the router is served through it.
pub struct Matching<S>(pub S);

pub struct MatchingWorker<W> {
    worker: W,
    finisher: Finisher,
    /// None for a steps queue.
    sink: Option<Sink>,
    /// Messages are split concurrently, but `follow` must see a document's events in order.
    splits: Line,
    /// Set for a sink that does not record its own attempts.
    deliveries: Option<DeliveryLog>,
}

impl<S: Stage> Stage for Matching<S> {
    const ROLE: Role = S::ROLE;
    const IGNORES_OTHER_ROUTES: bool = S::IGNORES_OTHER_ROUTES;
    type Worker = MatchingWorker<S::Worker>;

    async fn open(&self, bus: &Bus, plan: &Arc<Plan>, queue: &Queue) -> Result<Self::Worker, Fault> {
        let worker = self.0.open(bus, plan, queue).await?;
        let route = queue.route_in(plan).and_then(|own| plan.routes.iter().position(|route| route.id == own.id));
        let finisher = route.and_then(|route| Finisher::new(plan, route));
        let finisher = finisher.ok_or_else(|| Fault::new("the config has no route for this queue"))?;
        let sink = queue.sink_in(plan).map(|(_, sink)| sink.clone());
        let deliveries = (sink.is_some() && !worker.records_attempts()).then(|| bus.delivery_log(queue));
        Ok(MatchingWorker { worker, finisher, sink, splits: Line::default(), deliveries })
    }
}

impl<W: Worker> Worker for MatchingWorker<W> {
    fn limits(&self) -> Limits {
        self.worker.limits()
    }

    async fn handle(&self, events: &[Event]) -> Vec<Outcome> {
        if events.iter().any(|event| event.deferred) {
            return Box::pin(self.finish_and_handle(events)).await;
        }
        self.pass_on(events).await
    }

    fn concurrency_per_host(&self) -> Option<usize> {
        self.worker.concurrency_per_host()
    }

    /// The match comes first here too, since the order at each host needs every event's hosts.
    async fn split(&self, events: &[Event]) -> Result<Vec<Event>, Fault> {
        let Some(first) = events.iter().find(|event| event.deferred) else { return self.worker.split(events).await };
        if self.finisher.rule.has_state() {
            self.splits.wait(first.id).await;
        }
        let events = Box::pin(self.finish_all(events)).await?;
        self.splits.leave(first.id);
        let mut copies = Vec::with_capacity(events.len());
        for run in events.chunk_by(|a, b| a.deferred == b.deferred) {
            copies.extend(if run[0].deferred { run.to_vec() } else { self.worker.split(run).await? });
        }
        Ok(copies)
    }
}

impl<W: Worker> MatchingWorker<W> {
    async fn pass_on(&self, events: &[Event]) -> Vec<Outcome> {
        let recording = self.deliveries.as_ref().map(|deliveries| (deliveries, Sending::begin()));
        let outcomes = self.worker.handle(events).await;
        let Some((deliveries, sending)) = recording else { return outcomes };
        let (is_sent, mut events) =
            (|it: &&Event| !it.op.is_marker() && it.purpose() != Purpose::Verify, events.iter());
        for run in outcomes.chunk_by(PartialEq::eq) {
            let events = events.by_ref().take(run.len()).filter(|event| run[0] != Outcome::Skipped && is_sent(event));
            deliveries.record(sending, &run[0], events.map(|event| (0, event)));
        }
        outcomes
    }

    /// An event that does not match becomes an excluded one. One whose match fails stays deferred, and carries the cause.
    async fn finish_all(&self, events: &[Event]) -> Result<Vec<Event>, Fault> {
        let deferred = |event: &Event| event.deferred.then(|| Event { requests: None, ..event.clone() });
        let (deferred, mut conclusions) = (Vec::from_iter(events.iter().filter_map(deferred)), Vec::new());
        while conclusions.len() < deferred.len() {
            conclusions.extend(self.finisher.finish(&deferred[conclusions.len()..]).await?);
        }
        let mut events = events.to_vec();
        for (event, conclusion) in events.iter_mut().filter(|event| event.deferred).zip(conclusions) {
            match conclusion {
                Conclusion { fault: Some(fault), .. } => {
                    let (cause, fix) = (fault.cause().to_owned(), fault.remedy().to_owned());
                    event.requests = Some(Arc::new(Requests { cause, fix, ..Requests::default() }));
                }
                Conclusion { event: Some(passed), .. } => *event = passed,
                Conclusion { event: None, .. } => (event.deferred, event.excluded) = (false, true),
            }
        }
        Ok(events)
    }

    /// Why the event's match failed, if it did so in `split`.
    fn known_fault(&self, event: &Event) -> Option<Fault> {
        let requests = event.requests.as_ref().filter(|_| event.deferred && self.concurrency_per_host().is_some())?;
        Some(Fault::new(&requests.cause).fix(&requests.fix))
    }

    async fn finish_and_handle(&self, events: &[Event]) -> Vec<Outcome> {
        let is_open = |event: &&Event| event.deferred && self.known_fault(event).is_none();
        let deferred: Vec<_> = events.iter().filter(is_open).cloned().collect();
        let mut conclusions = match self.finisher.finish(&deferred).await {
            Ok(conclusions) => conclusions.into_iter(),
            Err(fault) => return vec![Failure::Outage(fault).into(); events.len()],
        };
        // For each event: if the worker gets it, whether as an excluded one; and why its match failed.
        let (mut results, mut passed) = (Vec::new(), Vec::new());
        for event in events {
            let (event, fault) = if let Some(fault) = self.known_fault(event) {
                (None, Some(fault))
            } else if event.deferred {
                let Some(Conclusion { event, fault }) = conclusions.next() else { break };
                (event.filter(|event| self.takes(event)), fault)
            } else {
                (Some(event.clone()), None)
            };
            results.push((event.as_ref().map(|event| event.excluded), fault));
            passed.extend(event);
        }
        let mut handled = if passed.is_empty() { Vec::new() } else { self.pass_on(&passed).await }.into_iter();
        // An event keeps no transition through a failure. Matching it again gives the same one.
        let keeps_match = !self.finisher.rule.route.matcher.has_transitions();
        let outcome = |(excluded, fault): (Option<bool>, Option<Fault>)| {
            let Some(excluded) = excluded else { return self.with_fault(Outcome::Skipped, fault) };
            match handled.next().expect("an outcome for each event") {
                Outcome::Failed(failure) if fault.is_none() && keeps_match => {
                    Outcome::FailedAfterMatch { excluded, failure }
                }
                outcome => self.with_fault(outcome, fault),
            }
        };
        let mut outcomes: Vec<_> = results.into_iter().map(outcome).collect();
        outcomes.resize_with(events.len(), || Failure::Outage(self.too_slow()).into());
        outcomes
    }

    fn takes(&self, event: &Event) -> bool {
        match &self.sink {
            Some(sink) => sink.gets(event.op, event.excluded),
            None if self.finisher.rule.route.moves_timer(event) => true,
            None if self.finisher.rule.route.may_remove_items(event) => true,
            None => self.finisher.rule.route.recipients(event).next().is_some(),
        }
    }

    /// An event whose match failed is a dead letter, even if it also went to the mirrors as a removal.
    fn with_fault(&self, outcome: Outcome, fault: Option<Fault>) -> Outcome {
        match (outcome, fault) {
            (Outcome::Done | Outcome::Skipped, Some(fault)) => Failure::DeadLetter(fault).into(),
            (Outcome::Forward(mut forward), Some(fault)) if forward.rejected.is_empty() => {
                forward.rejected.push((self.finisher.rule.route.id.clone(), fault));
                Outcome::Forward(forward)
            }
            (outcome, _) => outcome,
        }
    }

    fn too_slow(&self) -> Fault {
        let route = &self.finisher.rule.route.name;
        Fault::new(format!("the match of route `{route}` took over {LONGEST_CALL:?} for one batch, so the rest wait"))
            .fix("make its script or its regular expression faster")
    }
}
