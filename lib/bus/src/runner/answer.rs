//! Outcomes to and from the form in which a helper sends them.

use std::time::Duration;

use opgate_proto::bus::{Answer, Destination, Failure as WireFailure, Verdict, verdict::Kind};

use crate::{Failure, Fault, Forward, Outcome, Target, log::batch};

pub(super) fn pack(outcomes: Vec<Outcome>) -> Answer {
    let mut outputs = Vec::new();
    let verdict = |outcome| {
        let failed = |kind, fault| (kind, vec![(String::new(), fault)], Vec::new());
        let (excluded, outcome) = match outcome {
            Outcome::FailedAfterMatch { excluded, failure } => (Some(excluded), failure.into()),
            other => (None, other),
        };
        let (kind, failures, to) = match outcome {
            Outcome::FailedAfterMatch { .. } => unreachable!("it was taken apart above"),
            Outcome::Done => (Kind::Done, Vec::new(), Vec::new()),
            Outcome::Skipped => (Kind::Skipped, Vec::new(), Vec::new()),
            Outcome::Forward(forward) => (Kind::Forward, forward.rejected, forward.to),
            Outcome::Failed(Failure::Outage(fault) | Failure::Denied(fault)) => failed(Kind::Outage, fault),
            Outcome::Failed(Failure::Retry(fault)) => failed(Kind::Retry, fault),
            Outcome::Failed(Failure::SplitBatch(fault)) => failed(Kind::SplitBatch, fault),
            Outcome::Failed(Failure::DeadLetter(fault)) => failed(Kind::DeadLetter, fault),
        };
        let destinations = to.into_iter().map(|(target, event)| {
            outputs.push(event);
            match target {
                Target::Steps { route } => Destination { route: route as u32, sink: None },
                Target::Sink { route, sink } => Destination { route: route as u32, sink: Some(sink as u32) },
            }
        });
        let failures = failures.into_iter().map(|(route, fault): (String, Fault)| WireFailure {
            route,
            cause: fault.cause().to_owned(),
            fix: fault.remedy().to_owned(),
            response: fault.response().to_owned(),
            retry_after_ms: fault.wait().map(|wait| wait.as_millis() as u64),
            retry_for_ms: fault.retry_limit().map(|limit| limit.as_millis() as u64),
        });
        Verdict { kind: kind.into(), destinations: destinations.collect(), failures: failures.collect(), excluded }
    };
    let verdicts = outcomes.into_iter().map(verdict).collect();
    Answer { verdicts, outputs: Some(batch::pack(0, outputs)) }
}

/// None if the answer is malformed.
pub(super) fn unpack(answer: Answer) -> Option<Vec<Outcome>> {
    let mut outputs = batch::unpack(answer.outputs?).ok()?.into_iter();
    let outcome = |verdict: Verdict| {
        let kind = Kind::try_from(verdict.kind).ok()?;
        let mut failures = verdict.failures.into_iter().map(|failure| {
            let WireFailure { route, cause, fix, retry_after_ms, retry_for_ms, response } = failure;
            let mut fault = Fault::new(cause).fix(fix);
            fault.set_response(&response);
            let fault = retry_after_ms.into_iter().map(Duration::from_millis).fold(fault, Fault::retry_after);
            (route, retry_for_ms.into_iter().map(Duration::from_millis).fold(fault, Fault::retry_for))
        });
        let to = verdict.destinations.into_iter().map(|Destination { route, sink }| {
            let route = route as usize;
            let target = sink.map_or(Target::Steps { route }, |sink| Target::Sink { route, sink: sink as usize });
            Some((target, outputs.next()?))
        });
        let outcome = match kind {
            Kind::Done => Outcome::Done,
            Kind::Skipped => Outcome::Skipped,
            Kind::Forward => Outcome::Forward(Forward { to: to.collect::<Option<_>>()?, rejected: failures.collect() }),
            Kind::Outage => Outcome::Failed(Failure::Outage(failures.next()?.1)),
            Kind::Retry => Outcome::Failed(Failure::Retry(failures.next()?.1)),
            Kind::SplitBatch => Outcome::Failed(Failure::SplitBatch(failures.next()?.1)),
            Kind::DeadLetter => Outcome::Failed(Failure::DeadLetter(failures.next()?.1)),
        };
        Some(match (outcome, verdict.excluded) {
            (Outcome::Failed(failure), Some(excluded)) => Outcome::FailedAfterMatch { excluded, failure },
            (outcome, _) => outcome,
        })
    };
    answer.verdicts.into_iter().map(outcome).collect()
}
