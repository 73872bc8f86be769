//! The last configs that were applied.
//!
//! The stored record says when and how its own config was applied. That config is copied to a record of the history
//! just before another replaces it, so a crash can neither lose an entry nor list a config that was never in force.

mod diff;

use futures::{StreamExt, stream, stream::BoxStream};
use opgate_bus::Fault;
use opgate_config::ConfigSource;
use opgate_proto::{
    bus::{Applied, Deployment, PastConfig},
    v1::{ConfigRevision, ShowConfigRequest, ShowConfigResponse},
};
use tonic::Status;

use crate::{Control, unavailable, unknown};

/// With the config in force.
const KEPT: usize = 50;
const PREFIX: &str = "config-history ";

/// A config with how it came to be applied. Its text may hold secrets.
#[derive(Clone)]
pub(crate) struct Entry {
    pub applied: Applied,
    pub config: ConfigSource,
}

impl Entry {
    fn read(PastConfig { applied, bundle }: PastConfig) -> Result<Self, Status> {
        let mut config: ConfigSource = serde_json::from_slice(&bundle)
            .map_err(|error| unavailable(Fault::damaged("a stored config", format!("{:?}", error.classify()))))?;
        config.values.clear();
        Ok(Self { applied: applied.unwrap_or_default(), config })
    }

    fn time(&self) -> String {
        if self.applied.time == 0 { String::new() } else { opgate_event::date_text(self.applied.time) }
    }
}

impl Control {
    /// Call it with the lock on the config, before `old` is replaced by a record with another config.
    pub(crate) async fn archive(&self, old: &Deployment) -> Result<(), Status> {
        let (records, past) = (self.bus.records(), past(old));
        let revision = past.applied.as_ref().map_or(0, |applied| applied.revision);
        let archived = records.update(&name(revision), |stored: &mut PastConfig| stored.clone_from(&past)).await;
        archived.map_err(unavailable)?;
        for old in self.archived_revisions().await?.into_iter().skip(KEPT - 1) {
            records.delete(&name(old)).await.map_err(unavailable)?;
        }
        Ok(())
    }

    pub(crate) async fn show_config(&self, request: ShowConfigRequest) -> Result<ShowConfigResponse, Status> {
        let entry = self.config_at(request.revision).await?;
        let shown = tokio::task::spawn_blocking(move || {
            let mut shown = entry.config.redacted();
            if !request.route.is_empty() {
                let routes = entry.config.lines_of_routes();
                let own = routes.iter().find(|(name, _)| *name == request.route);
                let names = routes.iter().map(|(name, _)| name.as_str());
                let (_, lines) = own.ok_or_else(|| unknown("route", &request.route, names))?;
                shown.text = shown.text.split_inclusive('\n').take(lines.end).skip(lines.start).collect();
                shown.files.retain(|name, _| shown.text.contains(name));
            }
            let (time, Applied { revision, origin, .. }) = (entry.time(), entry.applied);
            Ok(ShowConfigResponse {
                revision,
                time,
                origin,
                config: shown.text,
                files: shown.files.into_iter().collect(),
            })
        });
        shown.await.map_err(|error| Status::internal(error.to_string()))?
    }

    /// Newest first. Only two configs are in memory at a time.
    pub(crate) async fn config_history(
        &self,
        limit: u32,
    ) -> Result<BoxStream<'static, Result<ConfigRevision, Status>>, Status> {
        let (newest, older) = self.history().await?;
        let state = (self.clone(), newest.applied.revision, Some(newest), older.into_iter());
        let revisions = stream::try_unfold(state, |(control, in_force, entry, mut older)| async move {
            let Some(entry) = entry else { return Ok::<_, Status>(None) };
            let previous = match older.next() {
                Some(revision) => control.archived(revision).await?,
                None => None,
            };
            let (time, Applied { revision, origin, .. }) = (entry.time(), entry.applied);
            let before = previous.as_ref().map(|previous| previous.config.clone());
            let diff = tokio::task::spawn_blocking(move || before.map(|before| diff::between(&before, &entry.config)));
            let diff = diff.await.map_err(|error| Status::internal(error.to_string()))?.unwrap_or_default();
            let described = ConfigRevision { revision, time, origin, in_force: revision == in_force, diff };
            Ok(Some((described, (control, in_force, previous, older))))
        });
        Ok(revisions.take(if limit == 0 { KEPT } else { limit as usize }).boxed())
    }

    /// The config that a rollback applies. For revision 0, the latest whose text differs from the one in force.
    pub(crate) async fn rollback_target(&self, revision: u64) -> Result<Entry, Status> {
        if revision > 0 {
            return self.config_at(revision).await;
        }
        let (Entry { config: current, .. }, older) = self.history().await?;
        for revision in older {
            if let Some(entry) = self.archived(revision).await?
                && (&entry.config.text, &entry.config.files) != (&current.text, &current.files)
            {
                return Ok(entry);
            }
        }
        Err(Status::failed_precondition("no earlier config is kept; correct the file, and run `opgate apply`"))
    }

    /// `POST /request/db` makes a revision with no new config, so an entry stands for all revisions up to the next.
    async fn config_at(&self, revision: u64) -> Result<Entry, Status> {
        let (newest, older) = self.history().await?;
        let last = self.stored().await?.record().map_or(0, |record| record.revision);
        let missing = || Status::not_found(format!("revision {revision} is not kept; see `opgate config history`"));
        if revision > last {
            return Err(Status::not_found(format!("there is no revision {revision}; the newest is {last}")));
        }
        if revision == 0 || revision >= newest.applied.revision {
            return Ok(newest);
        }
        let kept = older.into_iter().find(|kept| *kept <= revision).ok_or_else(missing)?;
        self.archived(kept).await?.ok_or_else(missing)
    }

    /// The stored config, even if it does not check, and the revisions before it, newest first.
    async fn history(&self) -> Result<(Entry, Vec<u64>), Status> {
        let missing = || Status::failed_precondition("no config is stored yet; run `opgate apply`");
        let newest = Entry::read(past(self.stored().await?.record().ok_or_else(missing)?))?;
        let mut older = self.archived_revisions().await?;
        older.retain(|revision| *revision < newest.applied.revision);
        Ok((newest, older))
    }

    async fn archived_revisions(&self) -> Result<Vec<u64>, Status> {
        let names = self.bus.records().names(PREFIX).await.map_err(unavailable)?;
        let mut revisions: Vec<u64> = names.iter().filter_map(|name| name[PREFIX.len()..].parse().ok()).collect();
        revisions.sort_unstable_by(|a, b| b.cmp(a));
        Ok(revisions)
    }

    /// None if it has been removed meanwhile.
    async fn archived(&self, revision: u64) -> Result<Option<Entry>, Status> {
        let past: PastConfig = self.bus.records().read(&name(revision)).await.map_err(unavailable)?;
        past.applied.is_some().then(|| Entry::read(past)).transpose()
    }
}

fn past(record: &Deployment) -> PastConfig {
    let unknown = || Applied { revision: record.revision, time: 0, origin: "an earlier release".to_owned() };
    PastConfig { applied: Some(record.applied.clone().unwrap_or_else(unknown)), bundle: record.bundle.clone() }
}

fn name(revision: u64) -> String {
    format!("{PREFIX}{revision}")
}
