//! The promises of the sandbox, through its public API.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use bson::{
    Binary, Bson, DateTime, Document, RawDocumentBuf, Regex, Timestamp, doc, oid::ObjectId, spec::BinarySubtype,
};
use opgate_event::{
    Doc, Event, EventId, Namespace, Op, Payload,
    json::{self, Format},
};
use proptest::prelude::*;

use crate::*;

const HEX: &str = "66f1c0ffee0000000000002a";
const SMALL: Limits = Limits { timeout: Duration::from_millis(50), max_memory: 8 << 20 };

fn raw(document: &Document) -> Doc {
    RawDocumentBuf::try_from(document).unwrap().into()
}

fn event(document: &Document) -> Event {
    let namespace = Namespace { source: "s".into(), db: "shop".into(), collection: "orders".into() };
    let (key, document) = (Some(raw(&doc! {"_id": 1})), Some(raw(document)));
    Event { key, document, time: 5, version: 7, ..Event::new(EventId(9), Op::Update, Arc::new(namespace)) }
}

async fn map(source: &str, limits: Limits, document: &Document) -> Result<Payload, ScriptError> {
    let script = Script::compile(source, limits).unwrap();
    script.evaluate(vec![Call::document(&event(document))], None).await.remove(0)
}

async fn check(source: &str, document: Document, expected: &str) {
    let payload = map(source, Limits::default(), &document).await.unwrap();
    assert_eq!(json::to_string(payload.get(), Format::Plain), expected, "{source}");
}

fn every_type() -> Document {
    let uuid = Binary { subtype: BinarySubtype::Uuid, bytes: (0..16).collect() };
    let regex = Regex { pattern: "^a".try_into().unwrap(), options: "i".try_into().unwrap() };
    doc! {
        "_id": ObjectId::parse_str(HEX).unwrap(), "z": 1.0, "2": 2_i64, "1": -0.0, "__proto__": {"$date": "x"},
        "v": [f64::NAN, f64::INFINITY, 1.0, uuid.clone(), regex, [DateTime::MAX], ObjectId::parse_str(HEX).unwrap()],
        "big": 9_007_199_254_740_993_i64, "decimal": "1234567890123456789.01".parse::<bson::Decimal128>().unwrap(),
        "at": DateTime::from_millis(400_000_000_000_000), "uuid": uuid, "ts": Timestamp { time: 1, increment: 2 },
        "min": Bson::MinKey, "text": "é\0😀",
    }
}

const READ_ALL: &str =
    "const visit = v => { if (v && typeof v == 'object') for (const k in v) v[k] = visit(v[k]); return v };
    module.exports = visit";

#[tokio::test]
async fn each_form_yields_its_function() {
    for source in [
        "d => d.n",
        "\u{feff}function (d) {\r\n return d.n } ;\n",
        "function named(d) { return this.n } // last",
        "counter = 0; module.exports = function (d) { return d.n + counter };",
        "const pick = d => d.n;\nexport default pick",
        "async d => await d.n",
    ] {
        check(source, doc! {"n": 4}, "4").await;
    }
}

#[test]
fn a_bad_script_is_refused_with_its_line() {
    for (source, line, cause) in [
        ("function (d) {\n  return d..n\n}", Some(2), "SyntaxError"),
        ("var a = 1;\n\nmodule.exports = (", Some(3), "SyntaxError"),
        ("\nexport default missing", Some(2), "ReferenceError"),
        ("42", None, "does not yield a function"),
        ("for (;;);", None, "timeout"),
        ("import fs from 'fs'; export default fs", None, "fs"),
        (&"(".repeat(100_000), None, "stack"),
    ] {
        let error = Script::compile(source, SMALL).unwrap_err();
        assert!(error.message.contains(cause) && line.is_none_or(|line| error.line == Some(line)), "{error}");
    }
}

#[tokio::test]
async fn values_look_as_documented() {
    let source = "d => [d._id, typeof d.big, d.at instanceof Date, `${d.decimal}`, stringFromBinData(d.uuid), \
                  stringFromBinData('x'), Array.isArray(d.v), Object.keys(d).slice(0, 4), 'z' in d, d.none]";
    let expected = r#"["66f1c0ffee0000000000002a","bigint",true,"1234567890123456789.01","00010203-0405-0607-0809-0a0b0c0d0e0f",null,true,["_id","z","2","1"],true,null]"#;
    check(source, every_type(), expected).await;
    check(
        "() => [typeof require, typeof fetch, typeof process, typeof std].join('')",
        doc! {},
        &format!("{:?}", "undefined".repeat(4)),
    )
    .await;
}

