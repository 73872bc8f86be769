//! Opgate as users run it: `opgate run`, one stage, or a command.

use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, Resource, Rlimit, setrlimit};
use tempfile::TempDir;

use crate::{Nats, Output, Process, Release, free_port, http, output, programs};

/// The stages, as their binaries are named after `opgate-`.
pub const STAGES: [&str; 8] = [
    "tailer",
    "router",
    "processor",
    "publisher-rest",
    "publisher-stream",
    "publisher-elastic",
    "publisher-stats",
    "publisher-mongo",
];

/// Without the second, the AWS SDK would ask the instance metadata address for keys.
const ENVIRONMENT: [(&str, &str); 2] = [("NO_COLOR", "1"), ("AWS_EC2_METADATA_DISABLED", "true")];

/// The names of all the programs that users install.
pub fn binaries() -> Vec<String> {
    let services = STAGES.iter().chain(&["control"]).map(|service| format!("opgate-{service}"));
    std::iter::once("opgate".to_owned()).chain(services).collect()
}

/// The `opgate` command with these arguments, for [`output`] or [`Process::spawn`].
pub fn opgate(arguments: &[&str]) -> Command {
    let mut command = Command::new(programs::binary("opgate"));
    command.args(arguments).envs(ENVIRONMENT);
    command
}

/// A service with a directory and a port of its own. Once started, it is also its [`Process`].
pub struct Opgate {
    process: Option<Process>,
    program: String,
    /// The directory of an earlier release's binaries.
    released: Option<PathBuf>,
    arguments: Vec<String>,
    environment: Vec<(String, String)>,
    open_files: Option<Rlimit>,
    address: String,
    directory: TempDir,
}

impl Opgate {
    /// `opgate run` on this config, started and ready: any later write will be delivered.
    pub async fn run(config: &str) -> Self {
        Self::new(config).start().await
    }

    /// `opgate run` on this config, not started yet.
    pub fn new(config: &str) -> Self {
        Self::program("opgate").arg("run").arg("-c").arg("opgate.yaml").file("opgate.yaml", config)
    }

    /// `opgate-control` on this config, not started yet. It is ready only once a tailer runs.
    pub fn control(config: &str, nats: &Nats) -> Self {
        Self::stage("control", nats).arg("-c").arg("opgate.yaml").file("opgate.yaml", config)
    }

    /// One of [`STAGES`], not started yet.
    pub fn stage(stage: &str, nats: &Nats) -> Self {
        Self::stage_at(stage, &nats.url())
    }

    /// The same for a NATS URL, which may hold credentials.
    pub fn stage_at(stage: &str, url: &str) -> Self {
        Self::program(&format!("opgate-{stage}")).arg("--nats").arg(url)
    }

    fn program(program: &str) -> Self {
        Self {
            process: None,
            program: program.to_owned(),
            released: None,
            arguments: Vec::new(),
            environment: Vec::new(),
            open_files: None,
            address: format!("127.0.0.1:{}", free_port()),
            directory: tempfile::Builder::new().prefix("opgate-test-").tempdir().unwrap(),
        }
    }

    pub fn nats(self, nats: &Nats) -> Self {
        self.arg("--nats").arg(&nats.url())
    }

    /// Runs the service, and [`Self::cli`], from an earlier release.
    pub fn release(self, release: &Release) -> Self {
        Self { released: Some(release.binaries()), ..self }
    }

    /// An address other than the free one that it was given.
    pub fn listen(self, address: &str) -> Self {
        Self { address: address.to_owned(), ..self }
    }

    pub fn arg(mut self, argument: &str) -> Self {
        self.arguments.push(argument.to_owned());
        self
    }

    /// A variable for the service and for [`Self::cli`].
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.to_owned(), value.to_owned()));
        self
    }

    /// The limits of open files that the service starts with.
    pub fn open_files(self, soft: u64, hard: u64) -> Self {
        Self { open_files: Some(Rlimit { current: Some(soft), maximum: Some(hard) }), ..self }
    }

    /// A file beside the config.
    pub fn file(self, name: &str, text: &str) -> Self {
        self.write(name, text);
        self
    }

    /// Starts it without waiting.
    pub fn spawn(mut self) -> Self {
        let mut command = self.command(&self.program);
        command.args(&self.arguments).args(["--listen", &self.address]);
        if let Some(limit) = self.open_files {
            // SAFETY: one system call, which neither allocates nor locks.
            unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
        }
        self.process = Some(Process::spawn(&format!("{} at {}", self.program, self.address), command));
        self
    }

    /// Starts it and waits until it is ready.
    pub async fn start(self) -> Self {
        let started = self.spawn();
        started.ready().await;
        started
    }

    /// `kill -9` if it runs, then starts it on the same data and waits until it is ready.
    /// `process().restart()` does not wait.
    pub async fn restart(&self) {
        self.process().restart();
        self.ready().await;
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("`start` or `spawn` comes first")
    }

    /// The `nats-server` that `opgate run` has started.
    pub fn private_nats(&self) -> Pid {
        let read = |id: &str, name: &str| std::fs::read_to_string(format!("/proc/{id}/{name}")).unwrap_or_default();
        let children = read(&self.id().to_string(), &format!("task/{}/children", self.id()));
        let server = children.split_whitespace().find(|child| read(child, "comm").contains("nats"));
        Pid::from_raw(server.expect("a nats-server").parse().unwrap()).unwrap()
    }

    pub async fn ready(&self) {
        self.until("readiness", async || self.is_ready().await).await;
    }

    pub async fn is_ready(&self) -> bool {
        self.get("/readyz").await.is_some_and(|(status, _)| status == 200)
    }

    /// The status and body of a page, or `None` if nothing answers.
    pub async fn get(&self, path: &str) -> Option<(u16, String)> {
        let reply = http().get(self.url(path)).send().await.ok()?;
        Some((reply.status().as_u16(), reply.text().await.ok()?))
    }

    /// The sum of the samples in `/metrics` whose line starts with `name` and holds each of `labels`.
    pub async fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let (_, page) = self.get("/metrics").await.expect("metrics");
        let samples =
            page.lines().filter(|line| line.starts_with(name) && labels.iter().all(|label| line.contains(label)));
        samples.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
    }

    /// Runs `opgate ARGUMENTS --server ADDRESS` in this service's directory.
    pub async fn cli(&self, arguments: &[&str]) -> Output {
        output(self.cli_command(arguments)).await
    }

    /// The command of [`Self::cli`], for one that keeps running.
    pub fn cli_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.command("opgate");
        command.args(arguments).args(["--server", &self.address]);
        command
    }

    /// Writes a file in its directory. The config is `opgate.yaml`.
    pub fn write(&self, name: &str, text: &str) {
        std::fs::write(self.directory().join(name), text).unwrap();
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// `127.0.0.1:port`.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    fn command(&self, program: &str) -> Command {
        let binary = self.released.as_ref().map_or_else(|| programs::binary(program), |folder| folder.join(program));
        let mut command = Command::new(binary);
        command.current_dir(self.directory()).envs(ENVIRONMENT).envs(self.environment.iter().cloned());
        command
    }
}

impl Deref for Opgate {
    type Target = Process;

    fn deref(&self) -> &Process {
        self.process()
    }
}
