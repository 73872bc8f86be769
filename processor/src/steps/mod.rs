//! The steps' runtimes, and their registry.

mod call_once;
mod index;
mod lookup;
mod meta;
mod plugin;
mod runtime;
mod scripts;

use opgate_bus::{Bus, Fault};
use opgate_config::{Route, Step};
pub use runtime::Runtime;

use self::{call_once::CallOnce, plugin::Plugin};

/// The runtime of the route's step at this index. With no bus, a step that needs a server has none.
pub fn open(route: &Route, at: usize, bus: Option<&Bus>) -> Result<Option<Box<dyn Runtime>>, Fault> {
    Ok(Some(match (&route.steps[at], bus) {
        (Step::Transform(options), _) => Box::new(options.clone()),
        (Step::Map(options), _) => Box::new(options.clone()),
        (Step::Filter(options), _) => Box::new(options.clone()),
        (Step::FullDocument(options), _) => Box::new(options.clone()),
        (Step::Lookup(options), _) => Box::new(options.clone()),
        (Step::CallOnce(options), Some(bus)) => Box::new(CallOnce::new(bus, call_once::record(route, at), options)?),
        (Step::Plugin(options), Some(_)) => Box::new(Plugin::new(&route.name, options)?),
        (Step::CallOnce(_) | Step::Plugin(_), None) => return Ok(None),
    }))
}
