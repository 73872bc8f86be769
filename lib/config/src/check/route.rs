//! Reads a route, and checks that its match, steps and sinks are consistent.

use opgate_event::Op;

use super::{Field, Fields, Names, matcher, schedule, sink, source, step};
use crate::{DEFAULT_OPS, Matcher, Route, Sink, Step, grammar::route as grammar};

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
    let (schedule, is_scheduled) = (fields.optional("schedule", schedule::schedule), fields.has("schedule"));
    if is_scheduled {
        schedule::refuse_keys_for_changes(&fields, conditions.as_ref());
    }
    let ops = if is_scheduled { Some(vec![Op::Read]) } else { conditions.as_ref().and_then(matcher::ops) };
    let matcher = match &conditions {
        Some(conditions) => matcher::matcher(conditions, name.as_deref().unwrap_or_default(), ops.clone()),
        None if fields.has("match") || (fields.has_unknown_keys() && !is_scheduled) => None,
        None if is_scheduled => Some(Matcher { ops: vec![Op::Read], ..Matcher::default() }),
        None => item.fail("`match` is missing", "add `match`, which chooses the route's events, or `schedule`"),
    };
    let stop = fields.read("stop", Field::flag);
    let backfill = fields.read("backfill", Field::flag);
    if backfill == Some(true) && ops.as_ref().is_some_and(|ops| !ops.contains(&Op::Read)) {
        let help = "add `read` to `ops`: that is how the existing documents arrive";
        fields.get("backfill")?.report("`backfill` needs `read` in the route's `ops`", help);
    }
    let steps = step::steps(&fields);
    steps.iter().zip(&ops).for_each(|(steps, ops)| step::warn_of_stale_joins(&fields, steps, ops));
    let sinks = sinks(&fields, ops.as_deref(), steps.as_deref().unwrap_or_default());
    let sink_names =
        name.iter().flat_map(|route| sinks.iter().flatten().map(move |sink| format!("{route}/{}", sink.name)));
    names.sinks.extend(sink_names);
    let route = Route {
        id: name.clone()?,
        name: name?,
        source_id: source.clone()?,
        source: source?,
        matcher: matcher?,
        schedule: schedule?,
        stop: stop?,
        backfill: backfill?,
        steps: steps?,
        sinks: sinks?,
    };
    crate::steps::check_holding_step(&fields, &route, names.without_documents.contains(&route.source));
    if let Some(steps) = fields.given("steps") {
        route.check_unwind(steps, names.without_documents.contains(&route.source));
        super::step_paths::check(steps, &route);
    }
    super::step_paths::check_sinks(&fields.get("sinks")?, &route);
    if names.without_documents.contains(&route.source) {
        needs_documents(&fields, &route);
        warn_without_documents(&fields.get("sinks")?, &route);
    }
    let given = |key| conditions.as_ref()?.given(key);
    if let Some(query) = given("query").filter(|_| !names.with_before.contains(&route.source)) {
        warn_of_untested_deletes(query, &route);
    }
    if let Some(when) = given("when") {
        check_transitions(when, &route, names.without_documents.contains(&route.source));
    }
    Some(route)
}

fn check_transitions(when: &Field, route: &Route, is_without_documents: bool) {
    if let Some(sink) = route.sinks.iter().find(|sink| sink.keeps_documents()) {
        when.report(
            format!("sink `{}` keeps documents, so it needs every change, and not only transitions", sink.name),
            "move the sink to a route without `when`",
        );
    }
    if is_without_documents && route.matcher.script.is_some() {
        when.report(
            format!(
                "`when` needs a document for the match's script, but source `{}` has `documents: none`",
                route.source
            ),
            "set `documents: lookup`, or write the condition as a `query`",
        );
    }
}

/// Without a pre-image, a delete is delivered whatever the query says. Only a sink that keeps documents expects that.
fn warn_of_untested_deletes(query: &Field, route: &Route) {
    let Route { matcher, source, .. } = route;
    let selects = matcher.query.as_ref().is_some_and(|query| !query.source().is_empty());
    let Some(sink) = route.sinks.iter().find(|sink| !sink.keeps_documents()) else { return };
    if !selects || !matcher.has_op(Op::Delete) || matcher.has_state() || route.has_timer() || route.unwinds() {
        return;
    }
    let others: Vec<_> = matcher.ops.iter().filter(|op| **op != Op::Delete).map(|op| op.name()).collect();
    let without_deletes = match (route.is_mirrored(), others.is_empty()) {
        (true, _) => format!("move `{}` to a route whose `ops` lack `delete`", sink.name),
        (false, true) => "remove `query`".to_owned(),
        (false, false) => format!("write `ops: [{}]`", others.join(", ")),
    };
    query.warn(
        format!("a delete has no document to test `query` on, so sink `{}/{}` gets every delete", route.name, sink.name),
        format!("{without_deletes}, or get only the matching deletes with `follow: true`, or with `before: true` on source `{source}`"),
    );
}

/// An update without its document would fail the match and be removed from a mirror, or leave nothing to index.
fn needs_documents(fields: &Fields, route: &Route) {
    let Route { matcher, source, steps, .. } = route;
    let Some(sink) = route.sinks.iter().find(|sink| sink.keeps_documents()) else { return };
    let (lack, way_out) = if matcher.query.is_some() || matcher.script.is_some() {
        ("its match has no document to test on an update", "select with `full_document` and `filter` steps")
    } else if !route.rescans(sink) && !steps.iter().any(|step| step.fetches_documents()) {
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

/// Warns of what each sink loses on a source with `documents: none`. `sinks` is the route's list of them.
fn warn_without_documents(sinks: &Field, route: &Route) {
    if !route.matcher.has_op(Op::Update) {
        return;
    }
    let before_lookup = route.steps.split(|step| step.fetches_documents()).next().unwrap_or_default();
    let skipped = before_lookup.iter().find(|step| step.shapes_documents());
    let has_lookup = before_lookup.len() < route.steps.len();
    for sink in &route.sinks {
        if let Some(loss) = sink.kind.loss_without_documents(skipped, has_lookup) {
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

fn sinks(route: &Fields, ops: Option<&[Op]>, steps: &[Step]) -> Option<Vec<Sink>> {
    let list = route.get("sinks")?;
    let mut taken = Vec::new();
    let sinks = list.each(|item| {
        let sink = sink::sink(item, steps, &mut taken)?;
        if let Some((ops, way_out)) = ops.zip(sink.needs.mirror) {
            needs_every_change(item, &sink, ops, way_out);
        }
        Some(sink)
    })?;
    if sinks.is_empty() { list.fail("`sinks` is empty", "add one, such as `- log: {}`") } else { Some(sinks) }
}

/// A mirror that missed one kind of change would silently drift from its collection.
fn needs_every_change(item: &Field, sink: &Sink, ops: &[Op], way_out: &str) {
    let missing: Vec<_> = DEFAULT_OPS.iter().filter(|op| !ops.contains(op)).map(|op| op.name()).collect();
    if !missing.is_empty() {
        item.report(
            format!("sink `{}` mirrors its route, but the route's `ops` lack `{}`", sink.name, missing.join("`, `")),
            format!("add them, remove `ops`, or give the sink `{way_out}`"),
        );
    }
}
