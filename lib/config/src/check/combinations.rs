//! Finds settings that are each valid, but together deliver or count less than they seem to.

use opgate_event::{Op, Part, Template, Transition};

use super::Field;
use crate::{Count, Documents, Plan, Route, Sink, SinkKind, Source};

/// `list` is the config's list of the plan's routes.
pub fn check(list: &Field, plan: &Plan) {
    for (item, route) in list.items().unwrap_or_default().iter().zip(&plan.routes) {
        let entries = item.entries().unwrap_or_default();
        let entry = |name: &str| entries.iter().find(|(key, _)| key.key == name);
        if let Some((key, _)) = entry("match") {
            check_ops(key, route);
            warn_of_state_database(key, route, &plan.state.database);
        }
        if let Some((key, _)) = entry("backfill").filter(|_| route.backfill && route.sinks.iter().all(ignores_reads)) {
            key.warn(
                format!(
                    "a backfill of route `{}` counts nothing, because `count: events` counts only changes",
                    route.name
                ),
                "remove `backfill`, or use `count: documents` on a route without `when`",
            );
        }
        let Some(((_, sinks), source)) = entry("sinks").zip(plan.source(&route.source)) else { continue };
        for (item, sink) in sinks.items().unwrap_or_default().iter().zip(&route.sinks) {
            if route.schedule.is_some() {
                check_scheduled(item, route, sink);
            }
            warn_of_looked_up_sums(item, route, sink, source);
            warn_of_deletes(item, route, sink, source);
        }
    }
}

fn warn_of_state_database(field: &Field, route: &Route, database: &str) {
    if route.matcher.bounds().iter().any(|pattern| pattern.db() == Some(database)) {
        field.warn(
            format!("route `{}` gets nothing from `{database}`, because that is the state database", route.name),
            "give Opgate a database of its own with `state.database`",
        );
    }
}

fn check_ops(field: &Field, route: &Route) {
    let matcher = &route.matcher;
    let is_possible = |transition: &Transition, op: Op| match op {
        Op::Insert => *transition == Transition::Enter,
        Op::Delete => *transition == Transition::Leave,
        _ => true,
    };
    let delivers = matcher.when.iter().any(|when| matcher.ops.iter().any(|op| is_possible(when, *op)));
    if matcher.has_transitions() && !delivers {
        field.report(
            "no event has both one of these `ops` and one of the transitions of `when`",
            "remove `ops`: an insert can only be an `enter`, and a delete only a `leave`",
        );
    } else if route.has_timer() && !matcher.ops.iter().any(|op| op.is_document() && *op != Op::Delete) {
        field.report("none of these `ops` sets a timer", "add `insert` or `update`: a delete only cancels a timer");
    }
}

fn ignores_reads(sink: &Sink) -> bool {
    matches!(&sink.kind, SinkKind::Stats(stats) if stats.count == Count::Events && stats.keep.is_empty())
}

fn check_scheduled(item: &Field, route: &Route, sink: &Sink) {
    if ignores_reads(sink) {
        item.report(
            format!("sink `{}` counts changes, and a route with `schedule` has none", sink.name),
            "move the sink to a route without `schedule`",
        );
    }
    let names_collection = templates(sink).into_iter().any(|(_, it)| uses(it, "db") || uses(it, "collection"));
    if route.matcher.is_empty() && (names_collection || sink.needs.provenance) {
        item.report(
            format!("sink `{}` needs a collection, and a `schedule` with no `match` reads none", sink.name),
            "add `match`, or do without `{db}`, `{collection}` and `format: debezium`",
        );
    }
}

fn warn_of_looked_up_sums(item: &Field, route: &Route, sink: &Sink, source: &Source) {
    let SinkKind::Stats(stats) = &sink.kind else { return };
    let looks_up = match source.documents {
        Documents::Lookup => true,
        Documents::Exact => false,
        Documents::None => route.steps.iter().any(|step| step.fetches_documents()),
    };
    if looks_up && stats.count == Count::Events && !stats.sums.is_empty() && route.matcher.has_op(Op::Update) {
        item.warn(
            format!(
                "sink `{}/{}` sums an update's document as it is looked up later, and if it is gone by then, the update is a dead letter",
                route.name, sink.name
            ),
            format!("set `documents: exact` on source `{}`, or use `count: documents` or `ops: [insert]`", source.name),
        );
    }
}

/// A step or a script may leave deletes out, so a route that has one gets no warning.
fn warn_of_deletes(item: &Field, route: &Route, sink: &Sink, source: &Source) {
    let matcher = &route.matcher;
    let gets_deletes =
        matcher.has_op(Op::Delete) && (!matcher.has_transitions() || matcher.when.contains(&Transition::Leave));
    if !gets_deletes || source.before || !route.steps.is_empty() || matcher.script.is_some() {
        return;
    }
    if let Some((key, _)) = templates(sink).into_iter().find(|(_, template)| uses(template, "document")) {
        item.warn(
            format!("a delete has no document for `{key}`, so each is a dead letter of `{}/{}`", route.name, sink.name),
            format!("leave `delete` out of `ops`, or set `before: true` on source `{}`", source.name),
        );
    }
}

/// The templates of a `kafka` or `nats` sink that every event must fill, each with its key.
fn templates(sink: &Sink) -> Vec<(&'static str, &Template)> {
    let all = match &sink.kind {
        SinkKind::Kafka(kafka) => {
            vec![("topic", Some(&kafka.topic)), ("key", kafka.key.as_ref()), ("value", kafka.message.value.as_ref())]
        }
        SinkKind::Nats(nats) => vec![("subject", Some(&nats.subject)), ("value", nats.message.value.as_ref())],
        _ => Vec::new(),
    };
    all.into_iter().filter_map(|(key, template)| Some((key, template?))).collect()
}

fn uses(template: &Template, name: &str) -> bool {
    template.parts().any(|part| matches!(part, Part::Placeholder { root, .. } if root == name))
}
