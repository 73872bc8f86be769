//! Keeps a source's stream open between two runs, so that a new config which reads the same changes needs no new cursor.
//! MongoDB takes tens of milliseconds to open one on many collections, and every route would wait for that.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use opgate_mongo::Changes;
use tokio_util::task::AbortOnDropHandle;

/// After this long no run will follow: the source was removed, or another replica has it.
const KEPT_FOR: Duration = Duration::from_secs(3);

/// By the source's id, each with the task that closes it.
type Streams = HashMap<String, (Changes, AbortOnDropHandle<()>)>;

#[derive(Clone, Default)]
pub(crate) struct OpenStreams(Arc<Mutex<Streams>>);

impl OpenStreams {
    pub(crate) fn keep(&self, source_id: &str, changes: Changes) {
        let (streams, id) = (self.clone(), source_id.to_owned());
        let close = tokio::spawn(async move {
            tokio::time::sleep(KEPT_FOR).await;
            streams.take(&id);
        });
        self.lock().insert(source_id.to_owned(), (changes, AbortOnDropHandle::new(close)));
    }

    /// Use it only if [`Changes::continues`] the saved checkpoint.
    pub(crate) fn take(&self, source_id: &str) -> Option<Changes> {
        self.lock().remove(source_id).map(|(changes, _)| changes)
    }

    fn lock(&self) -> MutexGuard<'_, Streams> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
