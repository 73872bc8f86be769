//! Changes the stored config. Queues are created before it is stored and deleted after, so no stage finds one missing.

mod changes;
mod earlier;
mod effects;
mod file;
mod losses;
mod options;
mod prefix;
mod removal;
mod renames;
mod successor;
mod unusable;
mod variables;

use std::time::Duration;

use futures::future::try_join_all;
use opgate_bus::{Deployed, Health, Queue, UnitId};
use opgate_config::{ConfigSource, HIDDEN, Plan};
use opgate_proto::v1::{ApplyRequest, ApplyResponse, RollbackRequest};
use tokio::{
    task::block_in_place,
    time::{Instant, sleep},
};
use tonic::Status;

pub(crate) use self::{file::ConfigFile, unusable::Stored};
use self::{
    options::Options,
    successor::{holds, successor},
    variables::resolve_again,
};
use crate::{
    Control,
    operate::POLL,
    repair::{Reindexing, begin_reindex},
    unavailable,
};

const PATIENCE: Duration = Duration::from_secs(30);
/// A source that fails for this long under the new config is not waited for.
const FAILING: Duration = Duration::from_secs(5);
/// How long a call waits for the events of the earlier config to be delivered. Delivery goes on after it returns.
const DRAINING: Duration = Duration::from_secs(3);

impl Control {
    pub(crate) async fn apply(&self, request: ApplyRequest) -> Result<ApplyResponse, Status> {
        let ApplyRequest { config: text, files, name, dry_run, force, reindex, keep_old } = request;
        let name = if name.is_empty() { "config".to_owned() } else { name };
        let text = opgate_config::decode_text(text.into_bytes())?;
        let mut config = ConfigSource::from_text(name, text);
        config.files.extend(files);
        self.put_in_force(&config, Options { dry_run, force, reindex, keep_old, ..Options::default() }).await
    }

    pub(crate) async fn rollback(&self, request: RollbackRequest) -> Result<ApplyResponse, Status> {
        let RollbackRequest { revision, dry_run, force, reindex, keep_old } = request;
        let target = self.rollback_target(revision).await?;
        let rolled_back_to = target.applied.revision;
        let rollback_to = Some(rolled_back_to);
        let options = Options { dry_run, force, reindex, keep_old, rollback_to, ..Options::default() };
        Ok(ApplyResponse { rolled_back_to, ..self.put_in_force(&target.config, options).await? })
    }

    async fn put_in_force(&self, config: &ConfigSource, options: Options) -> Result<ApplyResponse, Status> {
        let mut response = self.store(config, options).await?;
        if !options.dry_run {
            response.pending = self.wait_in_force(response.revision).await?;
            // A tailer that still runs the former config would fill the new index in the old shape.
            for (route, job) in response.reindexes.iter_mut().filter(|_| response.pending.is_empty()) {
                *job = begin_reindex(self, route, options.keep_old).await?;
            }
            let deadline = Instant::now() + DRAINING;
            while !self.tidy_earlier().await? && Instant::now() < deadline {
                sleep(POLL).await;
            }
            let deployed = self.deployed().await?;
            response.draining =
                deployed.queues().filter(|queue| deployed.is_removed(queue)).map(ToString::to_string).collect();
        }
        Ok(response)
    }

    async fn store(&self, config: &ConfigSource, options: Options) -> Result<ApplyResponse, Status> {
        if config.files.values().chain([&config.text]).any(|text| holds_hidden_secret(text)) {
            return Err(Status::invalid_argument(format!(
                "the config holds {HIDDEN}, where `opgate config show` hid a secret; put the secret back, or use \
                 `opgate rollback`"
            )));
        }
        // A large config takes long enough to delay the events of other tasks.
        let (config, plan) =
            &block_in_place(|| config.resolve()).map_err(|problems| Status::invalid_argument(problems.to_string()))?;
        if options.dry_run {
            return self.replace(config, plan, options).await;
        }
        let _turn = self.turn.lock().await;
        // The lock is stored in a bucket, which does not exist before the first config.
        if self.stored().await?.record().is_none() {
            self.bus.provide_buckets(plan.bus.replicas).await.map_err(unavailable)?;
        }
        self.bus.exclusively("apply", self.replace(config, plan, options)).await.map_err(unavailable)?
    }

