//! Recognises a source, route or sink under a new name, so that it keeps its id. No I/O.
//!
//! With its id it keeps its queue, checkpoint, pause, dead letters, counts and other state.

use std::collections::HashMap;

use opgate_config::{Matcher, NameScope, Plan, Route, Sink, Source, Start};

type Ids = HashMap<String, String>;

/// The ids of `new`, for [`Plan::assign_ids`]. `ids` is the map that `old` was given.
pub(super) fn next_ids(old: &Plan, ids: &Ids, new: &Plan) -> Ids {
    let (mut ids, mut new) = (ids.clone(), new.clone());
    let shares_a_route = |before: &Source, after: &Source| {
        old.routes_of(&before.name).any(|route| new.routes_of(&after.name).any(|other| is_same_route(route, other)))
    };
    let sources = pair(
        &old.sources,
        &new.sources,
        &[
            &|before, after| before.name == after.name,
            &|before, after| reads_on(before, after) && before.read == after.read && shares_a_route(before, after),
            &|before, after| reads_on(before, after) && shares_a_route(before, after),
            &reads_on,
        ],
    );
    record(&mut ids, NameScope::Sources, &old.sources, &sources, |source| (&source.name, &source.id));
    new.assign_ids(&ids);

    let routes = pair(
        &old.routes,
        &new.routes,
        &[
            &|before, after| before.name == after.name && is_unchanged(before, after),
            &|before, after| is_unchanged(before, after) && before.source_id == after.source_id,
            &is_unchanged,
            &|before, after| before.name == after.name,
            &is_same_route,
        ],
    );
    record(&mut ids, NameScope::Routes, &old.routes, &routes, |route| (&route.name, &route.id));

    for (before, after) in routes {
        let (route_id, known) = (NameScope::Routes.id_of(&after.name, &ids), before.map_or(&[][..], |old| &old.sinks));
        let sinks = pair(
            known,
            &after.sinks,
            &[
                &|before: &Sink, after: &Sink| before.name == after.name && before.has_same_output(after),
                &|before, after| before.kind == after.kind,
                &Sink::has_same_destination,
                // Another kind of sink under the same name needs a queue of its own, since another stage reads it.
                &|before, after| before.name == after.name && before.kind.name() == after.kind.name(),
            ],
        );
        record(&mut ids, NameScope::SinksOf { route_id: &route_id }, known, &sinks, |sink| (&sink.name, &sink.id));
    }
    ids
}

/// Whether `after` can keep the checkpoint of `before`. A source with a new name and a new `start` must start there.
fn reads_on(before: &Source, after: &Source) -> bool {
    before.uri == after.uri && (after.start == before.start || after.start == Start::Now)
}

fn is_unchanged(before: &Route, after: &Route) -> bool {
    let same_sinks = before.sinks.iter().map(|sink| &sink.kind).eq(after.sinks.iter().map(|sink| &sink.kind));
    same_sinks && before.steps == after.steps && has_same_match(before, after)
}

/// A route is the same if it keeps its name, sends overlapping collections to the same destination, or sends the same
/// events to a sink with the same output.
fn is_same_route(before: &Route, after: &Route) -> bool {
    let shares =
        |test: fn(&Sink, &Sink) -> bool| before.sinks.iter().any(|old| after.sinks.iter().any(|new| test(old, new)));
    before.name == after.name
        || (before.may_overlap(after) && shares(Sink::has_same_destination))
        || (has_same_match(before, after) && shares(Sink::has_same_output))
}

/// What `POST /request/db` has added to a route is no part of its config.
fn has_same_match(before: &Route, after: &Route) -> bool {
    Matcher { added: Vec::new(), ..before.matcher.clone() } == after.matcher
}

type Test<'t, T> = &'t dyn Fn(&T, &T) -> bool;

/// Pairs each of `new` with the item of `old` that it continues. The tests are tried in order. A test pairs two items
/// only if the match is unique: neither passes it with any other item that is still unpaired.
fn pair<'p, T>(old: &'p [T], new: &'p [T], tests: &[Test<T>]) -> Vec<(Option<&'p T>, &'p T)> {
    let mut partners: Vec<Option<usize>> = vec![None; new.len()];
    for test in tests {
        let free: Vec<usize> = (0..old.len()).filter(|before| !partners.contains(&Some(*before))).collect();
        let unpaired = (0..new.len()).filter(|after| partners[*after].is_none());
        let candidates = unpaired.flat_map(|after| free.iter().map(move |&before| (before, after)));
        let passing: Vec<_> = candidates.filter(|&(before, after)| test(&old[before], &new[after])).collect();
        for &(before, after) in &passing {
            if passing.iter().filter(|other| other.0 == before || other.1 == after).count() == 1 {
                partners[after] = Some(before);
            }
        }
    }
    partners.into_iter().zip(new).map(|(before, after)| (before.map(|before| &old[before]), after)).collect()
}

