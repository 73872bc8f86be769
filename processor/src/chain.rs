//! A route's steps in order, and which sinks get each event afterwards.

use std::sync::Arc;

use opgate_bus::{Bus, Failure, Fault};
use opgate_config::{Plan, Route};
use opgate_event::{Event, Purpose};
use opgate_script::{Finder, Found, Search};

use crate::{
    batch::{self, Slot},
    steps::{self, Runtime},
};

pub struct Chain {
    route: Route,
    /// Each with its name for messages, and whether it gets the events that are only for the records of joins.
    steps: Vec<(String, Box<dyn Runtime>, bool)>,
    finder: Arc<dyn Finder>,
}

/// What became of one event, or of one of those that a step made of it.
#[derive(Debug)]
pub struct Processed {
    pub event: Event,
    /// Indexes into the route's `sinks`. A failed delete still goes to the mirrors, so `failure` can be set too.
    pub sinks: Vec<usize>,
    pub failure: Option<Failure>,
}

impl Chain {
    /// Connects to nothing yet. A route may have no steps while its queue drains.
    pub(crate) fn open(bus: &Bus, plan: &Plan, route: &Route) -> Result<Self, Fault> {
        let source = plan.source(&route.source).ok_or_else(|| Fault::new("the route's source is not in the config"))?;
        Self::new(route, Some(bus), Some(plan), opgate_mongo::source_finder(&source.uri))
    }

    /// The steps as they run in production, but with no server: MongoDB looks empty, and `call_once` and `plugin`
    /// pass every event on.
    pub fn offline(route: &Route) -> Self {
        Self::reading(route, empty_finder())
    }

    /// As [`Self::offline`], but MongoDB is read through the finder.
    pub fn reading(route: &Route, finder: Arc<dyn Finder>) -> Self {
        Self::new(route, None, None, finder).expect("only a step that needs a server can fail to open")
    }

    fn new(route: &Route, bus: Option<&Bus>, plan: Option<&Plan>, finder: Arc<dyn Finder>) -> Result<Self, Fault> {
        let mut steps = Vec::new();
        for (at, step) in route.steps.iter().enumerate() {
            steps.extend(
                steps::open(route, at, bus, plan)?
                    .map(|runtime| (format!("step {} ({})", at + 1, step.name()), runtime, route.links_depend_on(at))),
            );
        }
        Ok(Self { route: route.clone(), steps, finder })
    }

    pub fn route(&self) -> &Route {
        &self.route
    }

    /// Whether calls must not overlap.
    pub(crate) fn is_serial(&self) -> bool {
        self.steps.iter().any(|(_, step, _)| step.is_serial())
    }

    /// The results in order. Each event has one, unless a step has made several of it.
    pub async fn run(&self, events: Vec<Event>) -> Vec<Processed> {
        self.run_numbered(events).await.0.into_iter().map(|(_, processed)| processed).collect()
    }

    /// As [`Self::run`] for one event. It also names the step that excluded all of it, if one did.
    pub async fn run_one(&self, event: Event) -> (Vec<Processed>, Option<&str>) {
        let (results, excluded_by) = self.run_numbered(vec![event]).await;
        (results.into_iter().map(|(_, processed)| processed).collect(), excluded_by)
    }

    /// Each result with the index of its event, and the step after which all were excluded.
    pub(crate) async fn run_numbered(&self, events: Vec<Event>) -> (Vec<(usize, Processed)>, Option<&str>) {
        let (is_alone, mut excluded_by) = (events.len() == 1, None);
        let mut slots: Vec<_> = events.into_iter().enumerate().map(|(at, event)| Slot::new(at, event)).collect();
        for (name, step, is_for_links) in &self.steps {
            let were_excluded = slots.iter().all(|slot| slot.event.excluded);
            let taken: Vec<_> = slots
                .iter_mut()
                .filter(|slot| (*is_for_links || !slot.event.is_for_links()) && self.takes(&**step, slot))
                .collect();
            let count = taken.len();
            if count == 0 {
                continue;
            }
            step.run(name, &self.finder, taken).await;
            if is_alone {
                self.isolate(name, &**step, &mut slots, count).await;
            }
            batch::expand(&mut slots);
            batch::hold_back_followers(&mut slots);
            if !were_excluded && slots.iter().all(|slot| slot.event.excluded) {
                excluded_by = excluded_by.or(Some(name.as_str()));
            }
        }
        (slots.into_iter().map(|slot| (slot.input(), self.conclude(slot))).collect(), excluded_by)
    }

    /// The runner cannot split a batch of one event. So if the step has refused some of the `count` slots that it got,
    /// each is tried by itself, and is a dead letter if it is refused then.
    async fn isolate(&self, name: &str, step: &dyn Runtime, slots: &mut [Slot], count: usize) {
        for slot in slots.iter_mut().filter(|slot| matches!(slot.failure, Some(Failure::SplitBatch(_)))) {
            if count > 1 {
                slot.failure = None;
                step.run(name, &self.finder, vec![&mut *slot]).await;
            }
            if let Some(Failure::SplitBatch(fault)) = &slot.failure {
                slot.failure = Some(Failure::DeadLetter(fault.clone()));
            }
        }
    }

    fn takes(&self, step: &dyn Runtime, slot: &Slot) -> bool {
        let event = &slot.event;
        let goes_on = match &slot.failure {
            None => true,
            Some(Failure::DeadLetter(_)) => step.takes_failed(event),
            Some(_) => false,
        };
        let is_excluded = event.excluded || event.op.is_marker();
        goes_on && !slot.is_replaced() && (!is_excluded || step.takes_excluded()) && step.applies_to(&self.route, event)
    }

    fn conclude(&self, slot: Slot) -> Processed {
        let is_replaced = slot.is_replaced();
        let Slot { mut event, mut failure, .. } = slot;
        if event.is_for_links() {
            failure.take_if(|failure| matches!(failure, Failure::DeadLetter(_)));
        }
        if is_replaced || event.is_for_links() {
            return Processed { event, sinks: Vec::new(), failure };
        }
        if let Some(Failure::DeadLetter(_)) = failure {
            if event.purpose() == Purpose::Verify {
                // Tell the sink that the document cannot be verified, or it would report its copy as an extra.
                let location = event.location.get_or_insert_default();
                (location.skip, location.failed) = (true, true);
                failure = None;
            } else if event.op.is_removal() && !event.replayed {
                event.excluded = true;
                return Processed { sinks: self.route.recipients(&event).collect(), event, failure };
            }
        }
        let sinks = if failure.is_none() { self.route.recipients(&event).collect() } else { Vec::new() };
        Processed { event, sinks, failure }
    }
}

/// A MongoDB that holds nothing.
pub fn empty_finder() -> Arc<dyn Finder> {
    Arc::new(Empty)
}

struct Empty;

impl Finder for Empty {
    fn aggregate(&self, _: Search) -> Found<'_> {
        Box::pin(async { Ok(Vec::new()) })
    }
}
