//! What `debounce` and `timer` share. Each holds documents in the state database, before the route's other steps.

use opgate_event::{Op, Transition, touches};

use crate::{Route, component::*};

impl Route {
    /// Its `debounce` or `timer` step.
    pub fn holding_step(&self) -> Option<&Step> {
        self.steps.first().filter(|step| is_holding(step))
    }

    pub fn has_timer(&self) -> bool {
        matches!(self.steps.first(), Some(Step::Timer(_)))
    }

    /// Whether its documents are scanned for timers whenever changes alone would leave some without one.
    pub fn scans_for_timers(&self) -> bool {
        self.backfill && self.has_timer()
    }

    /// Whether the event may have written the date of the route's timer, which needs it whatever `when`, `ops` and
    /// `changed` say.
    pub fn may_change_date(&self, event: &Event) -> bool {
        let Some(Step::Timer(timer)) = self.steps.first() else { return false };
        let is_written = |path: &String| event.changes.as_ref().is_none_or(|changes| touches(changes, path));
        let is_edit = matches!(event.op, Op::Update | Op::Replace) && event.document.is_some();
        is_edit && self.schedule.is_none() && timer.at.as_ref().is_some_and(is_written)
    }

    /// Whether the route's steps need the event even if it is excluded, because it may cancel a timer.
    pub fn moves_timer(&self, event: &Event) -> bool {
        // A document that comes from another shard may have a timer already.
        let is_new = event.op == Op::Insert && !event.has_shard_key();
        let may_cancel = !is_new && (event.op.is_document() || event.op.is_removal());
        self.has_timer() && may_cancel && self.sinks.iter().any(|sink| event.is_for(&self.id, &sink.id))
    }
}

fn is_holding(step: &Step) -> bool {
    matches!(step, Step::Debounce(_) | Step::Timer(_))
}

pub(super) fn check_is_first(fields: &Fields, earlier: &[Step]) {
    let name = &fields.whole.key;
    if let Some(other) = earlier.iter().find(|step| is_holding(step)) {
        let message =
            format!("`{name}` cannot follow `{}`: a route has at most one `debounce` or `timer`", other.name());
        fields.whole.report(message, "give each a route of its own");
    } else if !earlier.is_empty() {
        let help = "move it up: the other steps then run on each event that it sends. Select documents in `match`";
        fields.whole.report(format!("`{name}` must be the route's first step"), help);
    }
}

/// Reports the sinks and sources that a route's holding step cannot work with.
pub(crate) fn check_holding_step(fields: &Fields, route: &Route, lacks_documents: bool) {
    let Some((step, steps)) = route.holding_step().zip(fields.given("steps")) else { return };
    for sink in &route.sinks {
        let reason = if sink.needs.total_order && sink.kind.mongo_writes().is_none() {
            "needs all changes in their order"
        } else if route.has_timer() && sink.keeps_documents() {
            "keeps every document of its route"
        } else {
            continue;
        };
        let message = format!("sink `{}` {reason}, so it cannot follow `{}`", sink.name, step.name());
        steps.report(message, "move the sink to a route without that step");
    }
    if route.has_timer() && route.matcher.when == [Transition::Leave] {
        let help = "write a `query` for the state that the document leaves to, with `when: enter`";
        steps.report("a `leave` cancels a timer, so with `when: leave` alone none is ever set", help);
    }
    if route.has_timer() && lacks_documents {
        let message =
            format!("`timer` needs each update's document, but source `{}` has `documents: none`", route.source);
        steps.report(message, "set `documents: lookup`");
    }
}
