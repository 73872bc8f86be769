//! `when` and `schedule`, and the options of `stats` that have to do with time.

use super::check;

#[test]
fn a_mistake_is_named_once() {
    let (log, hourly) = ("sinks: [log]", "schedule: {cron: '0 * * * *'}");
    for (route, saying) in [
        (log.to_owned(), "`match` is missing"),
        (format!("match: {{namespace: a.b, when: entr}}, {log}"), "did you mean `enter`?"),
        (format!("match: {{namespace: a.b, when: enter, follow: true}}, {log}"), "together with `follow`"),
        ("match: {namespace: a.b, when: enter}, sinks: [stats: {count: documents}]".to_owned(), "keeps documents"),
        (format!("match: {{namespace: a.b, when: leave}}, steps: [timer: {{after: 1h}}], {log}"), "none is ever set"),
        (format!("schedule: {{cron: '0 9 * *'}}, {log}"), "is not a valid `cron`"),
        (format!("schedule: {{cron: '0 25 * * *'}}, {log}"), "is not a valid `cron`"),
        (format!("schedule: {{cron: '0 0 30 2 *'}}, {log}"), "is not a time that ever comes"),
        (format!("schedule: {{cron: '@daily', timezone: Berlin}}, {log}"), "is not a known time zone"),
        (format!("{hourly}, backfill: true, {log}"), "`backfill` cannot be given together with `schedule`"),
        (format!("{hourly}, match: {{namespace: a.b, ops: insert}}, {log}"), "`ops` cannot be given together"),
        ("match: {namespace: a.b}, sinks: [stats: {keep_for: soon}]".to_owned(), "is not a valid duration"),
        ("match: {namespace: a.b}, sinks: [stats: {timezone: ../UTC}]".to_owned(), "is not a known time zone"),
    ] {
        let text = format!("sources: {{s: {{uri: 'mongodb://db'}}}}\nroutes: [{{name: r, {route}}}]");
        let problems = check(&text).expect_err(&route);
        assert!(problems.0.len() == 1 && problems.to_string().contains(saying), "{route}\n{problems}");
    }
}

#[test]
fn the_manual_s_patterns_mean_what_it_says() {
    let millis = |time: &str| time.parse::<jiff::Timestamp>().unwrap().as_millisecond();
    for (cron, next) in [
        ("*/15 * * * *", "2026-02-06T18:15Z"),
        ("0 9,17 * * MON-FRI", "2026-02-09T09:00Z"),
        ("0 0 L * *", "2026-02-28T00:00Z"),
        ("0 9 * * MON#1", "2026-03-02T09:00Z"),
        ("0 0 1 * MON", "2026-02-09T00:00Z"),
        ("@hourly", "2026-02-06T19:00Z"),
        ("@weekly", "2026-02-08T00:00Z"),
        ("@yearly", "2027-01-01T00:00Z"),
    ] {
        let text = format!(
            "sources: {{s: {{uri: 'mongodb://db'}}}}\nroutes: [{{name: r, schedule: {{cron: '{cron}'}}, sinks: [log]}}]"
        );
        let schedule = check(&text).unwrap().routes.remove(0).schedule.unwrap();
        assert_eq!(schedule.next_after(millis("2026-02-06T18:00Z")), Some(millis(next)), "{cron}");
    }
}
