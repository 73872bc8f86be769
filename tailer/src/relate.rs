//! `relate`: which documents to read again because others have changed.

use bson::{RawBson, rawdoc};
use bytes::Bytes;
use opgate_config::{FieldType, Relation, Route};
use opgate_event::{DocBuilder, Event, Op, Value, join_values, text, touches};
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
        values.extend(join_values(holder, field).into_iter().map(|value| as_key(value, relation.to_type)));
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
