//! One oplog entry, or one operation of a group or transaction, as events.

use opgate_event::{Doc, DocBuilder, Event, Op, Value, provenance};

use super::{command, update};
use crate::{
    Error, ErrorKind, Result,
    changes::{
        Change, Position,
        reader::{Name, Reader},
    },
    deployment::timestamp,
    exactly_once::session_id,
};

/// The entry that commits some operations, and how many of them have been read.
pub(super) struct Commit {
    pub(super) time: u64,
    pub(super) wall_time: Option<i64>,
    pub(super) count: u64,
    /// The `details` of its changes, if it commits a transaction and the source records that.
    pub(super) provenance: Option<Doc>,
    pub(super) session: u64,
}

/// The fields of an entry, found in one pass over it.
#[derive(Default)]
pub(super) struct Entry<'a> {
    kind: Option<Value<'a>>,
    namespace: Option<Value<'a>>,
    /// `o`: the document, the update or the command.
    object: Option<Value<'a>>,
    /// `o2`: the key of an insert or an update, or more about a command.
    second: Option<Value<'a>>,
    time: Option<Value<'a>>,
    wall_time: Option<Value<'a>>,
    previous: Option<Value<'a>>,
    grouping: Option<Value<'a>>,
    from_migration: Option<Value<'a>>,
    session: Option<Value<'a>>,
    whole: Option<Value<'a>>,
}

impl<'a> Entry<'a> {
    pub(super) fn of(whole: Value<'a>) -> Self {
        let mut entry = Self { whole: Some(whole), ..Self::default() };
        for (name, value) in whole.fields() {
            *match name {
                b"op" => &mut entry.kind,
                b"ns" => &mut entry.namespace,
                b"o" => &mut entry.object,
                b"o2" => &mut entry.second,
                b"ts" => &mut entry.time,
                b"wall" => &mut entry.wall_time,
                b"prevOpTime" => &mut entry.previous,
                b"multiOpType" => &mut entry.grouping,
                b"fromMigrate" => &mut entry.from_migration,
                b"lsid" => &mut entry.session,
                _ => continue,
            } = Some(value);
        }
        entry
    }

    pub(super) fn time(&self) -> Option<u64> {
        self.time.and_then(as_time)
    }

    pub(super) fn wall_time(&self) -> Option<i64> {
        self.wall_time?.as_date()
    }

    pub(super) fn session(&self) -> u64 {
        self.session.map_or(0, session_id)
    }

    /// Whether it is part of a transaction that a later entry commits or aborts.
    pub(super) fn is_uncommitted(&self) -> bool {
        let flag = |name| self.object.and_then(|object| object.get(name)?.as_bool()) == Some(true);
        self.command() == Some(b"applyOps") && (flag("partialTxn") || flag("prepare"))
    }

    /// The time of the transaction's previous entry, if this one commits a transaction that began earlier.
    pub(super) fn continues(&self) -> Option<u64> {
        // A retryable write links its entries too, but each of those stands alone.
        let stands_alone = self.grouping.and_then(Value::as_i64) == Some(1);
        let commits = matches!(self.command()?, b"applyOps" | b"commitTransaction") && !stands_alone;
        self.previous?.get("ts").and_then(as_time).filter(|&time| commits && time > 0)
    }

    /// The provenance of the changes that this entry commits. A retryable write has a session too, but is no transaction.
    pub(super) fn provenance(&self) -> Option<Doc> {
        let is_retryable_write = self.grouping.and_then(Value::as_i64) == Some(1);
        let commits = matches!(self.command()?, b"applyOps" | b"commitTransaction") && !is_retryable_write;
        provenance::of_transaction(self.whole.filter(|_| commits)?)
    }

