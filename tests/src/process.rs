//! Child processes that can be signalled, measured and restarted, and that never outlive this one.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Once, mpsc};

use rustix::process::{Pid, Signal};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::Usage;
use crate::wait::{eventually, until};

static ONLY_ON_PANIC: AtomicBool = AtomicBool::new(false);

/// A dropped process prints the end of its log, which the test runner shows if the test failed. Other programs call this.
pub fn show_logs_only_on_panic() {
    ONLY_ON_PANIC.store(true, Ordering::Relaxed);
}

/// The test runner holds a failure's message back until the last test has ended, which can be ten minutes later.
fn report_panics_at_once() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        // Unlike `eprintln!`, this is not captured.
        writeln!(io::stderr(), "{}: {:.2000}", std::thread::current().name().unwrap_or("a thread"), panic.to_string())
            .ok();
        usual(panic);
    }));
}

/// A running or ended child. Dropping it kills it, and fails the test or task if its log shows a panic.
pub struct Process {
    name: String,
    command: Arc<Mutex<Command>>,
    child: Mutex<Child>,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn spawn(name: &str, mut command: Command) -> Self {
        static HOOK: Once = Once::new();
        if !ONLY_ON_PANIC.load(Ordering::Relaxed) {
            HOOK.call_once(report_panics_at_once);
        }
        let log = || tempfile::Builder::new().prefix("opgate-log-").append(true).tempfile().unwrap();
        let (stdout, stderr) = (log(), log());
        command.stdin(Stdio::null());
        command.stdout(stdout.as_file().try_clone().unwrap()).stderr(stderr.as_file().try_clone().unwrap());
        // Its own group: Ctrl-C reaches only this process, which then ends its children in order.
        command.process_group(0);
        #[cfg(target_os = "linux")]
        // SAFETY: one system call, which neither allocates nor locks.
        unsafe {
            command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?));
        }
        let command = Arc::new(Mutex::new(command));
        Self { name: name.to_owned(), child: Mutex::new(launch(&command)), command, stdout, stderr }
    }

    /// Kills it if it runs, and starts it again. The log continues.
    pub fn restart(&self) {
        self.kill();
        *self.child.lock().unwrap() = launch(&self.command);
    }

    pub fn id(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    /// `None` while it runs.
    pub fn status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().unwrap()
    }

    pub async fn exited(&self) -> ExitStatus {
        eventually(&format!("{} to exit", self.name), async || self.status()).await
    }

    /// SIGTERM, then waits for the exit.
    pub async fn stop(&self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.exited().await
    }

    /// `kill -9`.
    pub fn kill(&self) {
        let mut child = self.child.lock().unwrap();
        child.kill().and_then(|()| child.wait()).unwrap();
    }

    pub fn freeze(&self) {
        self.signal(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    pub fn signal(&self, signal: Signal) {
        let mut child = self.child.lock().unwrap();
        // Until it is reaped, its id cannot belong to another process.
        if child.try_wait().unwrap().is_none() {
            rustix::process::kill_process(Pid::from_child(&child), signal).unwrap();
        }
    }

    /// Waits until `holds`, and fails at once if the process ends first.
    pub async fn until(&self, what: &str, mut holds: impl AsyncFnMut() -> bool) {
        until(&format!("{}: {what}", self.name), async || {
            let status = self.status();
            let held = holds().await;
            assert!(held || status.is_none(), "{} ended ({status:?}) while waiting for: {what}", self.name);
            held
        })
        .await;
    }

    pub async fn wait_for_log(&self, text: &str) {
        self.until(&format!("`{text}` in the log"), async || self.logs().contains(text)).await;
    }

    pub fn stdout(&self) -> String {
        read(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        read(&self.stderr)
    }

    /// Standard output, then standard error.
    pub fn logs(&self) -> String {
        self.stdout() + &self.stderr()
    }

    /// The most bytes that were ever resident, children not counted.
    pub fn peak_memory(&self) -> u64 {
        self.usage().peak_memory()
    }

    pub fn memory(&self) -> u64 {
        self.usage().memory()
    }

    pub fn usage(&self) -> Usage {
        assert_eq!(self.status(), None, "{} has ended", self.name);
        Usage(self.id())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let ended = self.status().is_some_and(|status| status.code().is_some_and(|code| code != 0));
        self.kill();
        let logs = self.logs();
        // The servers log a great deal, and it matters only if they failed.
        let relevant = ended || !["mongo", "opensearch", "nats"].iter().any(|server| self.name.starts_with(server));
        if relevant && (std::thread::panicking() || !ONLY_ON_PANIC.load(Ordering::Relaxed)) {
            let lines: Vec<_> = logs.lines().collect();
            if !lines.is_empty() {
                eprintln!("--- {}", self.name);
            }
            // A Go server's trace is long, and its first lines give the cause.
            let crash = lines.iter().position(|line| line.starts_with("panic: ") || line.starts_with("fatal error: "));
            let tail = lines.len().saturating_sub(25);
            let head = crash.filter(|&crash| crash < tail).map_or(&[][..], |crash| &lines[crash..tail.min(crash + 16)]);
            head.iter().chain(&lines[tail..]).for_each(|line| eprintln!("{line:.400}"));
        }
        fail_on_panic(&self.name, &logs);
    }
}

/// A debug build survives a panic in a task, and a restart hides one that ended the process. So only the log tells.
fn fail_on_panic(name: &str, log: &str) {
    let begins_panic = |line: &str| {
        line.contains("thread '") && (line.contains(" panicked at ") || line.contains(" has overflowed its stack"))
    };
    let report: Vec<_> = log.lines().skip_while(|line| !begins_panic(line)).take(12).collect();
    if report.is_empty() {
        return;
    }
    let message = format!("the log of `{name}` shows a panic:\n{:.4000}", report.join("\n"));
    // A second panic would abort every test in this process.
    if std::thread::panicking() { eprintln!("{message}") } else { panic!("{message}") }
}

fn read(log: &NamedTempFile) -> String {
    String::from_utf8_lossy(&std::fs::read(log.path()).unwrap()).into_owned()
}

/// Linux sends the parent-death signal when the parent *thread* ends, so one lasting thread starts every child.
fn launch(command: &Arc<Mutex<Command>>) -> Child {
    type Order = (Arc<Mutex<Command>>, mpsc::Sender<io::Result<Child>>);
    static ORDERS: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
        let (sender, orders) = mpsc::channel::<Order>();
        std::thread::spawn(move || {
            for (command, reply) in orders {
                reply.send(command.lock().unwrap().spawn()).ok();
            }
        });
        sender
    });
    let (reply, child) = mpsc::channel();
    ORDERS.send((command.clone(), reply)).unwrap();
    child.recv().unwrap().unwrap_or_else(|error| {
        let program = command.lock().unwrap().get_program().to_owned();
        panic!("cannot start {program:?}: {error}. `cargo xtask test` builds and installs what the tests need")
    })
}

/// What a finished command left.
#[derive(Debug)]
pub struct Output {
    /// -1 if a signal ended it.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command to its end. Fails if it panicked, whatever its exit status.
pub async fn output(command: Command) -> Output {
    let name = command.get_args().take(2).fold("command".to_owned(), |name, arg| format!("{name} {}", arg.display()));
    let process = Process::spawn(&name, command);
    let code = process.exited().await.code().unwrap_or(-1);
    let output = Output { code, stdout: process.stdout(), stderr: process.stderr() };
    for log in [&process.stdout, &process.stderr] {
        log.as_file().set_len(0).unwrap();
    }
    fail_on_panic(&name, &output.stderr);
    fail_on_panic(&name, &output.stdout);
    output
}

impl Output {
    /// Asserts exit status 0.
    #[track_caller]
    pub fn success(self) -> Self {
        assert_eq!(self.code, 0, "the command failed:\n{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    pub fn json_lines(&self) -> Vec<Value> {
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"));
        self.stdout.lines().map(parse).collect()
    }
}
