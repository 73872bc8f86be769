//! What a step implements in order to run.

use std::{pin::Pin, sync::Arc};

use opgate_config::Route;
use opgate_event::Event;
use opgate_script::Finder;

use crate::batch::Slot;

pub type Running<'a> = Pin<Box<dyn Future<Output = ()> + Send + 'a>>;

pub trait Runtime: Send + Sync {
    /// Whether the step has anything to do for this event.
    fn applies_to(&self, route: &Route, event: &Event) -> bool;

    /// Whether it also gets scan markers, and events that were excluded.
    fn takes_excluded(&self) -> bool {
        false
    }

    /// Whether it also gets this event, which an earlier step has made a dead letter. A delete, and a read of a
    /// verify, then still go to the mirrors.
    fn takes_failed(&self, _event: &Event) -> bool {
        false
    }

    /// Whether an event's result depends on earlier events of other documents. The route then runs one call at a time.
    fn is_serial(&self) -> bool {
        false
    }

    /// Gets its slots all at once, and edits, fails or replaces them in place. `step` is its name in messages.
    fn run<'a>(&'a self, step: &'a str, finder: &'a Arc<dyn Finder>, slots: Vec<&'a mut Slot>) -> Running<'a>;
}