    fn command(&self) -> Option<&'a [u8]> {
        (self.kind?.as_raw_str()? == b"c").then(|| Some(self.object?.fields().next()?.0))?
    }

    /// Pushes the entry's events to the reader. `raw` is the document that holds the entry.
    pub(super) fn emit(&self, reader: &mut Reader, raw: &Doc, commit: &mut Commit) -> Result<()> {
        if self.command() != Some(b"applyOps") {
            return self.emit_one(reader, raw, commit);
        }
        let operations = self.object.and_then(|object| object.get("applyOps")).filter(|_| !self.is_migration());
        operations.into_iter().flat_map(Value::items).try_for_each(|one| Self::of(one).emit_one(reader, raw, commit))
    }

    /// Sharding moves documents with writes that change nothing for a reader.
    fn is_migration(&self) -> bool {
        self.from_migration.and_then(Value::as_bool) == Some(true)
    }

    fn emit_one(&self, reader: &mut Reader, raw: &Doc, commit: &mut Commit) -> Result<()> {
        commit.count += 1;
        let position = Position::at_operation(commit.time, commit.count);
        if reader.position.includes(&position) || self.is_migration() {
            return Ok(());
        }
        let identity = (u128::from(commit.time) << 64 | u128::from(commit.count)).to_le_bytes();
        let event = self.event(reader, raw, &identity, &position).map_err(|what| unknown(commit.time, &what))?;
        if let Some(mut event) = event {
            event.time = commit.wall_time.unwrap_or(event.time);
            if commit.provenance.is_some() && event.op.is_document() {
                event.details = commit.provenance.clone();
            }
            let raw = reader.watch.raw.then(|| Some(raw.slice(self.whole?.as_document()?))).flatten();
            reader.push(Change { event, position, raw, looked_up_at: None, session: commit.session });
        }
        Ok(())
    }

    /// An error says what is unknown about the entry.
    fn event(&self, reader: &mut Reader, raw: &Doc, identity: &[u8], at: &Position) -> Result<Option<Event>, String> {
        let kind = self.kind.and_then(Value::as_raw_str).ok_or("has no `op`")?;
        let namespace = self.namespace.and_then(Value::as_raw_str).ok_or("has no `ns`")?;
        let name = reader.name(namespace, || command::split(&String::from_utf8_lossy(namespace)));
        let Some(name) = name.filter(|_| kind != b"n") else { return Ok(None) };
        // Before MongoDB 6.0 a change stream says nothing of views.
        if kind == b"c" || (name.namespace.collection == "system.views" && reader.deployment.has_images()) {
            let object = self.object.ok_or("has no `o`")?;
            let happening = match kind {
                b"c" => command::parse(&name.namespace.db, object, self.second),
                _ => command::parse_view(kind, object),
            };
            return happening.event(reader, identity, at);
        }
        self.document_event(reader, kind, name, raw, identity, at)
    }

    fn document_event(
        &self,
        reader: &Reader,
        kind: &[u8],
        name: Name,
        raw: &Doc,
        identity: &[u8],
        at: &Position,
    ) -> Result<Option<Event>, String> {
        if !name.watched {
            return Ok(None);
        }
        let shared = |part: Option<Value<'_>>| Some(raw.slice(part?.as_document()?));
        let object = shared(self.object).ok_or("has no `o`")?;
        let op = match kind {
            b"i" => Op::Insert,
            b"u" if object.value().get("_id").is_some() => Op::Replace,
            b"u" => Op::Update,
            b"d" => Op::Delete,
            _ => return Err(format!("has the `op` {:?}", String::from_utf8_lossy(kind))),
        };
        let Some(mut event) = reader.event(op, name, identity, at) else { return Ok(None) };
        // Before MongoDB 6.0 an insert has no key of its own.
        let own_key = || Some(DocBuilder::new().with("_id", object.value().get("_id")?).finish().into());
        let key = if op == Op::Delete { Some(object.clone()) } else { shared(self.second).or_else(own_key) };
        event.key = Some(key.ok_or("has no `_id`")?);
        match op {
            Op::Update => event.changes = Some(update::changes(object.value()).ok_or("has a form of update")?),
            Op::Delete => {}
            _ => event.document = Some(object),
        }
        Ok(Some(event))
    }
}

pub(super) fn as_time(value: Value<'_>) -> Option<u64> {
    (value.kind() == bson::spec::ElementType::Timestamp)
        .then(|| value.bytes().try_into().ok().map(u64::from_le_bytes))?
}

pub(super) fn unknown(time: u64, what: &str) -> Error {
    let bson::Timestamp { time, increment } = timestamp(time);
    Error::new(
        ErrorKind::Unsupported,
        format!("the oplog entry at Timestamp({time}, {increment}) {what}, which this Opgate does not understand"),
        "set `read: change_stream`, which goes on from the same position",
    )
}
