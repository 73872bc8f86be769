//! The threads that run scripts. An engine cannot move between threads, so each thread keeps its own.

use std::{
    sync::{Arc, Mutex, OnceLock, mpsc},
    thread,
};

use tokio::{runtime::Handle, sync::oneshot};

use crate::engine::Engines;

/// Well above QuickJS's own stack limit, to leave room for converting the deepest value.
const STACK: usize = 8 << 20;

type Job = Box<dyn FnOnce(&mut Engines) + Send>;

/// Runs the work on the next free thread. Each caller has one job waiting at most, which bounds the queue.
pub async fn run<T: Send + 'static>(work: impl FnOnce(&mut Engines, Handle) -> T + Send + 'static) -> T {
    static JOBS: OnceLock<mpsc::Sender<Job>> = OnceLock::new();
    let tokio = Handle::current();
    let jobs = JOBS.get_or_init(|| start(tokio.metrics().num_workers()));
    let (answer, answered) = oneshot::channel();
    let span = tracing::Span::current();
    let job = move |engines: &mut Engines| {
        if !answer.is_closed() {
            let _ = answer.send(span.in_scope(|| work(engines, tokio)));
        }
    };
    jobs.send(Box::new(job)).expect("script threads last as long as the process");
    answered.await.expect("a script thread panicked")
}

/// Runs the work to its end on a stack that is deep enough for an engine.
pub fn with_stack<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let thread = builder().spawn_scoped(scope, work).expect("cannot start a thread");
        thread.join().expect("a script thread panicked")
    })
}

fn start(count: usize) -> mpsc::Sender<Job> {
    let (sender, jobs) = mpsc::channel::<Job>();
    let jobs = Arc::new(Mutex::new(jobs));
    for _ in 0..count {
        let jobs = jobs.clone();
        let serve = move || {
            let mut engines = Engines::default();
            while let Some(job) = jobs.lock().ok().and_then(|jobs| jobs.recv().ok()) {
                job(&mut engines);
            }
        };
        builder().spawn(serve).expect("cannot start a thread");
    }
    sender
}

fn builder() -> thread::Builder {
    thread::Builder::new().name("script".into()).stack_size(STACK)
}
