//! A query as people paste it is understood, or gets a warning with the right spelling.

use bson::{Document, RawDocumentBuf, doc, oid::ObjectId};
use proptest::prelude::*;

use super::*;
use crate::{read_id, read_query};

const HEX: &str = "66f1c0ffee0000000000002a";

/// A config whose `match` ends with these lines. `HEX` in them stands for an ObjectId's digits.
fn with_lines(lines: &str) -> String {
    let lines = lines.replace("HEX", HEX).replace('\n', "\n      ");
    let namespace = if lines.starts_with("namespace") { "" } else { "namespace: a.b" };
    format!(
        "{SOURCE}routes:\n  - name: r\n    sinks: [log]\n    match:\n      ops: insert\n      {namespace}\n      {lines}\n"
    )
}

#[track_caller]
fn plan(text: &str) -> Plan {
    check(text).unwrap_or_else(|problems| panic!("{text}\n{problems}"))
}

/// The cases of a table, each with what follows its ` => `. `⏎` is a line break, and `⟨a0⟩` is U+00A0.
fn cases(table: &str) -> impl Iterator<Item = (String, String)> {
    table.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(|line| {
        let line = line.replace('⏎', "\n").replace("⟨a0⟩", "\u{a0}").replace("⟨200b⟩", "\u{200b}").replace("HEX", HEX);
        let (given, expected) = line.split_once(" => ").unwrap_or((&line, ""));
        (given.to_owned(), expected.to_owned())
    })
}

/// Reports every case that fails, not just the first.
#[track_caller]
fn check_all(table: &str, case: impl Fn(&str, &str) -> Result<(), String>) {
    let failed =
        cases(table).filter_map(|(given, expected)| Some(format!("{given}\n    {}", case(&given, &expected).err()?)));
    let failed: Vec<_> = failed.collect();
    assert!(failed.is_empty(), "{}", failed.join("\n"));
}

/// If `expected` is empty there must be no warning. Otherwise there must be exactly one, which contains it.
fn says(warnings: &[String], expected: &str) -> Result<(), String> {
    match warnings {
        [] if expected.is_empty() => Ok(()),
        [only] if !expected.is_empty() && only.contains(expected) && !only.contains('\n') => Ok(()),
        _ => Err(format!("{warnings:?}")),
    }
}

#[test]
fn a_mistake_gets_one_warning_with_its_fix_and_a_correct_query_gets_none() {
    check_all(include_str!("warnings.txt"), |given, expected| {
        says(&check(&with_lines(given)).map_err(|problems| problems.to_string())?.warnings.lines(), expected)
    });
}

#[test]
fn a_query_in_a_string_or_a_stage_means_what_it_does_in_mongosh() {
    check_all(include_str!("understood.txt"), |given, expected| {
        let read = check(&with_lines(given)).map_err(|problems| problems.to_string())?;
        says(&read.warnings.lines(), "")?;
        let same = read == plan(&with_lines(&format!("query: {expected}")));
        same.then_some(()).ok_or_else(|| format!("{:?}", read.routes[0].matcher.query))
    });
}

#[test]
fn a_query_that_cannot_be_read_is_refused_with_its_fix() {
    let table = r#"
query: {total: {$gt:100}} => write `$gt: 100`
query: {total:{$gt:100}} => write `query: {total: {$gt: 100}}`
query: {at: {$gte: new Date(2026, 2, 1)}} => one fixed time
query: {name: {$not: /^a/}} => write `{$regex: "^a"}`
query: {name: /^[a-z]/} => write `query: |`
query: {name: {$regex: "\d+"}} => {$regex: "\\d+"}
query:⏎  ts: Timestamp({ t: 1, i: 2 }) => write `query: |`
query: "{at: new Date()}" => only a `script`
query: "{at: {$gt: 60 * 60}}" => expected `}`
query: "db.orders.find({}, {total: 1})" => expected `)`
query: |⏎  {a: 1,⏎   b: moment()} => opgate.yaml:10:13
query: [{$match: {a: 1}}, {$limit: 1}] => `$match` stages alone
"#;
    check_all(table, |given, expected| {
        let report = check(&with_lines(given)).err().ok_or("it is valid")?.to_string();
        report.contains(expected).then_some(()).ok_or(report)
    });
}

