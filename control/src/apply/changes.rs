//! What one plan changes in another. No I/O.

use opgate_config::{Plan, Route};
use opgate_proto::v1::Change;

pub(super) fn between(old: Option<&Plan>, new: &Plan) -> Vec<Change> {
    let sources = |plan: &Plan| plan.sources.iter().map(|source| (source.name.clone(), source.clone())).collect();
    let routes = |plan: &Plan| {
        plan.routes.iter().map(|route| (route.name.clone(), Route { sinks: Vec::new(), ..route.clone() })).collect()
    };
    let sinks = |plan: &Plan| {
        let all = plan.routes.iter().flat_map(|route| route.sinks.iter().map(move |sink| (route, sink)));
        all.map(|(route, sink)| (format!("{}/{}", route.name, sink.name), sink.clone())).collect()
    };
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

/// The routes that both have, in the order of `plan`.
fn order<'p>(plan: &'p Plan, other: &Plan) -> Vec<&'p str> {
    plan.routes.iter().map(|route| route.name.as_str()).filter(|name| other.route(name).is_some()).collect()
}

fn compare<T: PartialEq>(kind: &str, old: Vec<(String, T)>, new: Vec<(String, T)>) -> Vec<Change> {
    let present = new.iter().filter_map(|(name, value)| match old.iter().find(|(known, _)| known == name) {
        None => Some(change("add", kind, name)),
        Some((_, before)) => (before != value).then(|| change("change", kind, name)),
    });
    let removed = old.iter().filter(|(name, _)| new.iter().all(|(kept, _)| kept != name));
    present.chain(removed.map(|(name, _)| change("remove", kind, name))).collect()
}

fn change(action: &str, kind: &str, name: &str) -> Change {
    Change { action: action.to_owned(), kind: kind.to_owned(), name: name.to_owned() }
}

#[cfg(test)]
mod tests {
    use opgate_config::Bundle;

    use super::*;

    fn check(old: &[(&str, &str)], new: &[(&str, &str)], expected: &[&str]) {
        let plan = |routes: &[(&str, &str)]| {
            let route =
                |(name, sinks): &(&str, &str)| format!("{{name: {name}, match: {{namespace: a.b}}, sinks: [{sinks}]}}");
            let routes: Vec<_> = routes.iter().map(route).collect();
            let text = format!("sources: {{s: {{uri: 'mongodb://h'}}}}\nroutes: [{}]", routes.join(","));
            Plan::check(&Bundle::from_text("test", text)).unwrap()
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
        check(&[a], &[b], &["add route b", "remove route a", "add sink b/log", "remove sink a/log"]);
        check(&[a, b], &[b, a], &["change settings order"]);
    }
}
