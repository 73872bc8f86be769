//! What happens to an event between its route and the sinks.

use super::{Documents, Route, Source};
pub use crate::steps::*;

impl Route {
    /// Whether the route's sinks get updates without documents, and other documents unmodified. An update's changes
    /// then apply to the same document that a sink saw before.
    pub fn has_only_changes(&self, source: &Source) -> bool {
        source.documents == Documents::None
            && !self.steps.iter().any(|step| step.fetches_documents() || step.shapes_documents())
    }
}
