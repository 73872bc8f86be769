//! `relate`: which documents to read again because others have changed.

use bson::{RawBson, rawdoc, spec::ElementType as Kind};
use bytes::Bytes;
use opgate_config::{FieldType, Relation, Route};
use opgate_event::{DocBuilder, Event, Op, Value, text, touches};
use opgate_proto::bus::{MatchJob, Missed};

use crate::{checkpoint::Checkpoint, context::Context, mirrors};

/// Queues a job for each relation that these events concern. They are changes, or the reads of an earlier relation.
pub(crate) fn queue(context: &Context, checkpoint: &mut Checkpoint, events: &[Event], caused_at: Option<u64>) {
    for (index, relation) in context.source.relate.iter().enumerate() {
        let concerns = |event: &&Event| relation.from.is(&event.namespace.db, &event.namespace.collection);
        let mut concerned = events.iter().filter(|event| event.op.is_document()).filter(concerns).peekable();
        let Some(&first) = concerned.peek() else { continue };
        let (to, mut values) = (&relation.to, Vec::new());
        let is_view = context.views.iter().any(|view| to.is(&view.0, &view.1));
        let mut needs_rescan = false;
        for event in concerned {
            let is_known = collect(relation, event, &mut values);
            let may_differ = event.op == Op::Replace && event.before.is_none() && relation.from_field != "_id";
            needs_rescan |= is_view && (!is_known || may_differ);
            if !is_known {
                let missed = unknown_value(context, relation, is_view, event.time);
                if !is_view || !missed.routes.is_empty() {
                    checkpoint.gaps.extend(&context.source.name, missed);
                }
            }
        }
        // Without the old value, only a scan finds the rows that have changed or left the view.
        let rescanned = context.routes_covering(&to.db, &to.collection).filter(|_| needs_rescan);
        rescanned.for_each(|route| mirrors::rescan(route, checkpoint));
        let (db, collection) = (relation.to.db.clone(), relation.to.collection.clone());
        let job = MatchJob { db, collection, field: relation.to_field.clone(), values, ..MatchJob::default() };
        let id = format!("relate-{index}-{}", first.id);
        checkpoint.jobs.add_matching(id, None, caused_at.unwrap_or(first.version), job);
    }
}

/// Adds the values that `from_field` had before and after the event. False if the old value is unknown.
fn collect(relation: &Relation, event: &Event, values: &mut Vec<Bytes>) -> bool {
    let field = relation.from_field.as_str();
    let count = values.len();
    let mut add = |holder: Value<'_>| {
        values.extend(values_at(holder, field).into_iter().map(|value| as_key(value, relation.to_type)));
    };
    event.key.iter().for_each(|key| add(key.value()));
    if field == "_id" {
        return true;
    }
    [&event.document, &event.before].into_iter().flatten().for_each(|document| add(document.value()));
    match event.op {
        _ if event.before.is_some() => true,
        Op::Delete => values.len() > count,
        Op::Update => !event.changes.as_ref().is_some_and(|changes| touches(changes, field)),
        _ => true,
    }
}

/// The values by which a document relates. The path goes through arrays, as in a query.
pub(crate) fn values_at<'v>(document: Value<'v>, path: &str) -> Vec<Value<'v>> {
    let mut values = Vec::new();
    walk(document, path.split('.'), &mut values);
    values
}

fn walk<'v>(value: Value<'v>, mut path: std::str::Split<'_, char>, values: &mut Vec<Value<'v>>) {
    if value.is_array() {
        return value.items().filter(|item| !item.is_array()).for_each(|item| walk(item, path.clone(), values));
    }
    match path.next() {
        Some(field) => value.get(field).into_iter().for_each(|inner| walk(inner, path.clone(), values)),
        None if is_comparable(value) => values.push(value),
        None => {}
    }
}

/// `{_id: value}`. A value that cannot be converted stays as it is.
fn as_key(value: Value<'_>, to_type: Option<FieldType>) -> Bytes {
    let converted = match to_type {
        Some(FieldType::String) if !value.is_document() => Some(RawBson::String(text(value))),
        Some(FieldType::Number) => value.as_str().and_then(|digits| {
            digits.parse().map(RawBson::Int64).or_else(|_| digits.parse().map(RawBson::Decimal128)).ok()
        }),
        _ => None,
    };
    converted
        .map_or_else(|| DocBuilder::new().with("_id", value).finish(), |id| rawdoc! {"_id": id})
        .into_bytes()
        .into()
}

/// Null would match every document that lacks the field, and a query would run a regex or a `$` key as an operator.
fn is_comparable(value: Value<'_>) -> bool {
    let is_operator = value.fields().next().is_some_and(|(name, _)| name.starts_with(b"$"));
    !is_operator && !matches!(value.kind(), Kind::Null | Kind::Undefined | Kind::RegularExpression)
}

/// `is_rescanned` leaves out the routes whose sinks are all scanned again.
fn unknown_value(context: &Context, relation: &Relation, is_rescanned: bool, time: i64) -> Missed {
    let Relation { from, from_field, to, .. } = relation;
    let misses = |route: &&Route| !is_rescanned || !route.sinks.iter().all(|sink| route.rescans(sink));
    Missed {
        from: time,
        to: time,
        routes: context
            .routes_covering(&to.db, &to.collection)
            .filter(misses)
            .map(|route| route.name.clone())
            .collect(),
        cause: format!(
            "a document of {from} lost its `{from_field}`, and without the old value {to} cannot be read again"
        ),
        fix: format!("set `before: true`, turn on images for {from}, and run `opgate backfill` for these routes"),
        ..Missed::default()
    }
}

#[cfg(test)]
mod tests {
    use bson::RawDocumentBuf;

    use super::*;

    fn check(document: RawDocumentBuf, path: &str, expected: &[i32]) {
        let values = values_at(Value::from(document.as_ref()), path);
        let values: Vec<_> = values.into_iter().map(|value| as_key(value, None)).collect();
        assert_eq!(values, expected.iter().map(|&n| rawdoc! {"_id": n}.into_bytes()).collect::<Vec<_>>());
    }

    #[test]
    fn a_path_goes_through_arrays() {
        check(rawdoc! {"a": {"b": 1}}, "a.b", &[1]);
        check(rawdoc! {"a": [{"b": [1, 2]}, {"c": 3}, {"b": 4}]}, "a.b", &[1, 2, 4]);
    }

    #[test]
    fn a_value_never_becomes_an_operator() {
        check(rawdoc! {"a": [null, {"$gt": 0}, 1]}, "a", &[1]);
    }
}
