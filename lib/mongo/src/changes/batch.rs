//! What a reader hands to its caller.

use opgate_event::{Doc, Event};

use super::{History, Position};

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
