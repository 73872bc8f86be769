//! The state that the change stream reader and the oplog reader share.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bson::{RawDocumentBuf, rawdoc};
use opgate_config::Read;
use opgate_event::{Event, EventId, Namespace, Op};
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::{Batch, Change, History, Position, Watch, scope};
use crate::{BatchSize, Cursor, Deployment, Error, ErrorKind, Mongo, Result, cursor::Reply};

const KNOWN_NAMES: usize = 4096;
const ADVANCE_HISTORY_EVERY: Duration = Duration::from_secs(2);

pub(super) struct Reader {
    pub(super) mongo: Mongo,
    pub(super) deployment: Deployment,
    pub(super) watch: Watch,
    /// The position after everything that was pushed or skipped.
    pub(super) position: Position,
    pub(super) batch_size: BatchSize,
    /// Whether MongoDB splits large events. That costs it work on every event, so it is off until an event needs it.
    pub(super) split: bool,
    /// The token of the `invalidate` that closed the last cursor, if the next must start after it.
    pub(super) invalidated_at: Option<RawDocumentBuf>,
    /// Every change up to this cluster time was pushed, if the position does not show that.
    pub(super) complete: u64,
    history: History,
    /// When to move the history's oplog entry next. None if the oplog cannot be read.
    history_due: Option<Instant>,
    /// Where reading began.
    origin: Position,
    /// The cluster time at which the present cursor began.
    cursor_start: u64,
    seed: u64,
    names: HashMap<Box<[u8]>, Name>,
    /// What was pushed since the last flush.
    pub(super) changes: Vec<Change>,
    batches: mpsc::Sender<Result<Batch>>,
    /// A reply has come since the last failure.
    pub(super) working: bool,
}

#[derive(Clone)]
pub(super) struct Name {
    pub(super) namespace: Arc<Namespace>,
    pub(super) watched: bool,
}

/// A cursor whose next reply is already on its way while the last one is decoded.
pub(super) struct ReadAhead {
    replies: mpsc::Receiver<Result<Option<Reply>>>,
    _task: AbortOnDropHandle<()>,
}

impl Reader {
    pub(super) fn new(
        mongo: Mongo,
        deployment: Deployment,
        watch: Watch,
        position: Position,
        history: History,
        batches: mpsc::Sender<Result<Batch>>,
    ) -> Self {
        let batch_size = match watch.read {
            Read::ChangeStream => BatchSize::new(1000, 1000),
            // One entry may hold hundreds of inserts.
            Read::Oplog => BatchSize::new(8, 1000),
        };
        let (seed, names, changes) = (xxh3_64(watch.source_id.as_bytes()), HashMap::new(), Vec::new());
        Self {
            invalidated_at: None,
            complete: 0,
            history,
            history_due: (!deployment.sharded).then(Instant::now),
            mongo,
            deployment,
            watch,
            origin: position.clone(),
            cursor_start: 0,
            position,
            batch_size,
            split: false,
            seed,
            names,
            changes,
            batches,
            working: false,
        }
    }

    /// Call it before opening a cursor. Fails unless the deployment and its history are still those that were read.
    pub(super) async fn prepare(&mut self) -> Result<()> {
        let deployment = self.mongo.deployment().await?;
        if self.deployment.identity.is_rebuilt_as(&deployment.identity) {
            return Err(Error::history_replaced());
        }
        if !self.deployment.identity.is_same(&deployment.identity) {
            let cause = "the URI now leads to another deployment";
            return Err(Error::new(ErrorKind::Unsupported, cause, "point it at the first one again"));
        }
        // After an error, the last events may not have been handed over yet.
        self.note_events();
        self.history.check(&self.mongo, &deployment, &self.position).await?;
        self.advance_history().await?;
        self.cursor_start = self.position.start();
        Ok(())
    }

    /// Call it between replies. It asks MongoDB only every few seconds.
    pub(super) async fn advance_history(&mut self) -> Result<()> {
        if self.history_due.is_some_and(|due| due <= Instant::now()) {
            let may_read_oplog = self.history.advance(&self.mongo, &self.position).await?;
            self.history_due = may_read_oplog.then(|| Instant::now() + ADVANCE_HISTORY_EVERY);
        }
        Ok(())
    }

    fn note_events(&mut self) {
        self.history.note(self.changes.iter().map(|change| &change.event), scope::is_on_collection(&self.watch));
    }

