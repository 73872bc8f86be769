//! Starts and follows the jobs that check or rebuild a route's indexes.
//!
//! A job is a record that each `elastic` sink reads, and a scan that the tailer runs. The sinks do the work and write
//! the result to their records, so control holds nothing that a crash could lose.

mod job;
mod reindex;
mod verify;

use futures::stream::{self, BoxStream};
pub(crate) use reindex::reindex;
use tokio::sync::mpsc;
use tonic::Status;
pub(crate) use verify::verify;

type Replies<T> = mpsc::Sender<Result<T, Status>>;

/// Runs `work` in a task of its own, so that it can tidy up after a caller who hangs up. Its result is the last reply.
fn streamed<T, F>(work: impl FnOnce(Replies<T>) -> F) -> BoxStream<'static, Result<T, Status>>
where
    T: Send + 'static,
    F: Future<Output = Result<T, Status>> + Send + 'static,
{
    let (replies, mut received) = mpsc::channel(1);
    let work = work(replies.clone());
    tokio::spawn(async move { drop(replies.send(work.await).await) });
    Box::pin(stream::poll_fn(move |context| received.poll_recv(context)))
}
