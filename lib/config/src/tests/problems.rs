//! Each mistake is reported once, where it is, with its fix.

use proptest::prelude::*;

use super::*;

#[track_caller]
fn refused(text: &str, saying: &str) {
    let problems = check(text).expect_err(text);
    assert!(problems.0.len() == 1 && problems.to_string().contains(saying), "{text:.300}\n{problems}");
}

#[test]
fn all_problems_are_reported_at_once_in_order() {
    let text = "\
sources:
  shop:
    uri: mongodb://localhost
    documents: exakt
routes:
  - name: a b
    match:
      namspace: shop.orders
      ops: [insrt]
    steps:
      - transform: {script: 'e => {'}
    sinks:
      - rest: {url: 'localhost/x', timeout: 30}
      - elastic: {}
";
    let problems = check(text).unwrap_err();
    let positions: Vec<_> = problems.0.iter().map(|problem| (problem.line, problem.column)).collect();
    assert_eq!(positions, [(4, 16), (6, 11), (8, 7), (9, 13), (11, 29), (13, 21), (13, 45), (14, 18)], "{problems}");
    let expected = "error: unknown key `namspace`\n  --> opgate.yaml:8:7\n  help: did you mean `namespace`?";
    assert_eq!(problems.0[2].to_string(), expected);
}

#[test]
fn sources_are_checked() {
    for (keys, saying) in [
        ("read: oplog, before: true", "cannot serve pre-images"),
        ("read: oplog, documents: exact", "cannot serve `documents: exact`"),
        ("read: oplog, pipeline: {stream: [{$match: {}}]}", "cannot serve a pipeline"),
        ("start: yesterday", "RFC 3339"),
        ("start: 1950-01-01T00:00:00Z", "between 1970"),
        ("pipeline: {read: [{$out: x}]}", "only read"),
        ("pipeline: {stream: [{$lookup: {}}]}", "does not run `$lookup`"),
        ("pipeline: {read: [], script: '() => []'}", "together with"),
        ("relate: [{from: a.b, to: a.b}]", "cycle"),
        ("relate: [{from: a.b, to: a.c}, {from: a.d, to: a.b}, {from: a.c, to: a.d}]", "cycle"),
        ("relate: [{from: 'a.*', to: a.c}]", "no wildcard"),
    ] {
        refused(&with_source(keys), saying);
    }
    refused("sources: {s: {uri: 'localhost:27017'}}\nroutes: []", "mongodb://");
    refused("sources: {s: {url: 'mongodb://h'}}\nroutes: []", "did you mean `uri`?");
    refused(&format!("{SOURCE}routes: []\nbus: {{max_queue_size: 100KiB}}"), "from 1MiB");
    refused(&format!("{SOURCE}routes: []\nbus: {{max_queue_size: 9999999}}"), "its unit");
    refused(&with_sink("{log: {max_queue_size: 100KiB}}"), "from 1MiB");
    refused(&with_sink("{when_full: skip, log: {when_full: wait}}"), "two values of `when_full`");
    refused(&with_sink("{log: {when_full: skipp}}"), "did you mean `skip`");
}

#[test]
fn matches_are_checked() {
    for (keys, saying) in [
        ("ops: [insert]", "`namespace` or `namespace_regex`"),
        ("namespace: []", "is empty"),
        ("namespace: 'a b.c'", "cannot contain"),
        ("namespace_regex: 'a('", "unclosed group"),
        ("namespace: a.b, query: {a: {$near: 1}}", "$near"),
        ("namespace: a.b, query: {a: {$oid: xyz}}", "Extended JSON"),
        ("namespace: a.b, changed: [a..b]", "valid path"),
        ("namespace: a.b, follow: yes", "`true` or `false`"),
        ("namespace: a.b, file: gone.js", "cannot read `gone.js`"),
        ("namespace: '${UNSET_DB}.b'", "UNSET_DB"),
    ] {
        refused(&with_match(keys), saying);
    }
}

