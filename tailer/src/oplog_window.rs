//! How long the source could stop reading before the oplog drops its position.

use std::time::Duration;

use opgate_mongo::{ErrorKind, Mongo};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

const EVERY: Duration = Duration::from_secs(5);

/// Measures in a task of its own, because the figure matters most while the source waits on a full queue.
pub(crate) struct OplogWindow {
    position: watch::Sender<u64>,
    _task: AbortOnDropHandle<()>,
}

impl OplogWindow {
    /// It never reports if the user may not read the oplog.
    pub(crate) fn watch(mongo: Mongo, position: u64, report: impl Fn(i64) + Send + 'static) -> Self {
        let (position, latest) = watch::channel(position);
        let task = tokio::spawn(async move {
            loop {
                match mongo.oplog_start().await {
                    Ok(start) => report(((*latest.borrow() >> 32) as i64 - (start >> 32) as i64).max(0)),
                    Err(error) if error.kind == ErrorKind::Unavailable => {}
                    Err(_) => return,
                }
                tokio::time::sleep(EVERY).await;
            }
        });
        Self { position, _task: AbortOnDropHandle::new(task) }
    }

    pub(crate) fn moved_to(&self, cluster_time: u64) {
        self.position.send_replace(cluster_time);
    }
}
