//! The file of `-c`. It is applied at start, unless that would undo an `opgate apply`, a rollback or another replica's
//! newer file.
//!
//! If the stored config stays in force, its variables are resolved again, so that a new value takes effect.

use std::time::Duration;

use opgate_bus::{Deployed, Fault, LEASE};
use opgate_config::ConfigSource;
use opgate_proto::{bus::Deployment, v1::Problem};
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use super::{
    Stored,
    options::{FileVersion, Options, newer_files},
    successor::holds,
    variables::resolve_again,
};
use crate::{Control, unavailable};

const POLL: Duration = Duration::from_millis(250);
/// After NATS comes back, a live replica renews its file claim within this time.
const RECONNECTION: Duration = Duration::from_secs(4);
/// How long the replicas with the newer file must have been gone, so that their restart is not mistaken for a rollback.
const ABSENCE: Duration = Duration::from_secs(10);

pub(crate) struct ConfigFile {
    config: ConfigSource,
    pub version: FileVersion,
    force: bool,
    /// No other process can be using this NATS.
    pub is_alone: bool,
}

impl ConfigFile {
    /// `config` must already be resolved.
    pub fn new(config: ConfigSource, force: bool) -> Self {
        Self { version: FileVersion::of(&config), config, force, is_alone: false }
    }
}

impl Control {
    /// Waits for NATS for as long as it takes, but not for the stages, which may not have started. False if the file is
    /// not applied, because a live replica has a newer one.
    pub(crate) async fn apply_at_start(&self, file: &ConfigFile) -> anyhow::Result<bool> {
        let (name, mut said) = (&file.config.name, String::new());
        let mut is_prefix_checked = file.is_alone || file.force;
        loop {
            let attempt = async {
                if !is_prefix_checked {
                    self.check_prefix(&file.config, file.version).await?;
                    is_prefix_checked = true;
                }
                self.wait_for_claims(file).await?;
                self.apply_file(file).await
            };
            let Err(status) = attempt.await else { return Ok(true) };
            match status.code() {
                Code::Aborted => {
                    tracing::warn!("{}", status.message());
                    return Ok(false);
                }
                Code::Unavailable if said == status.message() => {}
                Code::Unavailable => {
                    said = status.message().to_owned();
                    tracing::warn!("cannot apply {name} yet: {said}");
                }
                _ => anyhow::bail!("cannot apply {name}: {}", status.message()),
            }
            sleep(POLL).await;
        }
    }

    /// For a start without a file. Waits for NATS for as long as it takes.
    pub(crate) async fn resolve_at_start(&self) {
        loop {
            let attempt = async {
                let Stored::Usable(old) = self.stored().await? else { return Ok(()) };
                if holds(&old, &resolve_again(&old).0) {
                    return Ok(());
                }
                self.store(old.source(), Options { keeps_text: true, ..Options::default() }).await.map(drop)
            };
            match attempt.await {
                Err(status) if status.code() == Code::Unavailable => sleep(POLL).await,
                Err(status) => return tracing::warn!("the config keeps its stored values: {}", status.message()),
                Ok(()) => return,
            }
        }
    }

    /// For a file that was replaced: waits until it is clear whether a live replica has a newer one. One check is not
    /// enough. A claim may be this replica's own from before it was killed, and after a NATS outage all are missing.
    async fn wait_for_claims(&self, file: &ConfigFile) -> Result<(), Status> {
        let (mut seen, mut since) = (None, Instant::now());
        while !file.is_alone
            && let Some(record) = self.stored().await?.record()
            && FileVersion::last_applied(record) != file.version
            && !newer_files(record, file.version).is_empty()
        {
            let is_claimed =
                !self.replicas_with_newer_file(record, file.version).await.map_err(unavailable)?.is_empty();
            if seen.replace(is_claimed) != Some(is_claimed) {
                since = Instant::now();
            }
            if since.elapsed() > if is_claimed { LEASE + POLL * 6 } else { RECONNECTION } {
                break;
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Applies a file that was held back once no replica has a newer one. Gives up if the config is changed first.
    pub(crate) async fn apply_when_agreed(&self, file: &ConfigFile) {
        let config = || self.bus.deployed().ok().map(|deployed| deployed.record.bundle.clone());
        let (in_force, mut last_seen, mut said) = (config(), Instant::now(), String::new());
        while let Some(deployed) = self.bus.deployed().ok().filter(|_| config() == in_force) {
            if !self.replicas_with_newer_file(&deployed.record, file.version).await.is_ok_and(|newer| newer.is_empty())
            {
                last_seen = Instant::now();
            } else if last_seen.elapsed() > ABSENCE {
                let Err(status) = self.apply_file(file).await else { return };
                if std::mem::replace(&mut said, status.message().to_owned()) != said {
                    tracing::warn!("cannot apply {} yet: {said}", file.config.name);
                }
            }
            sleep(POLL * 4).await;
        }
    }

    async fn apply_file(&self, file: &ConfigFile) -> Result<(), Status> {
        let options = Options { force: file.force, file: Some(file.version), ..Options::default() };
        self.store(&file.config, options).await?;
        self.bus.list_applied_files(&*self.deployed().await?).await.map_err(unavailable)
    }

    /// Fails if a live replica has a file that replaced this one.
    pub(super) async fn check_not_replaced(
        &self,
        record: &Deployment,
        name: &str,
        file: FileVersion,
    ) -> Result<(), Status> {
        let newer = self.replicas_with_newer_file(record, file).await.map_err(unavailable)?.join(", ");
        if newer.is_empty() {
            return Ok(());
        }
        Err(Status::aborted(format!(
            "{name} was replaced by the file that {newer} has, or by its variables' values, so that config stays in \
             force; this one returns once every replica has it, or with `opgate apply`"
        )))
    }

    async fn replicas_with_newer_file(&self, record: &Deployment, file: FileVersion) -> Result<Vec<String>, Fault> {
        let newer = newer_files(record, file);
        let claims = self.bus.file_claims().await?.into_iter();
        Ok(claims.filter(|claim| newer.contains(&claim.file_hash)).map(|claim| claim.replica).collect())
    }

    /// For status: the replicas that were not started with the file that was applied last.
    pub(crate) async fn file_disagreement(&self, deployed: &Deployed) -> Result<Option<Problem>, Fault> {
        let (claims, applied) = (self.bus.file_claims().await?, FileVersion::last_applied(&deployed.record).id());
        let having = |last: bool| {
            let chosen = claims.iter().filter(|claim| (claim.file_hash == applied) == last);
            chosen.map(|claim| claim.replica.as_str()).collect::<Vec<_>>().join(", ")
        };
        let (agree, differ) = (having(true), having(false));
        let holders = if agree.is_empty() { "no live replica" } else { &agree };
        Ok((!differ.is_empty()).then(|| Problem {
            cause: format!(
                "the replicas disagree about the config file: the one that was applied last is on {holders}, \
                 and a different one on {differ}"
            ),
            fix: "restart every replica with the file that you want, and the same values for its variables".to_owned(),
            time: 0,
        }))
    }
}
