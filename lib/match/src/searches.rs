//! Runs a route's regular expressions off the caller's thread, and at a low priority while they are slow.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use opgate_bus::Fault;
use opgate_script::thread_cpu_time;
use tokio::sync::{Semaphore, oneshot};

/// CPU time for one event.
const SLOW: Duration = Duration::from_millis(2);

pub struct Searches {
    threads: Arc<Semaphore>,
    is_slow: Arc<AtomicBool>,
}

impl Searches {
    pub fn new() -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        Self { threads: Arc::new(Semaphore::new(cores)), is_slow: Arc::default() }
    }

    /// A search cannot be interrupted. If the caller stops waiting, the thread keeps its permit until that search ends.
    pub async fn run<T: Send + 'static>(
        &self,
        events: Vec<usize>,
        search: impl Fn(usize) -> T + Send + 'static,
    ) -> Result<Vec<T>, Fault> {
        let (permit, is_slow) = (self.threads.clone().acquire_owned().await, self.is_slow.clone());
        let (sender, results) = oneshot::channel();
        let was_slow = is_slow.load(Relaxed);
        let work = move || {
            let began = thread_cpu_time();
            let results: Vec<_> = events.into_iter().take_while(|_| !sender.is_closed()).map(search).collect();
            if !results.is_empty() {
                is_slow.store(thread_cpu_time().saturating_sub(began) > SLOW * results.len() as u32, Relaxed);
            }
            drop(permit);
            let _ = sender.send(results);
        };
        if was_slow {
            // A thread cannot get its priority back, so this one is not from the pool.
            let slowly = move || {
                #[cfg(target_os = "linux")] // Elsewhere the priority is the whole process's.
                let _ = rustix::process::setpriority_process(None, opgate_script::low_priority());
                work();
            };
            thread::Builder::new().name("slow-search".into()).spawn(slowly).map_err(Fault::new)?;
        } else {
            tokio::task::spawn_blocking(work);
        }
        results.await.map_err(Fault::new)
    }
}
