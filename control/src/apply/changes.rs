//! The differences between two plans. No I/O.

use std::collections::HashMap;

use opgate_config::{Plan, Route, Sink, SinkKind, Source, WhenFull};
use opgate_proto::v1::Change;

/// A source, a route or a sink, with the names and ids left out of its settings.
struct Entry<T> {
    id: String,
    name: String,
    /// For a sink, its name without the route's.
    own_name: String,
    settings: T,
}

pub(super) fn between(old: Option<&Plan>, new: &Plan) -> Vec<Change> {
    let mut changes = [
        compare("source", old.map(sources).unwrap_or_default(), sources(new)),
        compare("route", old.map(routes).unwrap_or_default(), routes(new)),
        compare("sink", old.map(sinks).unwrap_or_default(), sinks(new)),
    ]
    .concat();
    if let Some(old) = old {
        let settings = [
            ("bus", old.bus != new.bus),
            ("state", old.state != new.state),
            ("order", order(old, new) != order(new, old)),
        ];
        changes.extend(
            settings.iter().filter(|(_, differs)| *differs).map(|(name, _)| change("change", "settings", name)),
        );
    }
    changes
}

fn sources(plan: &Plan) -> Vec<Entry<Source>> {
    let entry = |source: &Source| Entry {
        id: source.id.clone(),
        name: source.name.clone(),
        own_name: source.name.clone(),
        settings: Source { name: String::new(), ..source.clone() },
    };
    plan.sources.iter().map(entry).collect()
}

fn routes(plan: &Plan) -> Vec<Entry<Route>> {
    let entry = |route: &Route| Entry {
        id: route.id.clone(),
        name: route.name.clone(),
        own_name: route.name.clone(),
        settings: Route { name: String::new(), source: String::new(), sinks: Vec::new(), ..route.clone() },
    };
    plan.routes.iter().map(entry).collect()
}

fn sinks(plan: &Plan) -> Vec<Entry<(SinkKind, Option<u64>, WhenFull)>> {
    let entry = |(route, sink): (&Route, &Sink)| Entry {
        id: route.address(sink),
        name: format!("{}/{}", route.name, sink.name),
        own_name: sink.name.clone(),
        settings: (sink.kind.clone(), sink.max_queue_size, sink.when_full),
    };
    plan.routes.iter().flat_map(|route| route.sinks.iter().map(move |sink| (route, sink))).map(entry).collect()
}

/// The routes that both have, in the order of `plan`.
fn order<'p>(plan: &'p Plan, other: &Plan) -> Vec<&'p str> {
    plan.routes.iter().map(|route| route.id.as_str()).filter(|id| other.route_by_id(id).is_some()).collect()
}

fn compare<T: PartialEq>(kind: &str, old: Vec<Entry<T>>, new: Vec<Entry<T>>) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut unpaired: HashMap<_, _> = old.iter().map(|before| (&before.id, before)).collect();
    for after in &new {
        let Some(before) = unpaired.remove(&after.id) else {
            changes.push(change("add", kind, &after.name));
            continue;
        };
        if before.own_name != after.own_name {
            changes.push(Change { former_name: before.name.clone(), ..change("rename", kind, &after.name) });
        }
        if before.settings != after.settings {
            changes.push(change("change", kind, &after.name));
        }
    }
    let removed = old.iter().filter(|before| unpaired.contains_key(&before.id));
    changes.extend(removed.map(|before| change("remove", kind, &before.name)));
    changes
}

fn change(action: &str, kind: &str, name: &str) -> Change {
    Change { action: action.to_owned(), kind: kind.to_owned(), name: name.to_owned(), former_name: String::new() }
}

#[cfg(test)]
mod tests {
    use opgate_config::ConfigSource;

    use super::*;

    fn check(old: &[(&str, &str)], new: &[(&str, &str)], expected: &[&str]) {
        let plan = |routes: &[(&str, &str)]| {
            let route =
                |(name, sinks): &(&str, &str)| format!("{{name: {name}, match: {{namespace: a.b}}, sinks: [{sinks}]}}");
            let routes: Vec<_> = routes.iter().map(route).collect();
            let text = format!("sources: {{s: {{uri: 'mongodb://h'}}}}\nroutes: [{}]", routes.join(","));
            Plan::check(&ConfigSource::from_text("test", text)).unwrap()
        };
        let changes = between(Some(&plan(old)), &plan(new));
        let lines: Vec<_> = changes.iter().map(|c| format!("{} {} {}", c.action, c.kind, c.name)).collect();
        assert_eq!(lines, expected);
    }

    #[test]
    fn only_what_differs_is_listed() {
        let (a, b) = (("a", "log: {}"), ("b", "log: {}"));
        check(&[a, b], &[a, b], &[]);
        check(&[a], &[("a", "log: {note: x}")], &["change sink a/log"]);
        check(&[a], &[("a", "log: {when_full: skip}")], &["change sink a/log"]);
        check(&[a], &[b], &["add route b", "remove route a", "add sink b/log", "remove sink a/log"]);
        check(&[a, b], &[b, a], &["change settings order"]);
    }
}
