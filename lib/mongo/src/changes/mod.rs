//! A deployment's changes as events, in order, from a change stream or from the oplog.
//!
//! A task reads ahead of the caller by at most two replies, and reopens its cursor after an election.

mod documents;
mod history;
mod images;
mod oplog;
mod position;
mod probe;
mod reader;
mod scope;
mod stream;
mod watch;

use std::collections::VecDeque;

pub use history::History;
use opgate_event::{Doc, Event};
pub use position::{Position, PositionError};
pub use probe::oldest_if_lost;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
pub use watch::{Watch, is_internal};

use self::{documents::Lookups, reader::Reader};
use crate::{Error, ErrorKind, Mongo, Result};

pub struct Changes {
    replies: mpsc::Receiver<Result<Batch>>,
    _reader: AbortOnDropHandle<()>,
    /// The changes left from the current reply. `end` holds the rest of that reply.
    pending: VecDeque<Change>,
    end: Option<Result<Batch>>,
    /// The history as of the last batch that was returned.
    history: History,
    from_collection: bool,
    lookups: Lookups,
}

/// Events about documents, or one event about a collection, or no event when only the position has moved.
#[derive(Debug)]
pub struct Batch {
    pub changes: Vec<Change>,
    /// Reading from here gives what follows the batch.
    pub position: Position,
    /// Keep it with the position, for [`Changes::resume`].
    pub history: History,
    /// Every change up to this cluster time is in this batch or an earlier one.
    pub complete: u64,
}

#[derive(Debug)]
pub struct Change {
    pub event: Event,
    /// Reading from here gives what follows the event.
    pub position: Position,
    /// MongoDB's own event or oplog entry, if [`Watch::raw`] asks for it.
    pub raw: Option<Doc>,
    /// Set if the update's document was looked up: the document reflects no change later than this cluster time.
    pub looked_up_at: Option<u64>,
}

impl Changes {
    /// Returns once MongoDB has accepted the position: every later change will be read. None means from now.
    pub async fn open(mongo: &Mongo, watch: Watch, from: Option<Position>) -> Result<Self> {
        Self::start(mongo, watch, from, History::default()).await
    }

    /// Opens where a batch ended. Also fails with lost history if the deployment has been restored or rebuilt since.
    pub async fn resume(mongo: &Mongo, watch: Watch, from: Position, history: History) -> Result<Self> {
        Self::start(mongo, watch, Some(from), history).await
    }

    async fn start(mongo: &Mongo, mut watch: Watch, from: Option<Position>, history: History) -> Result<Self> {
        let deployment = mongo.deployment().await?;
        watch.check(&deployment)?;
        let from = from.unwrap_or(Position::after(deployment.time));
        if images::are_awaited(&watch, &deployment) {
            // Once MongoDB has fetched a pre-image, the post-image costs it little.
            watch.post_images = watch.before || images::are_kept(mongo, &watch).await?;
        }
        let (sender, replies) = mpsc::channel(1);
        let lookups = Lookups::new(mongo.clone(), &watch);
        let from_collection = stream::is_on_collection(&watch);
        let reader = Reader::new(mongo.clone(), deployment, watch, from, history.clone(), sender);
        let _reader = AbortOnDropHandle::new(tokio::spawn(reader.run()));
        let mut changes =
            Self { replies, _reader, pending: VecDeque::new(), end: None, history, from_collection, lookups };
        changes.ready().await;
        changes.end.take_if(|end| end.is_err()).transpose()?;
        Ok(changes)
    }

    /// The next batch, which comes at least about once a second. Cancelling the call loses nothing.
    /// After an error, open again from the last position.
    pub async fn next(&mut self) -> Result<Batch> {
        self.ready().await;
        let pending = self.pending.make_contiguous();
        let count = match pending.iter().position(|change| !change.event.op.is_document()) {
            Some(0) => 1,
            boundary => self.lookups.complete(pending.split_at_mut(boundary.unwrap_or(pending.len())).0).await?,
        };
        let changes: Vec<Change> = if count == self.pending.len() {
            std::mem::take(&mut self.pending).into()
        } else {
            self.pending.drain(..count).collect()
        };
        let (position, complete) = match changes.last().filter(|_| !self.pending.is_empty()) {
            Some(last) => {
                self.history.note(changes.iter().map(|change| &change.event), self.from_collection);
                (last.position.clone(), last.position.complete())
            }
            None => {
                let end = self.end.take().unwrap_or_else(|| Err(ended()))?;
                self.history = end.history;
                (end.position, end.complete)
            }
        };
        Ok(Batch { changes, position: position.detached(), history: self.history.clone(), complete })
    }

    /// Waits until [`Self::next`] has something to work on. Cancelling the call loses nothing.
    pub async fn ready(&mut self) {
        if self.end.is_none() {
            let batch = self.replies.recv().await.unwrap_or_else(|| Err(ended()));
            self.end = Some(batch.map(|mut batch| {
                self.pending = std::mem::take(&mut batch.changes).into();
                batch
            }));
        }
    }

    pub fn is_ready(&self) -> bool {
        self.end.is_some() || !self.replies.is_empty()
    }
}

fn ended() -> Error {
    Error::new(ErrorKind::Unavailable, "the stream of changes has ended", "open it again")
}