#[tokio::test]
async fn edits_are_kept() {
    let order = || doc! {"a": 1, "b": {"c": [1, {"d": 2}]}, "e": 3};
    let edit = "d => { d.a++; d.b.c[1].d = 'x'; d.b.c.push(2n ** 70n); delete d.e; d.f = new Date(0); d.g = undefined; return d }";
    check(edit, order(), r#"{"a":2,"b":{"c":[1,{"d":"x"},1180591620717411303424]},"f":"1970-01-01T00:00:00.000Z"}"#)
        .await;
    check("d => { delete d.a; d.a = 5; d[Symbol()] = 1; return JSON.stringify(d).length }", order(), "35").await;
    check("d => _.omit(Object.freeze(d), 'b')", order(), r#"{"a":1,"e":3}"#).await;
    check("d => _.pluck(_.sortBy([{n: 2}, {n: 1}], 'n'), 'n')", order(), "[1,2]").await;
    let wide = "d => { for (let i = 0; i < 500; i++) d['k' + i] = i; delete d.k7; return [d.k499, d.a, d.k7] }";
    check(wide, order(), "[499,1,null]").await;
}

#[tokio::test]
async fn an_identity_script_changes_no_byte() {
    for source in ["d => d", READ_ALL] {
        let payload = map(source, Limits::default(), &every_type()).await.unwrap();
        assert_eq!(payload.get(), raw(&every_type()).value());
    }
    let mut ordered = every_type();
    ordered.remove("2");
    ordered.remove("1");
    assert_eq!(map("d => ({...d})", Limits::default(), &ordered).await.unwrap().get(), raw(&ordered).value());

    let changes = doc! {"updated": {"a": 1}, "removed": [], "truncated": [], "disambiguatedPaths": {}};
    let event = Event { changes: Some(raw(&changes)), ..event(&every_type()) };
    let script = Script::compile(READ_ALL, Limits::default()).unwrap();
    let payload = script.evaluate(vec![Call::event(&event)], None).await.remove(0).unwrap();
    let mut expected = Vec::new();
    json::event(&mut expected, &event, Format::Plain);
    assert_eq!(json::to_string(payload.get(), Format::Plain), String::from_utf8(expected).unwrap());
}

/// Checks the BSON of a result, which JSON would not show.
async fn check_types(source: &str, document: &Document, expected: Document) {
    let payload = map(source, Limits::default(), document).await.unwrap();
    let extended = |value| json::to_string(value, Format::Extended);
    assert_eq!(extended(payload.get()), extended(raw(&expected).value()), "{source}");
}

#[tokio::test]
async fn a_moved_value_keeps_its_type() {
    let mut values = every_type();
    // Remove the date that is out of range for a `Date`. It would keep its type, but be clamped.
    values.get_array_mut("v").unwrap().remove(5);
    values.extend(doc! {"hex": HEX, "int": 2, "double": 2.0, "long": 3_000_000_000_i64, "wide": 3e9});
    // All in one document, so that equal values of different types meet.
    let values: Vec<Bson> = values.into_iter().map(|field| field.1).collect();
    let document = doc! {"all": &values};
    for moved in [
        "v",
        "[...[v]][0]",
        "({...{v}}).v",
        "Object.assign({}, {v}).v",
        "new Map([[1, v]]).get(1)",
        "[0, v].reverse().filter((_, at) => !at).concat([]).slice().pop()",
        "((...rest) => rest[0])(v ?? null)",
        "_.pluck(_.sortBy([{v}], 'none'), 'v')[0]",
        "(d.other = v, d.other)",
    ] {
        let source = format!("d => ({{moved: d.all.map(v => ({{to: {moved}}}))}})");
        let expected: Vec<_> = values.iter().map(|value| doc! {"to": value}).collect();
        check_types(&source, &document, doc! {"moved": expected}).await;
    }
    let id = ObjectId::parse_str(HEX).unwrap();
    let swap = "d => { [d.a, d.b, d.c, d.d] = [d.b, d.a, d.d, d.c]; return d }";
    check_types(swap, &doc! {"a": id, "b": HEX, "c": 1, "d": 1_i64}, doc! {"a": HEX, "b": id, "c": 1_i64, "d": 1})
        .await;
}

#[tokio::test]
async fn a_value_keeps_its_type_from_one_call_to_the_next() {
    let script = Script::compile("let first; export default async d => [first ??= await d.id]", Limits::default());
    let calls = [doc! {"id": ObjectId::parse_str(HEX).unwrap()}, doc! {}].map(|d| Call::document(&event(&d)));
    for answer in script.unwrap().evaluate(calls.into(), None).await {
        assert_eq!(json::to_string(answer.unwrap().get(), Format::Extended), format!(r#"[{{"$oid":"{HEX}"}}]"#));
    }
}

#[tokio::test]
async fn a_computed_value_has_no_type_of_its_own() {
    let document = doc! {"id": ObjectId::parse_str(HEX).unwrap(), "long": 2_i64, "double": 2.0};
    let texts = "String(d.id), d.id.toString(), `${d.id}`, '' + d.id, d.id.toLowerCase(), Object.keys({[d.id]: 1})[0]";
    let source =
        format!("d => ({{texts: [{texts}, '{HEX}'], numbers: [d.long + 1, d.double * 2, 2], more: d.id + 'x'}})");
    let expected = doc! {"texts": vec![HEX; 7], "numbers": [3, 4, 2], "more": format!("{HEX}x")};
    check_types(&source, &document, expected).await;
    let same = format!(
        "d => [typeof d.id == 'string', d.id === '{HEX}', new Set([d.id]).has('{HEX}'), d.long === d.double, \
         Object.is(d.long, 2), [2].includes(d.double), d.id.constructor === String, new String('a') instanceof String, \
         String() === '', String.fromCharCode(97) === 'a', JSON.stringify([d.id, d.double]) === '[\"{HEX}\",2]'].indexOf(false)"
    );
    check(&same, document, "-1").await;
}

#[tokio::test]
async fn decimals_are_numbers_to_operators_and_print_every_digit() {
    let decimal = |digits: &str| digits.parse::<bson::Decimal128>().unwrap();
    let document = || doc! {"a": decimal("10.50"), "b": decimal("2.25"), "c": decimal("123456789012345678901")};
    check("d => [d.a + d.b, d.a + 1, [d.a, d.b].reduce((sum, n) => sum + n, 0)]", document(), "[12.75,11.5,12.75]")
        .await;
    check(
        "d => [d.a > d.b, d.a == 10.5, d.a == '10.50', _.sortBy([d.a, d.b])]",
        document(),
        "[true,true,true,[2.25,10.50]]",
    )
    .await;
    let texts = "d => [`${d.a}`, String(d.a), JSON.stringify(d.a), typeof d.a, `${BigInt(d.c) + 1n}`]";
    check(texts, document(), r#"["10.50","10.50","\"10.50\"","object","123456789012345678902"]"#).await;
    check("d => 'id ' + d.uuid", every_type(), r#""id 00010203-0405-0607-0809-0a0b0c0d0e0f""#).await;
}

#[test]
fn reading_every_field_changes_no_document() {
    let leaf = prop_oneof![
        any::<f64>().prop_map(Bson::from),
        any::<i64>().prop_map(Bson::from),
        (-3_i64..3).prop_map(Bson::from),
        ".{0,5}".prop_map(Bson::from),
        any::<i64>().prop_map(|millis| DateTime::from_millis(millis).into()),
        any::<[u8; 12]>().prop_map(|id| ObjectId::from_bytes(id).into()),
    ];
    let fields = |value| prop::collection::vec(("[a-c0-2$.é]{0,2}", value), 0..5).prop_map(Document::from_iter);
    let value = leaf.prop_recursive(4, 30, 5, move |inner| {
        prop_oneof![prop::collection::vec(inner.clone(), 0..4).prop_map(Bson::from), fields(inner).prop_map(Bson::from)]
    });
    let tokio = tokio::runtime::Runtime::new().unwrap();
    let script = Script::compile(READ_ALL, Limits::default()).unwrap();
    let mut runner = proptest::test_runner::TestRunner::deterministic();
    let property = |document: Document| {
        let payload = tokio.block_on(script.evaluate(vec![Call::document(&event(&document))], None)).remove(0)?;
        prop_assert_eq!(payload.get().bytes().to_vec(), raw(&document).as_bytes().to_vec());
        Ok(())
    };
    runner.run(&fields(value.boxed()), property).unwrap();
}

#[tokio::test]
async fn a_failure_is_confined_to_its_call() {
    let roomy = Limits { timeout: Duration::from_secs(60), ..SMALL };
    for (body, limits, cause) in [
        ("for (;;) try { for (;;); } catch {}", SMALL, "timeout"),
        ("for (;;) 'x'.repeat(1e6)", SMALL, "timeout"),
        ("/(a+)+b/.test('a'.repeat(60))", SMALL, "timeout"),
        ("(function spin() { Promise.resolve().then(spin) })()", SMALL, "timeout"),
        ("try { for (const a = [];;) a.push({a}) } catch { return 1 }", roomy, "max_memory"),
        ("for (let i = 0;; i++) d[i] = 0", roomy, "max_memory"),
        ("(function deeper() { deeper() })()", roomy, "stack"),
        ("d.self = d; return d", roomy, "holds itself"),
        ("let a = ['x'.repeat(1e6)]; for (let i = 0; i < 40; i++) a = [a, a]; return a", roomy, "64 MiB"),
        ("\n\nthrow new Error('no')", roomy, "Error: no (line 3)"),
        ("return new Promise(() => {})", roomy, "never settles"),
        ("return", roomy, "undefined"),
    ] {
        let script = Script::compile(&format!("d => {{ if (d.bad) {{ {body} }} return 1 }}"), limits).unwrap();
        let calls = [false, true, false].map(|bad| Call::document(&event(&doc! {"bad": bad})));
        let answers = script.evaluate(calls.into(), None).await;
        assert!(answers[0].is_ok() && answers[2].is_ok(), "{body}: {answers:?}");
        assert!(answers[1].as_ref().is_err_and(|error| error.to_string().contains(cause)), "{body}: {answers:?}");
    }
}

#[tokio::test]
async fn documents_count_as_memory_only_while_they_are_kept() {
    let calls = vec![Call::document(&event(&doc! {"text": "x".repeat(500_000)})); 40];
    let limits = Limits { timeout: Duration::from_secs(60), ..SMALL };
    let failures = async |source| {
        let answers = Script::compile(source, limits).unwrap().test(calls.clone(), None).await;
        answers.iter().filter(|answer| matches!(answer, Err(ScriptError::Memory(_)))).count()
    };
    assert_eq!(failures("d => d.self = d").await, 0);
    assert!(failures("const all = []; export default d => all.push(d)").await > 0);
}

/// Records each search, and answers after longer than a script may run.
struct Slow(Mutex<Vec<Search>>, Result<Vec<Doc>, FindError>);

impl Finder for Slow {
    fn aggregate(&self, search: Search) -> Found<'_> {
        self.0.lock().unwrap().push(search);
        Box::pin(async {
            tokio::time::sleep(2 * SMALL.timeout).await;
            self.1.clone()
        })
    }
}

async fn search(source: &str, answer: Result<Vec<Doc>, FindError>) -> (Result<bool, ScriptError>, Vec<Search>) {
    let finder = Arc::new(Slow(Mutex::default(), answer));
    let document = doc! {"id": ObjectId::parse_str(HEX).unwrap()};
    let (script, calls) = (Script::compile(source, SMALL).unwrap(), vec![Call::document(&event(&document))]);
    let answer = script.test(calls, Some(&(finder.clone() as _))).await.remove(0);
    (answer, finder.0.lock().unwrap().clone())
}

#[tokio::test]
async fn a_helper_asks_for_both_readings_of_hex_and_its_wait_is_free() {
    let source = "d => findId(d.id, {collection: 'customers'}).n == 1";
    let (answer, searches) = search(source, Ok(vec![raw(&doc! {"n": 1})])).await;
    assert_eq!((answer, &*searches[0].db, &*searches[0].collection), (Ok(true), "shop", "customers"));
    let expected = doc! {"$match": {"_id": {"$in": [HEX, ObjectId::parse_str(HEX).unwrap()]}}};
    assert_eq!(Document::try_from(&searches[0].pipeline[0]).unwrap(), expected);
}

#[tokio::test]
async fn an_outage_cannot_be_caught_but_a_bad_query_can() {
    let source = "d => { try { return find({}) } catch { return false } }";
    assert_eq!(search(source, Err(FindError::Outage("down".into()))).await.0, Err(ScriptError::Outage("down".into())));
    assert_eq!(search(source, Err(FindError::Refused("bad".into()))).await.0, Ok(false));
    let (answer, searches) = search("d => pipe([{$out: 'x'}])", Ok(vec![])).await;
    assert!(answer.unwrap_err().to_string().contains("only reads") && searches.is_empty());
}

/// Counts its searches, and never answers.
struct Silent(tokio::sync::watch::Sender<usize>);

impl Finder for Silent {
    fn aggregate(&self, _: Search) -> Found<'_> {
        self.0.send_modify(|count| *count += 1);
        Box::pin(std::future::pending())
    }
}

#[tokio::test]
async fn scripts_whose_calls_never_end_do_not_keep_another_from_running() {
    let finder = Arc::new(Silent(Default::default()));
    let call = || vec![Call::document(&event(&doc! {}))];
    let mut waiting = tokio::task::JoinSet::new();
    for _ in 0..10 {
        let script = Script::compile("d => find({})", SMALL).unwrap();
        for _ in 0..10 {
            let (script, finder, call) = (script.clone(), finder.clone() as Arc<dyn Finder>, call());
            waiting.spawn(async move { script.test(call, Some(&finder)).await });
        }
    }
    finder.0.subscribe().wait_for(|searches| *searches >= 10).await.unwrap();
    assert_eq!(Script::compile("d => true", SMALL).unwrap().test(call(), None).await, [Ok(true)]);
    assert!(*finder.0.borrow() < 100, "each call got a worker of its own");
}
