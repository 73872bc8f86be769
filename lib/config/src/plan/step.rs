//! What happens to an event between its route and the sinks.

use super::{Documents, Route, Source};
pub use crate::steps::*;

impl Route {
    /// Whether its sinks get updates without documents, and documents as they are stored. An update's changes then
    /// describe the very document that a sink saw before.
    pub fn has_only_changes(&self, source: &Source) -> bool {
        source.documents == Documents::None
            && !self.steps.iter().any(|step| step.fetches_documents() || step.shapes_documents())
    }
}
