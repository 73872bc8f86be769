//! The change stream reader.

use bson::rawdoc;
use opgate_event::{Doc, DocBuilder, Event, Op, Value, provenance};

use super::{
    Change, Position, images,
    read_ahead::ReadAhead,
    reader::Reader,
    refusal::explain,
    scope::{self, Scope},
};
use crate::{Error, ErrorKind, Result, cursor::Reply, deployment::timestamp, exactly_once::session_id};

const EMPTY: &[u8] = &[5, 0, 0, 0, 0];

/// The parts of a change event, found in one pass over it.
#[derive(Default)]
struct Parts<'a> {
    token: Option<Value<'a>>,
    operation: Option<Value<'a>>,
    cluster_time: Option<Value<'a>>,
    wall_time: Option<Value<'a>>,
    namespace: Option<Value<'a>>,
    to: Option<Value<'a>>,
    key: Option<Value<'a>>,
    document: Option<Value<'a>>,
    before: Option<Value<'a>>,
    update: Option<Value<'a>>,
    description: Option<Value<'a>>,
    session: Option<Value<'a>>,
}

/// Reads until the cursor must be opened again: it was invalidated, its batches are of the wrong size, or a collection
/// has begun to keep images.
pub(super) async fn read(reader: &mut Reader) -> Result<()> {
    let (first, size) = (reader.reply_size.first(), reader.reply_size.later());
    let start = match reader.invalidated_at.take() {
        Some(token) => rawdoc! {"startAfter": token},
        None => rawdoc! {"startAtOperationTime": timestamp(reader.position.start())},
    };
    let command = scope::command(&reader.watch, &reader.deployment, start, first, reader.split);
    let scope = Scope::of(&reader.watch);
    let cursor = reader.mongo.tail(scope.db(), command, size, false).await.map_err(|error| explain(error, &scope))?;
    let mut replies = ReadAhead::new(cursor);
    let mut fragments = None;
    let awaits_images = images::are_awaited(&reader.watch, &reader.deployment);
    while let Some(reply) = replies.next().await? {
        let events = reply.documents()?;
        let count = events.len();
        for event in events {
            if reader.is_full() {
                reader.flush().await;
            }
            let whole = if reader.split { assemble(&mut fragments, event) } else { Some(event) };
            let Some(event) = whole else { continue };
            if awaits_images && images::begin_with(&event, &reader.mongo, &reader.watch).await? {
                // This event and those after it are read again, with images.
                reader.watch.post_images = true;
                return Ok(());
            }
            decode(reader, event)?;
        }
        note_progress(reader, &reply, count);
        reader.flush().await;
        reader.advance_history().await?;
        // Reopening inside a split event would fetch it again.
        if fragments.is_none() && reader.resize(count, &reply, replies.took) {
            break;
        }
    }
    Ok(())
}

/// Moves the position to where MongoDB has scanned. Another shard may still have more events at that time.
fn note_progress(reader: &mut Reader, reply: &Reply, count: usize) {
    let Some(token) = reply.progress() else { return };
    let Some(time) = Position::of_token(&reply.0, token.into()).map(|progress| progress.time()) else { return };
    reader.pass(Position::before(time));
    // MongoDB closes the cursor after an `invalidate`, which a cursor from the same time would meet again.
    match (reader.deployment.sharded, reply.is_last()) {
        (true, true) => reader.invalidated_at = Some(token.to_owned()),
        (false, true) => reader.pass(Position::after(time)),
        (false, false) if count == 0 => reader.complete = reader.position.time(),
        (_, false) => {}
    }
}

/// Collects the fragments of a split event, each of which holds some of its fields, and gives it whole at the last.
fn assemble(fragments: &mut Option<DocBuilder>, event: Doc) -> Option<Doc> {
    let Some(split) = event.value().get("splitEvent") else { return Some(event) };
    let is_last = split.get("fragment") == split.get("of");
    let whole = fragments.get_or_insert_default();
    for (name, value) in event.value().fields() {
        if name != b"splitEvent" && (name != b"_id" || is_last) {
            whole.push(name, value);
        }
    }
    fragments.take_if(|_| is_last).map(|whole| whole.finish().into())
}

