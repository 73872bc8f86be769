//! Reads the config's own tests. Their values are data, so variables in them are left alone.

use std::sync::Arc;

use bson::{Bson, Document, RawDocumentBuf, doc};
use opgate_event::{Doc, Event, EventId, Namespace, Op};

use super::{Field, Fields, Names, field::all, literal::Variables, source};
use crate::{DeadLetter, Expectation, Expected, Test, grammar::root, problem::suggest, tree::Value};

pub fn test(item: &Field, names: &Names) -> Option<Test> {
    let fields = item.section(&root::TEST)?;
    let name = fields.read("name", verbatim);
    let events = events(&fields, names);
    let entries = fields.optional("expect", Field::entries)?.unwrap_or_default();
    let expect = all(entries.iter().map(|(sink, results)| expectation(sink, results, names)));
    let answers = crate::TestAnswer::read_all(&fields);
    let (mut later, ends_at) = events?;
    Some(Test {
        answers: answers?,
        name: name?,
        line: item.node.line,
        event: later.remove(0),
        later,
        ends_at,
        expect: expect?,
    })
}

/// At least one event, and the time at which the test ends.
fn events(test: &Fields, names: &Names) -> Option<(Vec<Event>, i64)> {
    test.exclusive("event", "events");
    let items = match (test.given("event"), test.given("events")) {
        (Some(only), _) => vec![only.clone()],
        (None, Some(list)) => list.items()?,
        (None, None) => return test.lacks("event", "events"),
    };
    let (mut events, mut clock) = (Vec::<Event>::new(), 0);
    let mut read = |item: &Field| {
        if test.has("events") && item.entries()?.iter().any(|(key, _)| key.key == "wait") {
            let wait = item.section(&root::WAIT)?.written("wait")?.duration()?;
            clock += wait.as_millis() as i64;
            return Some(());
        }
        let event = event(&item.section(&root::EVENT)?, names, events.last(), clock)?;
        if event.time < clock && !events.is_empty() {
            return item.fail("this event's `time` is before the test's clock", "give a later `time`, or leave it out");
        }
        clock = event.time;
        events.push(event);
        Some(())
    };
    all(items.iter().map(&mut read))?;
    if events.is_empty() {
        return test.given("events")?.fail("`events` has no event", "add one, such as `{op: insert, db: …}`");
    }
    Some((events, clock))
}

/// Its id and version follow those of the `previous` event, and its time is `clock`, unless it gives its own.
fn event(fields: &Fields, names: &Names, previous: Option<&Event>, clock: i64) -> Option<Event> {
    let op = fields.choice("op", &Op::public().collect::<Vec<_>>());
    let source = source::chosen(fields, names);
    let db = fields.read("db", Field::string);
    let collection = match fields.optional("collection", Field::string) {
        Some(None) if op != Some(Op::DropDatabase) => fields.whole.fail("`collection` is missing", "add `collection`"),
        given => given.map(Option::unwrap_or_default),
    };
    let [key, document, before, details] = ["key", "document", "before", "details"]
        .map(|key| fields.optional(key, |field| field.document(Variables::Kept)));
    let changes = fields.section_or_defaults("changes", &root::CHANGES).and_then(|fields| changes(&fields));
    let time = fields.optional("time", |field| field.time("write an RFC 3339 time such as `2026-03-01T10:15:00Z`"));
    let id =
        fields.optional("id", |id| id.parsed("valid", "write hex digits", |hex| u128::from_str_radix(hex, 16).ok()));
    let version = fields.optional("version", |field| field.parsed("valid", "write digits", |text| text.parse().ok()));

    let (op, document, before) = (op?, document?, before?);
    let own_id = [&document, &before].into_iter().flatten().find_map(|image| image.get("_id").cloned());
    let key = key?.or_else(|| op.is_document().then(|| doc! {"_id": own_id.unwrap_or(Bson::Null)}));
    let namespace = Arc::new(Namespace { source: source?, db: db?, collection: collection? });
    let raw = |document: Option<Document>| match document.map(RawDocumentBuf::try_from).transpose() {
        Ok(raw) => Some(raw.map(Doc::from)),
        Err(error) => fields.whole.fail(format!("this event is not valid BSON: {error}"), "remove NUL characters"),
    };
    Some(Event {
        key: raw(key)?,
        time: time?.map_or(clock, |time| time.as_millisecond()),
        version: version?.unwrap_or(previous.map_or(1, |previous| previous.version.saturating_add(1))),
        document: raw(document)?,
        before: raw(before)?,
        changes: raw(Some(changes?).filter(|_| op == Op::Update))?,
        details: raw(details?)?,
        ..Event::new(
            EventId(id?.unwrap_or(previous.map_or(1, |previous| previous.id.0.wrapping_add(1)))),
            op,
            namespace,
        )
    })
}

fn changes(fields: &Fields) -> Option<Document> {
    let updated = fields.optional("updated", |field| field.document(Variables::Kept));
    let removed = fields.list("removed", verbatim);
    let truncated = fields.list("truncated", |item| item.document(Variables::Kept));
    Some(doc! {"updated": updated?.unwrap_or_default(), "removed": removed?, "truncated": truncated?})
}

fn expectation(key: &Field, value: &Field, names: &Names) -> Option<Expectation> {
    let results = match &value.node.value {
        Value::List(_) => value.each(result),
        _ if value.node.is_null() => Some(Vec::new()),
        _ => value.one_or_more(result),
    };
    if !names.incomplete && !names.sinks.contains(&key.key) {
        let help = suggest(&key.key, names.sinks.iter().map(String::as_str));
        return key.fail(format!("`{}` is not a `route/sink` of this config", key.key), help);
    }
    let (route, sink) = key.key.split_once('/')?;
    Some(Expectation { route: route.to_owned(), sink: sink.to_owned(), results: results? })
}

fn result(item: &Field) -> Option<Expected> {
    let fields = item.section(&root::RESULT)?;
    let body = fields.written("body").map_or(Some(None), |body| body.json(Variables::Kept).map(Some));
    let [url, method, index, id] = ["url", "method", "index", "id"].map(|key| fields.optional(key, verbatim));
    let header = |(name, value): &(Field, Field)| Some((name.key.to_lowercase(), verbatim(value)?));
    let headers = fields.optional("headers", |field| all(field.entries()?.iter().map(header)));
    let [topic, key, subject] = ["topic", "key", "subject"].map(|key| fields.optional(key, verbatim));
    let removed = fields.optional("removed", Field::flag);
    let dead_letter = fields.optional("dead_letter", |field| match field.bson(Variables::Kept)? {
        Bson::Boolean(is) => Some(DeadLetter::Is(is)),
        _ => verbatim(field).map(DeadLetter::Containing),
    });
    let method = method?.map(|method| method.to_uppercase());
    Some(Expected {
        body: body?,
        url: url?,
        method,
        headers: headers?,
        index: index?,
        id: id?,
        topic: topic?,
        key: key?,
        subject: subject?,
        removed: removed?,
        dead_letter: dead_letter?,
    })
}

fn verbatim(field: &Field) -> Option<String> {
    field.verbatim().map(str::to_owned)
}