#[test]
fn sinks_are_checked() {
    for (sink, saying) in [
        ("{rest: {}}", "`url` or `target`"),
        ("{rest: {url: 'http://{db}.test/'}}", "placeholder in its host"),
        ("{rest: {url: 'http://h/{colection}'}}", "unknown placeholder"),
        ("{rest: {url: 'http://h/${'}}", "malformed variable"),
        ("{rest: {target: {script: 'e => null'}}}", "`allow_hosts` is missing"),
        ("{rest: {target: {script: 'e => null', allow_hosts: ['http://h/']}}}", "not a host"),
        ("{rest: {url: 'http://h', method: GET, batch: {max_events: 5}}}", "needs a body"),
        ("{rest: {url: 'http://h', method: PSOT}}", "did you mean `POST`?"),
        ("{rest: {url: 'http://h', concurrency: 0}}", "from 1 to"),
        ("{rest: {url: 'http://h', rate_limit: 100}}", "100/s"),
        ("{rest: {url: 'http://h', headers: {X-A: \"a\\nb\"}}}", "line break"),
        ("{rest: {url: 'http://h', tls: {cert_file: c.pem}}}", "needs `key_file`"),
        ("{elastic: {url: 'http://h', user: u, api_key: k}}", "together with"),
        ("{stats: {dimensions: {a: a, b: b, c: c, d: d, e: e, f: f, g: g}}}", "at most six"),
        ("log, log", "duplicate sink name `log`"),
        ("{log: {}, stats: {}}", "second kind"),
        ("{elastik: {url: 'http://h'}}", "did you mean `elastic`?"),
        ("", "`sinks` is empty"),
    ] {
        refused(&with_sink(sink), saying);
    }
}

#[test]
fn a_sink_that_keeps_documents_must_be_able_to_get_them() {
    let config =
        |route: &str| format!("sources: {{a: {{uri: '${{A}}', documents: none}}}}\nroutes: [{{name: r, {route}}}]");
    let (index, archive) =
        ("sinks: [elastic: {url: 'http://h'}]", "sinks: [elastic: {url: 'http://h', deletes: ignore}]");
    for (route, saying) in [
        (format!("match: {{namespace: a.b, query: {{n: 1}}}}, {index}"), "has no document to test"),
        (format!("match: {{namespace: a.b, script: 'e => e.document?.n'}}, {archive}"), "has no document to test"),
        (
            "match: {namespace: a.b, query: {n: 1}}, sinks: [stats: {count: documents}]".into(),
            "has no document to test",
        ),
        (format!("match: {{namespace: a.b, ops: update}}, {archive}"), "add a `full_document` step"),
    ] {
        refused(&config(&route), saying);
    }
    for route in [
        format!("match: {{namespace: a.b}}, {index}"),
        format!("match: {{namespace: a.b, ops: update}}, steps: [full_document], {archive}"),
        format!("match: {{namespace: a.b, ops: insert, query: {{n: 1}}}}, {archive}"),
        "match: {namespace: a.b, query: {n: 1}}, sinks: [log]".into(),
    ] {
        check(&config(&route)).expect(&route);
    }
}

#[test]
fn the_parts_of_a_config_are_held_to_each_other() {
    let inserts = "match: {namespace: a.b, ops: [insert]}";
    refused(&with_route(&format!("{inserts}, backfill: true, sinks: [log]")), "needs `read`");
    refused(&with_route(&format!("{inserts}, sinks: [elastic: {{url: 'http://h'}}]")), "`deletes: ignore`");
    refused(&with_route(&format!("{inserts}, sinks: [stats: {{count: documents}}]")), "`count: events`");
    refused(&with_route(&format!("{inserts}, source: shoq, sinks: [log]")), "did you mean `shop`?");
    let route = format!("{{name: r, {inserts}, sinks: [log]}}");
    refused(&format!("{SOURCE}routes: [{route}, {route}]"), "duplicate route name");
    refused(
        &format!("sources: {{a: {{uri: '${{A}}'}}, b: {{uri: '${{B}}'}}}}\nroutes: [{route}]"),
        "`source` is required",
    );
    let test = "tests: [{name: t, event: {op: insert, db: a, collection: b}, expect: {r/lgo: []}}]";
    refused(&format!("{SOURCE}routes: [{route}]\n{test}"), "did you mean `r/log`?");
}

