//! A deployment's changes as events, in order, from a change stream or from the oplog.
//!
//! A task reads ahead of the caller by at most two replies, and reopens its cursor after an election. It cuts replies into
//! batches, whose look-ups run while later ones are read.

mod batch;
mod documents;
mod history;
mod images;
mod oplog;
mod position;
mod probe;
mod read_ahead;
mod reader;
mod refusal;
mod scope;
mod sessions;
mod shard_moves;
mod stream;
mod watch;

use std::sync::Arc;

pub use batch::{Batch, Change};
use futures::FutureExt;
pub use history::History;
use opgate_config::Read;
pub use position::{Position, PositionError};
pub use probe::oldest_if_lost;
pub use shard_moves::complete_moves;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
pub use watch::Watch;

use self::{
    batch::Pending,
    documents::Lookups,
    reader::{MAX_BATCHES_AHEAD, Reader},
};
use crate::{Error, ErrorKind, Mongo, Result};

const BSON_OBJECT_TOO_LARGE: i32 = 10334;

pub struct Changes {
    batches: mpsc::Receiver<Pending>,
    _reader: AbortOnDropHandle<()>,
    /// The batch to return next.
    first: Option<Pending>,
    lookups: Arc<Lookups>,
    /// What it was opened with.
    opened: (Mongo, Watch),
    /// The position after the last batch that was returned.
    position: Position,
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
        let (opened, position) = ((mongo.clone(), watch.clone()), from.clone());
        if images::are_awaited(&watch, &deployment) {
            // Once MongoDB has fetched a pre-image, the post-image costs it little.
            watch.post_images = watch.before || images::are_kept(mongo, &watch).await?;
        }
        let (sender, batches) = mpsc::channel(MAX_BATCHES_AHEAD);
        let reader = Reader::new(mongo.clone(), deployment, watch, from, history, sender);
        let lookups = reader.lookups.clone();
        let _reader = AbortOnDropHandle::new(tokio::spawn(run(reader)));
        let mut changes = Self { batches, _reader, first: None, lookups, opened, position };
        match changes.first().await {
            Pending::Failed(error) => Err(error.clone()),
            Pending::LookingUp(_) | Pending::Ready(_) => Ok(changes),
        }
    }

    /// Whether this stream can be used in place of a new one from [`Self::resume`] with these arguments.
    pub fn continues(&self, mongo: &Mongo, watch: &Watch, from: &Position) -> bool {
        self.opened.0.is_same(mongo) && self.opened.1 == *watch && self.position == *from
    }

    /// The next batch, which comes at least about once a second. Cancelling the call loses nothing.
    /// After an error, open again from the last position.
    pub async fn next(&mut self) -> Result<Batch> {
        self.ready().await;
        match self.first.take() {
            Some(Pending::Ready(parts)) => {
                self.first = parts.rest.map(|rest| self.lookups.begin(rest));
                self.position = parts.complete.position.clone();
                Ok(parts.complete)
            }
            Some(Pending::Failed(error)) => {
                // No later batch may follow a failed look-up.
                self.first = Some(Pending::Failed(error.clone()));
                Err(error)
            }
            Some(Pending::LookingUp(_)) | None => unreachable!("`ready` has waited for the batch"),
        }
    }

    /// Waits until [`Self::next`] would return at once. Cancelling the call loses nothing.
    pub async fn ready(&mut self) {
        let first = self.first().await;
        if let Pending::LookingUp(task) = first {
            *first = task.await.expect("a look-up panicked").map_or_else(Pending::Failed, Pending::Ready);
        }
    }

    pub fn is_ready(&mut self) -> bool {
        self.ready().now_or_never().is_some()
    }

    async fn first(&mut self) -> &mut Pending {
        let first = match self.first.take() {
            Some(first) => first,
            None => self.batches.recv().await.unwrap_or_else(|| Pending::Failed(Error::ended())),
        };
        self.first.insert(first)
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
    // Another member may answer now.
    reader.knows_distance = false;
    Ok(())
}
