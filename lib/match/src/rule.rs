//! One route's decision on an event in its namespaces.

use std::sync::Arc;

use opgate_bus::{Fault, Target};
use opgate_config::{Plan, Route, Sink};
use opgate_event::{Event, Location, Namespace, Op, Purpose, Query, Selection, Transition, Undecided, Verdict};

use crate::searches::Searches;

pub struct Rule {
    /// The route's index in the plan.
    pub index: usize,
    pub route: Route,
    pub(crate) selection: Arc<Selection>,
    /// Limits the threads that run the query. None if it is always quick, and so needs none.
    pub(crate) searches: Option<Searches>,
    /// Whether it has `follow`, and a condition that a document could stop meeting.
    pub follows: bool,
    /// With `when`, its [`Plan::members_key`].
    pub(crate) conditions: u64,
    mirrored: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Matched,
    /// It matches a route with `when`.
    Transition(Transition),
    /// The event passes because it has no document to test. It does not count for `stop` or start `follow`.
    NoDocument,
    /// The document does not belong to the route, so mirrors remove it.
    Excluded,
    /// The document may belong to the route, but this kind of change is not wanted.
    Ignored,
}

/// What becomes of an event whose match is over.
pub struct Conclusion {
    /// The event for the route's steps or sinks. If it is `excluded`, only some sinks get it.
    pub event: Option<Event>,
    /// Why it is a dead letter.
    pub fault: Option<Fault>,
}

impl Rule {
    /// `index` is the route's place in the plan.
    pub fn new(plan: &Plan, index: usize) -> Self {
        let route = &plan.routes[index];
        let matcher = &route.matcher;
        Self {
            index,
            selection: Arc::new(plan.selection(route)),
            searches: matcher.query.as_ref().is_some_and(Query::may_be_slow).then(Searches::new),
            follows: matcher.follow && (matcher.query.is_some() || matcher.script.is_some()),
            conditions: if matcher.has_transitions() { plan.members_key(route) } else { 0 },
            mirrored: route.is_mirrored() || route.has_timer() || route.unwinds(),
            route: route.clone(),
        }
    }

    /// Whether it remembers documents in the state database.
    pub fn has_state(&self) -> bool {
        self.follows || self.route.matcher.has_transitions()
    }

    /// Whether the route has `when`, and the event is about a document. Its case then only says whether the document
    /// meets the conditions, with `NoDocument` for "unknown", and [`Followed::apply`](crate::Followed::apply) decides.
    pub fn tracks_members(&self, event: &Event) -> bool {
        self.route.matcher.has_transitions() && event.op.is_document()
    }

    pub fn covers(&self, namespace: &Namespace) -> bool {
        self.route.matcher.covers(&namespace.db, &namespace.collection)
    }

    /// Whether an event about no document is relevant. A scan marker always is: it has no namespace, only recipients.
    pub fn concerns(&self, event: &Event) -> bool {
        event.op.is_marker() || self.covers(&event.namespace) || event.renamed_to().is_some_and(|to| self.covers(&to))
    }

    /// The query, if a document that fails it can be skipped entirely for this route.
    pub fn required_query(&self) -> Option<&Query> {
        let matcher = &self.route.matcher;
        matcher.query.as_ref().filter(|_| matcher.ids.is_empty() && !self.has_state() && !self.mirrored)
    }

    pub fn is_addressed(&self, event: &Event) -> bool {
        event.recipients.is_none() || self.route.sinks.iter().any(|sink| event.is_for(&self.route.id, &sink.id))
    }

    /// Whether the event can alter the route's state. A change that is not for the route, such as one that its own sink
    /// made, still alters a membership.
    pub fn observes(&self, event: &Event) -> bool {
        self.is_addressed(event) || (self.tracks_members(event) && event.ordinal > 0 && !event.replayed)
    }

    /// Whether the event satisfies `ops` and `changed`. A read that an operator asked for passes whatever the `ops`, but
    /// only at the route that it is for: an earlier route with `stop` must not take it.
    pub(crate) fn wants(&self, event: &Event) -> bool {
        match &event.recipients {
            _ if event.op != Op::Read => self.route.matcher.wants(event),
            Some(to) if to.due > 0 => self.is_addressed(event) && self.route.matcher.wants(event),
            Some(to) if to.members_at > 0 && !to.delivers_members => false,
            Some(to) if to.is_requested && self.is_addressed(event) => true,
            Some(to) if self.route.schedule.is_some() => !to.job.is_empty() && self.is_addressed(event),
            _ => self.route.schedule.is_none() && self.route.matcher.wants(event),
        }
    }

    /// The decision, apart from `script` and `follow`, if the query and the ids cannot change it.
    pub(crate) fn decision_without_query(&self, event: &Event) -> Option<Decision> {
        if event.op.is_marker() {
            return Some(Decision::NoDocument);
        }
        (!self.mirrored && !self.wants(event)).then_some(Decision::Ignored)
    }