/// Gives each of a scope's new names its id. The entry of a removed name stays, so that putting it back finds its
/// dead letters and its state again.
fn record<T>(ids: &mut Ids, scope: NameScope, old: &[T], pairs: &[(Option<&T>, &T)], named: fn(&T) -> (&str, &str)) {
    let kept = || pairs.iter().filter_map(|(before, after)| Some((named((*before)?), named(after).0)));
    for ((former_name, _), _) in kept() {
        ids.remove(&scope.key(former_name));
    }
    ids.extend(kept().map(|((_, id), name)| (scope.key(name), id.to_owned())));
    for (name, _) in pairs.iter().filter(|(before, _)| before.is_none()).map(|(_, added)| named(added)) {
        let is_free = |id: &String| {
            let mut others = ids.iter().filter(|(key, _)| key.starts_with(&scope.key("")) && **key != scope.key(name));
            old.iter().all(|known| named(known).1 != id) && others.all(|(_, taken)| taken != id)
        };
        let suffixed = (2..).map(|number| format!("{name}--{number}"));
        let id = std::iter::once(scope.id_of(name, ids)).chain(suffixed).find(is_free);
        ids.extend(id.map(|id| (scope.key(name), id)));
    }
    ids.retain(|key, id| *key != scope.key(id));
}

#[cfg(test)]
mod tests {
    use opgate_config::ConfigSource;

    use super::*;

    /// Each route is `name collection url`, or `name collection url sink-name`.
    fn plan(source: &str, routes: &[&str]) -> Plan {
        let route = |route: &&str| {
            let parts: Vec<_> = route.split(' ').chain(["rest"]).collect();
            let [name, collection, url, sink, ..] = parts[..] else { panic!("{route}") };
            let sink = format!("{{rest: {{name: {sink}, url: 'http://h/{url}'}}}}");
            format!("{{name: {name}, match: {{namespace: db.{collection}}}, sinks: [{sink}]}}")
        };
        let routes: Vec<_> = routes.iter().map(route).collect();
        let text = format!("sources: {{{source}}}\nroutes: [{}]", routes.join(","));
        Plan::check(&ConfigSource::from_text("test", text)).unwrap()
    }

    fn last_of(plans: impl IntoIterator<Item = Plan>) -> Plan {
        let mut ids = Ids::new();
        let follow = |old: Plan, mut new: Plan| {
            ids = next_ids(&old, &ids, &new);
            new.assign_ids(&ids);
            new
        };
        plans.into_iter().reduce(follow).unwrap()
    }

    fn check(configs: &[&[&str]], addresses: &[&str]) {
        let last = last_of(configs.iter().map(|routes| plan("s: {uri: 'mongodb://h'}", routes)));
        assert_eq!(Vec::from_iter(last.routes.iter().map(|route| route.address(&route.sinks[0]))), addresses);
    }

    #[test]
    fn a_rename_keeps_the_id() {
        check(&[&["a x 1"], &["b x 1"], &["c x 1 hook"]], &["a/rest"]);
        check(&[&["a x 1", "b y 1"], &["d y 1", "c x 1"]], &["b/rest", "a/rest"]);
    }

    #[test]
    fn an_id_follows_the_settings_before_the_name() {
        check(&[&["a x 1", "b y 2"], &["b x 1", "a y 2"]], &["a/rest", "b/rest"]);
        check(&[&["a x 1"], &["a y 2"]], &["a/rest"]);
    }

    #[test]
    fn another_namespace_or_endpoint_is_no_rename() {
        check(&[&["a x 1"], &["b y 1"]], &["b/rest"]);
        check(&[&["a x 1"], &["b x 2"]], &["b/rest"]);
        check(&[&["a x 1"], &["b x 1", "c x 1"]], &["b/rest", "c/rest"]);
    }

    #[test]
    fn a_name_that_is_used_again_gets_an_id_of_its_own() {
        check(&[&["a x 1"], &["b x 1"], &["b x 1", "a y 2"]], &["a/rest", "a--2/rest"]);
        check(&[&["a x 1"], &["b x 1"], &["c z 3"], &["a y 2", "b x 1"]], &["a--2/rest", "a/rest"]);
    }

    #[test]
    fn a_source_keeps_its_id_unless_it_reads_elsewhere_or_from_another_time() {
        let id = |source| last_of([plan("s: {uri: 'mongodb://h'}", &["a x 1"]), plan(source, &["b x 1"])]).sources;
        assert_eq!(id("t: {uri: 'mongodb://h', read: oplog}")[0].id, "s");
        assert_eq!(id("t: {uri: 'mongodb://other'}")[0].id, "t");
        assert_eq!(id("t: {uri: 'mongodb://h', start: earliest}")[0].id, "t");
    }

    #[test]
    fn no_two_routes_ever_share_an_id() {
        for seed in 0..60 {
            let mut random = fastrand::Rng::with_seed(seed);
            let config = |_| {
                let mut names = ["a", "b", "c", "a--2"];
                random.shuffle(&mut names);
                let names = &names[..random.usize(1..=4)];
                let routes = Vec::from_iter(names.iter().map(|name| format!("{name} x{} 1", random.u8(..3))));
                plan("s: {uri: 'mongodb://h'}", &Vec::from_iter(routes.iter().map(String::as_str)))
            };
            let last = last_of(Vec::from_iter((0..8).map(config)));
            let ids: std::collections::HashSet<_> = last.routes.iter().map(|route| &route.id).collect();
            assert_eq!(ids.len(), last.routes.len(), "seed {seed}");
        }
    }
}
