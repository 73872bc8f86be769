//! The options of `join` and `fields`.

use super::{check, route, with_route};

fn with_steps(steps: &str) -> String {
    with_route(&format!("match: {{namespace: a.b}}, steps: [{steps}], sinks: [log]"))
}

#[test]
fn mistakes_are_named() {
    for (steps, saying) in [
        ("join: {from: c, as: d, limit: 2}", "`limit` needs `many: true`"),
        ("join: {from: c, as: d, many: true, group: {n: {$sum: 1}}}", "together with `group`"),
        ("join: {from: c, as: d, group: {n: {$summ: 1}}}", "did you mean `$sum`"),
        ("join: {from: c, as: d, group: {_id: {$sum: 1}}}", "a name for a field"),
        ("join: {from: c, as: d, sort: {n: up}}", "a direction"),
        ("fields: {}", "needs `exclude` or `include`"),
        ("fields: {exclude: a, include: b}", "together with `exclude`"),
        ("fields: {hash: a}", "`hash` needs `key`"),
        ("fields: {hash: a, key: ''}", "empty"),
        ("fields: {exclude: _id}", "`_id` cannot be hidden"),
        ("fields: {exclude: 'a.*.b'}", "a plain path"),
        ("transform: {script: 'e => e'}, fields: {exclude: a}", "before `transform`"),
        ("fields: {exclude: a}, full_document", "would bring back"),
    ] {
        let problems = check(&with_steps(steps)).unwrap_err().to_string();
        assert!(problems.contains(saying), "{steps}: {problems}");
    }
}

#[test]
fn a_path_that_finds_nothing_gets_a_warning() {
    let product =
        bson::rawdoc! {"_id": 1, "name": "a", "cost": 1, "categoryId": 1, "variants": [{"sku": "a", "cost": 1}]};
    for (steps, saying) in [
        ("UNWIND, fields: {exclude: variants.cost}", "write `variant.cost`"),
        ("fields: {exclude: variant.cost}, UNWIND", "write `variants.cost`"),
        ("UNWIND, fields: {exclude: variant.cots}", "has `variants.cots`"),
        ("fields: {exclude: document.cost}", "write `cost`"),
        ("fields: {exclude: 'cost, name'}", "write a list"),
        ("fields: {exclude: cost, namespace: b}", "nothing is hidden"),
        ("fields: {exclude: categoryId}, join: {from: c, local_field: categoryId, as: d}", "after `join`"),
        ("join: {from: c, local_field: categoryID, as: d}", "has `categoryID`"),
        ("join: {from: c, as: d, group: {s: {$avg: stars}}}", "is given a constant"),
        ("unwind: {path: variant, id: '{document.variant.sku}'}", "has `variant`"),
        ("embed: {url: 'http://h', model: m, text: '{document.nmae}', as: v}", "has `nmae`"),
        ("join: {from: c, as: d}, UNWIND, fields: {exclude: [cost, variant.cost, d.x], namespace: a.b}", ""),
    ] {
        let steps = steps.replace("UNWIND", "unwind: {path: variants, as: variant, id: '{document.variant.sku}'}");
        let mut warnings = check(&with_steps(&steps)).unwrap().warnings;
        let mut sample = warnings.new_sample("r");
        sample.add(&product);
        warnings.revise(&sample);
        let lines = warnings.lines();
        assert_eq!(lines.len(), usize::from(!saying.is_empty()), "{steps}: {lines:?}");
        assert!(lines.concat().contains(saying), "{steps}: {lines:?}");
    }
}

#[test]
fn a_join_knows_the_paths_that_it_uses() {
    let used = |options: &str| {
        let route = route(&with_steps(&format!("join: {{from: c, as: d, {options}}}")));
        route.steps[0].as_join().unwrap().used_paths().map(|paths| paths.join(" "))
    };
    assert_eq!(used("fields: [a], sort: {b: 1}, query: {c.d: 1}").unwrap(), "_id a b c.d");
    assert_eq!(used("foreign_field: f, group: {n: {$top: {sortBy: {a: 1}, output: [$b.c]}}}").unwrap(), "f a b.c");
    assert_eq!(used("group: {all: {$push: $$ROOT}}"), None);
    assert_eq!(used("many: true"), None);
}

#[test]
fn only_a_stored_field_is_searched() {
    let steps = "filter: {script: 'd => true'}, join: {from: c, local_field: x, as: d}, \
                 join: {from: c, local_field: d.x, as: e}, map: {script: 'd => d'}, join: {from: c, as: f}";
    let plan = check(&with_steps(steps)).unwrap();
    let joins = plan.live_joins(&plan.routes[0]);
    assert_eq!(Vec::from_iter(joins.iter().map(|join| join.searched.is_some())), [true, false, false]);
}

#[test]
fn recording_links_runs_only_the_steps_that_the_joins_depend_on() {
    let needed = |steps: &str| {
        let route = route(&with_steps(steps));
        Vec::from_iter((0..route.steps.len()).map(|at| route.links_depend_on(at)))
    };
    let (call, map, join) = ("http: {url: 'http://h', as: x}", "map: {script: 'd => d'}", "join: {from: c, as: d}");
    assert_eq!(needed(&[call, join, map].join(", ")), [false, true, false]);
    assert_eq!(needed(&[call, map, join, call].join(", ")), [true, true, true, false]);
}

#[test]
fn a_join_starts_no_timer() {
    let plan = check(&with_steps("timer: {after: 1h}, join: {from: c, foreign_field: f, as: d}")).unwrap();
    assert!(plan.live_joins(&plan.routes[0]).is_empty());
}
