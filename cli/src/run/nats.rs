//! The private NATS server of `opgate run`: on loopback, with a random port and token, and ending with this process.

use std::{
    fs::{self, File, TryLockError},
    io::ErrorKind,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, bail};
use tokio::{
    net::{TcpListener, TcpStream},
    process::{Child, Command},
    time::{Instant, sleep, timeout},
};

/// The second path is for Debian, which installs the server outside a user's PATH.
const PROGRAMS: [&str; 2] = ["nats-server", "/usr/sbin/nats-server"];
const INSTALL: &str = "`opgate run` needs `nats-server` 2.9 or later on PATH. Install it with `apt install nats-server`, \
    `brew install nats-server` or from https://github.com/nats-io/nats-server/releases; or name a running one with --nats";
const POLL: Duration = Duration::from_millis(10);
const EXIT_TIME: Duration = Duration::from_secs(10);

pub struct PrivateNats {
    settings: Settings,
    server: Server,
    _lock: File,
}

struct Settings {
    directory: PathBuf,
    port: u16,
    token: String,
}

struct Server {
    process: Child,
    /// A shell that stops the server when the shell's stdin closes. That happens however this process ends.
    watchdog: Option<Child>,
}

impl PrivateNats {
    pub async fn start(directory: &Path) -> anyhow::Result<Self> {
        let unusable =
            || format!("cannot use {} as the data directory; choose another with --data-dir", directory.display());
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(directory).with_context(unusable)?;
        let lock = File::create(directory.join("opgate.lock")).with_context(unusable)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another `opgate run` is using {}", directory.display()),
            locked => locked.with_context(unusable)?,
        }
        let mut token = [0; 24];
        getrandom::fill(&mut token).map_err(anyhow::Error::msg)?;
        let port = TcpListener::bind("127.0.0.1:0").await?.local_addr()?.port();
        let settings = Settings { directory: directory.to_owned(), port, token: format!("t{}", hex::encode(token)) };
        Ok(Self { server: settings.launch().await?, settings, _lock: lock })
    }

    pub fn url(&self) -> String {
        format!("nats://{}@127.0.0.1:{}", self.settings.token, self.settings.port)
    }

    /// Restarts the server whenever it exits. Returns only if a restart fails.
    pub async fn keep_alive(&mut self) -> anyhow::Error {
        loop {
            drop(self.server.process.wait().await);
            if let Some(watchdog) = &mut self.server.watchdog {
                drop(watchdog.kill().await);
            }
            tracing::warn!("nats-server ended; starting it again");
            sleep(Duration::from_millis(200)).await;
            match self.settings.launch().await {
                Ok(server) => self.server = server,
                Err(error) => return error,
            }
        }
    }

    pub async fn stop(mut self) {
        if let Some(mut watchdog) = self.server.watchdog.take() {
            // `wait` closes the watchdog's stdin, so the watchdog stops the server.
            drop(watchdog.wait().await);
            drop(timeout(EXIT_TIME, self.server.process.wait()).await);
        }
        drop(self.server.process.kill().await);
    }
}

impl Settings {
    async fn launch(&self) -> anyhow::Result<Server> {
        let (lock, log) = (self.lock_store().await?, self.directory.join("nats.log"));
        // Each queue reserves its whole limit, so the store's own limit is set very high. The token comes through the
        // environment, which other users cannot read.
        let config = "authorization { token: $OPGATE_NATS_TOKEN }\njetstream { store_dir: \".\", max_file_store: 1000000000000000 }\n";
        fs::write(self.directory.join("nats.conf"), config)?;
        let mut process = self.spawn(&lock, &File::create(&log)?)?;
        let watchdog = watch(&process).context("cannot start `sh`, which ends nats-server with this process")?;
        while TcpStream::connect(("127.0.0.1", self.port)).await.is_err() {
            if let Some(status) = process.try_wait()? {
                let said = fs::read_to_string(&log).unwrap_or_default();
                bail!(
                    "nats-server ended with {status}: {} (see {})",
                    said.lines().last().unwrap_or_default(),
                    log.display()
                );
            }
            sleep(POLL).await;
        }
        Ok(Server { process, watchdog })
    }

    /// Locks the store. The server holds this lock as its stdin, so a new server waits until the old one has exited.
    async fn lock_store(&self) -> anyhow::Result<File> {
        let (lock, deadline) = (File::create(self.directory.join("nats.lock"))?, Instant::now() + EXIT_TIME);
        while lock.try_lock().is_err() {
            if Instant::now() > deadline {
                bail!("an earlier nats-server is still using {}; end it first", self.directory.display());
            }
            sleep(POLL).await;
        }
        Ok(lock)
    }

    fn spawn(&self, lock: &File, log: &File) -> anyhow::Result<Child> {
        for program in PROGRAMS {
            let mut command = Command::new(program);
            command.args(["--config", "nats.conf", "--addr", "127.0.0.1", "--port", &self.port.to_string()]);
            command.current_dir(&self.directory).env("OPGATE_NATS_TOKEN", &self.token);
            command.stdin(lock.try_clone()?).stdout(Stdio::null()).stderr(log.try_clone()?);
            // Ctrl-C must not reach the server before the stages have saved their positions.
            #[cfg(unix)]
            command.process_group(0);
            match command.spawn() {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                spawned => return spawned.with_context(|| format!("cannot start {program}")),
            }
        }
        bail!(INSTALL)
    }
}

#[cfg(unix)]
fn watch(server: &Child) -> std::io::Result<Option<Child>> {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", "trap '' TERM; read _; kill -INT $0", &server.id().unwrap_or_default().to_string()]);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn().map(Some)
}

#[cfg(not(unix))]
fn watch(_: &Child) -> std::io::Result<Option<Child>> {
    Ok(None)
}
