//! Settings that would deliver or count less than they seem to.

use super::*;

const ALL: &str = "match: {namespace: a.b}";
const HOURLY: &str = "schedule: {cron: '@hourly'}";

fn kafka(options: &str) -> String {
    format!("sinks: [kafka: {{brokers: 'h:1', {options}}}]")
}

#[test]
fn what_cannot_work_is_an_error() {
    for (route, saying) in [
        (format!("{ALL}, sinks: [stats: {{keep_for: 6m}}]"), "`m` means minutes"),
        (format!("{ALL}, sinks: [stats: {{sum: total}}]"), "sum: {revenue: total}"),
        (format!("{ALL}, {}", kafka("topic: t, key: c")), "`key` has no placeholder"),
        (format!("{ALL}, {}", kafka("topic: t, value: document.payload")), "\"{document.payload}\""),
        (format!("{HOURLY}, {ALL}, sinks: [stats: {{}}]"), "counts changes"),
        (format!("{HOURLY}, {}", kafka("topic: t, format: debezium")), "needs a collection"),
        (format!("{HOURLY}, {}", kafka("topic: 'a.{collection}'")), "needs a collection"),
        ("match: {namespace: a.b, when: enter, ops: delete}, sinks: [log]".to_owned(), "no event has both"),
        ("match: {namespace: a.b, when: leave, ops: insert}, sinks: [log]".to_owned(), "no event has both"),
        ("match: {namespace: a.b, ops: delete}, steps: [timer: {after: 1h}], sinks: [log]".to_owned(), "sets a timer"),
        (format!("{ALL}, steps: [timer: {{at: '2027-01-01T00:00:00Z'}}], sinks: [log]"), "not a date itself"),
    ] {
        let problems = check(&with_route(&route)).expect_err(&route);
        assert!(problems.0.len() == 1 && problems.to_string().contains(saying), "{route}\n{problems}");
    }
}

#[test]
fn what_may_not_work_gets_a_warning() {
    let (sum, keyed) = ("sinks: [stats: {sum: {r: total}}]", kafka("topic: t, key: '{document.c}'"));
    for (source, route, saying) in [
        ("", format!("{ALL}, {sum}"), Some("is a dead letter")),
        ("documents: none,", format!("{ALL}, {sum}"), Some("is a dead letter")),
        ("documents: exact,", format!("{ALL}, {sum}"), None),
        ("", format!("match: {{namespace: a.b, ops: insert}}, {sum}"), None),
        ("", "match: {namespace: opgate.orders}, sinks: [log]".to_owned(), Some("the state database")),
        ("", "match: {namespace: '*.orders'}, sinks: [log]".to_owned(), None),
        ("", format!("{ALL}, backfill: true, sinks: [stats: {{}}]"), Some("counts nothing")),
        ("", format!("{ALL}, {keyed}"), Some("no document for `key`")),
        ("before: true,", format!("{ALL}, {keyed}"), None),
        ("", format!("{ALL}, steps: [timer: {{at: document.at}}], sinks: [log]"), Some("write `at`")),
    ] {
        let said = check(&with_route(&route).replace("{uri:", &format!("{{{source} uri:"))).unwrap().warnings.lines();
        assert_eq!(said.len(), usize::from(saying.is_some()), "{route}\n{said:?}");
        assert!(saying.is_none_or(|saying| said[0].contains(saying)), "{route}\n{said:?}");
    }
}
