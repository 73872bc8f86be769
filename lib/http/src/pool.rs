//! The connections of one sink or step, taken from the process's budget.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{
        Arc, LazyLock, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use opgate_config::Tls;
use opgate_fault::Fault;
use tokio::sync::oneshot;
use url::Url;

use crate::{
    Connection,
    idle::Idle,
    shares::{Host, Shares},
    socket::Socket,
};

/// The budget under a very high limit of open files. It bounds the memory that connections take.
const MAX_CONNECTIONS: u64 = 40_000;
/// A request that waits longer fails, so that status shows the shortage.
const MAX_WAIT: Duration = Duration::from_secs(30);

/// Follows no redirects, and repeats no request.
pub struct Pool {
    id: u64,
    /// Hosts are told apart by their hashes. The keys are random, so that nobody can choose two hosts that collide.
    hasher: RandomState,
    pub(crate) tls: Arc<rustls::ClientConfig>,
    pub(crate) timeout: Duration,
    pub(crate) connect_timeout: Duration,
}

/// One connection's place in the budget.
pub(crate) struct Permit {
    host: Host,
    /// Becomes idle when the permit is dropped, so it is here only between requests.
    pub socket: Option<Socket>,
}

struct Budget {
    shares: Shares<oneshot::Sender<Permit>>,
    idle: Idle<Socket>,
}

impl Pool {
    /// Both timeouts count from when a request is sent, and not while it waits for a connection.
    pub fn open(tls: &Tls, timeout: Duration, connect_timeout: Duration) -> Result<Self, Fault> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            hasher: RandomState::new(),
            tls: crate::tls::config(tls)?.into(),
            timeout,
            connect_timeout,
        })
    }

    /// Waits for this pool's turn. A fault says nothing about the endpoint or the event.
    pub async fn connection(&self, url: &Url) -> Result<Connection<'_>, Fault> {
        let origin = (url.scheme(), url.host_str(), url.port());
        let host = Host { pool: self.id, origin: self.hasher.hash_one(origin) };
        let mut permit = Permit::acquire(host).await?;
        let socket = {
            let (Budget { shares, idle }, now) = (&mut *budget(), Instant::now());
            let socket = idle.take(host, now);
            idle.trim(shares.unused(), now);
            socket
        };
        permit.socket = socket;
        Ok(Connection { pool: self, permit })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        budget().idle.close_pool(self.id);
    }
}

impl Permit {
    async fn acquire(host: Host) -> Result<Self, Fault> {
        let (turn, size) = {
            let shares = &mut budget().shares;
            if shares.try_take(host) {
                return Ok(Self { host, socket: None });
            }
            let (sender, turn) = oneshot::channel();
            shares.wait(host, sender);
            (turn, shares.size())
        };
        tokio::time::timeout(MAX_WAIT, turn).await.ok().and_then(Result::ok).ok_or_else(|| {
            Fault::new(format!("requests are waiting for their share of this process's {size} connections"))
                .fix("raise its hard limit of open files, or lower `concurrency` or `timeout` for slow endpoints")
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let served = {
            let Budget { shares, idle } = &mut *budget();
            if let Some(socket) = self.socket.take() {
                idle.put(self.host, socket, Instant::now());
            }
            shares.release(self.host, |request| !request.is_closed())
        };
        // Outside the lock, since a permit that nobody receives is dropped here.
        for (host, request) in served {
            drop(request.send(Self { host, socket: None }));
        }
    }
}

fn budget() -> MutexGuard<'static, Budget> {
    static BUDGET: LazyLock<Mutex<Budget>> = LazyLock::new(|| {
        let size = (open_files_limit() / 8 * 5).clamp(1, MAX_CONNECTIONS);
        Mutex::new(Budget { shares: Shares::new(size as usize), idle: Idle::new() })
    });
    BUDGET.lock().unwrap_or_else(PoisonError::into_inner)
}

fn open_files_limit() -> u64 {
    #[cfg(unix)]
    if let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Nofile).current {
        return limit;
    }
    u64::MAX
}
