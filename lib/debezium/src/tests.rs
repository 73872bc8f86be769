//! What needs no server. The end-to-end tests compare whole records with the real connector's.

use std::sync::Arc;

use bson::{RawArrayBuf, RawDocumentBuf, rawdoc};
use opgate_config::Debezium;
use opgate_event::{Event, EventId, Namespace, Op};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{Encoder, java::Append, topic_name};

fn insert(document: RawDocumentBuf) -> Event {
    let namespace = Arc::new(Namespace { source: "main".into(), db: "shop".into(), collection: "orders".into() });
    let key = Some(rawdoc! {"_id": 1}.into());
    Event { key, document: Some(document.into()), ..Event::new(EventId(1), Op::Insert, namespace) }
}

fn value(options: &Debezium, topic: Option<&str>, event: &Event) -> Value {
    let mut out = Vec::new();
    assert!(Encoder::new(options, topic).value(&mut out, event));
    serde_json::from_slice(&out).unwrap()
}

fn java(double: f64) -> String {
    String::from_utf8(Vec::new().double(double, "+").clone()).unwrap()
}

#[test]
fn doubles_are_written_as_java_does() {
    let doubles = [3.0, -0.0, 0.001, 9e-4, 9999999.5, 1e7, -123456789.125, 2e23, 5e-324, f64::MAX];
    let texts = "3.0 -0.0 0.001 9.0E-4 9999999.5 1.0E+7 -1.23456789125E+8 2.0E+23 4.9E-324 1.7976931348623157E+308";
    assert_eq!(doubles.map(java).join(" "), texts);
}

#[test]
fn the_name_is_the_prefix_or_the_topics_start_or_the_source() {
    let name = |prefix: Option<&str>, topic| {
        let options = Debezium { topic_prefix: prefix.map(str::to_owned), ..Debezium::default() };
        value(&options, topic, &insert(rawdoc! {}))["source"]["name"].take()
    };
    assert_eq!([name(Some("a"), Some("b.")), name(None, Some("b.")), name(None, Some(""))], ["a", "b", "main"]);
    assert_eq!(topic_name("a b-é😀.c"), "a_b-___.c");
}

#[test]
fn an_array_that_would_stop_debezium_is_flattened_and_fits_its_schema() {
    let event = insert(rawdoc! {"numbers": [1, 2.5, null], "mixed": ["a", {"b": 1}]});
    let options = Debezium { flatten: true, ..Debezium::default() };
    assert_eq!(value(&options, None, &event), json!({"numbers": [1, 2.5, null], "mixed": ["a", {"b": 1}]}));
    let wrapped = value(&Debezium { schemas: true, ..options }, None, &event);
    assert_eq!([0, 1].map(|at| wrapped["schema"]["fields"][at]["items"]["type"].clone()), ["double", "string"]);
    assert_eq!(wrapped["payload"]["mixed"], json!(["a", r#"{"b":{"$numberInt":"1"}}"#]));
}

#[test]
fn flattening_adds_a_bounded_number_of_nulls() {
    let field = |n: i32| RawDocumentBuf::try_from(bson::doc! {format!("k{}", n % 500): n}).unwrap();
    let event = insert(rawdoc! {"items": (0..1000).map(field).collect::<RawArrayBuf>()});
    let flat = value(&Debezium { flatten: true, ..Debezium::default() }, None, &event);
    assert_eq!(flat["items"][0].as_object().unwrap().len(), 500);
    assert_eq!(flat["items"][999], json!({"k499": 999}));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn text_and_doubles_read_back_through_both_levels(key in "[^\0]*", text in "(?s).*", double in any::<f64>()) {
        let document = bson::doc! {"a": {key.clone(): text.clone()}, "b": double};
        let event = insert(document.try_into().unwrap());
        let expected = json!({"a": {key: text}, "b": double});
        let after = value(&Debezium::default(), None, &event)["after"].take();
        prop_assert_eq!(&serde_json::from_str::<Value>(after.as_str().unwrap()).unwrap(), &expected);
        let options = Debezium { flatten: true, schemas: true, ..Debezium::default() };
        prop_assert_eq!(&value(&options, None, &event)["payload"], &expected);
    }
}
