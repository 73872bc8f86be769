//! A deployment's changes as events, in order, from a change stream or from the oplog.
//!
//! A task reads ahead of the caller by at most two replies, and reopens its cursor after an election.

mod batch;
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

pub use batch::{Batch, Change};
pub use history::History;
use opgate_config::Read;
pub use position::{Position, PositionError};
pub use probe::oldest_if_lost;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
pub use watch::Watch;

use self::{documents::Lookups, reader::Reader};
use crate::{Error, ErrorKind, Mongo, Result};

const BSON_OBJECT_TOO_LARGE: i32 = 10334;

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
        let from_collection = scope::is_on_collection(&watch);
        let reader = Reader::new(mongo.clone(), deployment, watch, from, history.clone(), sender);
        let _reader = AbortOnDropHandle::new(tokio::spawn(run(reader)));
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
                let end = self.end.take().unwrap_or_else(|| Err(Error::ended()))?;
                self.history = end.history;
                (end.position, end.complete)
            }
        };
        Ok(Batch { changes, position: position.detached(), history: self.history.clone(), complete })
    }

    /// Waits until [`Self::next`] has something to work on. Cancelling the call loses nothing.
    pub async fn ready(&mut self) {
        if self.end.is_none() {
            let batch = self.replies.recv().await.unwrap_or_else(|| Err(Error::ended()));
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

async fn run(mut reader: Reader) {
    loop {
        if let Err(error) = read(&mut reader).await
            && let Err(error) = recover(&mut reader, error)
        {
            return reader.fail(error).await;
        }
    }
}

/// Returns when the cursor must be opened again.
async fn read(reader: &mut Reader) -> Result<()> {
    reader.prepare().await?;
    match reader.watch.read {
        Read::ChangeStream => stream::read(reader).await,
        Read::Oplog => oplog::read(reader).await,
    }
}

fn recover(reader: &mut Reader, error: Error) -> Result<()> {
    if error.code == Some(BSON_OBJECT_TOO_LARGE) && !reader.split && reader.watch.read == Read::ChangeStream {
        reader.split = true;
        return Ok(());
    }
    // A missed deadline goes to the caller, who reports it.
    if error.kind != ErrorKind::Unavailable || error.is_no_answer() || !std::mem::take(&mut reader.working) {
        return Err(error);
    }
    tracing::info!(source = reader.watch.source, cause = error.cause, "reopening the stream of changes");
    Ok(())
}
