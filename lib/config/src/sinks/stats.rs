//! Warns of what a `stats` sink cannot count on a source with `documents: none`.

use opgate_event::Op;

use crate::check::field::Field;
use crate::{Count, Route, SinkKind, Stats, Step};

/// `sinks` is the route's list of them.
pub fn warn_without_documents(sinks: &Field, route: &Route) {
    if !route.matcher.has_op(Op::Update) {
        return;
    }
    let before_lookup = route.steps.split(|step| *step == Step::FullDocument).next().unwrap_or_default();
    let skipped = before_lookup.iter().find(|step| step.shapes_documents());
    let has_lookup = before_lookup.len() < route.steps.len();
    for sink in &route.sinks {
        let SinkKind::Stats(stats) = &sink.kind else { continue };
        if let Some(loss) = loss(stats, skipped, has_lookup) {
            sinks.warn(
                format!(
                    "source `{}` has `documents: none`, so in sink `{}/{}` {loss}",
                    route.source, route.name, sink.name
                ),
                "make `full_document` the route's first step, or set `documents: lookup`",
            );
        }
    }
}

/// `skipped` is a step that an update passes while it has no document.
fn loss(stats: &Stats, skipped: Option<&Step>, has_lookup: bool) -> Option<String> {
    let reads_fields = stats.time.is_some() || !stats.dimensions.is_empty();
    Some(match (stats.count, skipped) {
        (_, Some(step)) if has_lookup => format!("an update is counted without passing the `{}` step", step.name()),
        _ if has_lookup => return None,
        (Count::Documents, Some(step)) => {
            format!("an update cannot pass the `{}` step, and leaves its document where it was counted", step.name())
        }
        (Count::Events, _) if reads_fields => "an update counts at its own time, with every dimension null".to_owned(),
        _ if !stats.keep.is_empty() => "an update leaves the fields of `keep` as they were".to_owned(),
        _ => return None,
    })
}
