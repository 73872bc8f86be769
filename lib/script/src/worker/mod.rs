//! A worker: the child process in which scripts run, one call at a time.

mod engine;
mod forms;
mod helpers;
mod meter;
mod parent;
mod values;
mod watchdog;

use std::{
    collections::HashMap,
    io,
    sync::Arc,
    thread::{self, JoinHandle, Thread},
    time::{Duration, Instant},
};

use self::{engine::Engine, parent::Parent};
use crate::{
    channel::WorkerEnd,
    error::ScriptError,
    wire::{self, Arguments, Reply, Source, Turn, Wanted},
};

/// After this long a turn starts no further call, so that the caller can give up the rest.
const TURN: Duration = Duration::from_millis(50);
/// Well above QuickJS's own stack limit, to leave room for converting the deepest value.
const STACK: usize = 8 << 20;

/// Serves the channel that this process has inherited, until the parent closes it.
pub fn run_as_process() -> io::Result<()> {
    let parent = Arc::new(Parent::new(WorkerEnd::inherited()?));
    start(parent.clone(), Some(thread::current()))?;
    watchdog::run(&parent)
}

/// Serves the channel on a thread. With no process to end, nothing stops a call that is stuck in a built-in.
pub fn start_as_thread(channel: WorkerEnd) -> io::Result<()> {
    start(Arc::new(Parent::new(channel)), None).map(drop)
}

fn start(parent: Arc<Parent>, watchdog: Option<Thread>) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name("script".into()).stack_size(STACK).spawn(move || {
        let served = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| serve(&parent, watchdog.as_ref())));
        if watchdog.is_some() {
            std::process::exit(served.is_err().into());
        }
    })
}

/// Ends with an error when the parent has gone.
fn serve(parent: &Arc<Parent>, watchdog: Option<&Thread>) -> io::Result<()> {
    let mut scripts = HashMap::<u64, Loaded>::new();
    parent.send(Reply::Ready(wire::VERSION.to_owned()))?;
    loop {
        let turn: Turn = parent.receive()?;
        let wanted = turn.wanted();
        scripts.retain(|script, _| !turn.forget.contains(script));
        scripts.extend(turn.source.map(|source| (turn.script, Loaded { source, engine: None })));
        let script = scripts.get_mut(&turn.script).ok_or(io::ErrorKind::InvalidData)?;
        parent.begin_turn(script.source.limits().timeout);
        watchdog.into_iter().for_each(Thread::unpark);
        match wanted {
            Wanted::Check => parent.answer(Engine::new(&script.source, parent).check(&script.source)),
            Wanted::Truth | Wanted::Value | Wanted::Query => script.take_turn(parent, wanted, &turn.calls),
        }
        parent.end_turn()?;
    }
}

struct Loaded {
    source: Source,
    engine: Option<Engine>,
}

impl Loaded {
    fn take_turn(&mut self, parent: &Arc<Parent>, wanted: Wanted, calls: &[Arguments]) {
        let began = Instant::now();
        let mut now = began;
        for call in calls {
            let engine = self.engine.get_or_insert_with(|| Engine::new(&self.source, parent));
            let answer = engine.call(&self.source, call, wanted, now);
            let is_spoiled = answer.as_ref().is_err_and(ScriptError::spoils_engine) || !engine.is_loaded();
            parent.answer(answer);
            if is_spoiled {
                self.engine = None;
                return;
            }
            now = Instant::now();
            if now >= began + TURN {
                return;
            }
        }
    }
}
