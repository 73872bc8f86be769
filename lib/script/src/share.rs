//! Decides when a script may take a turn on a worker, so that a slow script cannot keep the others waiting.
//!
//! Turns start one for each core, in the order that they were asked for. A turn that lasts, because its script is slow
//! or waits for MongoDB, lets the next one start beside it, and the kernel divides the cores between them.

use std::{
    sync::{Arc, LazyLock, OnceLock},
    time::Duration,
};

use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tracing::Instrument;

/// The longest that one turn keeps another from starting.
const LONG_TURN: Duration = Duration::from_millis(20);
/// For each thread, how many workers all scripts together may use beyond the first of each.
const EXTRA_WORKERS: usize = 4;

static THREADS: LazyLock<usize> = LazyLock::new(|| Handle::current().metrics().num_workers());
static STARTS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(*THREADS));
static EXTRA: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Arc::new(Semaphore::new(EXTRA_WORKERS * *THREADS)));

/// One script's right to workers: always one, and up to one for each thread while the common allowance lasts.
#[derive(Debug, Default)]
pub struct Share(OnceLock<[Arc<Semaphore>; 2]>);

impl Share {
    /// Waits for the script's turn. Once begun, the turn runs to its end even if the caller stops waiting.
    pub async fn take_turn<T: Send + 'static>(&self, turn: impl Future<Output = T> + Send + 'static) -> T {
        let worker = self.claim_worker().await;
        let start = STARTS.acquire().await;
        let turn = async move {
            let result = turn.await;
            drop(worker);
            result
        };
        let mut task = tokio::spawn(turn.in_current_span());
        let finished = timeout(LONG_TURN, &mut task).await;
        drop(start);
        let joined = match finished {
            Ok(joined) => joined,
            Err(_) => task.await,
        };
        joined.expect("a script's turn panicked")
    }

    async fn claim_worker(&self) -> [Option<OwnedSemaphorePermit>; 2] {
        let [first, further] = self.0.get_or_init(|| [1, *THREADS - 1].map(|count| Arc::new(Semaphore::new(count))));
        let extra = async { [further.clone().acquire_owned().await.ok(), EXTRA.clone().acquire_owned().await.ok()] };
        tokio::select! {
            biased;
            first = first.clone().acquire_owned() => [first.ok(), None],
            extra = extra => extra,
        }
    }
}
