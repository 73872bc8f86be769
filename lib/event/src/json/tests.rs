//! The table of conversions, and agreement with the `bson` crate's Extended JSON.

use bson::{Binary, Bson, DateTime, RawDocumentBuf, Timestamp, bson, doc, oid::ObjectId, rawdoc, spec::BinarySubtype};
use proptest::prelude::*;

use super::*;
use crate::{DocBuilder, EventId, Namespace, Op, id_text};

const OID: &str = "66f1c0ffee0000000000002a";

fn holding(value: impl Into<Bson>) -> Doc {
    RawDocumentBuf::try_from(doc! {"v": value.into()}).unwrap().into()
}

#[track_caller]
fn check(value: impl Into<Bson>, plain: &str, id: &str) {
    let holder = holding(value);
    let value = holder.value().get("v").unwrap();
    assert_eq!((to_string(value, Format::Plain).as_str(), id_text(value).as_str()), (plain, id));
}

#[track_caller]
fn check_text(value: impl Into<Bson>, text: &str) {
    check(value, &format!("\"{text}\""), text);
}

fn decimal(text: &str) -> Bson {
    Bson::Decimal128(text.parse().unwrap())
}

#[test]
fn numbers_keep_every_digit() {
    check(9007199254740993_i64, "9007199254740993", "9007199254740993");
    check(45000000.0, "45000000.0", "45000000");
    check(1e21, "1e+21", "1000000000000000000000");
    check(-0.25, "-0.25", "-0.25");
    check(f64::NAN, "null", "NaN");
    check(f64::NEG_INFINITY, "null", "-Infinity");
    check(decimal("1234567890123456789.01"), "1234567890123456789.01", "1234567890123456789.01");
    check(decimal("-1.5E-8"), "-1.5E-8", "-0.000000015");
    check(decimal("12E+3"), "1.2E+4", "12000");
    check(decimal("Infinity"), "null", "Infinity");
}

#[test]
fn ids_dates_and_binaries_are_text() {
    let binary = |subtype, length| Binary { subtype, bytes: (0..length).collect() };
    check_text(ObjectId::parse_str(OID).unwrap(), OID);
    check_text(DateTime::from_millis(1772360100123), "2026-03-01T10:15:00.123Z");
    check_text(DateTime::from_millis(-1), "1969-12-31T23:59:59.999Z");
    check_text(DateTime::MAX, "9999-12-31T23:59:59.999Z");
    check_text(DateTime::MIN, "0000-01-01T00:00:00.000Z");
    check_text(binary(BinarySubtype::UuidOld, 16), "00010203-0405-0607-0809-0a0b0c0d0e0f");
    check_text(binary(BinarySubtype::Uuid, 4), "AAECAw==");
    check_text(binary(BinarySubtype::BinaryOld, 3), "AAEC");
}