    /// Sends what is left, and then the error that ends the reading.
    pub(super) async fn fail(mut self, error: Error) {
        if !self.changes.is_empty() {
            self.flush().await;
        }
        let _ = self.batches.send(Err(error)).await;
    }

    /// The cached name for `key`, a namespace in the reader's own encoding. `parse` decodes it on a cache miss.
    pub(super) fn name(&mut self, key: &[u8], parse: impl FnOnce() -> Option<(String, String)>) -> Option<Name> {
        if let Some(name) = self.names.get(key) {
            return Some(name.clone());
        }
        let (db, collection) = parse()?;
        let name = self.name_of(db, collection);
        if self.names.len() >= KNOWN_NAMES {
            self.names.clear();
        }
        self.names.insert(key.into(), name.clone());
        Some(name)
    }

    pub(super) fn name_of(&self, db: String, collection: String) -> Name {
        let watched = self.watch.covers(&db, &collection);
        Name { watched, namespace: Arc::new(Namespace { source: self.watch.source.clone(), db, collection }) }
    }

    /// An event with its id and version, unless it is not watched. `identity` tells the change from all others.
    pub(super) fn event(&self, op: Op, name: Name, identity: &[u8], position: &Position) -> Option<Event> {
        (name.watched && self.watch.ops.contains(&op)).then(|| {
            let id = EventId(xxh3_128_with_seed(identity, self.seed));
            let ordinal = position.ordinal().and_then(|ordinal| ordinal.try_into().ok()).unwrap_or(0);
            Event { version: position.time(), ordinal, time: position.millis(), ..Event::new(id, op, name.namespace) }
        })
    }

    /// A rename is watched if either of its ends is.
    pub(super) fn rename(&self, mut from: Name, to: (&str, &str), identity: &[u8], at: &Position) -> Option<Event> {
        from.watched |= self.watch.covers(to.0, to.1);
        let details = rawdoc! {"to": {"db": to.0, "collection": to.1}};
        Some(Event { details: Some(details.into()), ..self.event(Op::Rename, from, identity, at)? })
    }

    pub(super) fn push(&mut self, mut change: Change) {
        // On a replica set no other event shares this cluster time, so move past it and neither reader can repeat it.
        // In a sharded cluster another shard may share it, but the change stream's token prevents a repeat.
        if !self.deployment.sharded && matches!(change.event.op, Op::Drop | Op::Rename | Op::DropDatabase) {
            change.position = Position::after(change.position.time());
        }
        self.position = change.position.clone();
        // Before MongoDB 6.0 a change event has no wall clock time.
        let is_timed = self.deployment.has_images() || self.watch.read == Read::Oplog;
        if !(is_timed && self.origin.is_past(change.event.version, change.event.time)) {
            self.changes.push(change);
        }
    }

    /// Advances to `position`, before which no watched change is left.
    pub(super) fn pass(&mut self, position: Position) {
        if !self.position.includes(&position) {
            self.position = position;
        }
    }

    /// Whether to reopen the cursor with another batch size. Never within the cluster time that it began at: reopening
    /// rereads a transaction from its start, so one that mixes small and large documents would never finish.
    pub(super) fn resize(&mut self, count: usize, reply: &Reply) -> bool {
        self.position.time() > self.cursor_start && self.batch_size.observe(count, reply.0.as_bytes().len())
    }

    /// Sends what was pushed as one batch, and waits until the caller has taken it.
    pub(super) async fn flush(&mut self) {
        self.working = true;
        self.note_events();
        let capacity = self.changes.len();
        let changes = std::mem::replace(&mut self.changes, Vec::with_capacity(capacity));
        let (position, history) = (self.position.clone(), self.history.clone());
        let complete = self.complete.max(position.complete());
        // Sending cannot fail: dropping the receiver also aborts this task.
        let _ = self.batches.send(Ok(Batch { changes, position, history, complete })).await;
        let _ = self.batches.reserve().await;
    }
}

impl ReadAhead {
    pub(super) fn new(mut cursor: Cursor) -> Self {
        let (sender, replies) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            while let Ok(room) = sender.reserve().await {
                let reply = cursor.next_reply().await;
                let more = matches!(reply, Ok(Some(_)));
                room.send(reply);
                if !more {
                    break;
                }
            }
        });
        Self { replies, _task: AbortOnDropHandle::new(task) }
    }

    pub(super) async fn next(&mut self) -> Result<Option<Reply>> {
        self.replies.recv().await.unwrap_or(Ok(None))
    }
}
