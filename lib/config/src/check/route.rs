//! Reads a route, and holds its match, steps and sinks to each other.

use opgate_event::Op;

use super::{Field, Fields, Names, matcher, sink, source, step};
use crate::{DEFAULT_OPS, Route, Sink, SinkKind, Step, grammar::route as grammar, sinks::stats};

pub fn route(item: &Field, names: &mut Names) -> Option<Route> {
    let fields = item.section(&grammar::ROUTE)?;
    let name = fields.read("name", |field| match field.name()? {
        name if names.routes.contains(&name) => {
            field.fail(format!("duplicate route name `{name}`"), "give each route a name of its own")
        }
        name => Some(name),
    });
    names.routes.extend(name.clone());
    let source = source::chosen(&fields, names);
    let conditions = fields.read("match", |field| field.section(&grammar::MATCH));
    let ops = conditions.as_ref().and_then(matcher::ops);
    let matcher = conditions
        .as_ref()
        .and_then(|conditions| matcher::matcher(conditions, name.as_deref().unwrap_or_default(), ops.clone()));
    let stop = fields.read("stop", Field::flag);
    let backfill = fields.read("backfill", Field::flag);
    if backfill == Some(true) && ops.as_ref().is_some_and(|ops| !ops.contains(&Op::Read)) {
        let help = "add `read` to `ops`: that is how the existing documents arrive";
        fields.get("backfill")?.report("`backfill` needs `read` in the route's `ops`", help);
    }
    let steps = fields.list("steps", step::step);
    let relocates = steps.iter().flatten().any(Step::may_relocate);
    let sinks = sinks(&fields, ops.as_deref(), relocates);
    let sink_names =
        name.iter().flat_map(|route| sinks.iter().flatten().map(move |sink| format!("{route}/{}", sink.name)));
    names.sinks.extend(sink_names);
    let route = Route {
        id: name.clone()?,
        name: name?,
        source_id: source.clone()?,
        source: source?,
        matcher: matcher?,
        stop: stop?,
        backfill: backfill?,
        steps: steps?,
        sinks: sinks?,
    };
    if names.without_documents.contains(&route.source) {
        needs_documents(&fields, &route);
        stats::warn_without_documents(&fields.get("sinks")?, &route);
    }
    if let Some(query) = conditions?.given("query").filter(|_| !names.with_before.contains(&route.source)) {
        warn_of_unjudged_deletes(query, &route);
    }
    Some(route)
}

/// Without a pre-image, a delete is delivered whatever the query says. Only a sink that keeps documents expects that.
fn warn_of_unjudged_deletes(query: &Field, route: &Route) {
    let Route { matcher, source, .. } = route;
    let selects = matcher.query.as_ref().is_some_and(|query| !query.source().is_empty());
    let Some(sink) = route.sinks.iter().find(|sink| !sink.keeps_documents()) else { return };
    if !selects || !matcher.has_op(Op::Delete) || matcher.follow {
        return;
    }
    let others: Vec<_> = matcher.ops.iter().filter(|op| **op != Op::Delete).map(|op| op.name()).collect();
    let without_deletes = match (route.is_mirrored(), others.is_empty()) {
        (true, _) => format!("move `{}` to a route whose `ops` lack `delete`", sink.name),
        (false, true) => "remove `query`".to_owned(),
        (false, false) => format!("write `ops: [{}]`", others.join(", ")),
    };
    query.warn(
        format!("a delete has no document for `query` to judge, so sink `{}/{}` gets every delete", route.name, sink.name),
        format!("{without_deletes}, or get only the matching deletes with `follow: true`, or with `before: true` on source `{source}`"),
    );
}

/// An update without its document would fail the match and so leave a mirror, or have nothing to put in an index.
fn needs_documents(fields: &Fields, route: &Route) {
    let Route { matcher, source, steps, .. } = route;
    let Some(sink) = route.sinks.iter().find(|sink| sink.keeps_documents()) else { return };
    let (lack, way_out) = if matcher.query.is_some() || matcher.script.is_some() {
        ("its match cannot judge an update", "select with `full_document` and `filter` steps")
    } else if !route.rescans(sink) && !steps.contains(&Step::FullDocument) {
        ("an update brings none", "add a `full_document` step")
    } else {
        return;
    };
    if matcher.has_op(Op::Update) {
        fields.whole.report(
            format!("sink `{}` keeps documents, but {lack}: source `{source}` has `documents: none`", sink.name),
            format!("set `documents: lookup`, or {way_out}"),
        );
    }
}

fn sinks(route: &Fields, ops: Option<&[Op]>, steps_relocate: bool) -> Option<Vec<Sink>> {
    let list = route.get("sinks")?;
    let mut taken = Vec::new();
    let sinks = list.each(|item| {
        let sink = sink::sink(item, steps_relocate, &mut taken)?;
        if let Some(ops) = ops.filter(|_| sink.mirrors()) {
            needs_every_change(item, &sink, ops);
        }
        Some(sink)
    })?;
    if sinks.is_empty() { list.fail("`sinks` is empty", "add one, such as `- log: {}`") } else { Some(sinks) }
}

/// A mirror that missed one kind of change would drift from its collection in silence.
fn needs_every_change(item: &Field, sink: &Sink, ops: &[Op]) {
    let missing: Vec<_> = DEFAULT_OPS.iter().filter(|op| !ops.contains(op)).map(|op| op.name()).collect();
    if !missing.is_empty() {
        let way_out = if matches!(sink.kind, SinkKind::Stats(_)) { "count: events" } else { "deletes: ignore" };
        item.report(
            format!("sink `{}` mirrors its route, but the route's `ops` lack `{}`", sink.name, missing.join("`, `")),
            format!("add them, remove `ops`, or give the sink `{way_out}`"),
        );
    }
}