    async fn replace(&self, config: &ConfigSource, plan: &Plan, options: Options) -> Result<ApplyResponse, Status> {
        loop {
            let old = match self.stored().await? {
                Stored::Nothing => None,
                Stored::Usable(old) => Some(old),
                Stored::Unusable(old, _) => match self.replace_unusable(&old, config, plan, options).await? {
                    Some(response) => return Ok(response),
                    None => continue,
                },
            };
            let (old, name) = (old.as_deref(), &config.name);
            let kept = old.filter(|old| options.keeps_text_of(&old.record)).map(resolve_again);
            if old.is_some_and(|old| options.has_rolled_back_file(&old.record)) {
                tracing::warn!("{name} was rolled back, so it is not applied; correct it, or run `opgate apply`");
            } else if options.file.is_some() && kept.as_ref().is_some_and(|(kept, _)| kept.text != config.text) {
                tracing::info!("{name} has not changed, so the config from `opgate apply` stays");
            }
            let (config, plan) = kept.as_ref().map_or((config, plan), |(config, plan)| (config, plan));
            if let Some((old, file)) = old.zip(options.file).filter(|(old, _)| !holds(old, config)) {
                self.check_not_replaced(&old.record, name, file).await?;
            }
            let check = async |record| {
                self.bus.check(record, old).await.map_err(|fault| Status::invalid_argument(fault.to_string()))
            };
            let mut record = block_in_place(|| successor(old, config, plan, options.file));
            if let Some(old) = old {
                options.note_rollback(&mut record, old.source(), config);
            }
            let is_new = old.is_none_or(|old| old.revision() != record.revision);
            if is_new {
                record.applied = Some(options.applied(record.revision, name, kept.is_some()));
            }
            if options.is_start() && old.is_some_and(|old| old.record == record) {
                return Ok(ApplyResponse { revision: record.revision, ..ApplyResponse::default() });
            }
            let mut new = check(record).await?;
            // Skipped at start-up: during a rolling deploy, the replicas that lack a variable are about to be replaced.
            if let Some(old) = old.filter(|_| !options.is_start()) {
                self.check_variables(old, &new).await?;
            }
            let changes = block_in_place(|| changes::between(old.map(|old| &*old.plan), &new.plan));
            let warnings = plan.warnings.lines();
            let mut response =
                ApplyResponse { revision: new.revision(), changes, warnings, ..ApplyResponse::default() };
            let mut reindexing = Reindexing::default();
            if let Some(old) = old.filter(|_| !options.is_start()) {
                if options.reindex {
                    reindexing = Reindexing::plan(self, &old.plan, &new.plan).await?;
                }
                response.effects = effects::between(&old.plan, &new.plan, &reindexing.routes).await?;
                response.reindexes = reindexing.routes.iter().map(|route| (route.clone(), String::new())).collect();
            }
            if let Some(old) = old.filter(|_| kept.is_none()) {
                let losses = losses::between(&old.plan, &new.plan).await;
                let needs_force = !losses.is_empty() && !options.force;
                if needs_force && !options.dry_run {
                    let losses = losses.join(". ");
                    return Err(Status::failed_precondition(format!("{losses}. To accept this, use --force")));
                }
                response.effects.extend(losses);
                response.effects.extend(needs_force.then(|| "this config needs --force".to_owned()));
            }
            if options.dry_run {
                return Ok(response);
            }
            if let Some(old) = old {
                let mut record = if options.force {
                    self.drop_removed(&new).await.map_err(unavailable)?
                } else {
                    self.check_removals(old, &new).await?;
                    new.record.clone()
                };
                let mut stuck = self.failing_queues(old).await.map_err(unavailable)?;
                let is_paused = |queue: &&Queue| queue.route_in(&old.plan).is_some_and(|route| old.is_paused(route));
                stuck.extend(old.queues().filter(is_paused).cloned());
                earlier::supersede(&mut record, &stuck, new.revision());
                if record != new.record {
                    new = check(record).await?;
                }
            }
            self.provide(old, &new).await?;
            reindexing.freeze(self, new.revision()).await?;
            if let Some(old) = old.filter(|_| is_new) {
                self.archive(&old.record).await?;
            }
            if self.bus.store(new, old).await.map_err(unavailable)? {
                if is_new {
                    tracing::info!(revision = response.revision, "stored the config {}", config.name);
                }
                return self.delete_unused().await.map(|()| response);
            }
        }
    }

    async fn provide(&self, old: Option<&Deployed>, new: &Deployed) -> Result<(), Status> {
        // A leftover queue of an earlier config would pass its position on to a new queue of the same name.
        if old.is_some() {
            self.delete_unused().await?;
        }
        let provided = async {
            self.bus.provide_buckets(new.plan.bus.replicas).await?;
            self.bus.check_account_limits(new).await?;
            for queues in self.bus.queues_to_provide(new).await.chunks(earlier::AT_ONCE) {
                try_join_all(queues.iter().map(|queue| self.bus.provide_queue(queue, new))).await?;
            }
            Ok(())
        };
        provided.await.map_err(unavailable)
    }

    /// Waits for every unit to run the revision, and describes those that do not by the timeout. Unowned queues pass.
    pub(crate) async fn wait_in_force(&self, revision: u64) -> Result<Vec<String>, Status> {
        let began = Instant::now();
        loop {
            let (mut pending, mut hopeless) = (Vec::new(), true);
            for (unit, report) in self.reports(&*self.deployed().await?).await.map_err(unavailable)? {
                let current = report.revision >= revision;
                let in_force = match unit {
                    UnitId::Source(_) => current && Health::is_ready(&unit, &report.state),
                    UnitId::Queue(_) => current || report.state == Health::Unowned.name(),
                };
                if !in_force {
                    hopeless &= report.problem.is_some() && (current || report.owner.is_empty());
                    pending.push(match report.problem {
                        Some(problem) => format!("{unit}: {}; {}", problem.cause, problem.fix),
                        None => format!("{unit}: has not taken up the config yet"),
                    });
                }
            }
            if pending.is_empty() || began.elapsed() > if hopeless { FAILING } else { PATIENCE } {
                return Ok(pending);
            }
            sleep(POLL).await;
        }
    }
}

/// A hidden comment does no harm.
fn holds_hidden_secret(text: &str) -> bool {
    text.match_indices(HIDDEN).any(|(at, _)| !text[..at].ends_with("# "))
}
