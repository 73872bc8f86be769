//! Decides one event as the router does, and names the condition that turned it away.

use std::sync::Arc;

use opgate_bus::Fault;
use opgate_event::{
    DocBuilder, Event, Op, Query, Selection, Transition, Value, Verdict,
    json::{self, Format},
};
use opgate_script::Finder;

use crate::{Batch, Case, Conclusion, Decision, Followed, Rule, State};

pub struct Explanation {
    pub conclusion: Conclusion,
    /// The config key that turned the event away, and why it did.
    pub refusal: Option<(&'static str, String)>,
    /// Why the event passed, if not by meeting the conditions itself.
    pub note: Option<&'static str>,
    /// No later route gets the event.
    pub stops: bool,
}

impl Rule {
    /// `stopped_by` names an earlier route with `stop` that took the event. It fails only in an outage.
    pub async fn explain(
        &self,
        event: &Event,
        stopped_by: Option<&str>,
        followed: &mut Followed,
        finder: &Arc<dyn Finder>,
    ) -> Result<Explanation, Fault> {
        let mut cases = [Case { at: 0, state: self.begin(event, stopped_by.is_some()) }];
        if cases[0].state.is_open() {
            self.finish(&Batch::new(std::slice::from_ref(event)), &mut cases, finder).await?;
        }
        let [Case { state, .. }] = cases;
        let matches_itself = state == State::Decided(Decision::Matched);
        let decision = match followed.apply(self, event, state, stopped_by.is_some()) {
            State::Decided(decision) => decision,
            State::Failed(fault) => {
                return Ok(Explanation {
                    conclusion: self.failed(event, fault),
                    refusal: None,
                    note: None,
                    stops: false,
                });
            }
            State::NeedsQuery | State::NeedsScript(_) => unreachable!("the case was finished"),
        };
        let (refusal, note) = match decision {
            Decision::Transition(Transition::Enter) => (None, Some("the document starts to match")),
            Decision::Transition(Transition::Leave) => (None, Some("the document stops matching")),
            Decision::Transition(_) => (None, Some("the document matched before, and still does")),
            Decision::Matched if matches_itself => (None, None),
            Decision::Matched => (None, Some("it matches because `follow` follows the document")),
            Decision::NoDocument => (None, Some("it passes because it has no document for the `query` to test")),
            Decision::Excluded | Decision::Ignored => (Some(self.refusal(event, decision, stopped_by)), None),
        };
        let conclusion = Conclusion { event: self.passed(event, decision), fault: None };
        Ok(Explanation { conclusion, refusal, note, stops: self.route.stop && decision.is_match() })
    }

    fn refusal(&self, event: &Event, decision: Decision, stopped_by: Option<&str>) -> (&'static str, String) {
        let matcher = &self.route.matcher;
        if let Some(route) = stopped_by {
            return ("stop", format!("the earlier route `{route}` matched, and has `stop`"));
        }
        if self.route.schedule.is_some() && !self.wants(event) {
            return ("schedule", "the route takes only the documents that its runs read".to_owned());
        }
        if !matcher.has_op(event.op) {
            return ("ops", format!("`{}` is not among the route's `ops`", event.op));
        }
        if !matcher.wants(event) {
            return ("changed", format!("the update does not touch `{}`", matcher.changed.join("` or `")));
        }
        if self.tracks_members(event) && decision == Decision::Ignored {
            return ("when", "the change is no transition that the route's `when` lists".to_owned());
        }
        match (self.selection.judge(event), &matcher.query) {
            (verdict, _) if self.tracks_members(event) && (verdict != Verdict::Excluded || event.op == Op::Delete) => (
                "when",
                "the document is no member now, and the change is no `leave` that the route delivers".to_owned(),
            ),
            (Verdict::Excluded, None) => ("ids", "the `_id` is not among the route's `ids`".to_owned()),
            (Verdict::Excluded, Some(_)) if event.op == Op::Delete && event.before.is_none() => {
                ("follow", "the document was not being followed when it was deleted".to_owned())
            }
            (Verdict::Excluded, Some(query)) => {
                let whole = Value::from(query.source());
                let clause = self.failing_clause(whole, event).unwrap_or_else(|| json::to_string(whole, Format::Plain));
                ("query", format!("the clause `{clause}` does not hold"))
            }
            (Verdict::Undecided(reason), _) => ("query", format!("{reason}; {}", reason.fix())),
            _ if self.has_no_use_for(event) => ("query", "the updated document is gone".to_owned()),
            (Verdict::Selected | Verdict::NoDocument, _) => ("script", "the match's script returned false".to_owned()),
        }
    }

    /// The first field of the query, or of an `$and` in it, that excludes the event by itself.
    fn failing_clause(&self, query: Value<'_>, event: &Event) -> Option<String> {
        query.fields().find_map(|(name, value)| {
            if name == b"$and" {
                return value.items().find_map(|part| self.failing_clause(part, event));
            }
            let mut clause = DocBuilder::new();
            clause.push(name, value);
            let clause = clause.finish();
            let mut selection = Selection::new(Some(Query::compile(&clause).ok()?), &[], false);
            if !self.selection.reads_changes() {
                selection = selection.without_changes();
            }
            (selection.judge(event) == Verdict::Excluded).then(|| json::to_string(Value::from(&*clause), Format::Plain))
        })
    }
}
