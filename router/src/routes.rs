//! A source's routes in order, deciding on a batch of events.

use std::sync::Arc;

use opgate_bus::{Fault, Forward};
use opgate_config::Plan;
use opgate_event::Event;
use opgate_match::{Batch, Case, Conclusion, Decision, Followed, Rule, State};
use opgate_script::Finder;
use opgate_service::metrics::{self, Counter};

use crate::{budget::Budget, route_index::RouteIndexCache};

pub struct Routes {
    pub(crate) rules: Vec<Rule>,
    /// One for each rule, or none at all if nothing is deferred.
    deferrals: Vec<Deferral>,
    route_indexes: RouteIndexCache,
    /// One for each rule.
    finders: Vec<Arc<dyn Finder>>,
}

struct Deferral {
    /// None if the router must wait for the match, because it has `stop` and a later route depends on the answer.
    budget: Option<Budget>,
    /// None if the match cannot be slow.
    count: Option<Counter>,
}

impl Routes {
    /// Routes that decide every event themselves, however long it takes. `finder` makes each route's finder.
    pub fn new(plan: &Plan, source: &str, finder: impl Fn() -> Arc<dyn Finder>) -> Self {
        let own = (0..plan.routes.len()).filter(|&index| plan.routes[index].source == source);
        let rules: Vec<_> = own.map(|index| Rule::new(plan, index)).collect();
        let finders = rules.iter().map(|_| finder()).collect();
        Self { rules, deferrals: Vec::new(), route_indexes: RouteIndexCache::default(), finders }
    }

    /// The same routes, but an event whose match is slow or fails is deferred to its route's queue.
    pub(crate) fn deferring(self) -> Self {
        let deferral = |(at, Rule { route, .. }): (usize, &Rule)| {
            let is_awaited = route.stop && self.rules[at + 1..].iter().any(|later| later.route.may_overlap(route));
            let help = "Events whose match the router left to the route's own queues";
            let count = || metrics::counter("deferred_events", help, &vec![("route", route.name.clone())]);
            Deferral {
                budget: (!is_awaited).then(|| Budget::new(&route.name)),
                count: route.matcher.may_be_slow().then(count),
            }
        };
        Self { deferrals: self.rules.iter().enumerate().map(deferral).collect(), ..self }
    }

    /// Where each event goes. It fails only if a script that it must wait for meets an outage, and then `followed` must
    /// not be kept.
    pub async fn decide(&self, events: &[Event], followed: &mut Followed) -> Result<Vec<Forward>, Fault> {
        let (mut routed, mut stopped) = (vec![Forward::default(); events.len()], vec![false; events.len()]);
        let batch = Batch::new(events);
        // Route by route, so that a script gets all its events in one call.
        for pairs in self.route_indexes.pairs(&self.rules, events).chunk_by(|a, b| a.0 == b.0) {
            let (rule, deferral) = (&self.rules[pairs[0].0], self.deferrals.get(pairs[0].0));
            // A route with `stop` can stop an event even if it is not among the event's recipients.
            let relevant = pairs.iter().map(|&(_, at)| at).filter(|&at| rule.route.stop || rule.observes(&events[at]));
            let mut cases: Vec<_> =
                relevant.map(|at| Case { at, state: rule.begin(&events[at], stopped[at]) }).collect();
            let open = cases.iter().filter(|case| case.state.is_open()).count();
            if open > 0 {
                // A rename concerns the routes of two collections, so a later route may depend on any `stop`.
                let may_defer = !rule.route.stop || events[cases[0].at].op.is_document();
                let matching = rule.finish(&batch, &mut cases, &self.finders[pairs[0].0]);
                match deferral.and_then(|deferral| deferral.budget.as_ref()).filter(|_| may_defer) {
                    Some(budget) => budget.spend(open, matching).await,
                    None => matching.await?,
                }
            }
            for Case { at, state } in cases {
                let (event, routed, was_stopped) = (&events[at], &mut routed[at], stopped[at]);
                // The route's queue tries a failed match again, and may then change the document's membership.
                let is_retried = deferral.is_some() && matches!(state, State::Failed(_)) && rule.tracks_members(event);
                let must_defer = followed.defers(rule, event, state.is_open() || is_retried);
                let state = if must_defer { state } else { followed.apply(rule, event, state, was_stopped) };
                stopped[at] |= rule.route.stop && matches!(state, State::Decided(decision) if decision.is_match());
                match (state, deferral) {
                    (State::Decided(decision), _) if !must_defer => rule.send(event, decision, &mut routed.to),
                    (State::Failed(fault), None) => reject(rule, event, fault, routed),
                    _ => {
                        rule.defer(event, was_stopped, &mut routed.to);
                        deferral.and_then(|deferral| deferral.count.as_ref()).map(Counter::inc);
                    }
                }
            }
        }
        Ok(routed)
    }
}

fn reject(rule: &Rule, event: &Event, fault: Fault, routed: &mut Forward) {
    if !rule.is_addressed(event) {
        return;
    }
    let Conclusion { event, fault } = rule.failed(event, fault);
    if let Some(event) = event {
        rule.send(&event, if event.excluded { Decision::Excluded } else { Decision::NoDocument }, &mut routed.to);
    }
    routed.rejected.extend(fault.map(|fault| (rule.route.id.clone(), fault)));
}
