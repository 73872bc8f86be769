//! Reads a sink's name and its queue's limit. The module of its kind reads the other options.

use super::Field;
use crate::{Sink, SinkKind, Step, WhenFull, grammar::route::SINK};

/// `taken` holds the names of the route's earlier sinks.
pub fn sink(item: &Field, steps: &[Step], taken: &mut Vec<String>) -> Option<Sink> {
    let (options, beside) = item.kind(&SINK)?;
    let (fields, kind) = SinkKind::read(&options, steps)?;
    // None after reporting a key that stands both beside the kind and among its options.
    let shared = |key: &str, twice: &str| match (beside.as_ref().and_then(|item| item.given(key)), fields.given(key)) {
        (Some(_), Some(second)) => second.fail(format!("this sink has two {twice}"), "keep one of the two"),
        (first, second) => Some(first.or(second).cloned()),
    };
    let max_queue_size = shared("max_queue_size", "values of `max_queue_size`")
        .and_then(|field| field.map_or(Some(None), |field| field.size().map(Some)));
    let when_full = shared("when_full", "values of `when_full`").and_then(|field| {
        let choice = field.map_or(Some(0), |field| field.choice(&["wait", "skip"]))?;
        Some([WhenFull::Wait, WhenFull::Skip][choice])
    });
    let name = shared("name", "names")?.map_or_else(|| Some(options.key.clone()), |field| field.name())?;
    if taken.contains(&name) {
        return item.fail(format!("duplicate sink name `{name}` in this route"), "give each sink a `name` of its own");
    }
    taken.push(name.clone());
    let (kind, max_queue_size, when_full) = (kind?, max_queue_size?, when_full?);
    Some(Sink { id: name.clone(), name, needs: kind.needs(), kind, max_queue_size, when_full })
}
