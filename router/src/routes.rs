//! A source's routes in order, deciding on a batch of events.

use std::{fmt::Display, sync::Arc};

use opgate_bus::{Fault, Forward};
use opgate_config::Plan;
use opgate_event::{Event, Location, Purpose};
use opgate_script::{Call, Finder};

use crate::{
    Followed,
    route_index::RouteIndexCache,
    rule::{Decision, Rule},
};

pub struct Routes {
    pub(crate) rules: Vec<Rule>,
    route_indexes: RouteIndexCache,
    finder: Arc<dyn Finder>,
}

/// One route's decision on one event. An error makes the event a dead letter for that route.
struct Case {
    at: usize,
    decision: Result<Decision, Fault>,
}

impl Routes {
    /// `finder` runs the MongoDB reads of match scripts.
    pub fn new(plan: &Plan, source: &str, finder: Arc<dyn Finder>) -> Self {
        let own = plan.routes.iter().enumerate().filter(|(_, route)| route.source == source);
        let rules = own.map(|(index, route)| Rule::new(index, route, plan.selection(route))).collect();
        Self { rules, route_indexes: RouteIndexCache::default(), finder }
    }

    /// Where each event goes. It fails only if a script could not read MongoDB, and then `followed` must not be kept.
    pub async fn decide(&self, events: &[Event], followed: &mut Followed) -> Result<Vec<Forward>, Fault> {
        let (mut routed, mut stopped) = (vec![Forward::default(); events.len()], vec![false; events.len()]);
        // Route by route, so that a script gets all its events in one call.
        for pairs in self.route_indexes.pairs(&self.rules, events).chunk_by(|a, b| a.0 == b.0) {
            let rule = &self.rules[pairs[0].0];
            // A route with `stop` can stop an event even if it is not among the event's recipients.
            let heard = pairs.iter().map(|&(_, at)| at).filter(|&at| rule.route.stop || rule.is_addressed(&events[at]));
            let prefilter = |at: usize| match stopped[at] {
                true => Ok(Decision::Excluded),
                false => rule.prefilter(&events[at]).map_err(|reason| fault(rule, &reason, reason.fix())),
            };
            let mut cases: Vec<_> = heard.map(|at| Case { at, decision: prefilter(at) }).collect();
            self.run_script(rule, events, &mut cases).await?;
            for Case { at, mut decision } in cases {
                let event = &events[at];
                if rule.follows && followed.observe(rule, event, decision == Ok(Decision::Matched)) && !stopped[at] {
                    decision = Ok(if rule.route.matcher.wants(event) { Decision::Matched } else { Decision::Ignored });
                }
                stopped[at] |= rule.route.stop && decision == Ok(Decision::Matched);
                match decision {
                    Ok(decision) => rule.send(event, decision, &mut routed[at].to),
                    Err(error) if rule.is_addressed(event) => reject(rule, event, error, &mut routed[at]),
                    Err(_) => {}
                }
            }
        }
        Ok(routed)
    }

    async fn run_script(&self, rule: &Rule, events: &[Event], cases: &mut [Case]) -> Result<(), Fault> {
        let Some(script) = &rule.route.matcher.script else { return Ok(()) };
        let is_open =
            |case: &&mut Case| matches!(case.decision, Ok(so_far) if rule.needs_script(&events[case.at], so_far));
        let open: Vec<_> = cases.iter_mut().filter(is_open).collect();
        let calls = open.iter().map(|case| Call::event(&events[case.at])).collect();
        for (case, answer) in open.into_iter().zip(script.test(calls, Some(&self.finder)).await) {
            match answer {
                Ok(true) => {}
                Ok(false) => case.decision = Ok(Decision::Excluded),
                Err(error) if error.is_outage() => return Err(fault(rule, &error, error.fix())),
                Err(error) => case.decision = Err(fault(rule, &error, error.fix())),
            }
        }
        Ok(())
    }
}

fn reject(rule: &Rule, event: &Event, fault: Fault, routed: &mut Forward) {
    if event.purpose() == Purpose::Verify {
        // Tell the index that the match failed for this document, or a verify would report its copy as an extra.
        let location = Some(Box::new(Location { skip: true, ..Location::default() }));
        return rule.send(&Event { location, ..event.clone() }, Decision::NoDocument, &mut routed.to);
    }
    routed.rejected.push((rule.route.id.clone(), fault));
    // Mirrors get a removal whatever the match says. A replay skips this: they got it when the event first failed.
    if event.op.is_removal() && !event.replayed {
        rule.send(event, Decision::Excluded, &mut routed.to);
    }
}

fn fault(rule: &Rule, error: &dyn Display, fix: &str) -> Fault {
    Fault::new(format!("the match of route `{}`: {error}", rule.route.name)).fix(fix)
}
