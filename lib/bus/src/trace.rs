//! A span for each sampled event in each stage. An event's id is the id of its trace.

use std::time::{Instant, SystemTime};

use opgate_event::Event;
use opgate_service::spans::{Exporter, Sampler, Span};

use crate::{Failure, Outcome, Role, UnitId, Worker};

/// A worker whose calls are wrapped in spans.
pub(crate) struct Traced<W> {
    pub worker: W,
    pub tracer: Option<Tracer>,
}

impl<W: Worker> Traced<W> {
    pub async fn handle(&self, events: &mut [Event]) -> Vec<Outcome> {
        let open = self.tracer.as_ref().map(|tracer| (tracer, tracer.open(events)));
        let outcomes = self.worker.handle(events).await;
        assert_eq!(outcomes.len(), events.len(), "a worker gives one outcome for each event");
        if let Some((tracer, open)) = open {
            tracer.close(open, events, &outcomes);
        }
        outcomes
    }
}

#[derive(Clone)]
pub(crate) struct Tracer {
    exporter: Exporter,
    role: Role,
    unit: String,
}

/// The open spans of a batch: for each sampled event, its index in the batch and its parent span.
pub(crate) struct Open {
    start: SystemTime,
    parents: Vec<(usize, u64)>,
}

impl Tracer {
    pub fn new(role: Role, unit: &UnitId) -> Option<Self> {
        Some(Self { exporter: Exporter::of(role.service())?, role, unit: unit.to_string() })
    }

    /// Begins the traces of the events that the sampler takes.
    pub fn begin(&self, sampler: &mut Sampler, events: &mut [Event], since: SystemTime) {
        let now = Instant::now();
        for event in events.iter_mut().filter(|event| sampler.takes(event.id.0, now)) {
            event.span = fastrand::u64(1..);
            self.exporter.send(self.span(event, 0, since));
        }
    }

    /// Gives each sampled event a span of this stage, which its outputs and requests then carry.
    pub fn open(&self, events: &mut [Event]) -> Open {
        let sampled = events.iter_mut().enumerate().filter(|(_, event)| event.span != 0);
        let parents = sampled.map(|(at, event)| (at, std::mem::replace(&mut event.span, fastrand::u64(1..))));
        Open { parents: parents.collect(), start: SystemTime::now() }
    }

    /// Ends the spans, and restores each event's parent span in case it is retried.
    pub fn close(&self, open: Open, events: &mut [Event], outcomes: &[Outcome]) {
        for (at, parent) in open.parents {
            let mut span = self.span(&events[at], parent, open.start);
            span.attributes.push(("opgate.outcome", outcomes[at].name().to_owned()));
            if let Some(fault) = outcomes[at].fault() {
                span.attributes.push(("opgate.cause", fault.cause().to_owned()));
                span.failed = true;
            }
            self.exporter.send(span);
            events[at].span = parent;
        }
    }

    fn span(&self, event: &Event, parent: u64, start: SystemTime) -> Span {
        let mut attributes = vec![
            ("opgate.event.id", event.id.to_string()),
            ("opgate.op", event.op.to_string()),
            ("opgate.namespace", event.namespace.to_string()),
        ];
        attributes.extend(event.document_id().map(|id| ("opgate.document.id", opgate_event::id_text(id))));
        let name = format!("{} {}", self.role.name(), self.unit);
        Span { trace: event.id.0, id: event.span, parent, name, start, attributes, failed: false }
    }
}

impl Outcome {
    fn name(&self) -> &'static str {
        match self {
            Self::FailedAfterMatch { failure, .. } => Self::Failed(failure.clone()).name(),
            Self::Done => "done",
            Self::Forward(forward) if !forward.rejected.is_empty() => "rejected",
            Self::Forward(forward) if !forward.to.is_empty() => "done",
            Self::Skipped | Self::Forward(_) => "skipped",
            Self::Failed(Failure::Outage(_) | Failure::Denied(_)) => "outage",
            Self::Failed(Failure::Retry(_)) => "retry",
            Self::Failed(Failure::SplitBatch(_)) => "refused",
            Self::Failed(Failure::DeadLetter(_)) => "rejected",
        }
    }

    pub(crate) fn fault(&self) -> Option<&crate::Fault> {
        match self {
            Self::Done | Self::Skipped => None,
            Self::Forward(forward) => forward.rejected.first().map(|(_, fault)| fault),
            Self::Failed(failure) | Self::FailedAfterMatch { failure, .. } => Some(failure.fault()),
        }
    }
}
