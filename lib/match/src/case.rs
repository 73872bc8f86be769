//! Takes events through a route's query and its script. What can be slow runs off the caller's thread.

use std::{
    fmt::Display,
    sync::{Arc, OnceLock},
};

use opgate_bus::Fault;
use opgate_event::{Event, Op, Undecided, Verdict};
use opgate_script::{Call, Finder};

use crate::{
    rule::{Decision, Rule},
    searches::Searches,
};

/// The events of one call, which other threads can read too.
pub struct Batch<'e> {
    events: &'e [Event],
    shared: OnceLock<Arc<[Event]>>,
}

/// One event's match against one route.
pub struct Case {
    /// The event's index in its batch.
    pub at: usize,
    pub state: State,
}

#[derive(Debug, PartialEq)]
pub enum State {
    /// The query has a regular expression that may be slow.
    NeedsQuery,
    /// The decision if the script agrees.
    NeedsScript(Decision),
    Decided(Decision),
    /// The event is a dead letter for this route.
    Failed(Fault),
}

impl<'e> Batch<'e> {
    pub fn new(events: &'e [Event]) -> Self {
        Self { events, shared: OnceLock::new() }
    }
}

impl State {
    pub fn is_open(&self) -> bool {
        matches!(self, Self::NeedsQuery | Self::NeedsScript(_))
    }
}

impl Rule {
    /// Goes as far as is certain to be quick. `is_stopped` says that an earlier route with `stop` took the event.
    pub fn begin(&self, event: &Event, is_stopped: bool) -> State {
        // Every change can alter a membership, even one that the route will not deliver.
        let tracks_members = self.tracks_members(event);
        let is_excluded = if tracks_members { event.op == Op::Delete } else { is_stopped };
        if is_excluded {
            State::Decided(Decision::Excluded)
        } else if let Some(decision) = self.decision_without_query(event).filter(|_| !tracks_members) {
            self.with_script(event, decision)
        } else if self.searches.is_some() && event.op.is_document() {
            State::NeedsQuery
        } else {
            self.with_verdict(event, self.selection.judge(event))
        }
    }

    /// Finishes the open cases. It fails only in an outage. If it fails or is cancelled, some cases stay open.
    pub async fn finish(&self, batch: &Batch<'_>, cases: &mut [Case], finder: &Arc<dyn Finder>) -> Result<(), Fault> {
        if let Some(searches) = &self.searches {
            self.run_query(searches, batch, cases).await?;
        }
        let Some(script) = &self.route.matcher.script else { return Ok(()) };
        let open = cases.iter().filter(|case| case.state.is_open());
        let calls = open.map(|case| Call::event(&batch.events[case.at])).collect();
        let answers = script.test(calls, Some(finder)).await;
        for (case, answer) in cases.iter_mut().filter(|case| case.state.is_open()).zip(answers) {
            let State::NeedsScript(decision) = case.state else { continue };
            case.state = match answer {
                Ok(holds) => State::Decided(if holds { decision } else { Decision::Excluded }),
                Err(error) if error.is_outage() => return Err(self.fault(&error, error.fix())),
                Err(error) => State::Failed(self.fault(&error, error.fix())),
            };
        }
        Ok(())
    }

    async fn run_query(&self, searches: &Searches, batch: &Batch<'_>, cases: &mut [Case]) -> Result<(), Fault> {
        let open: Vec<_> = cases.iter().filter(|case| case.state == State::NeedsQuery).map(|case| case.at).collect();
        if open.is_empty() {
            return Ok(());
        }
        let (selection, events) = (self.selection.clone(), batch.shared.get_or_init(|| batch.events.into()).clone());
        let verdicts = searches.run(open, move |at| selection.judge(&events[at])).await?;
        for (case, verdict) in cases.iter_mut().filter(|case| case.state == State::NeedsQuery).zip(verdicts) {
            case.state = self.with_verdict(&batch.events[case.at], verdict);
        }
        Ok(())
    }

    fn with_verdict(&self, event: &Event, verdict: Verdict) -> State {
        let lacks_document = || self.route.matcher.script.is_some() && event.document.is_none();
        let decision = match verdict {
            _ if !self.tracks_members(event) => self.decision(event, verdict),
            Verdict::Selected if !lacks_document() => Ok(Decision::Matched),
            Verdict::Excluded => Ok(Decision::Excluded),
            Verdict::Undecided(reason) if reason != Undecided::UnknownField => Err(reason),
            _ => return State::Decided(Decision::NoDocument),
        };
        match decision {
            Ok(decision) => self.with_script(event, decision),
            Err(reason) => State::Failed(self.fault(&reason, reason.fix())),
        }
    }

    fn with_script(&self, event: &Event, decision: Decision) -> State {
        if self.needs_script(event, decision) { State::NeedsScript(decision) } else { State::Decided(decision) }
    }

    fn fault(&self, error: &dyn Display, fix: &str) -> Fault {
        Fault::new(format!("the match of route `{}`: {error}", self.route.name)).fix(fix)
    }
}
