//! The workers of this process. A turn takes an idle one or starts another, and gives it back afterwards.

use std::{
    io,
    sync::{
        Arc, Mutex, MutexGuard, Once, PoisonError, Weak,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use crate::{
    child::Child,
    error::ScriptError,
    finder::Finder,
    wire::{Answer, Arguments, Source, Turn, Wanted},
};

/// A worker that has been idle for this long ends, unless it is among the few that are kept.
const IDLE_FOR: Duration = Duration::from_secs(20);

/// The one that was used last is at the end.
static IDLE: Mutex<Vec<Worker>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub struct Code {
    pub source: Source,
    /// It has ended a worker. From then on it takes none that holds another script, which would have to load again.
    is_risky: AtomicBool,
}

impl Code {
    pub fn new(source: Source) -> Arc<Self> {
        Arc::new(Self { source, is_risky: AtomicBool::new(false) })
    }
}

struct Worker {
    child: Child,
    /// The scripts that it has. A weak reference keeps its address from being used again, so that is the script's id.
    scripts: Vec<Weak<Code>>,
    used: Instant,
}

/// Runs one turn on a worker. See [`Child::run`].
pub async fn run(
    code: &Arc<Code>,
    wanted: Wanted,
    calls: Vec<Arguments>,
    finder: Option<&Arc<dyn Finder>>,
) -> Result<Vec<Answer>, ScriptError> {
    let script = Arc::downgrade(code);
    let mut worker = take(&script, code.is_risky.load(Ordering::Relaxed))
        .await
        .map_err(|error| ScriptError::NoWorker(error.to_string()))?;
    let forget = worker.scripts.extract_if(.., |script| script.strong_count() == 0).map(|gone| id(&gone)).collect();
    let is_new = !worker.has(&script);
    let source = is_new.then(|| code.source.clone());
    let turn = Turn { script: id(&script), source, wanted: wanted.into(), calls, forget };
    worker.scripts.extend(is_new.then_some(script));
    let answers = worker.child.run(&turn, finder).await;
    if answers.is_err() || worker.child.is_spent() {
        code.is_risky.store(true, Ordering::Relaxed);
    }
    match answers {
        Ok(answers) => {
            give_back(worker);
            Ok(answers)
        }
        Err(error) => Err(ScriptError::Crashed(worker.child.end_after(&error))),
    }
}

/// Prefers a worker that has the script. Otherwise the one with the fewest, so that no worker collects them all.
async fn take(script: &Weak<Code>, is_risky: bool) -> io::Result<Worker> {
    let choose = || {
        let mut idle = idle();
        let others = |at: &usize| idle[*at].live().filter(|other| !other.ptr_eq(script)).count();
        let usable = || (0..idle.len()).rev().filter(|at| !is_risky || others(at) == 0);
        let at = usable().find(|&at| idle[at].has(script)).or_else(|| usable().min_by_key(others))?;
        Some(idle.remove(at))
    };
    while let Some(Worker { child, scripts, used }) = choose() {
        if let Some(child) = child.resume() {
            return Ok(Worker { child, scripts, used });
        }
    }
    Ok(Worker { child: Child::start().await?, scripts: Vec::new(), used: Instant::now() })
}

fn give_back(worker: Worker) {
    static TRIMMING: Once = Once::new();
    TRIMMING.call_once(|| drop(thread::Builder::new().name("script-pool".into()).spawn(trim)));
    if !worker.child.is_spent() {
        idle().push(Worker { used: Instant::now(), ..worker });
    }
}

/// Ends the idle workers that a burst or an old config has left behind. One for each core is kept if its scripts are.
fn trim() {
    let kept = thread::available_parallelism().map_or(1, usize::from);
    loop {
        thread::sleep(IDLE_FOR / 4);
        let mut idle = idle();
        let mut newer = idle.len();
        let is_needless = |worker: &mut Worker| {
            newer -= 1;
            let is_kept = newer < kept && worker.live().next().is_some();
            !is_kept && worker.used.elapsed() > IDLE_FOR
        };
        let needless: Vec<_> = idle.extract_if(.., is_needless).collect();
        drop(idle);
        drop(needless);
    }
}

fn idle() -> MutexGuard<'static, Vec<Worker>> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn id(script: &Weak<Code>) -> u64 {
    script.as_ptr().addr() as u64
}

impl Worker {
    fn live(&self) -> impl Iterator<Item = &Weak<Code>> {
        self.scripts.iter().filter(|script| script.strong_count() > 0)
    }

    fn has(&self, script: &Weak<Code>) -> bool {
        self.scripts.iter().any(|own| own.ptr_eq(script))
    }
}
