//! Reads a route's steps, each by its kind.

use opgate_event::Op;

use super::Fields;
use crate::{Step, grammar::route::STEP};

pub fn steps(route: &Fields) -> Option<Vec<Step>> {
    let mut steps = Vec::new();
    route.list("steps", |item| Step::read(&item.kind(&STEP)?.0, &steps)?.1.map(|step| steps.push(step)))?;
    Some(steps)
}

/// A refresh is a `read` event, so a route without that op gets none.
pub fn warn_of_stale_joins(route: &Fields, steps: &[Step], ops: &[Op]) {
    let is_stale = !ops.contains(&Op::Read) && steps.iter().any(|step| step.as_join().is_some());
    if let Some(field) = route.given("steps").filter(|_| is_stale) {
        let help = "add `read` to `ops`, if a change to the joined collection should send its documents again";
        field.warn("`join` refreshes nothing, since the route's `ops` lack `read`", help);
    }
}
