//! The query for one chunk of a view, which runs while the stream goes on.
//!
//! A collection's chunk is read by `_id`, and must be sent before any later change to it. A view can take any time, but
//! the stream holds no changes of its own for it. So its chunk may be sent late, provided that one chunk of a view is
//! read at a time. A change behind the view that the chunk missed has queued a job, which comes after it.

use std::time::Duration;

use opgate_mongo::Result;
use tokio_util::task::AbortOnDropHandle;

/// Most queries finish at once, so the stream waits this long for a new one.
pub(super) const PATIENCE: Duration = Duration::from_millis(20);
/// How often a job looks for the result after that.
pub(super) const POLL: Duration = Duration::from_millis(5);

pub(super) struct ViewRead<T>(Option<AbortOnDropHandle<Result<T>>>);

impl<T: Send + 'static> ViewRead<T> {
    pub(super) fn idle() -> Self {
        Self(None)
    }

    pub(super) fn is_running(&self) -> bool {
        self.0.is_some()
    }

    /// The query's result. For a view it may be None, and the caller then asks again with the same query.
    pub(super) async fn fetch(
        &mut self,
        is_view: bool,
        query: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Option<T>> {
        if !is_view {
            return query.await.map(Some);
        }
        if self.0.as_ref().is_some_and(|task| !task.is_finished()) {
            return Ok(None);
        }
        let task = self.0.get_or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(query)));
        let Ok(joined) = tokio::time::timeout(PATIENCE, task).await else { return Ok(None) };
        self.0 = None;
        joined.expect("a view's query panicked").map(Some)
    }
}
