//! A route's steps in order, and which sinks get each event afterwards.

use std::sync::Arc;

use opgate_bus::{Bus, Failure, Fault};
use opgate_config::{Filter, Map, Plan, Route, Step, Transform};
use opgate_event::{Event, Op, Purpose};
use opgate_script::{Finder, Found, Search};

use crate::{
    batch::{self, Slot},
    steps::{self, CallOnce, Plugin},
};

pub struct Chain {
    route: Route,
    links: Vec<Link>,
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

/// The runtime state of one step.
struct Link {
    /// For messages.
    name: String,
    server: Option<Server>,
}

enum Server {
    CallOnce(Box<CallOnce>),
    Plugin(Box<Plugin>),
}

impl Chain {
    /// Connects to nothing yet. A route may have no steps while its queue drains.
    pub(crate) fn open(bus: &Bus, plan: &Plan, route: &Route) -> Result<Self, Fault> {
        let mut chain = Self::offline(route);
        let source = plan.source(&route.source).ok_or_else(|| Fault::new("the route's source is not in the config"))?;
        chain.finder = opgate_mongo::source_finder(&source.uri);
        let mut calls = 0..;
        for (link, step) in chain.links.iter_mut().zip(&route.steps) {
            link.server = match step {
                Step::CallOnce(options) => {
                    let record = format!("call-once.{}.{}", route.id, calls.next().unwrap_or(0));
                    Some(Server::CallOnce(CallOnce::new(bus, record, options)?.into()))
                }
                Step::Plugin(options) => Some(Server::Plugin(Plugin::new(&route.name, options)?.into())),
                _ => None,
            };
        }
        Ok(chain)
    }

    /// The steps as they run in production, but with no server: MongoDB looks empty, and `call_once` and `plugin`
    /// pass every event on.
    pub fn offline(route: &Route) -> Self {
        let link =
            |(at, step): (usize, &Step)| Link { name: format!("step {} ({})", at + 1, step.name()), server: None };
        Self { route: route.clone(), links: route.steps.iter().enumerate().map(link).collect(), finder: empty_finder() }
    }

    pub fn route(&self) -> &Route {
        &self.route
    }

    /// One result for each event, in order.
    pub async fn run(&self, events: Vec<Event>) -> Vec<Processed> {
        let mut slots: Vec<_> = events.into_iter().map(|event| Slot { event, failure: None }).collect();
        for (link, step) in self.links.iter().zip(&self.route.steps) {
            let taken: Vec<_> = slots.iter_mut().filter(|slot| self.takes(step, slot)).collect();
            if !taken.is_empty() {
                self.apply(link, step, taken).await;
                batch::hold_back_followers(&mut slots);
            }
        }
        let alone = slots.len() == 1;
        slots.into_iter().map(|slot| self.conclude(slot, alone)).collect()
    }

    fn takes(&self, step: &Step, slot: &Slot) -> bool {
        let event = &slot.event;
        match step {
            // Every event that reaches a sink waits: even a delete can create the index that the call should set up.
            Step::CallOnce(_) => {
                slot.failure.is_none()
                    && event.purpose() != Purpose::Verify
                    && self.route.recipients(event).next().is_some()
            }
            _ if !slot.is_open() => false,
            Step::Transform(_) => self.payload_is_read(event),
            Step::Map(Map { namespaces, .. }) | Step::Filter(Filter { namespaces, .. }) => {
                let (db, collection) = (&event.namespace.db, &event.namespace.collection);
                event.document.is_some()
                    && (namespaces.is_empty() || namespaces.iter().any(|pattern| pattern.matches(db, collection)))
            }
            Step::FullDocument(_) => event.op == Op::Update && event.document.is_none(),
            Step::Lookup(_) => event.document.is_some(),
            Step::Plugin(_) => true,
        }
    }

    async fn apply(&self, Link { name, server }: &Link, step: &Step, slots: Vec<&mut Slot>) {
        let finder = &self.finder;
        match (step, server) {
            (Step::Transform(Transform { script, ignore_null }), _) => {
                steps::transform(name, script, *ignore_null, finder, slots).await
            }
            (Step::Map(Map { script, .. }), _) => steps::map(name, script, finder, slots).await,
            (Step::Filter(Filter { script, .. }), _) => steps::filter(name, script, finder, slots).await,
            (Step::FullDocument(_), _) => steps::full_document(name, finder, slots).await,
            (Step::Lookup(options), _) => steps::lookup(name, options, finder, slots).await,
            (_, Some(Server::CallOnce(call))) => call.gate(name, slots).await,
            (_, Some(Server::Plugin(plugin))) => plugin.process(name, slots).await,
            (Step::CallOnce(_) | Step::Plugin(_), None) => {}
        }
    }

    /// Whether anything reads the payload. Mirrors ignore it on a removal, so a transform for them could only fail.
    fn payload_is_read(&self, event: &Event) -> bool {
        !event.op.is_removal()
            || self.route.recipients(event).any(|sink| !self.route.sinks[sink].mirrors())
            || self.route.steps.iter().any(|step| matches!(step, Step::Plugin(_)))
    }

    fn conclude(&self, Slot { mut event, mut failure }: Slot, alone: bool) -> Processed {
        if let Some(Failure::SplitBatch(fault)) = failure.as_ref().filter(|_| alone) {
            failure = Some(Failure::DeadLetter(fault.clone()));
        }
        if let Some(Failure::DeadLetter(_)) = failure {
            if event.purpose() == Purpose::Verify {
                // Tell the sink that the document cannot be verified, or it would report its copy as an extra.
                event.location.get_or_insert_default().skip = true;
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
