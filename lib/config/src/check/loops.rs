//! Finds the routes whose `mongo` sinks can set each other off without end, and mirrors that would copy themselves.

use opgate_event::Op;

use super::Field;
use crate::{MongoMode, MongoSink, NamespacePattern, Route, Source};

/// `list` is the config's list of these routes.
pub fn check(list: &Field, routes: &[Route], sources: &[Source]) {
    let writers: Vec<_> = (0..routes.len()).filter(|&at| writes(&routes[at]).next().is_some()).collect();
    let source_of = |route: &Route| sources.iter().find(|source| source.name == route.source);
    let mut triggered = vec![Vec::new(); routes.len()];
    for &from in &writers {
        let is_triggered =
            |to: &usize| source_of(&routes[*to]).is_some_and(|it| triggers(&routes[from], &routes[*to], it));
        triggered[from] = writers.iter().copied().filter(is_triggered).collect();
    }
    let items = list.items().unwrap_or_default();
    for (at, item) in items.iter().enumerate().filter(|(at, _)| writers.contains(at)) {
        let route = &routes[at];
        if let Some(source) = source_of(route) {
            writes(route).filter(|sink| sink.is_mirror()).for_each(|sink| check_mirror(item, route, sink, source));
        }
        if let Some(cycle) = cycle_from(at, &triggered) {
            let names: Vec<_> = cycle.into_iter().map(|at| routes[at].name.as_str()).collect();
            item.warn(
                format!("the writes of these routes can trigger each other without end: `{}`", names.join("` -> `")),
                "narrow a route's `namespace` or `ops`, or write `# nowarn` on this line if a match or a script ends the loop",
            );
        }
    }
}

fn writes(route: &Route) -> impl Iterator<Item = &MongoSink> {
    route.sinks.iter().filter_map(|sink| sink.kind.mongo_writes())
}

/// Whether a write of `from` can cause an event of `to`, which reads `source`.
fn triggers(from: &Route, to: &Route, source: &Source) -> bool {
    writes(from).filter(|sink| sink.uri.origin() == source.uri.origin()).any(|sink| {
        let ops: &[Op] = if sink.mode == MongoMode::Insert {
            &[Op::Insert]
        } else {
            &[Op::Insert, Op::Update, Op::Replace, Op::Delete]
        };
        let takes_change = from.name != to.name && ops.iter().any(|op| to.matcher.has_op(*op));
        // A related document is read again for every route, even for the one that wrote.
        let causes_read = |target: &NamespacePattern| {
            let mut related = source.relate.iter().filter(|it| target.matches(&it.from.db, &it.from.collection));
            let is_related = related.any(|it| to.matcher.covers(&it.to.db, &it.to.collection));
            (is_related && to.matcher.has_op(Op::Read)) || (from.name != to.name && to.may_join(target))
        };
        sink.targets(from).iter().any(|target| (takes_change && to.may_watch(target)) || causes_read(target))
    })
}

/// The shortest way from `start` back to it through later routes, so that a loop is reported at its first route.
fn cycle_from(start: usize, triggered: &[Vec<usize>]) -> Option<Vec<usize>> {
    let (mut paths, mut seen) = (std::collections::VecDeque::from([vec![start]]), vec![false; triggered.len()]);
    while let Some(path) = paths.pop_front() {
        for &next in &triggered[path[path.len() - 1]] {
            if next == start {
                return Some([path, vec![start]].concat());
            }
            if next > start && !std::mem::replace(&mut seen[next], true) {
                paths.push_back([&path[..], &[next]].concat());
            }
        }
    }
    None
}

/// The publisher refuses the cases that only the variables' values or the collections' names reveal.
fn check_mirror(item: &Field, route: &Route, sink: &MongoSink, source: &Source) {
    let is_certain = |target: &NamespacePattern| {
        let is_one = target.db().and(target.collection()).is_some();
        route.may_watch(target) && (is_one || route.matcher.bounds().contains(target))
    };
    let has_variable = sink.collection.text().written().contains("${");
    if sink.uri == source.uri && !has_variable && sink.targets(route).iter().any(is_certain) {
        item.report(
            format!("route `{}` would mirror into a collection that it watches", route.name),
            "give the sink another `collection` or `uri`",
        );
    }
}
