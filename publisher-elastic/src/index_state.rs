//! Keeps track of each index that a sink writes: whether others' documents may be in it, and whether it was deleted.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use opgate_bus::{Failure, now_ms};
use opgate_config::Deletes;
use opgate_proto::bus::{IndexClaims, IndexState};

use crate::{names::served_name, sink::Sink};

/// September 2001. A lower version is not a cluster time, so neither Opgate nor monstache wrote that document.
pub const OLDEST_CLUSTER_TIME: u64 = 1_000_000_000 << 32;
/// Batches are written side by side, so the first to reach an index need not hold the oldest change. An hour, in versions.
const OUT_OF_ORDER: u64 = 3600 << 32;
const CHECKED_WHEN_IDLE: Duration = Duration::from_secs(10);
const CHECKS_AT_ONCE: usize = 8;
const REMEMBERED: usize = 10_000;

/// The indexes that this replica looks after.
#[derive(Default)]
pub struct Watched(Mutex<HashMap<String, Check>>);

#[derive(Default)]
struct Check {
    at: Option<Instant>,
    was_missing: bool,
    is_written_since: bool,
}

impl Watched {
    /// Call it before each write.
    pub fn add(&self, index: &str) {
        let mut checks = self.checks();
        if checks.len() >= REMEMBERED && !checks.contains_key(index) {
            checks.clear();
        }
        checks.entry(index.to_owned()).or_default().is_written_since = true;
    }

    /// The chosen indexes that have gone unchecked for longest.
    fn oldest(&self, is_chosen: impl Fn(&Check) -> bool) -> Vec<String> {
        let checks = self.checks();
        let mut chosen: Vec<_> = checks.iter().filter(|(_, check)| is_chosen(check)).collect();
        chosen.sort_by_key(|(_, check)| check.at);
        chosen.into_iter().take(CHECKS_AT_ONCE).map(|(index, _)| index.clone()).collect()
    }

    fn checks(&self) -> MutexGuard<'_, HashMap<String, Check>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Sink {
    /// Checks the indexes that were written since their last check, and now and then the others.
    pub async fn inspect_due(&self) -> Result<(), Failure> {
        let is_due =
            |check: &Check| check.is_written_since || check.at.is_none_or(|at| at.elapsed() > CHECKED_WHEN_IDLE);
        for index in self.watched.oldest(is_due) {
            self.inspect(&index, None).await?;
        }
        Ok(())
    }

    /// Call it after writes. It records the indexes that they created, so that even an early deletion is noticed.
    pub async fn inspect_created(&self) -> Result<(), Failure> {
        for index in self.watched.oldest(|check| check.was_missing && check.is_written_since) {
            self.inspect(&index, None).await?;
        }
        Ok(())
    }

    /// Brings the sink's state of an index up to date, and asks for a backfill if the index has been deleted.
    /// `version` is that of an event which is about to be written to it.
    pub async fn inspect(&self, index: &str, version: Option<u64>) -> Result<(), Failure> {
        let mark = |was_missing| {
            let check = Check { at: Some(Instant::now()), was_missing, is_written_since: version.is_some() };
            self.watched.checks().insert(index.to_owned(), check);
        };
        // Read the record first. If another replica changes it meanwhile, that one has seen the index later.
        let (record, found) = (self.index_record(index).await?, self.cluster.instance(index).await);
        let before = self.state_in(&record).cloned();
        let found = match found {
            Ok(found) => found,
            Err(failure) if failure.is_transient() => return Err(failure),
            // Writing needs no right to read the settings.
            Err(_) => {
                mark(false);
                return Ok(());
            }
        };
        mark(found.is_none());
        let is_claimed = record.claims.iter().any(|claim| self.made(claim));
        // Another index behind an alias is no loss: a reindex or a rollover has put it there.
        let is_replaced =
            |state: &IndexState| found.as_ref().is_none_or(|it| it.name == index && it.uuid != state.uuid);
        let (servers, now) = (self.servers(), version.unwrap_or((now_ms() as u64 / 1000) << 32));
        // The state says nothing about an index of the same name in another cluster.
        let is_moved =
            |state: &IndexState| state.servers != servers && found.as_ref().is_none_or(|it| it.uuid != state.uuid);
        let mut state = match (&before, version) {
            (Some(state), _) if is_moved(state) => self.first_state(index, found.is_some(), now).await?,
            (Some(state), _) if !state.uuid.is_empty() && is_replaced(state) => IndexState {
                replaces: state.created,
                was_shared: !state.is_exclusive,
                needs_refill: true,
                ..self.first_state(index, found.is_some(), now).await?
            },
            (Some(state), _) => state.clone(),
            // The first release kept no state, and swept such an index.
            (None, _) if is_claimed => IndexState { is_exclusive: true, ..IndexState::default() },
            (None, Some(version)) => self.first_state(index, found.is_some(), version).await?,
            (None, None) => return Ok(()),
        };
        let is_alias = found.as_ref().is_some_and(|it| it.name != index && served_name(&it.name) != index);
        self.follow_backing(index, is_alias, &mut state).await?;
        (state.uuid, state.created) = found.map_or_else(Default::default, |found| (found.uuid, found.created));
        (state.sink, state.is_recorded) = (self.address.clone(), state.is_recorded && self.locations.is_some());
        state.servers = servers;
        if before.as_ref() != Some(&state) {
            self.update_index_record(index, |record| self.replace_state(record, before.as_ref(), &state)).await?;
        }
        if state.needs_refill { self.refill(index).await } else { Ok(()) }
    }

