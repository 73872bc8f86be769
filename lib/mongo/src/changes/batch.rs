//! What a reader hands to its caller.

use opgate_event::{Doc, Event};
use tokio_util::task::AbortOnDropHandle;

use super::{History, Position};
use crate::{Error, Result};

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
    /// The session of the transaction that made it, or 0. Some other writes have one too.
    pub session: u64,
}

/// A batch between the reader and its caller.
pub(super) enum Pending {
    LookingUp(AbortOnDropHandle<Result<Box<Parts>>>),
    Ready(Box<Parts>),
    Failed(Error),
}

/// A batch, cut where its looked-up documents reached the limit on memory.
pub(super) struct Parts {
    pub(super) complete: Batch,
    pub(super) rest: Option<Batch>,
}

impl Batch {
    /// A batch that ends at its last change, of which it needs one.
    pub(super) fn up_to_last(changes: Vec<Change>, history: History) -> Self {
        let position = changes.last().expect("a batch is cut after a change").position.clone().detached();
        Self { changes, complete: position.complete(), position, history }
    }
}
