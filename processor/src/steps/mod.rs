//! The steps' runtimes, and their registry.

pub mod api;
mod call_once;
mod fields;
mod index;
mod join;
mod lookup;
mod meta;
mod plugin;
mod runtime;
mod scripts;
mod unwind;

use opgate_bus::{Bus, Fault};
use opgate_config::{Plan, Route, Step};
pub use runtime::Runtime;

use self::{call_once::CallOnce, fields::Masking, join::Joining, plugin::Plugin, unwind::Unwind};

/// The runtime of the route's step at this index. With no bus, a step that needs a server has none.
pub fn open(
    route: &Route,
    at: usize,
    bus: Option<&Bus>,
    plan: Option<&Plan>,
) -> Result<Option<Box<dyn Runtime>>, Fault> {
    Ok(Some(match (&route.steps[at], bus) {
        // These run before the chain. See `crate::hold`.
        (Step::Debounce(_) | Step::Timer(_), _) => return Ok(None),
        (Step::Transform(options), _) => Box::new(options.clone()),
        (Step::Map(options), _) => Box::new(options.clone()),
        (Step::Filter(options), _) => Box::new(options.clone()),
        (Step::FullDocument(options), _) => Box::new(options.clone()),
        (Step::Http(options), Some(_)) => Box::new(api::Http::new(route, options)?),
        (Step::Http(options), None) => Box::new(api::StandIn::Http(options.clone().into())),
        (Step::Embed(options), _) => match plan {
            Some(plan) => Box::new(api::Embed::new(plan, route, options)?),
            None => Box::new(api::StandIn::Embed(options.clone().into())),
        },
        (Step::Lookup(options), _) => Box::new(Joining::new(&options.clone().into(), route, at, None)),
        (Step::JoinStep(options), _) => Box::new(Joining::new(options, route, at, plan)),
        (Step::PrivateFields(options), _) => Box::new(Masking::new(options, bus.is_some())?),
        (Step::Unwind(options), _) => Box::new(Unwind::new(options, route, at, bus.zip(plan))?),
        (Step::CallOnce(options), Some(bus)) => Box::new(CallOnce::new(bus, call_once::record(route, at), options)?),
        (Step::Plugin(options), Some(_)) => Box::new(Plugin::new(&route.name, options)?),
        (Step::CallOnce(_) | Step::Plugin(_), None) => return Ok(None),
    }))
}
