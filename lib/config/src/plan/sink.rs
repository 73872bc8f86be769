//! Where a route's events go.

pub use crate::sinks::*;

#[derive(Clone, Debug, PartialEq)]
pub struct Sink {
    pub name: String,
    /// The key of its stored state. See [`Plan::assign_ids`](super::Plan::assign_ids).
    pub id: String,
    pub kind: SinkKind,
    /// A copy of `kind.needs()`, which is read for every event.
    pub needs: Needs,
    /// Bytes. None means `bus.max_queue_size`.
    pub max_queue_size: Option<u64>,
    pub when_full: WhenFull,
}

/// What the writer of a sink's queue does when the queue is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenFull {
    Wait,
    Skip,
}

impl Sink {
    /// Whether the sink stores documents' states. Every mirror does, and so does an index that ignores deletes.
    pub fn keeps_documents(&self) -> bool {
        self.mirrors() || self.needs.documents
    }

    /// Whether the sink holds exactly what its route selects. It then needs deletes, and documents that stop matching.
    pub fn mirrors(&self) -> bool {
        self.needs.mirror.is_some()
    }

    /// Whether the sink counts changes. It needs each change under its own id, and has no use for a document's state.
    pub fn counts_events(&self) -> bool {
        self.needs.total_order && !self.keeps_documents()
    }

    /// Whether an event may reach the sink before an earlier one of another document.
    pub fn allows_overtaking(&self) -> bool {
        !self.needs.total_order && !self.needs.order_across_documents
    }

    pub fn has_same_destination(&self, other: &Self) -> bool {
        self.kind.has_same_destination(&other.kind)
    }

    pub fn has_same_output(&self, other: &Self) -> bool {
        self.kind == other.kind || self.kind.has_same_output(&other.kind)
    }
}
