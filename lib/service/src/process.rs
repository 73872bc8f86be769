//! The allocator, the runtime and the signals of a process.

use std::{fmt, num::NonZeroUsize, process::ExitCode};

#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

#[cfg(windows)]
use crate::windows::StopRequests;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs `main` on a runtime of `threads` threads, by default one a core, and prints its error.
pub fn start(threads: Option<NonZeroUsize>, main: impl Future<Output = anyhow::Result<ExitCode>>) -> ExitCode {
    #[cfg(unix)]
    raise_open_files_limit();
    #[cfg(windows)]
    if let Err(error) = crate::windows::end_children_with_this_process() {
        crate::print_warnings([format!("cannot join a job object, so child processes may outlive this one: {error}")]);
    }
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if let Some(threads) = threads {
        builder.worker_threads(threads.get());
    }
    let outcome = builder.enable_all().build().map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(main);
        crate::spans::flush();
        // The process is about to end. Shutting the runtime down first would drop its tasks one by one, and the
        // MongoDB driver panics when one of its own outlives another.
        std::mem::forget(runtime);
        outcome
    });
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {}", format!("{error:#}").trim_start_matches("error: "));
        if error.is::<Usage>() { ExitCode::from(2) } else { ExitCode::FAILURE }
    })
}

/// Raises the soft limit as far as the hard limit. macOS allows less than its hard limit says, so less is tried too.
#[cfg(unix)]
fn raise_open_files_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let Rlimit { current: Some(current), maximum } = getrlimit(Resource::Nofile) else { return };
    let mut wanted = maximum.unwrap_or(1 << 20);
    while wanted > current && setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).is_err() {
        wanted /= 2;
    }
}

/// A bad config or usage, which ends the process with status 2.
#[derive(Debug)]
pub struct Usage(String);

impl Usage {
    pub fn new(message: impl fmt::Display) -> Self {
        Self(message.to_string())
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Cancelled by the first request to stop. A second one ends the process at once, which loses nothing.
pub fn shutdown_signal() -> std::io::Result<CancellationToken> {
    let mut requests = StopRequests::listen()?;
    let shutdown = CancellationToken::new();
    let token = shutdown.clone();
    tokio::spawn(async move {
        loop {
            requests.next().await;
            if token.is_cancelled() {
                std::process::exit(1);
            }
            tracing::info!("stopping");
            token.cancel();
        }
    });
    Ok(shutdown)
}

#[cfg(unix)]
struct StopRequests {
    interrupt: Signal,
    terminate: Signal,
}

#[cfg(unix)]
impl StopRequests {
    fn listen() -> std::io::Result<Self> {
        Ok(Self { interrupt: signal(SignalKind::interrupt())?, terminate: signal(SignalKind::terminate())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}
