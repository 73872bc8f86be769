//! Connections: one pool for each URI and purpose, shared by everything in the process.

use std::{
    collections::HashMap,
    sync::{
        Arc, LazyLock, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bson::{RawDocumentBuf, raw::cstr};
use futures::future::BoxFuture;
use mongodb::{
    Client,
    error::{ErrorKind as Driver, Result as DriverResult},
    options::{ClientOptions, SelectionCriteria},
};
use tokio::{runtime, time::Instant};

use crate::{
    Result,
    deadline::{Misses, Tag},
    error::{FOREIGN_CLUSTER_TIME, NoAnswer},
    optional::{Attempts, RefusedFields},
    time_limit::TimeLimits,
    uri,
};

/// A deployment. Cloning it shares its connections.
#[derive(Clone)]
pub struct Mongo(Arc<Shared>);

struct Shared {
    options: ClientOptions,
    /// The current client, and how many it has replaced.
    client: Mutex<(Client, u64)>,
    misses: Misses,
    time_limits: TimeLimits,
    refused_fields: RefusedFields,
    last_read_time: AtomicU64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Pool {
    /// Streams, scans and the state database.
    Own,
    /// The queries of steps and scripts, which can be slow and must leave the others their connections.
    Searches,
    Writes(u64),
}

/// Resolves `mongodb+srv://` names, but opens no connection: an unreachable server fails the first request.
pub async fn connect(uri: &str) -> Result<Mongo> {
    connect_pool(uri, Pool::Own).await
}

/// For the writes of `mongo` sinks. Callers with different values of `owner` never share a session.
pub async fn connect_writer(uri: &str, owner: u64) -> Result<Mongo> {
    connect_pool(uri, Pool::Writes(owner)).await
}

pub(crate) async fn connect_pool(uri: &str, pool: Pool) -> Result<Mongo> {
    type Key = (runtime::Id, String, Pool);
    // A client's monitors end with the runtime that made it.
    static CLIENTS: LazyLock<Mutex<HashMap<Key, Mongo>>> = LazyLock::new(Mutex::default);
    let clients = || CLIENTS.lock().unwrap_or_else(PoisonError::into_inner);
    let key = (runtime::Handle::current().id(), uri.to_owned(), pool);
    if let Some(mongo) = clients().get(&key) {
        return Ok(mongo.clone());
    }
    let mut options = uri::client_options(uri).await?;
    options.app_name.get_or_insert_with(|| "opgate".to_owned());
    // Callers report an outage and retry, which is more useful than the driver's default of waiting silently for 30 s.
    options.server_selection_timeout.get_or_insert(Duration::from_secs(5));
    options.max_pool_size.get_or_insert(if pool == Pool::Searches { 128 } else { 64 });
    let client = Mutex::new((Client::with_options(options.clone()).map_err(uri::unusable)?, 0));
    let mongo = Mongo(Arc::new(Shared {
        options,
        client,
        misses: Misses::default(),
        time_limits: TimeLimits::default(),
        refused_fields: RefusedFields::default(),
        last_read_time: AtomicU64::new(0),
    }));
    Ok(clients().entry(key).or_insert(mongo).clone())
}

impl Mongo {
    /// Pass each of its requests to [`Self::wait`], and do not keep it once [`Self::generation`] has changed.
    pub fn client(&self) -> Client {
        self.current().0.clone()
    }

    /// Whether both share one connection pool, and so have the same URI.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Changes whenever the client is replaced.
    pub fn generation(&self) -> u64 {
        self.current().1
    }

    /// Runs a command on the primary.
    pub async fn command(&self, db: &str, command: RawDocumentBuf) -> Result<RawDocumentBuf> {
        Ok(self.run(db, command, None).await?)
    }

    /// Runs a command that only reads, on the kind of server that the URI prefers.
    pub(crate) async fn ask(&self, db: &str, mut command: RawDocumentBuf) -> Result<RawDocumentBuf> {
        let limit = self.time_limits().impose(db, &mut command);
        let reply = self.run(db, command, self.preference()).await;
        Ok(reply.inspect_err(|error| self.time_limits().note(&limit, error))?)
    }

    pub(crate) async fn run(
        &self,
        db: &str,
        mut command: RawDocumentBuf,
        server: Option<SelectionCriteria>,
    ) -> DriverResult<RawDocumentBuf> {
        let (database, tag) = (self.client().database(db), Tag::new(false));
        command.append(cstr!("comment"), tag.comment.as_str());
        let mut attempts = self.attempts();
        loop {
            let mut action = database.run_raw_command(attempts.command(&command));
            if let Some(server) = server.clone().filter(|_| !attempts.needs_primary()) {
                action = action.selection_criteria(server);
            }
            let result = self.wait_for(Some(&tag), action.as_raw()).await;
            if !attempts.should_repeat(&result) {
                return result;
            }
        }
    }

    /// Waits for a short request that was made with [`Self::client`], under a deadline.
    pub fn wait<'a, T: Send + 'a>(
        &'a self,
        request: impl IntoFuture<Output = DriverResult<T>, IntoFuture: Send + 'a>,
    ) -> BoxFuture<'a, DriverResult<T>> {
        // Without the box, the compiler cannot prove a caller's future `Send` for the driver's request builders.
        Box::pin(self.wait_for(None, request.into_future()))
    }

    /// Waits for a request under a deadline. If it has a tag, the wait goes on while a server is running it.
    pub(crate) async fn wait_for<T>(
        &self,
        tag: Option<&Tag>,
        request: impl Future<Output = DriverResult<T>>,
    ) -> DriverResult<T> {
        let (generation, began) = (self.generation(), Instant::now());
        let result = tokio::select! {
            biased;
            result = request => result,
            () = self.0.misses.overdue(tag, began, || self.client()) => {
                let waited = began.elapsed();
                tracing::warn!(seconds = waited.as_secs(), "MongoDB did not answer a request; reconnecting");
                Err(mongodb::error::Error::custom(NoAnswer(waited)))
            }
        };
        result.inspect_err(|error| self.reconnect_if_needed(generation, error))
    }

    pub(crate) fn attempts(&self) -> Attempts<'_> {
        self.0.refused_fields.attempts()
    }

    pub(crate) fn time_limits(&self) -> &TimeLimits {
        &self.0.time_limits
    }

    pub(crate) fn preference(&self) -> Option<SelectionCriteria> {
        self.0.options.selection_criteria.clone()
    }

    /// The hosts that the URI names.
    pub(crate) fn addresses(&self) -> Vec<String> {
        self.0.options.hosts.iter().map(ToString::to_string).collect()
    }

    /// No cursor has yet returned data from after this cluster time.
    pub(crate) fn last_read_time(&self) -> u64 {
        self.0.last_read_time.load(Ordering::Relaxed)
    }

    pub(crate) fn note_read_time(&self, time: u64) {
        self.0.last_read_time.fetch_max(time, Ordering::Relaxed);
    }

    /// Replaces the client after an error that it would not recover from. When one connection has gone silent, its idle
    /// ones may have too. And a client remembers the deployment's election term and signed cluster time, so it cannot
    /// talk to one that was restored or rebuilt.
    fn reconnect_if_needed(&self, generation: u64, error: &mongodb::error::Error) {
        let is_needed = match &*error.kind {
            Driver::ServerSelection { message, .. } => message.contains("stale due to electionId"),
            Driver::Command(refusal) => FOREIGN_CLUSTER_TIME.contains(&refusal.code),
            _ => error.get_custom::<NoAnswer>().is_some(),
        };
        let mut current = self.current();
        if is_needed
            && current.1 == generation
            && let Ok(client) = Client::with_options(self.0.options.clone())
        {
            *current = (client, generation + 1);
        }
    }

    fn current(&self) -> MutexGuard<'_, (Client, u64)> {
        self.0.client.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
