//! Reads a sink's name. The module of its kind reads its options.

use super::Field;
use crate::{Sink, SinkKind, Step, grammar::route::SINK};

/// `taken` holds the names of the route's earlier sinks.
pub fn sink(item: &Field, steps: &[Step], taken: &mut Vec<String>) -> Option<Sink> {
    let (options, beside) = item.kind(&SINK)?;
    let (fields, kind) = SinkKind::read(&options, steps)?;
    let name = match (beside.as_ref().and_then(|item| item.given("name")), fields.given("name")) {
        (Some(_), Some(second)) => second.fail("this sink has two names", "keep one of the two"),
        (Some(field), None) | (None, Some(field)) => field.name(),
        (None, None) => Some(options.key.clone()),
    }?;
    if taken.contains(&name) {
        return item.fail(format!("duplicate sink name `{name}` in this route"), "give each sink a `name` of its own");
    }
    taken.push(name.clone());
    kind.map(|kind| Sink { id: name.clone(), name, needs: kind.needs(), kind })
}
