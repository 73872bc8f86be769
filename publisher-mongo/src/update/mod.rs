//! Checks what an `update` script returned, and makes statements of it. No I/O.

mod operands;

use bson::{raw::cstr, spec::ElementType};
use opgate_bus::Fault;
use opgate_event::{Doc, DocBuilder, Event, Value};

use self::operands::{data, nested};
use crate::statement::Kind;

const KEYS: [&str; 6] = ["filter", "update", "delete", "upsert", "many", "arrayFilters"];
const SHAPE: &str = "return `{filter, update}` or `{filter, delete: true}`, a list of them, or null";

/// `result` comes from `Script::evaluate_query`. An error is the cause of a dead letter, and then nothing is written.
pub fn statements(result: Value<'_>, event: &Event) -> Result<Vec<(Kind, Doc)>, Fault> {
    operands::check_no_copied_operator(result, event)?;
    let items = if result.is_array() { result.items().collect() } else { vec![result] };
    items.into_iter().filter(|item| !item.is_null()).map(statement).collect()
}

fn statement(item: Value<'_>) -> Result<(Kind, Doc), Fault> {
    let wrong = |what: &str| Fault::new(format!("the script returned {what}")).fix(SHAPE);
    if !item.is_document() || data(item).is_some() {
        return Err(wrong("something that is not a write"));
    }
    if item.fields().any(|(name, _)| KEYS.iter().all(|key| key.as_bytes() != name)) {
        return Err(wrong(&format!("a write with a key other than `{}`", KEYS.join("`, `"))));
    }
    let given = |key| item.get(key).filter(|value| !value.is_null() && value.kind() != ElementType::Undefined);
    let flag = |key| {
        given(key)
            .map_or(Some(false), Value::as_bool)
            .ok_or_else(|| wrong(&format!("a `{key}` that is not true or false")))
    };
    let (is_delete, is_upsert, is_many) = (flag("delete")?, flag("upsert")?, flag("many")?);

    let mut body = DocBuilder::with_capacity(item.bytes().len() + 32);
    filter(&mut body, b"q", given("filter").ok_or_else(|| wrong("a write with no `filter`"))?)?;
    if is_delete {
        if is_upsert || given("update").or(given("arrayFilters")).is_some() {
            return Err(wrong("a write that has both `delete` and the keys of an update"));
        }
        let mut body = body.finish();
        body.append(cstr!("limit"), i32::from(!is_many));
        return Ok((Kind::Delete, body.into()));
    }
    operands::update(
        &mut body,
        given("update").ok_or_else(|| wrong("a write with neither `update` nor `delete: true`"))?,
    )?;
    if let Some(filters) = given("arrayFilters") {
        if !filters.is_array() {
            return Err(wrong("`arrayFilters` that are not a list"));
        }
        nested(&mut body, b"arrayFilters", filters, filter)?;
    }
    let mut body = body.finish();
    for (key, _) in [(cstr!("upsert"), is_upsert), (cstr!("multi"), is_many)].into_iter().filter(|flag| flag.1) {
        body.append(key, true);
    }
    Ok((Kind::Update, body.into()))
}

fn filter(out: &mut DocBuilder, key: &[u8], filter: Value<'_>) -> Result<(), Fault> {
    if operands::any(filter, &|_, value| value.kind() == ElementType::Undefined) {
        let fault = Fault::new("the script's filter has an undefined value");
        return Err(fault.fix("check the field's name, and return null for an event that lacks the field"));
    }
    if !filter.is_document() || selects_everything(filter) {
        let fault = Fault::new("the script's filter is empty, or is not an object");
        return Err(fault.fix("name the documents to write; `{_id: {$exists: true}}` selects them all"));
    }
    operands::filter(out, key, filter)
}

fn selects_everything(filter: Value<'_>) -> bool {
    data(filter).unwrap_or(filter).fields().all(|(name, value)| match name {
        b"$and" => value.items().all(selects_everything),
        b"$or" => value.items().any(selects_everything),
        _ => name == b"$comment",
    })
}

#[cfg(test)]
mod tests {
    use bson::{RawDocumentBuf, rawdoc};
    use opgate_event::{EventId, Op};

    use super::*;

    fn run(result: RawDocumentBuf) -> Result<Doc, String> {
        let document = Some(rawdoc! {"evil": {"$ne": null}}.into());
        let event = Event { document, ..Event::new(EventId(0), Op::Insert, Default::default()) };
        let statements = statements(Value::from(&*result), &event);
        statements.map(|mut all| all.remove(0).1).map_err(|fault| fault.cause().to_owned())
    }

    #[test]
    fn data_is_quoted_wherever_it_could_be_an_operator() {
        let evil = rawdoc! {"\u{1}data": {"$ne": null}};
        let result = rawdoc! {
            "filter": {"$or": [{"a": evil.clone()}]},
            "update": {"$set": {"b": evil.clone(), "c": bson::RawBson::Undefined}, "$push": {"d": evil}},
        };
        let expected = rawdoc! {
            "q": {"$or": [{"a": {"$eq": {"$ne": null}}}]},
            "u": {"$set": {"b": {"$ne": null}}, "$push": {"d": {"$each": [{"$ne": null}]}}},
        };
        assert_eq!(run(result), Ok(expected.into()));
        let pipeline = rawdoc! {"filter": {"a": 1}, "update": [{"$set": {"b": {"\u{1}data": "$secret"}, "c": "$b"}}]};
        let expected = rawdoc! {"q": {"a": 1}, "u": [{"$set": {"b": {"$literal": "$secret"}, "c": "$b"}}]};
        assert_eq!(run(pipeline), Ok(expected.into()));
    }

    #[test]
    fn a_filter_that_could_select_the_wrong_documents_is_refused() {
        for (filter, cause) in [
            (rawdoc! {}, "empty"),
            (rawdoc! {"$or": [{"a": 1}, {"$and": [{}]}]}, "empty"),
            (rawdoc! {"a": 1, "b": {"$in": [bson::RawBson::Undefined]}}, "undefined"),
            (rawdoc! {"a": {"$ne": null}}, "operator"),
            (rawdoc! {"a": {"$not": {"\u{1}data": {"$gt": 1}}}}, "operator"),
            (rawdoc! {"\u{1}data": {"$where": "true"}}, "operator"),
        ] {
            let refusal = run(rawdoc! {"filter": filter, "delete": true}).unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
}
