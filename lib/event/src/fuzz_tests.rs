//! Fuzz targets for BSON to JSON, queries and templates.

use std::sync::Arc;

use bson::{Bson, Document, RawDocument, doc, rawdoc};
use serde_json::{json, value::RawValue};

use crate::{json::Format, *};

fn every_type() -> Document {
    let extended = json!({
        "_id": {"$oid": "0123456789abcdef01234567"},
        "s": "a\"é\u{1}", "n": 7, "long": {"$numberLong": "9007199254740993"}, "real": 1.5, "yes": true, "none": null,
        "decimal": {"$numberDecimal": "-1.50E+3"}, "nan": {"$numberDouble": "NaN"},
        "date": {"$date": {"$numberLong": "-1"}}, "time": {"$timestamp": {"t": 1, "i": 2}},
        "uuid": {"$uuid": "01234567-89ab-cdef-0123-456789abcdef"}, "old": {"$binary": {"base64": "AQID", "subType": "02"}},
        "regex": {"$regularExpression": {"pattern": "^a", "options": "i"}}, "symbol": {"$symbol": "a"},
        "code": {"$code": "f", "$scope": {"x": {"$code": "g"}}},
        "pointer": {"$dbPointer": {"$ref": "a.b", "$id": {"$oid": "0123456789abcdef01234567"}}},
        "a": [1, [{"$minKey": 1}, {"$maxKey": 1}], {"b": {"$undefined": true}}],
    });
    Bson::try_from(extended).unwrap().as_document().unwrap().clone()
}

#[test]
fn fuzz_json() {
    opgate_fuzz::documents(&[every_type(), doc! {"a": {"b": [1, "c"]}}], |input| {
        let Ok(document) = RawDocument::from_bytes(input).map(Value::from) else { return false };
        for format in [Format::Plain, Format::Extended] {
            serde_json::from_str::<&RawValue>(&json::to_string(document, format)).unwrap();
        }
        for (value, next) in document.items().zip(document.items().skip(1).chain([document])) {
            assert!(bounded_id(id_text(value)).len() <= 512);
            assert_eq!(compare(value, next), compare(next, value).reverse());
            value.to_raw_bson();
        }
        true
    });
}

#[test]
fn fuzz_queries() {
    let document = doc! {"n": 7, "s": "café", "a": [1, {"b": 2.5}, [3]], "d": {"e": null}};
    let changes =
        doc! {"updated": {"a.1.b": 3, "n": 8}, "removed": ["d.e"], "truncated": [{"field": "a", "newSize": 2}]};
    let queries = [
        doc! {"n": 7, "s": {"$in": ["café", 1, null]}},
        doc! {"$or": [{"n": {"$gt": 1, "$lte": 9.5}}, {"$and": [{"d.e": {"$exists": true}}]}], "$nor": [{"s": {"$ne": 1}}]},
        doc! {"a": {"$elemMatch": {"b": {"$not": {"$lt": 2}}}, "$size": 3, "$all": [1]}, "a.1.b": {"$type": ["double", 2]}},
        doc! {"n": {"$mod": [4, 3], "$bitsAllSet": [0, 1], "$bitsAnyClear": 8, "$nin": [1], "$eq": 7}},
        doc! {"s": {"$regex": r"^(c|[\w-.]+)af\u00e9\p{L}*(?!s)$", "$options": "imsx"}},
        every_type(),
    ];
    let seeds = queries.map(|query| doc! {"query": query, "document": &document, "changes": &changes});
    opgate_fuzz::documents(&seeds, |input| {
        let part = |name| get(RawDocument::from_bytes(input).ok()?, name)?.as_document();
        let (Some(Ok(query)), Some(document)) = (part("query").map(Query::compile), part("document")) else {
            return false;
        };
        let answer = query.matches(document);
        if let Ok(opposite) = Query::compile(&rawdoc! {"$nor": [query.source().to_owned()]}) {
            assert_eq!(opposite.matches(document), answer.map(|matches| !matches));
        }
        let mut is_candidate = false;
        QueryIndex::new([(0, Some(&query))]).candidates(Some(document.into()), |_| is_candidate = true);
        assert!(is_candidate || answer != Ok(true), "the index hides a match");
        if let Some(changes) = part("changes") {
            let _ = query.matches_update(changes, None, |_| Some(document));
        }
        true
    });
}

#[test]
fn fuzz_templates() {
    let event = |text: &str| {
        let namespace = Arc::new(Namespace { source: text.into(), db: text.into(), collection: text.into() });
        let document = Some(Doc::from(rawdoc! {"_id": text, "a": {"b": [text]}}));
        Event { key: document.clone(), document, ..Event::new(EventId(1), Op::Insert, namespace) }
    };
    let events = ["x", "y", "..", ".", "", "@h:1/../?#é\\"].map(event);
    let seeds = [
        "http://h/{db}/a/{key._id}?q={document.a.b.0}#{op}",
        "https://u@h:1/.{collection}/%2e{source}",
        "{{{id}}}${A}{time}",
    ];
    opgate_fuzz::bytes(&seeds.map(Vec::from), |input| {
        let Ok(template) = Template::parse(&String::from_utf8_lossy(input)) else { return false };
        assert_eq!(template.render(&events[0]).is_ok(), template.render(&events[1]).is_ok());
        let urls = events.iter().filter_map(|event| url::Url::parse(&template.render_url(event).ok()?).ok());
        let urls = urls.filter(|url| matches!(url.scheme(), "http" | "https"));
        let shapes: Vec<_> = urls.map(|url| (url.origin(), url.path().matches('/').count())).collect();
        assert!(
            shapes.iter().all(|shape| *shape == shapes[0]),
            "a value chose the host or left its segment: {shapes:?}"
        );
        true
    });
}