#[test]
fn documents_keep_their_keys_and_the_rest_is_extended() {
    check(bson!({"b": 2, "$date": [true]}), r#"{"b":2,"$date":[true]}"#, r#"{"b":{"$numberInt":"2"},"$date":[true]}"#);
    let timestamp = r#"{"$timestamp":{"t":4294967295,"i":2}}"#;
    check(Timestamp { time: u32::MAX, increment: 2 }, timestamp, timestamp);
    check(Bson::MaxKey, r#"{"$maxKey":1}"#, r#"{"$maxKey":1}"#);
}

#[test]
fn an_id_that_an_index_would_refuse_is_hashed() {
    check("", "\"\"", "sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
    check_text("x".repeat(512), &"x".repeat(512));
    assert!(crate::bounded_id("x".repeat(513)).starts_with("sha256:"));
}

#[test]
fn invalid_utf8_is_replaced_and_counted() {
    let mut bytes = rawdoc! {"k~": "a~", "next": 1}.into_bytes();
    bytes.iter_mut().filter(|byte| **byte == b'~').for_each(|byte| *byte = 0xff);
    let before = lossy_values();
    let text = to_string(Doc::new(bytes.into()).unwrap().value(), Format::Plain);
    assert_eq!(text, "{\"k\u{fffd}\":\"a\u{fffd}\",\"next\":1}");
    assert!(lossy_values() >= before + 2);
}

#[test]
fn nesting_is_cut_off_at_the_limit() {
    let deep = (0..5000).fold(rawdoc! {}, |inner, _| DocBuilder::new().with("a", Value::from(&*inner)).finish());
    let text = to_string(Value::from(&*deep), Format::Plain);
    assert_eq!(text, format!("{}null{}", "{\"a\":".repeat(crate::MAX_DEPTH), "}".repeat(crate::MAX_DEPTH)));
}

#[test]
fn an_event_has_every_field_and_hides_disambiguated_paths() {
    let namespace = Namespace { source: "s".into(), db: "shop".into(), collection: "a\"b".into() };
    let changes = rawdoc! {"updated": {"n": 1}, "removed": [], "truncated": [], "disambiguatedPaths": {}};
    let mut update = Event::new(EventId(255), Op::Update, namespace.into());
    (update.key, update.changes, update.version) = (Some(rawdoc! {"_id": 1}.into()), Some(changes.into()), 7);
    let mut out = Vec::new();
    event(&mut out, &update, Format::Plain);
    let expected = serde_json::json!({
        "id": "000000000000000000000000000000ff", "op": "update", "source": "s", "db": "shop", "collection": "a\"b",
        "key": {"_id": 1}, "time": "1970-01-01T00:00:00.000Z", "version": "7", "document": null, "before": null,
        "changes": {"updated": {"n": 1}, "removed": [], "truncated": []}, "details": null, "transition": null,
    });
    assert_eq!(String::from_utf8(out).unwrap(), expected.to_string());
}

fn any_bson() -> impl Strategy<Value = Bson> {
    let text = || "[a-c\"\\\\\u{1}\u{7f}é ]{0,20}";
    let scalar = prop_oneof![
            any::<i32>().prop_map(Bson::from),
            any::<i64>().prop_map(Bson::from),
            any::<f64>().prop_map(Bson::from),
            any::<i64>().prop_map(|millis| DateTime::from_millis(millis).into()),
            any::<[u8; 12]>().prop_map(|bytes| ObjectId::from_bytes(bytes).into()),
            any::<(u8, Vec<u8>)>().prop_map(|(subtype, bytes)| Binary { subtype: subtype.into(), bytes }.into()),
            any::<(u32, u32)>().prop_map(|(time, increment)| Timestamp { time, increment }.into()),
            any::<(i64, i8)>().prop_map(|(digits, exponent)| decimal(&format!("{digits}E{exponent}"))),
            text().prop_map(Bson::String),
            text().prop_map(Bson::Symbol),
            text().prop_map(Bson::JavaScriptCode),
            text().prop_map(|code| bson::JavaScriptCodeWithScope { code, scope: doc! {"x": 1} }.into()),
            text().prop_map(
                |text| bson::Regex { pattern: text.try_into().unwrap(), options: "i".try_into().unwrap() }.into()
            ),
            prop::sample::select(vec![Bson::Null, Bson::Undefined, Bson::MinKey, Bson::MaxKey, true.into()]),
        ];
    scalar.prop_recursive(3, 20, 4, move |inner| {
        let fields = prop::collection::vec((text(), inner.clone()), 0..4).prop_map(bson::Document::from_iter);
        prop_oneof![prop::collection::vec(inner, 0..4).prop_map(Bson::Array), fields.prop_map(Bson::Document)]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn extended_loses_nothing(value in any_bson()) {
        let holder = holding(value);
        let parsed: serde_json::Value = serde_json::from_str(&to_string(holder.value(), Format::Extended)).unwrap();
        prop_assert_eq!(holding(Bson::try_from(parsed["v"].clone()).unwrap()), holder);
    }

    #[test]
    fn damaged_bson_still_gives_json(value in any_bson(), damage in any::<[(prop::sample::Index, u8); 2]>()) {
        let mut bytes = holding(value).into_bytes().to_vec();
        let inner = bytes.len() - 5;
        for (at, byte) in damage {
            bytes[4 + at.index(inner)] = byte;
        }
        let damaged = Doc::new(bytes.into()).unwrap();
        for format in [Format::Plain, Format::Extended] {
            let text = to_string(damaged.value(), format);
            prop_assert!(serde_json::from_str::<&serde_json::value::RawValue>(&text).is_ok(), "{}", text);
        }
    }
}
