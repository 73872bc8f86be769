//! `relate`: which documents to read again because others have changed.

use bson::spec::ElementType as Kind;
use bytes::Bytes;
use opgate_config::Relation;
use opgate_event::{DocBuilder, Event, Op, Value, touches};
use opgate_proto::bus::{MatchJob, Missed};

use crate::{checkpoint::Checkpoint, context::Context};

/// Queues a job for each relation that these events concern. They are changes, or the reads of an earlier relation.
pub(crate) fn queue(context: &Context, checkpoint: &mut Checkpoint, events: &[Event], caused_at: Option<u64>) {
    for (index, relation) in context.source.relate.iter().enumerate() {
        let concerns = |event: &&Event| relation.from.is(&event.namespace.db, &event.namespace.collection);
        let mut concerned = events.iter().filter(|event| event.op.is_document()).filter(concerns).peekable();
        let Some(&first) = concerned.peek() else { continue };
        let mut values = Vec::new();
        for event in concerned {
            if !collect(relation, event, &mut values) {
                checkpoint.gaps.extend(&context.source.name, unknown_value(context, relation, event.time));
            }
        }
        let (db, collection) = (relation.to.db.clone(), relation.to.collection.clone());
        let job = MatchJob { db, collection, field: relation.to_field.clone(), values, after: Bytes::new() };
        let id = format!("relate-{index}-{}", first.id);
        checkpoint.jobs.add_matching(id, None, caused_at.unwrap_or(first.version), job);
    }
}

/// Adds the values that `from_field` had before and after the event. False if the old value is unknown.
fn collect(relation: &Relation, event: &Event, values: &mut Vec<Bytes>) -> bool {
    let field = relation.from_field.as_str();
    let count = values.len();
    let mut add = |holder: Value<'_>| walk(holder, field.split('.'), values);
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

/// Follows a dotted path through arrays, as a query does. Each value is added as `{_id: value}`.
fn walk(value: Value<'_>, mut path: std::str::Split<'_, char>, values: &mut Vec<Bytes>) {
    if value.is_array() {
        return value.items().filter(|item| !item.is_array()).for_each(|item| walk(item, path.clone(), values));
    }
    match path.next() {
        Some(field) => value.get(field).into_iter().for_each(|inner| walk(inner, path.clone(), values)),
        None if is_comparable(value) => values.push(DocBuilder::new().with("_id", value).finish().into_bytes().into()),
        None => {}
    }
}

/// Null would match every document that lacks the field, and a query would run a regex or a `$` key as an operator.
fn is_comparable(value: Value<'_>) -> bool {
    let is_operator = value.fields().next().is_some_and(|(name, _)| name.starts_with(b"$"));
    !is_operator && !matches!(value.kind(), Kind::Null | Kind::Undefined | Kind::RegularExpression)
}

fn unknown_value(context: &Context, Relation { from, from_field, to, .. }: &Relation, time: i64) -> Missed {
    Missed {
        from: time,
        to: time,
        routes: context.routes_covering(&to.db, &to.collection).map(|route| route.name.clone()).collect(),
        cause: format!(
            "a document of {from} lost its `{from_field}`, and without the old value {to} cannot be read again"
        ),
        fix: format!("set `before: true`, turn on images for {from}, and run `opgate backfill` for these routes"),
        ..Missed::default()
    }
}

#[cfg(test)]
mod tests {
    use bson::{RawDocumentBuf, rawdoc};

    use super::*;

    fn check(document: RawDocumentBuf, path: &str, expected: &[i32]) {
        let mut values = Vec::new();
        walk(Value::from(document.as_ref()), path.split('.'), &mut values);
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
