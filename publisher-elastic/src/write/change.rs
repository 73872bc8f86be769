//! What one event does to the index, and how far that has got.

use opgate_bus::Failure;
use opgate_event::{Event, Op, Purpose};
use opgate_proto::bus::IndexJobs;

use crate::{
    cluster::{Item, Version},
    layout::{Intent, Put},
    repair::{rebuild, reshape},
    sink::{Sink, job_of},
};

/// One event on its way to the index.
pub struct Change<'e> {
    pub event: &'e Event,
    pub version: u64,
    /// The version at which the last backfill started to write.
    pub floor: u64,
    /// It must not reach the old index, because of `apply --reindex`.
    pub is_only_for_rebuild: bool,
    pub intent: Intent,
    pub progress: Progress,
}

#[derive(Clone, Debug)]
pub enum Progress {
    /// Nothing was sent.
    Untouched,
    Applied,
    /// The index holds this higher version.
    Outdated(u64),
    Failed(Failure),
}

impl<'e> Change<'e> {
    pub fn new(sink: &Sink, jobs: &IndexJobs, event: &'e Event) -> Self {
        let wanted =
            event.purpose() != Purpose::Reindex || rebuild::filling(jobs).is_some_and(|r| r.job == job_of(event));
        let (intent, progress) = match if wanted { sink.layout.intent(event) } else { Ok(Intent::Keep) } {
            Ok(intent) => (intent, Progress::Untouched),
            Err(fault) => (Intent::Keep, Progress::Failed(Failure::DeadLetter(fault))),
        };
        // The sweep deletes versions below its backfill's start, so never write lower, even after a `seek` back.
        let started = jobs.backfills.iter().find(|backfill| backfill.job == job_of(event)).map_or(0, |b| b.started);
        let floor = jobs.floor.filter(|floor| floor.from <= event.version).map_or(0, |floor| floor.to);
        let is_only_for_rebuild = event.op != Op::Delete && reshape::is_frozen(sink, jobs);
        Self { event, version: event.version.max(started).max(floor), floor, is_only_for_rebuild, intent, progress }
    }

    pub fn fail(&mut self, failure: Failure) {
        (self.intent, self.progress) = (Intent::Keep, Progress::Failed(failure));
    }

    /// An event can cause several actions, and the worst of their results counts.
    pub fn note(&mut self, item: Item) {
        self.progress = match (&self.progress, item) {
            (Progress::Failed(Failure::DeadLetter(_)), Item::Failed(failure)) => Progress::Failed(failure),
            (Progress::Failed(_), _) | (Progress::Outdated(_), Item::Applied) => return,
            (_, Item::Failed(failure)) => Progress::Failed(failure),
            (Progress::Outdated(first), Item::Outdated(second)) => Progress::Outdated(second.max(*first)),
            (_, Item::Outdated(version)) => Progress::Outdated(version),
            (_, Item::Applied) => Progress::Applied,
        };
    }

    pub fn put(&self) -> Option<&Put> {
        if let Intent::Put(put) = &self.intent { Some(put) } else { None }
    }

    pub fn chosen_version(&self) -> Option<Version<'e>> {
        let location = self.event.location.as_ref().filter(|l| l.version.is_some() || l.version_type.is_some())?;
        let kind = location.version_type.as_deref().unwrap_or("external");
        Some(Version::Chosen(location.version.unwrap_or(self.version as i64), kind))
    }
}
