//! One worker, as its parent sees it.

use std::{
    io, process,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use bson::RawDocumentBuf;
use opgate_event::Doc;

use crate::{
    channel::{self, ParentEnd},
    error::ScriptError,
    finder::{FindError, Finder, Search},
    system,
    wire::{self, Answer, Answers, Envelope, Reply, SearchRequest, SearchResult, Turn},
    worker,
};

const WORKER_FLAG: &str = "--script-worker";
/// How long a thread stands in for a process that could not be started.
const RETRY_PROCESS_AFTER: Duration = Duration::from_secs(60);

static HOSTS_WORKERS: AtomicBool = AtomicBool::new(false);

/// Every binary that loads a config calls this first. In a process that was started as a worker, it never returns.
///
/// A program that does not call it, such as a test, has threads for workers.
pub fn host_workers() {
    if std::env::args_os().nth(1).is_some_and(|flag| flag == WORKER_FLAG) {
        if let Err(error) = worker::run_as_process() {
            eprintln!("error: cannot run as a script worker: {error}");
        }
        process::exit(1);
    }
    HOSTS_WORKERS.store(true, Ordering::Relaxed);
}

/// Dropping it ends the worker.
pub struct Child {
    channel: ParentEnd,
    process: Option<Process>,
    /// When it stops being usable, if that is known.
    ends: Option<Instant>,
}

struct Process(process::Child);

impl Child {
    pub async fn start() -> io::Result<Self> {
        if !HOSTS_WORKERS.load(Ordering::Relaxed) {
            return Self::start_thread().await;
        }
        match Self::start_process().await {
            Ok(child) => Ok(child),
            Err(error) => {
                tracing::warn!(
                    fix = "allow Opgate to start its own program, and check the limits on processes and memory",
                    "cannot start a process for scripts, so `timeout` cannot stop one that is in a built-in: {error}"
                );
                Ok(Self { ends: Some(Instant::now() + RETRY_PROCESS_AFTER), ..Self::start_thread().await? })
            }
        }
    }

    async fn start_process() -> io::Result<Self> {
        let (own, theirs) = channel::pair()?;
        // Ctrl-C reaches only the parent, which finishes its calls before it stops.
        let mut command = system::worker_command()?;
        theirs.pass_to(command.arg(WORKER_FLAG));
        let process = command.spawn()?;
        // The command holds the worker's end open, which would hide the worker's exit.
        drop(command);
        Self::greet(own, Some(Process(process))).await
    }

    async fn start_thread() -> io::Result<Self> {
        let (own, theirs) = channel::pair()?;
        worker::start_as_thread(theirs)?;
        Self::greet(own, None).await
    }

    async fn greet(mut channel: ParentEnd, process: Option<Process>) -> io::Result<Self> {
        match channel.receive::<Envelope>().await?.reply {
            Some(Reply::Ready(version)) if version == wire::VERSION => Ok(Self { channel, process, ends: None }),
            _ => Err(io::Error::other("the program's file is now another release")),
        }
    }

    /// The same worker for the caller's runtime. None if it has ended.
    pub fn resume(mut self) -> Option<Self> {
        let has_exited = self.process.as_mut().is_some_and(|process| !matches!(process.0.try_wait(), Ok(None)));
        if has_exited || self.is_spent() {
            return None;
        }
        Some(Self { channel: self.channel.move_to_current_runtime().ok()?, ..self })
    }

    pub fn is_spent(&self) -> bool {
        self.ends.is_some_and(|ends| ends <= Instant::now())
    }

    /// The answers to the first of the turn's calls, and at least one. An error means that the worker has died.
    pub async fn run(&mut self, turn: &Turn, finder: Option<&Arc<dyn Finder>>) -> io::Result<Vec<Answer>> {
        self.channel.send(turn).await?;
        let mut outage = None;
        loop {
            match self.channel.receive::<Envelope>().await?.reply {
                Some(Reply::Log(line)) => tracing::info!("console: {line}"),
                Some(Reply::Search(request)) => {
                    let result = match search(request, finder).await {
                        Ok(found) => {
                            SearchResult { documents: found.into_iter().map(Doc::into_bytes).collect(), error: None }
                        }
                        Err(error) => {
                            if let FindError::Outage(cause) = &error {
                                outage = Some(ScriptError::Outage(cause.clone()));
                            }
                            SearchResult { documents: Vec::new(), error: wire::pack_error(&error) }
                        }
                    };
                    // The watchdog may have ended the worker meanwhile. Its answers can still be read.
                    let _ = self.channel.send(&result).await;
                }
                Some(Reply::Answers(Answers { mut answers, is_last })) => {
                    let last = answers.last_mut().ok_or(io::ErrorKind::InvalidData)?;
                    // An outage ends the turn. It decides that call, even one that caught it and then overran.
                    if let Some(outage) = outage {
                        last.error = wire::pack_error(&outage);
                    }
                    if is_last || self.process.as_ref().is_some_and(Process::has_lowered_priority) {
                        self.ends = Some(Instant::now());
                    }
                    return Ok(answers);
                }
                Some(Reply::Ready(_)) | None => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
    }

    /// Ends the worker after an error, and says how it ended.
    pub fn end_after(self, error: &io::Error) -> String {
        let status = self.process.and_then(|mut process| process.end().ok());
        status.map_or_else(|| error.to_string(), |status| status.to_string())
    }
}

async fn search(request: SearchRequest, finder: Option<&Arc<dyn Finder>>) -> Result<Vec<Doc>, FindError> {
    let finder = finder.ok_or_else(|| FindError::Refused("there is no MongoDB to search here".to_owned()))?;
    let SearchRequest { db, collection, pipeline, max_bytes } = request;
    let pipeline = pipeline.into_iter().map(RawDocumentBuf::from_bytes).collect::<Result<_, _>>();
    let pipeline = pipeline.map_err(|_| FindError::Refused("the query cannot be written as BSON".to_owned()))?;
    finder.aggregate(Search { db, collection, pipeline, max_bytes: max_bytes as usize }).await
}

impl Process {
    /// It cannot get its priority back, so it must serve no further call.
    fn has_lowered_priority(&self) -> bool {
        system::has_lowered_priority(&self.0)
    }

    fn end(&mut self) -> io::Result<process::ExitStatus> {
        self.0.kill()?;
        self.0.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
