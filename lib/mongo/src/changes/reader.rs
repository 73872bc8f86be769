//! The state that the change stream reader and the oplog reader share.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bson::{RawDocumentBuf, rawdoc};
use opgate_config::Read;
use opgate_event::{Event, EventId, Namespace, Op};
use tokio::{sync::mpsc, time::Instant};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::{
    Batch, Change, History, Position, Watch, batch::Pending, documents::Lookups, read_ahead::ReplySize, scope,
};
use crate::{Deployment, Error, ErrorKind, Mongo, Result, cursor::Reply};

/// How many batches may be looked up at once for a distant MongoDB, beside the one that the caller waits for.
pub(super) const MAX_BATCHES_AHEAD: usize = 8;
/// A large reply is decoded this many changes at a time.
const BATCH_CHANGES: usize = 1000;
const KNOWN_NAMES: usize = 4096;
const ADVANCE_HISTORY_EVERY: Duration = Duration::from_secs(2);

pub(super) struct Reader {
    pub(super) mongo: Mongo,
    pub(super) deployment: Deployment,
    pub(super) watch: Watch,
    /// The position after everything that was pushed or skipped.
    pub(super) position: Position,
    pub(super) reply_size: ReplySize,
    pub(super) knows_distance: bool,
    pub(super) lookups: Arc<Lookups>,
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
    /// The last of them that was asked for, which the next event most often shares.
    last_name: (Vec<u8>, Option<Name>),
    /// What was pushed since the last flush.
    pub(super) changes: Vec<Change>,
    batches: mpsc::Sender<Pending>,
    /// A reply has come since the last failure.
    pub(super) working: bool,
}

#[derive(Clone)]
pub(super) struct Name {
    pub(super) namespace: Arc<Namespace>,
    pub(super) watched: bool,
}

impl Reader {
    pub(super) fn new(
        mongo: Mongo,
        deployment: Deployment,
        watch: Watch,
        position: Position,
        history: History,
        batches: mpsc::Sender<Pending>,
    ) -> Self {
        let (seed, names, changes) = (xxh3_64(watch.source_id.as_bytes()), HashMap::new(), Vec::new());
        Self {
            invalidated_at: None,
            complete: 0,
            history,
            history_due: (!deployment.sharded).then(Instant::now),
            reply_size: ReplySize::new(watch.read),
            knows_distance: false,
            lookups: Arc::new(Lookups::new(mongo.clone(), &watch)),
            mongo,
            deployment,
            watch,
            origin: position.clone(),
            cursor_start: 0,
            position,
            split: false,
            seed,
            names,
            last_name: (Vec::new(), None),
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
        if !self.knows_distance {
            self.reply_size.scale = self.mongo.read_scale(self.watch.read == Read::Oplog).await?;
            self.knows_distance = true;
        }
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
        let _ = self.batches.send(Pending::Failed(error)).await;
    }

    /// The cached name for `key`, a namespace in the reader's own encoding. `parse` decodes it on a cache miss.
    pub(super) fn name(&mut self, key: &[u8], parse: impl FnOnce() -> Option<(String, String)>) -> Option<Name> {
        if self.last_name.1.is_none() || self.last_name.0 != key {
            self.last_name.1 = self.names.get(key).cloned().or_else(|| self.learn_name(key, parse));
            key.clone_into(&mut self.last_name.0);
        }
        self.last_name.1.clone()
    }

    fn learn_name(&mut self, key: &[u8], parse: impl FnOnce() -> Option<(String, String)>) -> Option<Name> {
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
        let is_past = is_timed && self.origin.is_past(change.event.version, change.event.time);
        if !is_past && self.watch.has_document_of(&change.event) {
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
    pub(super) fn resize(&mut self, count: usize, reply: &Reply, took: Duration) -> bool {
        self.position.time() > self.cursor_start && self.reply_size.observe(count, reply.0.as_bytes().len(), took)
    }

    /// Whether to flush before the next event or entry of a reply.
    pub(super) fn is_full(&self) -> bool {
        self.changes.len() >= BATCH_CHANGES
    }

    /// Sends what was pushed, and the position after it. A collection event is a batch of its own, and no batch has
    /// more updates than one look-up serves.
    pub(super) async fn flush(&mut self) {
        self.working = true;
        let capacity = self.changes.len();
        let mut rest = std::mem::replace(&mut self.changes, Vec::with_capacity(capacity)).into_iter();
        loop {
            let span = self.lookups.span(rest.as_slice());
            let boundary = rest.as_slice()[..span].iter().position(|change| !change.event.op.is_document());
            let count = boundary.map_or(span, |boundary| boundary.max(1));
            let events = rest.as_slice()[..count].iter().map(|change| &change.event);
            self.history.note(events, scope::is_on_collection(&self.watch));
            if count == rest.len() {
                break;
            }
            let batch = Batch::up_to_last(rest.by_ref().take(count).collect(), self.history.clone());
            self.send(batch).await;
        }
        let (position, history) = (self.position.clone().detached(), self.history.clone());
        let complete = self.complete.max(position.complete());
        self.send(Batch { changes: rest.collect(), position, history, complete }).await;
    }

    /// Waits until the caller has taken the batch. Far from MongoDB it waits less, so that look-ups overlap.
    async fn send(&mut self, batch: Batch) {
        let pending = self.lookups.begin(batch);
        let ahead = match pending {
            Pending::LookingUp(_) => self.reply_size.scale.get().min(MAX_BATCHES_AHEAD),
            Pending::Ready(_) | Pending::Failed(_) => 1,
        };
        // Sending cannot fail: dropping the receiver also aborts this task.
        let _ = self.batches.send(pending).await;
        let _ = self.batches.reserve_many(MAX_BATCHES_AHEAD + 1 - ahead).await;
    }
}
