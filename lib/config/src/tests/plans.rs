//! The plans that valid configs produce.

use std::time::Duration;

use bson::{Bson, oid::ObjectId, rawdoc};

use super::*;
use crate::{Deletes, Destination, EnvString, ResolveError, SinkKind, Step};

pub const WHOLE: &str = include_str!("whole.yaml");

#[test]
fn every_part_is_read_with_no_variable_set() {
    let plan = check(WHOLE).unwrap_or_else(|problems| panic!("{problems}"));
    assert_eq!((plan.bus.replicas, plan.bus.max_queue_size), (3, 16 << 20));
    assert_eq!(plan.sources[0].uri.resolve(), Err(ResolveError::Unset("MONGO_URI".into())));
    let route = plan.route("paid").unwrap();
    let oid = ObjectId::parse_str("66f1c0ffee0000000000002a").unwrap();
    assert_eq!(route.matcher.ids, [Bson::Int32(42), "123456789012345678901234".into(), oid.into()]);
    assert!(route.matcher.query.as_ref().unwrap().matches(&rawdoc! {"at": bson::DateTime::MAX, "n": 5}).unwrap());
    let names: Vec<_> = route.sinks.iter().map(|sink| sink.name.as_str()).collect();
    assert_eq!(names, ["rest", "second", "search", "stats", "log"]);
    let SinkKind::Rest(second) = &route.sinks[1].kind else { panic!() };
    assert_eq!((&*second.method, second.batch, second.concurrency), ("PUT", Some(50), 64));
    assert_eq!(
        (second.endpoint.timeout, second.endpoint.rate_limit.unwrap().per),
        (Duration::from_secs(30), Duration::from_secs(60))
    );
    let Step::CallOnce(call) = &route.steps[2] else { panic!() };
    assert_eq!(call.body.as_ref().unwrap().written(), r#"{"settings":{"number_of_shards":2}}"#);
    assert_eq!(**plan.tests[0].event.key.as_ref().unwrap(), *rawdoc! {"_id": 1});
    assert_eq!(plan.tests[0].expect[0].results[0].body, Some(serde_json::Value::Null));
}

#[test]
fn a_file_from_any_editor_gives_the_same_plan_and_carries_its_scripts() {
    let directory = tempfile::tempdir().unwrap();
    let text = format!("{SOURCE}routes:\n- name: r\n  match: {{namespace: a.b, file: keep.js}}\n  sinks: [log]\n");
    std::fs::write(directory.path().join("keep.js"), "\u{feff}export default e => `${e.op}` == 'insert'\r\n").unwrap();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let configs = [text.into_bytes(), windows.into_bytes(), utf16].map(|bytes| {
        std::fs::write(directory.path().join("opgate.yaml"), bytes).unwrap();
        ConfigSource::read(directory.path().join("opgate.yaml")).unwrap()
    });
    drop(directory);
    assert!(configs.iter().all(|config| *config == configs[0]));
    assert!(Plan::check(&configs[0]).unwrap().routes[0].matcher.script.as_ref().unwrap().source().contains("${e.op}"));
}

#[test]
fn variables_resolve_late_and_print_as_written() {
    for (written, resolved) in [
        ("a-${CARGO_PKG_NAME}-z", "a-opgate-config-z"),
        ("${UNSET:-http://h/{db}}/x", "http://h/{db}/x"),
        ("$${CARGO_PKG_NAME} costs $5", "${CARGO_PKG_NAME} costs $5"),
    ] {
        assert_eq!(EnvString::new(written).resolve().unwrap(), resolved);
    }
    assert_eq!(EnvString::new("https://user:hunter2@${HOST}:8443/secret?key=1").origin(), "https://${HOST}:8443");
    let SinkKind::Rest(rest) = route(&with_sink("rest: {url: 'http://h/${CARGO_PKG_NAME}/{op}'}")).sinks.remove(0).kind
    else {
        panic!()
    };
    let Destination::Url(url) = rest.destination else { panic!() };
    assert_eq!(url.to_string(), "http://h");
    assert_eq!(url.resolve().unwrap().prefix(), "http://h/opgate-config/");
}

#[test]
fn deletes_are_stateful_where_a_document_can_choose_its_location() {
    for (steps, options, expected) in [
        ("", "index: '{db}', id: '{key._id}'", Deletes::Stateless),
        ("", "routing: '{document.shop}'", Deletes::Stateful),
        ("", "join: {field: f, name: n, parent: '{document.p}'}", Deletes::Stateful),
        ("", "index: '{document.a}', deletes: stateless", Deletes::Stateless),
        ("map: {script: 'd => d'}", "", Deletes::Stateless),
        ("map: {script: 'd => ({_meta_monstache: {index: d.a}})'}", "", Deletes::Stateful),
        ("plugin: {url: 'http://h'}", "", Deletes::Stateful),
    ] {
        let keys =
            format!("match: {{namespace: a.b}}, steps: [{steps}], sinks: [elastic: {{url: 'http://h', {options}}}]");
        let SinkKind::Elastic(elastic) = route(&with_route(&keys)).sinks.remove(0).kind else { panic!() };
        assert_eq!(elastic.deletes, expected, "{keys}");
    }
}

#[test]
fn a_regex_bounds_the_databases_only_when_it_is_anchored() {
    for (regex, bounds) in
        [(r"^shop\.o", "shop.*"), (r"^(a|b)\.x$", "a.* b.*"), (r"shop\.o", "*.*"), (r"^a\.x|b", "*.*")]
    {
        let matcher = route(&with_match(&format!("namespace_regex: '{regex}'"))).matcher;
        assert_eq!(matcher.bounds().iter().map(ToString::to_string).collect::<Vec<_>>().join(" "), bounds);
        assert_eq!(matcher.covers("other", ""), bounds == "*.*");
    }
}

#[test]
fn a_watched_database_joins_the_route_once() {
    let mut plan = check(&with_match(r"namespace_regex: '^a\.', exclude_regex: log")).unwrap();
    assert_eq!([plan.watch("r", "shop\n").unwrap(), plan.watch("r", "shop.*").unwrap()], [true, false]);
    let matcher = &plan.routes[0].matcher;
    assert_eq!(
        [("shop", "x"), ("a", "x"), ("a", "log"), ("b", "x")].map(|(db, c)| matcher.covers(db, c)),
        [true, true, false, false]
    );
    assert!(plan.watch("r", "a/b").is_err() && plan.watch("gone", "shop").is_err());
}

#[test]
fn a_queue_limit_stands_beside_the_kind_or_among_its_options() {
    for (item, expected) in [
        ("log", (None, crate::WhenFull::Wait)),
        ("{log: {max_queue_size: 2MiB, when_full: skip}}", (Some(2 << 20), crate::WhenFull::Skip)),
        ("{max_queue_size: 2MiB, stats: {when_full: skip}}", (Some(2 << 20), crate::WhenFull::Skip)),
    ] {
        let sink = route(&with_sink(item)).sinks.remove(0);
        assert_eq!((sink.max_queue_size, sink.when_full), expected, "{item}");
    }
}
