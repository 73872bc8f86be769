//! Reads a route's steps, each by its kind.

use super::Fields;
use crate::{Step, grammar::route::STEP};

pub fn steps(route: &Fields) -> Option<Vec<Step>> {
    let mut steps = Vec::new();
    route.list("steps", |item| Step::read(&item.kind(&STEP)?.0, &steps)?.1.map(|step| steps.push(step)))?;
    Some(steps)
}
