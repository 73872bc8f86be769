//! Where a route's events go.

pub use crate::sinks::*;

#[derive(Clone, Debug, PartialEq)]
pub struct Sink {
    pub name: String,
    /// What it is stored under. See [`Plan::assign_ids`](super::Plan::assign_ids).
    pub id: String,
    pub kind: SinkKind,
    /// What `kind` needs, kept here because it is asked for each event.
    pub needs: Needs,
}

impl Sink {
    /// Whether it keeps documents' states, as every mirror does and an index that ignores deletes.
    pub fn keeps_documents(&self) -> bool {
        self.mirrors() || self.needs.documents
    }

    /// Whether it holds exactly what its route selects, and so must hear of deletes and of documents that leave.
    pub fn mirrors(&self) -> bool {
        self.needs.mirror.is_some()
    }

    pub fn has_same_destination(&self, other: &Self) -> bool {
        self.kind.has_same_destination(&other.kind)
    }

    pub fn has_same_output(&self, other: &Self) -> bool {
        self.kind == other.kind || self.kind.has_same_output(&other.kind)
    }
}
