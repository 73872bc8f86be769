//! One process of the private NATS server: on loopback, with a random port and token, and ending with this process.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, bail};
#[cfg(unix)]
use rustix::process::{self, Pid, WaitId, WaitIdOptions};
use tokio::{
    net::{TcpListener, TcpStream},
    process::{Child, Command},
    time::{Instant, sleep, timeout},
};

use super::lock::try_lock;

const POLL: Duration = Duration::from_millis(10);
const EXIT_TIME: Duration = Duration::from_secs(10);
/// How long a server may be silent before it is replaced.
pub const HANG_SECONDS: u32 = 10;

/// The same for each server of one `opgate run`.
pub struct Settings {
    directory: PathBuf,
    port: u16,
    token: String,
}

pub struct Server {
    process: Child,
    /// A shell that stops the server when the shell's stdin closes. That happens however this process ends.
    watchdog: Option<Child>,
}

impl Server {
    pub async fn ended(&mut self) {
        drop(self.process.wait().await);
    }

    /// Windows has no signal for a process without our console, so there the server is killed.
    pub async fn stop(mut self) {
        if let Some(watchdog) = &mut self.watchdog {
            drop(watchdog.stdin.take());
            drop(timeout(EXIT_TIME, self.process.wait()).await);
        }
        self.kill().await;
    }

    pub async fn kill(&mut self) {
        // The whole group, in case `nats-server` is a script that starts the real one.
        #[cfg(unix)]
        if let Some(group) = self.pid() {
            let _ = process::kill_process_group(group, process::Signal::KILL);
        }
        drop(self.process.kill().await);
        if let Some(watchdog) = &mut self.watchdog {
            drop(watchdog.kill().await);
        }
    }

    /// Whether a signal has stopped it.
    fn is_suspended(&self) -> bool {
        #[cfg(unix)]
        if let Some(pid) = self.pid() {
            let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            return matches!(process::waitid(WaitId::Pid(pid), options), Ok(Some(_)));
        }
        false
    }

    /// None once it has been reaped, when the id may be another process's.
    #[cfg(unix)]
    fn pid(&self) -> Option<Pid> {
        Pid::from_raw(self.process.id()?.try_into().ok()?)
    }
}

impl Settings {
    pub async fn choose(directory: &Path) -> anyhow::Result<Self> {
        let mut token = [0; 24];
        getrandom::fill(&mut token).map_err(anyhow::Error::msg)?;
        let port = TcpListener::bind("127.0.0.1:0").await?.local_addr()?.port();
        Ok(Self { directory: directory.to_owned(), port, token: format!("t{}", hex::encode(token)) })
    }

    pub fn url(&self) -> String {
        format!("nats://{}@127.0.0.1:{}", self.token, self.port)
    }

    /// Waits until the server has recovered its store and opened its port, however long that takes. None if it was
    /// suspended meanwhile, and so was killed.
    pub async fn launch(&self) -> anyhow::Result<Option<Server>> {
        let (lock, log) = (self.lock_store().await?, self.directory.join("nats.log"));
        let program = super::program::find()?;
        super::downgrade::check(&self.directory, &program).await?;
        // Each queue reserves its whole limit, so the store's own limit is set very high. The token comes through the
        // environment, which other users cannot read.
        let config = "authorization { token: $OPGATE_NATS_TOKEN }\njetstream { store_dir: \".\", max_file_store: 1000000000000000 }\n";
        fs::write(self.directory.join("nats.conf"), config)?;
        // The former server's log may say why it was replaced.
        drop(fs::rename(&log, self.directory.join("nats.log.1")));
        let process = self.spawn(&program, &lock, &File::create(&log)?)?;
        let watchdog = watch(&process).context("cannot start `sh`, which ends nats-server with this process")?;
        let mut server = Server { process, watchdog };
        // Polls are counted, not timed, so that a freeze of this process adds nothing.
        let (hang, mut waited, mut suspended) =
            (Duration::from_secs(HANG_SECONDS.into()), Duration::ZERO, Duration::ZERO);
        while TcpStream::connect(("127.0.0.1", self.port)).await.is_err() {
            if let Some(status) = server.process.try_wait()? {
                server.kill().await;
                let said = fs::read_to_string(&log).unwrap_or_default();
                let last = said.lines().last().unwrap_or_default();
                bail!("nats-server ended with {status}: {last} (see {})", log.display());
            }
            waited += POLL;
            suspended = if server.is_suspended() { suspended + POLL } else { Duration::ZERO };
            if suspended >= hang {
                tracing::warn!("nats-server was suspended while it started; replacing it");
                server.kill().await;
                return Ok(None);
            }
            if waited == hang {
                tracing::warn!("nats-server is still starting, as it does on a large store; see {}", log.display());
            }
            sleep(POLL).await;
        }
        Ok(Some(server))
    }

    /// Locks the store. The server holds this lock as its stdin, so a new server waits until the old one has exited.
    async fn lock_store(&self) -> anyhow::Result<File> {
        let (path, deadline) = (self.directory.join("nats.lock"), Instant::now() + EXIT_TIME);
        loop {
            if let Some(lock) = try_lock(&path)? {
                return Ok(lock);
            }
            if Instant::now() > deadline {
                bail!("an earlier nats-server is still using {}; end it first", self.directory.display());
            }
            sleep(POLL).await;
        }
    }

    fn spawn(&self, program: &Path, lock: &File, log: &File) -> anyhow::Result<Child> {
        let mut command = Command::new(program);
        command.args(["--config", "nats.conf", "--addr", "127.0.0.1", "--port", &self.port.to_string()]);
        command.current_dir(&self.directory).env("OPGATE_NATS_TOKEN", &self.token);
        // Go's default lets the heap grow to twice what is in use, which wastes 20 MB with a thousand queues.
        command.env("GOGC", std::env::var_os("GOGC").unwrap_or("50".into()));
        command.stdin(lock.try_clone()?).stdout(Stdio::null()).stderr(log.try_clone()?);
        // Ctrl-C must not reach the server before the stages have saved their positions.
        #[cfg(unix)]
        command.process_group(0);
        #[cfg(windows)]
        command.creation_flags(windows_sys::Win32::System::Threading::CREATE_NO_WINDOW);
        // Without this, a server that a Windows service starts may take itself for a service, and exit.
        #[cfg(windows)]
        command.env("NATS_DOCKERIZED", "1");
        command.spawn().with_context(|| format!("cannot start {}", program.display()))
    }
}

#[cfg(unix)]
fn watch(server: &Child) -> std::io::Result<Option<Child>> {
    let mut command = Command::new("/bin/sh");
    // A server that hangs ignores SIGINT. It is killed before the next `opgate run` gives up waiting for its lock.
    let script =
        "trap '' TERM; read _; kill -INT $0; for _ in 1 2 3 4 5 6; do sleep 1; kill -0 $0 || exit; done; kill -KILL $0";
    command.args(["-c", script, &server.id().unwrap_or_default().to_string()]);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn().map(Some)
}

/// Windows needs no watchdog: the server is in the job that `opgate_service::start` makes, and ends with this process.
#[cfg(windows)]
fn watch(_: &Child) -> std::io::Result<Option<Child>> {
    Ok(None)
}