#[test]
fn a_value_that_lacks_its_quotes_says_so() {
    for line in ["namespace: *.orders", "namespace: {db}", "namespace: a.b\n      script: e => ({a: 1})"] {
        refused(&format!("{SOURCE}routes:\n  - name: r\n    sinks: [log]\n    match:\n      {line}"), "YAML quotes");
    }
    refused("sources: {shop: {uri: ${URI}}}", "YAML quotes");
}

#[test]
fn no_problem_shows_a_secret_or_a_resolved_value() {
    let name = env!("CARGO_PKG_NAME");
    for text in [
        with_sink("{rest: {url: 'ftp://user:hunter2@h/'}}"),
        with_sink("{rest: {url: 'http://h', secret: 'hunter2!'}}"),
        with_sink("{rest: {url: 'http://h', concurrency: '${CARGO_PKG_NAME}'}}"),
        with_match("namespace_regex: '(${CARGO_PKG_NAME}'"),
        "sources: {s: {uri: 'mongo://u:hunter2@h'}}\nroutes: []".to_owned(),
        "sources: {s: {uri:mongodb://u:hunter2@h}}\nroutes: []".to_owned(),
    ] {
        let report = check(&text).unwrap_err().to_string();
        assert!(!report.contains("hunter2") && !report.contains(name), "{report}");
    }
}

#[test]
fn a_no_break_space_is_named_only_where_it_breaks_the_syntax() {
    for (sources, position) in
        [("  shop:\n    uri:\u{a0}mongodb://h", "3:9"), ("\u{a0} shop: {uri: 'mongodb://h'}", "2:1")]
    {
        let report = check(&format!("sources:\n{sources}\nroutes: []")).unwrap_err().to_string();
        assert!(report.contains(&format!("no-break space (U+00A0)\n  --> opgate.yaml:{position}")), "{report}");
    }
    assert!(check(&with_sink("{log: {note: 10\u{a0}kg}}")).is_ok());
}

#[test]
fn input_past_a_limit_is_refused() {
    refused(&"[".repeat(100_000), "limit");
    refused(&"- ".repeat(100_000), "limit of 64 levels");
    refused(&format!("# {}", "x".repeat(600_000)), "512KiB");
    let laughs = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1));
    refused(&format!("a0: &a0 ha\n{}", laughs.collect::<String>()), "aliases expand");
    let tower = (1..1000).map(|n| format!("a{n}: &a{n} [*a{}]\n", n - 1));
    refused(&format!("a0: &a0 ha\n{}", tower.collect::<String>()), "limit of 64 levels");
    refused("a: &a [*a]", "inside its own anchor");
    refused(&format!("```yaml\n{SOURCE}routes: []\n```"), "code fence");
    refused("// shop\n{\"routes\": []}", "begin a comment with `#`");
    refused("# nothing\n", "is empty");
    refused(&format!("{SOURCE}routes: []\n---\nroutes: []"), "second YAML document");
    refused(&format!("{SOURCE}routes: []\nroutes: []"), "duplicate key");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 1500, ..Default::default() })]
    #[test]
    fn a_damaged_config_gives_a_plan_or_a_problem(
        at in any::<prop::sample::Index>(),
        cut in 0..12_usize,
        noise in r#"(\[\]|\{\}|null|''|[-:,{}\[\]*&$"é \n]{0,3})"#,
    ) {
        let whole = plans::WHOLE.replace("script", "file");
        let at = at.index(whole.len() - cut);
        if let Err(problems) = check(&format!("{}{noise}{}", &whole[..at], &whole[at + cut..])) {
            prop_assert!(!problems.0.is_empty() && problems.0.iter().all(|problem| !problem.help.is_empty()));
        }
    }
}