#[test]
fn a_warning_has_its_place_and_changes_neither_the_query_nor_the_plan() {
    let warned = plan(&with_lines("query: {a: HEX, b: ObjectId('HEX'), c: /^a/}"));
    let literal = doc! {"a": HEX, "b": format!("ObjectId('{HEX}')"), "c": "/^a/"};
    assert_eq!(warned.routes[0].matcher.query.as_ref().unwrap().source(), &*RawDocumentBuf::try_from(literal).unwrap());
    assert!(warned.warnings[0].to_string().starts_with("opgate.yaml:8:18: `a` is compared"), "{}", warned.warnings[0]);

    let silent = plan(&with_lines("query: {a: HEX, b: ObjectId('HEX'), c: /^a/} # nowarn: all three are strings"));
    assert_eq!((warned.warnings.len(), silent.warnings.len()), (3, 0));
    assert_eq!(warned, silent);
}

#[test]
fn the_match_stages_of_a_source_are_checked() {
    let table = r#"
stream: [$match: {status: paid}] => write `fullDocument.status`
stream: [$match: {fullDocument.user: "HEX"}] => {$oid: "HEX"}
read: [$match: {at: {$gt: ISODate("2026-03-01")}}] => {$date: "2026-03-01T00:00:00Z"}
stream: [$match: {operationType: insert, ns.coll: a, $expr: {$eq: [$a, $b]}}]
stream: [$set: {status: $fullDocument.status}, $match: {status: paid}]
"#;
    check_all(table, |given, expected| {
        says(&plan(&with_source(&format!("pipeline: {{{given}}}"))).warnings.lines(), expected)
    });
}

#[test]
fn a_tail_reads_json_as_before_and_mongosh_too() {
    let json = r#"{"a": {"$gt": 1e3}, "b": 1.10, "c": "${X}\u00e9\ud83d\ude00\n", "d": [null, -5000000000], "e": {"$numberLong": "5"}}"#;
    let (query, warnings) = read_query("--query", json).unwrap();
    let expected = bson::Bson::try_from(serde_json::from_str::<serde_json::Value>(json).unwrap()).unwrap();
    assert_eq!(query, opgate_event::Query::from_document(expected.as_document().unwrap()).unwrap());
    assert_eq!(warnings.lines(), [""; 0]);
    says(&read_query("--query", "{operationType: 'insert'}").unwrap().1.lines(), "`--ops insert`").unwrap();
    assert_eq!(read_id(&format!("ObjectId('{HEX}')")), Some(ObjectId::parse_str(HEX).unwrap().into()));
    assert_eq!([read_id("007"), read_id("a(b)")], [None, None]);
}

