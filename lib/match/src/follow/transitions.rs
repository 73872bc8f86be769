//! Turns the answer of a route's conditions into a transition, for a route with `when`. No I/O.

use opgate_event::{Event, Op, Purpose, Transition};

use super::membership::{Answer, Evidence, Membership};
use crate::{
    case::State,
    rule::{Decision, Rule},
};

/// `state` says only whether the event's document meets the conditions. The result also applies `when`, `ops` and `changed`.
pub(super) fn apply(rule: &Rule, membership: &mut Membership, event: &Event, state: State, is_stopped: bool) -> State {
    if event.is_for_links() && rule.is_addressed(event) {
        return state;
    }
    let answer = match state {
        State::Decided(Decision::Matched) => Answer::Matches(true),
        State::Decided(Decision::NoDocument) => Answer::Unknown,
        State::Failed(_) => Answer::Failed,
        _ => Answer::Matches(false),
    };
    let was_member = membership.is_member();
    let transition = match event.transition {
        // The router decided this event under another match, which was changed during a pause.
        None | Some(Transition::Enter | Transition::Stay) if event.deferred && answer == Answer::Matches(false) => None,
        None if event.deferred => {
            return if is_stopped || !rule.wants(event) { State::Decided(Decision::Ignored) } else { state };
        }
        Some(decided) if decided != Transition::Pending => Some(decided),
        _ => find(rule, membership, event, answer),
    };
    let is_scanned = event.op == Op::Read && event.recipients.as_ref().is_some_and(|to| to.members_at > 0);
    // A move to another shard can fire its `leave` on the insert. A route whose `ops` take deletes must get that too.
    let is_moved_out = transition == Some(Transition::Leave) && event.op == Op::Insert;
    let is_wanted = || rule.wants(event) || (is_moved_out && rule.route.matcher.has_op(Op::Delete));
    State::Decided(match transition {
        None if answer == Answer::Failed => return state,
        // The scan's snapshot may be older than a change that has gone on, so it must not cancel that change's timer.
        None if is_scanned && was_member == membership.is_member() => Decision::Ignored,
        _ if is_stopped => Decision::Excluded,
        Some(found) if rule.route.matcher.when.contains(&found) && is_wanted() => Decision::Transition(found),
        _ if answer == Answer::Matches(false) => Decision::Excluded,
        _ => Decision::Ignored,
    })
}

fn find(rule: &Rule, membership: &mut Membership, event: &Event, answer: Answer) -> Option<Transition> {
    let is_own = event.purpose() != Purpose::Verify && rule.observes(event);
    if event.op != Op::Read {
        let has_script = rule.route.matcher.script.is_some();
        let is_unrelated = !has_script && rule.selection.is_unaffected_by(event);
        let is_looked_up = || if has_script { event.op == Op::Update } else { rule.selection.needs_document(event) };
        let may_differ = !is_unrelated && membership.is_member() && is_looked_up();
        // A re-read reports a missing document as a delete, which may be ahead of the changes. The real one follows.
        let is_reread = event.op == Op::Delete && event.ordinal == 0 && event.recipients.is_some();
        return membership.change(
            event,
            Evidence { conditions: rule.conditions, answer, is_unrelated, may_differ },
            is_own && !event.replayed && !is_reread,
        );
    }
    match (event.recipients.as_deref(), answer) {
        (Some(_), _) if !is_own => None,
        (Some(scan), Answer::Matches(matches)) if scan.members_at > 0 => {
            membership.found(event, scan, matches, rule.conditions)
        }
        // Any other read may show a later state than the changes so far, so it leaves the membership as it is.
        (to, Answer::Matches(true)) if membership.is_member_at(event.version) => {
            let is_backfill = to.is_some_and(|to| to.is_requested || !to.job.is_empty());
            Some(if is_backfill { Transition::Enter } else { Transition::Stay })
        }
        _ => None,
    }
}
