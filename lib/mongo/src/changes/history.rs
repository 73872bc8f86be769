//! Detects that a deployment was restored from a snapshot or rebuilt, so that its history lacks what was already read.
//!
//! A cluster time cannot show this, because MongoDB resumes from any time that its oplog spans. So the reader remembers
//! an oplog entry, an event and an election term, and checks them before it opens a cursor. All were committed by a
//! majority, so no election or rollback can remove them.

use std::sync::Arc;

use bson::{RawDocumentBuf, raw::cstr, rawdoc};
use opgate_event::{Doc, Event, Namespace, Op, Value, date_text};

use super::{Position, probe, scope::Scope};
use crate::{
    Deployment, Error, ErrorKind, Mongo, Result,
    deployment::{Term, unless_refused},
};

/// What was seen of a deployment's history up to some position. The default is empty, and matches any history.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    /// The time of an oplog entry near the position, if the user may read the oplog.
    entry: Option<u64>,
    event: Option<LastEvent>,
    /// A replica set's term, and the cluster time when it was first seen.
    term: Option<(Term, u64)>,
}

#[derive(Clone, Debug, PartialEq)]
struct LastEvent {
    version: u64,
    millis: i64,
    namespace: Arc<Namespace>,
    /// It came from a stream on its collection, so the user may not be allowed one on its database.
    from_collection: bool,
}

impl History {
    /// The wall clock time of the last change that was read.
    pub fn last_change_millis(&self) -> Option<i64> {
        self.event.as_ref().map(|event| event.millis)
    }

    /// Remembers the last of these events that a change stream of any MongoDB version would show again.
    pub(super) fn note<'e>(&mut self, events: impl DoubleEndedIterator<Item = &'e Event>, from_collection: bool) {
        let mut usable = events.filter(|event| event.op.is_document() || matches!(event.op, Op::Drop | Op::Rename));
        if let Some(Event { version, time, namespace, .. }) = usable.next_back() {
            self.event =
                Some(LastEvent { version: *version, millis: *time, namespace: namespace.clone(), from_collection });
        }
    }

    /// Fails with lost history if the deployment can be shown to lack something that was seen.
    pub(super) async fn check(&mut self, mongo: &Mongo, deployment: &Deployment, position: &Position) -> Result<()> {
        self.check_term(deployment, position)?;
        if let Some(entry) = self.entry.filter(|_| !deployment.sharded) {
            unless_refused(check_entry(mongo, entry).await)?;
        }
        if let Some(event) = &self.event
            && (deployment.sharded || unless_refused(check_entry(mongo, event.version).await)?.is_none())
        {
            unless_refused(check_event(mongo, deployment, event).await)?;
        }
        Ok(())
    }

    /// Moves the remembered oplog entry up to the position. False if the user may not read the oplog.
    pub(super) async fn advance(&mut self, mongo: &Mongo, position: &Position) -> Result<bool> {
        let Some(next) = unless_refused(mongo.first_entry_from(position.time(), false).await)? else {
            return Ok(false);
        };
        if next.is_some() && next != self.entry {
            // Check the old entry once more, because the new one may already come from a restored server.
            if let Some(entry) = self.entry {
                check_entry(mongo, entry).await?;
            }
            self.entry = next;
        }
        Ok(true)
    }

    /// In one history, terms only rise, and each has one primary.
    fn check_term(&mut self, deployment: &Deployment, position: &Position) -> Result<()> {
        let Some(now) = deployment.term else { return Ok(()) };
        match self.term {
            Some((known, _)) if known == now => return Ok(()),
            Some((known, since)) if now.number <= known.number && since <= position.time() => {
                // A former primary that does not know of its successor yet has committed nothing since.
                let is_certain = now.number == known.number || deployment.committed > since;
                return Err(if is_certain { Error::history_replaced() } else { behind(since) });
            }
            _ => self.term = Some((now, deployment.time)),
        }
        Ok(())
    }

    /// The stored form.
    pub fn to_doc(&self) -> Doc {
        let mut stored = RawDocumentBuf::new();
        if let Some(entry) = self.entry {
            stored.append(cstr!("entry"), entry as i64);
        }
        if let Some(LastEvent { version, millis, namespace, from_collection }) = &self.event {
            let event = rawdoc! {
                "version": *version as i64, "millis": *millis, "from_collection": *from_collection,
                "db": namespace.db.as_str(), "collection": namespace.collection.as_str(),
            };
            stored.append(cstr!("event"), event);
        }
        if let Some((Term { number, primary }, since)) = self.term {
            stored.append(cstr!("term"), rawdoc! {"number": number, "primary": primary, "since": since as i64});
        }
        stored.into()
    }

    /// A part that is absent counts as not seen.
    pub fn from_doc(stored: &Doc) -> Self {
        let number = |path| stored.value().at(path).and_then(Value::as_i64);
        let text = |path| Some(stored.value().at(path)?.as_str()?.into_owned());
        let event = || {
            let (db, collection) = (text("event.db")?, text("event.collection")?);
            Some(LastEvent {
                version: number("event.version")? as u64,
                millis: number("event.millis")?,
                namespace: Arc::new(Namespace { source: String::new(), db, collection }),
                from_collection: stored.value().at("event.from_collection")?.as_bool()?,
            })
        };
        let term = || {
            let primary = stored.get_document("term").ok()?.get_object_id("primary").ok()?;
            Some((Term { number: number("term.number")?, primary }, number("term.since")? as u64))
        };
        Self { entry: number("entry").map(|time| time as u64), event: event(), term: term() }
    }
}

