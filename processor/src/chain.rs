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
    /// Each with its name for messages.
    steps: Vec<(String, Box<dyn Runtime>)>,
    finder: Arc<dyn Finder>,
}

/// What became of one event.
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
                    .map(|runtime| (format!("step {} ({})", at + 1, step.name()), runtime)),
            );
        }
        Ok(Self { route: route.clone(), steps, finder })
    }

    pub fn route(&self) -> &Route {
        &self.route
    }

    /// One result for each event, in order.
    pub async fn run(&self, events: Vec<Event>) -> Vec<Processed> {
        let mut slots: Vec<_> = events.into_iter().map(|event| Slot { event, failure: None }).collect();
        for (name, step) in &self.steps {
            let taken: Vec<_> = slots.iter_mut().filter(|slot| self.takes(&**step, slot)).collect();
            if !taken.is_empty() {
                step.run(name, &self.finder, taken).await;
                batch::hold_back_followers(&mut slots);
            }
        }
        let alone = slots.len() == 1;
        slots.into_iter().map(|slot| self.conclude(slot, alone)).collect()
    }

    /// As [`Self::run`] for one event. It also names the step that excluded the event, if one did.
    pub async fn run_one(&self, event: Event) -> (Processed, Option<&str>) {
        let (mut slot, mut excluded_by) = (Slot { event, failure: None }, None);
        for (name, step) in &self.steps {
            if self.takes(&**step, &slot) {
                let was_excluded = slot.event.excluded;
                step.run(name, &self.finder, vec![&mut slot]).await;
                excluded_by = excluded_by.or((slot.event.excluded && !was_excluded).then_some(name.as_str()));
            }
        }
        (self.conclude(slot, true), excluded_by)
    }

    fn takes(&self, step: &dyn Runtime, Slot { event, failure }: &Slot) -> bool {
        let is_excluded = event.excluded || event.op.is_marker();
        failure.is_none() && (!is_excluded || step.takes_excluded()) && step.applies_to(&self.route, event)
    }

    fn conclude(&self, Slot { mut event, mut failure }: Slot, alone: bool) -> Processed {
        if let Some(Failure::SplitBatch(fault)) = failure.as_ref().filter(|_| alone) {
            failure = Some(Failure::DeadLetter(fault.clone()));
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