fn decode(reader: &mut Reader, raw: Doc) -> Result<()> {
    let parts = Parts::of(&raw);
    let token = parts.token.ok_or_else(|| missing("_id"))?;
    let position = Position::of_token(&raw, token).filter(|position| parts.agrees_with(position));
    let position = position.ok_or_else(unknown_token)?;
    if reader.position.includes(&position) {
        return Ok(());
    }
    let op = match parts.operation.and_then(Value::as_raw_str).ok_or_else(|| missing("operationType"))? {
        b"insert" => Op::Insert,
        b"update" => Op::Update,
        b"replace" => Op::Replace,
        b"delete" => Op::Delete,
        b"create" => Op::Create,
        b"drop" => Op::Drop,
        b"rename" => Op::Rename,
        b"dropDatabase" => Op::DropDatabase,
        b"createIndexes" => Op::CreateIndexes,
        b"dropIndexes" => Op::DropIndexes,
        b"modify" => Op::Modify,
        b"invalidate" if !reader.deployment.sharded => {
            reader.pass(Position::after(position.time()));
            return Ok(());
        }
        // Sharding and the like, which change no document.
        _ => return Ok(()),
    };
    if let Some(event) = parts.event(reader, op, &raw, &position)? {
        let session = parts.session.map_or(0, session_id);
        let raw = reader.watch.raw.then_some(raw);
        reader.push(Change { event, position, raw, looked_up_at: None, session });
    }
    Ok(())
}

impl<'a> Parts<'a> {
    fn of(event: &'a Doc) -> Self {
        let mut parts = Self::default();
        for (name, value) in event.value().fields() {
            *match name {
                b"_id" => &mut parts.token,
                b"operationType" => &mut parts.operation,
                b"clusterTime" => &mut parts.cluster_time,
                b"wallTime" => &mut parts.wall_time,
                b"ns" => &mut parts.namespace,
                b"to" => &mut parts.to,
                b"documentKey" => &mut parts.key,
                b"fullDocument" => &mut parts.document,
                b"fullDocumentBeforeChange" => &mut parts.before,
                b"updateDescription" => &mut parts.update,
                b"operationDescription" => &mut parts.description,
                b"lsid" => &mut parts.session,
                _ => continue,
            } = Some(value);
        }
        parts
    }

    /// DocumentDB does not document the layout of its tokens, so the time in each is checked against the event's own.
    fn agrees_with(&self, position: &Position) -> bool {
        !position.is_from_documentdb()
            || self.cluster_time.is_none_or(|time| time.bytes() == position.time().to_le_bytes())
    }

    fn event(&self, reader: &mut Reader, op: Op, raw: &Doc, position: &Position) -> Result<Option<Event>> {
        let name = self.namespace.and_then(|namespace| reader.name(namespace.bytes(), || names(namespace)));
        let name = name.ok_or_else(|| missing("ns"))?;
        let identity = self.token.map_or(&[][..], Value::bytes);
        let event = if op == Op::Rename {
            let (db, collection) = self.to.and_then(names).ok_or_else(|| missing("to"))?;
            reader.rename(name, (&db, &collection), identity, position)
        } else {
            reader.event(op, name, identity, position)
        };
        let Some(mut event) = event else { return Ok(None) };
        let shared = |part: Option<Value<'_>>| Some(raw.slice(part?.as_document()?));
        event.time = self.wall_time.and_then(Value::as_date).unwrap_or(event.time);
        if op.is_document() {
            event.key = Some(shared(self.key).ok_or_else(|| missing("documentKey"))?);
            (event.document, event.before) = (shared(self.document), shared(self.before));
            event.changes = self.update.map(changes);
            if reader.watch.provenance {
                event.details = provenance::of_transaction(raw.value());
            }
        } else if op != Op::Rename {
            event.details = shared(self.description);
        }
        Ok(Some(event))
    }
}

fn changes(update: Value<'_>) -> Doc {
    let mut changes = DocBuilder::with_capacity(update.bytes().len());
    match update.get("updatedFields") {
        Some(updated) => changes.push("updated", updated),
        None => changes.document("updated", |_| {}),
    }
    for (ours, theirs) in [("removed", "removedFields"), ("truncated", "truncatedArrays")] {
        changes.array(ours, update.get(theirs).into_iter().flat_map(Value::items));
    }
    if let Some(paths) = update.get("disambiguatedPaths").filter(|paths| paths.bytes() != EMPTY) {
        changes.push("disambiguatedPaths", paths);
    }
    changes.finish().into()
}

fn names(namespace: Value<'_>) -> Option<(String, String)> {
    let collection = namespace.get("coll").and_then(Value::as_str).unwrap_or_default();
    Some((namespace.get("db")?.as_str()?.into_owned(), collection.into_owned()))
}

fn unknown_token() -> Error {
    let cause = "a change event's `_id` is not a resume token that Opgate can read, so it could not resume safely";
    Error::new(ErrorKind::Unsupported, cause, "use MongoDB 5.0 or later, and let the source's `pipeline` keep `_id`")
}

fn missing(field: &str) -> Error {
    let cause = format!("a change event has no usable `{field}`");
    Error::new(ErrorKind::Unsupported, cause, format!("let the source's `pipeline` keep `{field}` as it is"))
}