#[test]
fn a_sample_finds_missing_fields_and_wrong_types_and_settles_guesses() {
    let order: Document = doc! {
        "_id": 1, "status": "secret", "user": ObjectId::new(), "ref": "secret", "at": bson::DateTime::now(), "total": 5,
        "paid": true, "tags": ["secret"], "lines": [{"sku": "secret", "qty": 1}], "note": null,
        "price": "19.99".parse::<bson::Decimal128>().unwrap(), "document": {"kind": "secret", "number": 1},
    };
    let table = r#"
query: {staus: paid} => did you mean `status`?
query: {lines: {$elemMatch: {skuu: a}}} => did you mean `lines.sku`?
query: {id: 1} => did you mean `_id`?
query: {refunded: {$exists: false}} => no sampled document has `refunded`
changed: [Status] => did you mean `status`?
query: {total: "5"} => write `5`
query: {status: {$in: [a, 5]}} => write `"5"`
query: {paid: "true"} => write `true`
query: {user: HEX} => has the type objectId in the sampled documents, but this value's is string; write `{$oid: "HEX"}`
query: {ref: {$oid: HEX}} => write `"HEX"`
query: {at: {$gte: 1772323200}} => write `{$date: "2026-03-01T00:00:00Z"}`
query: {price: 19.99} => write `{$numberDecimal: "19.99"}`
query: {status: [a, b]} => $in
query: {document: {number: 1}} => `"document.number": …`
query: {total: {$regex: "^5"}} => has the type int
ids: ["1"] => write `1`
query: {fullDocument.status: paid} => write `status`
query: {status: “paid”} => curly quotes
query: {ref: HEX, status: no, document.kind: a, total: 1.10}
query: {tags: a, lines.qty: {$gt: 1.5}, lines.0.sku: a, note: 5, status: null, price: 10.5, total: {$in: [null, ""]}}
query: {rare: 1} # nowarn
"#;
    check_all(table, |given, expected| {
        let mut warnings = plan(&with_lines(given)).warnings;
        let (mut sample, before) = (warnings.new_sample("r"), warnings.lines());
        warnings.revise(&sample);
        assert_eq!(warnings.lines(), before, "an empty sample shows nothing");
        sample.add(&RawDocumentBuf::try_from(&order).unwrap());
        warnings.revise(&sample);
        assert!(!warnings.lines().concat().contains("secret"));
        says(&warnings.lines(), expected)
    });
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 500, ..Default::default() })]
    #[test]
    fn any_text_gives_a_query_or_a_problem(
        text in r#"(a|é|1|\$in|\$regex|\$not|new |Date\(|UUID\(|\\u|: |[-:=,.{}\[\]()/\\*#$"'`“”\u{a0}\u{200b} \n]){0,12}"#,
    ) {
        if let Err(problems) = read_query("q", &text) {
            prop_assert!(!problems.0.is_empty());
        }
        for lines in [format!("query: {{{text}}}"), format!("query:\n  a: {text}"), format!("query: {{a: {{$regex: {text}}}}}")] {
            let warnings = check(&with_lines(&lines)).map(|plan| plan.warnings.lines()).unwrap_or_default();
            prop_assert!(warnings.iter().all(|line| !line.contains('\n')));
        }
    }

    #[test]
    fn a_quoted_string_reads_back_as_itself(text in r#"(\PC|[\\"\n\u{8}\u{a0}\u{200b}]){0,8}"#) {
        let quoted = crate::characters::quoted(&text);
        prop_assert_eq!(read_id(&quoted), Some(text.into()));
    }
}

#[test]
fn deletes_that_a_query_cannot_test_are_warned_of_unless_the_sink_keeps_documents() {
    let table = "
false; query: {a: 1}; log => write `ops: [insert, update, replace, read]`
false; query: {a: 1}, ops: delete; rest: {url: 'http://h'} => `before: true` on source `s`
false; query: {a: 1}; stats: {count: documents}, log => move `log` to a route
false; query: {a: 1}; stats: {count: events} => sink `r/stats` gets every delete
true; query: {a: 1}; log
false; query: {a: 1}, follow: true; log
false; query: {a: 1}, ops: [insert, update]; log
false; query: {}; log
false; ids: [1]; log
false; query: {a: 1}; elastic: {url: 'http://h', deletes: ignore}
";
    check_all(table, |given, expected| {
        let [before, conditions, sinks] = given.split("; ").collect::<Vec<_>>()[..] else { panic!("{given}") };
        let route = format!("{{name: r, match: {{namespace: a.b, {conditions}}}, sinks: [{sinks}]}}");
        let config = format!("sources: {{s: {{uri: 'mongodb://h', before: {before}}}}}\nroutes: [{route}]");
        says(&plan(&config).warnings.lines(), expected)
    });
}