/// Checks that the oplog still has the entry at `time`. An entry older than the whole oplog proves nothing, and passes.
async fn check_entry(mongo: &Mongo, time: u64) -> Result<()> {
    // An idle source's last change ages out of the oplog. A source that reads a secondary must not need a primary then.
    if mongo.first_entry_from(time, false).await? == Some(time) || mongo.history_start(false).await? > time {
        return Ok(());
    }
    // A secondary may lag, so only the primary can show that the entry is missing.
    match mongo.first_entry_from(time, true).await? {
        None => Err(behind(time)),
        Some(found) if found > time && mongo.history_start(true).await? <= time => Err(Error::history_replaced()),
        Some(_) => Ok(()),
    }
}

/// For a user who may not read the oplog, and through mongos: a stream from the event's time must begin at that time.
async fn check_event(mongo: &Mongo, deployment: &Deployment, event: &LastEvent) -> Result<()> {
    if deployment.time < event.version {
        return Err(behind(event.version));
    }
    let Namespace { db, collection, .. } = &*event.namespace;
    let scope = if event.from_collection { Scope::Collection(db, collection) } else { Scope::Database(db) };
    match probe::first_time_from(mongo, deployment, &scope, event.version).await {
        Ok(found) if found == event.version => Ok(()),
        Ok(_) if deployment.sharded && shard_was_removed(mongo, event.millis).await? => Ok(()),
        Ok(_) => Err(Error::history_replaced()),
        // The event is older than the whole oplog.
        Err(error) if error.kind == ErrorKind::HistoryLost => Ok(()),
        Err(error) => Err(error),
    }
}

/// Whether a shard was removed since then, taking its events with it. False if the user may not read the changelog.
async fn shard_was_removed(mongo: &Mongo, since_millis: i64) -> Result<bool> {
    let filter = rawdoc! {"what": "removeShard", "time": {"$gte": bson::DateTime::from_millis(since_millis)}};
    let find = rawdoc! {"find": "changelog", "filter": filter, "limit": 1};
    let found = async { mongo.cursor("config", find, None).await?.collect(usize::MAX).await };
    Ok(unless_refused(found.await)?.is_some_and(|removals| !removals.is_empty()))
}

/// A lagging member and a restored one with a slow clock look alike, until a later write tells them apart.
fn behind(time: u64) -> Error {
    let time = date_text(Position::before(time).millis());
    Error::new(
        ErrorKind::Unavailable,
        format!("MongoDB has committed nothing as late as {time}, up to which it was already read"),
        "it is tried again; if this lasts, check the member's replication lag and its clock",
    )
}

#[cfg(test)]
mod tests {
    use bson::oid::ObjectId;

    use super::*;

    fn term(number: i64, primary: u8) -> Term {
        Term { number, primary: ObjectId::from_bytes([primary; 12]) }
    }

    /// Term 5 of primary 1 was seen at time 100.
    fn check(now: Term, committed: u64, position: u64, expected: Option<ErrorKind>) {
        let mut history = History { term: Some((term(5, 1), 100)), ..History::default() };
        let deployment = Deployment { term: Some(now), committed, time: committed, ..Deployment::default() };
        assert_eq!(history.check_term(&deployment, &Position::after(position)).err().map(|error| error.kind), expected);
    }

    #[test]
    fn only_an_impossible_term_is_lost_history() {
        check(term(5, 1), 200, 150, None);
        check(term(6, 2), 200, 150, None);
        check(term(4, 2), 90, 150, Some(ErrorKind::Unavailable));
        check(term(4, 2), 200, 150, Some(ErrorKind::HistoryLost));
        check(term(5, 2), 200, 150, Some(ErrorKind::HistoryLost));
        check(term(5, 2), 200, 50, None);
    }

    #[test]
    fn it_reads_what_it_wrote() {
        let namespace = Arc::new(Namespace { source: String::new(), db: "shop".into(), collection: "a.b".into() });
        let event = LastEvent { version: u64::MAX, millis: 8, namespace, from_collection: true };
        let whole = History { entry: Some(7), event: Some(event), term: Some((term(5, 1), 100)) };
        for history in [History::default(), whole] {
            assert_eq!(History::from_doc(&history.to_doc()), history);
        }
    }
}
