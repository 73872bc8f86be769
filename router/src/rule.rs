//! One route's decision on an event in its namespaces.

use opgate_bus::Target;
use opgate_config::{Route, Sink};
use opgate_event::{Event, Namespace, Op, Query, Selection, Undecided, Verdict};

pub(crate) struct Rule {
    /// The route's index in the plan.
    pub index: usize,
    pub route: Route,
    selection: Selection,
    /// Whether it has `follow`, and a condition that a document could stop meeting.
    pub follows: bool,
    mirrored: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Matched,
    /// The event passes because it has no document to test. It does not count for `stop` or start `follow`.
    NoDocument,
    /// The document does not belong to the route, so mirrors remove it.
    Excluded,
    /// The document may belong to the route, but this kind of change is not wanted.
    Ignored,
}

impl Rule {
    pub fn new(index: usize, route: &Route, selection: Selection) -> Self {
        let matcher = &route.matcher;
        Self {
            index,
            selection,
            follows: matcher.follow && (matcher.query.is_some() || matcher.script.is_some()),
            mirrored: route.is_mirrored(),
            route: route.clone(),
        }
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
        matcher.query.as_ref().filter(|_| matcher.ids.is_empty() && !self.follows && !self.mirrored)
    }

    pub fn is_addressed(&self, event: &Event) -> bool {
        event.recipients.is_none() || self.route.sinks.iter().any(|sink| event.is_for(&self.route.id, &sink.id))
    }

    /// The decision from every condition except `script` and `follow`.
    pub fn prefilter(&self, event: &Event) -> Result<Decision, Undecided> {
        if event.op.is_marker() {
            return Ok(Decision::NoDocument);
        }
        let wanted = self.route.matcher.wants(event);
        if !wanted && !self.mirrored {
            return Ok(Decision::Ignored);
        }
        Ok(match self.selection.judge(event) {
            // The tailer has counted this update as undecided. A mirror loses nothing, since the document is gone.
            Verdict::Undecided(Undecided::UnknownField) => Decision::Excluded,
            Verdict::Undecided(reason) => return Err(reason),
            Verdict::Selected if self.has_no_use_for(event) => Decision::Excluded,
            Verdict::Excluded => Decision::Excluded,
            _ if !wanted => Decision::Ignored,
            Verdict::Selected => Decision::Matched,
            Verdict::NoDocument => Decision::NoDocument,
        })
    }

    /// A route that only feeds mirrors need not run its steps on an update whose document is gone.
    fn has_no_use_for(&self, event: &Event) -> bool {
        let Route { matcher, sinks, stop, .. } = &self.route;
        let is_gone = event.op == Op::Update && event.document.is_none() && matcher.query.is_some();
        is_gone && !stop && sinks.iter().all(Sink::mirrors)
    }

    /// Whether the script can still change the decision. Even an unwanted update may take a document out of a mirror.
    pub fn needs_script(&self, event: &Event, prefiltered: Decision) -> bool {
        match prefiltered {
            Decision::Matched | Decision::NoDocument => !event.op.is_marker(),
            Decision::Ignored => self.mirrored && event.op.is_document(),
            Decision::Excluded => false,
        }
    }

    /// Adds the event for each queue that it goes to.
    pub fn send(&self, event: &Event, decision: Decision, to: &mut Vec<(Target, Event)>) {
        let excluded = match decision {
            Decision::Matched | Decision::NoDocument => false,
            Decision::Ignored if !event.op.is_removal() => return,
            Decision::Ignored | Decision::Excluded => true,
        };
        let Route { id, sinks, steps, .. } = &self.route;
        let gets = |&at: &usize| sinks[at].gets(event.op, excluded) && event.is_for(id, &sinks[at].id);
        let (mut recipients, route) = ((0..sinks.len()).filter(gets), self.index);
        let copy = || Event { excluded, ..event.clone() };
        if steps.is_empty() {
            to.extend(recipients.map(|sink| (Target::Sink { route, sink }, copy())));
        } else if recipients.next().is_some() {
            to.push((Target::Steps { route }, copy()));
        }
    }
}