    /// The decision on any other event, apart from `script` and `follow`.
    pub(crate) fn decision(&self, event: &Event, verdict: Verdict) -> Result<Decision, Undecided> {
        Ok(match verdict {
            // The tailer has counted this update as undecided. A mirror loses nothing, since the document is gone.
            Verdict::Undecided(Undecided::UnknownField) => Decision::Excluded,
            Verdict::Undecided(reason) => return Err(reason),
            Verdict::Selected if self.has_no_use_for(event) => Decision::Excluded,
            Verdict::Excluded => Decision::Excluded,
            _ if self.mirrored && !self.wants(event) => Decision::Ignored,
            Verdict::Selected => Decision::Matched,
            Verdict::NoDocument => Decision::NoDocument,
        })
    }

    /// A route that only feeds mirrors need not run its steps on an update whose document is gone.
    pub(crate) fn has_no_use_for(&self, event: &Event) -> bool {
        let Route { matcher, sinks, stop, .. } = &self.route;
        let is_gone = event.op == Op::Update && event.document.is_none() && matcher.query.is_some();
        is_gone && !stop && sinks.iter().all(Sink::mirrors)
    }

    /// Whether the script can still change the decision. Even an unwanted update may take a document out of a mirror.
    pub(crate) fn needs_script(&self, event: &Event, decision: Decision) -> bool {
        if self.route.matcher.script.is_none() {
            return false;
        }
        match decision {
            Decision::Matched | Decision::Transition(_) | Decision::NoDocument => !event.op.is_marker(),
            Decision::Ignored => self.mirrored && event.op.is_document(),
            Decision::Excluded => false,
        }
    }

    /// Adds the event for each queue that it goes to.
    pub fn send(&self, event: &Event, decision: Decision, to: &mut Vec<(Target, Event)>) {
        if let Some(excluded) = self.excludes(decision, event) {
            let copy = || Event { excluded, transition: decision.transition(), ..event.clone() };
            self.add(event, |sink| sink.gets(event.op, excluded), copy, to);
        }
    }

    /// Adds the event, undecided, for each queue that it may go to.
    pub fn defer(&self, event: &Event, is_stopped: bool, to: &mut Vec<(Target, Event)>) {
        if !self.is_addressed(event) && self.observes(event) {
            // The route's queue must record it, and deliver nothing.
            return self.defer(&Event { recipients: None, ..event.clone() }, true, to);
        }
        let transition = self.tracks_members(event).then_some(Transition::Pending);
        self.add(event, |_| true, || Event { deferred: true, excluded: is_stopped, transition, ..event.clone() }, to);
    }

    fn add(
        &self,
        event: &Event,
        gets: impl Fn(&Sink) -> bool,
        copy: impl Fn() -> Event,
        to: &mut Vec<(Target, Event)>,
    ) {
        let Route { id, sinks, steps, .. } = &self.route;
        let gets = |&at: &usize| gets(&sinks[at]) && event.is_for(id, &sinks[at].id);
        let (mut recipients, route) = ((0..sinks.len()).filter(gets), self.index);
        // Most events go to one queue, and a vector would otherwise begin with room for four.
        let mut push = |target| {
            if to.is_empty() {
                to.reserve_exact(1);
            }
            to.push((target, copy()));
        };
        if steps.is_empty() {
            recipients.for_each(|sink| push(Target::Sink { route, sink }));
        } else if recipients.next().is_some() || self.route.moves_timer(event) || self.route.may_remove_items(event) {
            push(Target::Steps { route });
        }
    }

    /// The event as the route passes it on, if it does.
    pub(crate) fn passed(&self, event: &Event, decision: Decision) -> Option<Event> {
        let transition = decision.transition();
        self.excludes(decision, event).map(|excluded| Event { excluded, deferred: false, transition, ..event.clone() })
    }

    /// Whether the event goes on as an excluded one. None if it does not go on.
    fn excludes(&self, decision: Decision, event: &Event) -> Option<bool> {
        match decision {
            Decision::Matched | Decision::Transition(_) | Decision::NoDocument => Some(false),
            Decision::Ignored if self.route.may_change_date(event) => Some(false),
            Decision::Ignored if !event.op.is_removal() => None,
            Decision::Ignored | Decision::Excluded => Some(true),
        }
    }

    pub fn failed(&self, event: &Event, fault: Fault) -> Conclusion {
        if event.purpose() == Purpose::Verify {
            // Tell the index that the match failed for this document, or a verify would report its copy as an extra.
            let location = Some(Box::new(Location { skip: true, failed: true, ..Location::default() }));
            let event = self.passed(&Event { location, ..event.clone() }, Decision::NoDocument);
            return Conclusion { event, fault: None };
        }
        // Mirrors get a removal whatever the match says. A replay skips this: they got it when the event first failed.
        let is_passed = event.op.is_removal() && !event.replayed;
        Conclusion { event: self.passed(event, Decision::Excluded).filter(|_| is_passed), fault: Some(fault) }
    }
}

impl Decision {
    /// Whether it counts for `stop`.
    pub fn is_match(self) -> bool {
        matches!(self, Self::Matched | Self::Transition(_))
    }

    fn transition(self) -> Option<Transition> {
        if let Self::Transition(transition) = self { Some(transition) } else { None }
    }
}