    /// Notes the indexes behind a mirror's alias. If one of them has been deleted, its documents must come back.
    async fn follow_backing(&self, alias: &str, is_alias: bool, state: &mut IndexState) -> Result<(), Failure> {
        let before = std::mem::take(&mut state.backing);
        if !is_alias || self.options().deletes == Deletes::Ignore {
            return Ok(());
        }
        state.backing = self.cluster.resolve(alias).await?.into_keys().collect();
        for index in before.iter().filter(|index| !state.backing.contains(index)) {
            state.needs_refill |= !self.cluster.exists(index).await?;
        }
        Ok(())
    }

    async fn first_state(&self, index: &str, exists: bool, version: u64) -> Result<IndexState, Failure> {
        let is_empty = !exists
            || match self.cluster.is_empty(index).await {
                Err(failure) if failure.is_transient() => return Err(failure),
                result => result.unwrap_or(false),
            };
        let since = if is_empty { version.saturating_sub(OUT_OF_ORDER) } else { version };
        Ok(IndexState { since, is_exclusive: is_empty, is_recorded: is_empty, ..IndexState::default() })
    }

    fn replace_state(&self, record: &mut IndexClaims, before: Option<&IndexState>, state: &IndexState) {
        if self.state_in(record) != before {
            return;
        }
        let mut state = state.clone();
        // What another sink has written to this very index is no other program's.
        let is_same = |other: &&IndexState| {
            let is_this = if other.uuid.is_empty() { other.servers == state.servers } else { other.uuid == state.uuid };
            other.sink != state.sink && other.is_exclusive && is_this
        };
        let is_new = before.is_none_or(|before| before.uuid != state.uuid) && !state.is_exclusive;
        if let Some(other) = record.states.iter().find(is_same).filter(|_| is_new) {
            (state.is_exclusive, state.since) = (true, other.since.min(state.since));
        }
        record.states.retain(|other| other.sink != self.address);
        record.states.push(state);
    }

    async fn refill(&self, index: &str) -> Result<(), Failure> {
        // An archive with an index for each day, say, expects its old indexes to be deleted.
        let expires =
            self.route.sink_by_id(&self.id).is_some_and(|it| !it.mirrors()) && !self.layout.has_fixed_indexes();
        if !expires {
            tracing::warn!(sink = %self.label, %index, "the index has been deleted or replaced, so it is filled again");
            self.update_jobs(|jobs| jobs.epoch += 1).await?;
            self.rescan().await?;
        }
        self.edit_state(index, |state| state.needs_refill = false).await
    }

    /// Whether the index holds a document that the sink cannot show it wrote. `is_exclusive` is as in its state.
    pub async fn may_hold_foreign(&self, index: &str, is_exclusive: bool) -> Result<bool, Failure> {
        let mut scroll = self.cluster.scroll(index, None).await?;
        while let Some(hits) = scroll.next().await? {
            if !is_exclusive || hits.iter().any(|hit| hit.version < OLDEST_CLUSTER_TIME) {
                scroll.close().await;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The sink's state of an index as it is now. Without one, no document counts as the sink's own.
    pub async fn current_state(&self, index: &str) -> Result<IndexState, Failure> {
        self.inspect(index, None).await?;
        let state = self.state_in(&self.index_record(index).await?).cloned();
        Ok(state.unwrap_or(IndexState { since: u64::MAX, ..IndexState::default() }))
    }

    pub fn state_in<'r>(&self, record: &'r IndexClaims) -> Option<&'r IndexState> {
        record.states.iter().find(|state| state.sink == self.address)
    }

    /// Does nothing if the sink has no state of the index.
    pub async fn edit_state(&self, index: &str, edit: impl Fn(&mut IndexState)) -> Result<(), Failure> {
        let edit =
            |record: &mut IndexClaims| record.states.iter_mut().filter(|it| it.sink == self.address).for_each(&edit);
        self.update_index_record(index, edit).await
    }
}
