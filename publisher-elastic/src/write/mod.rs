//! Turns a batch of events into one bulk of versioned writes, and the answer into an outcome for each.

mod conflict;
mod copies;
mod history;
mod patches;

use std::{collections::HashMap, sync::atomic::Ordering::Relaxed};

pub use conflict::rewrite;
pub use copies::{places_in, stored_places};
use opgate_bus::{Failure, Outcome};
use opgate_event::{Event, Purpose};
use opgate_proto::bus::IndexJobs;

use self::{copies::Copies, patches::Histories};
use crate::{
    cluster::{Bulk, Item, Version},
    layout::{Intent, Put, as_it_was},
    repair::rebuild,
    sink::{Sink, job_of},
};

/// One event on its way to the index.
struct Change<'e> {
    event: &'e Event,
    version: u64,
    intent: Intent,
    progress: Progress,
}

#[derive(Clone, Debug)]
enum Progress {
    /// Nothing was sent.
    Untouched,
    Applied,
    /// The index holds this higher version.
    Outdated(u64),
    Failed(Failure),
}

pub async fn write(sink: &Sink, jobs: &IndexJobs, events: &[Event]) -> Result<Vec<Outcome>, Failure> {
    sink.newest.fetch_max(events.iter().map(|event| event.version).max().unwrap_or(0), Relaxed);
    let mut changes: Vec<_> = events.iter().map(|event| Change::new(sink, jobs, event)).collect();
    apply(sink, jobs, &mut changes).await?;
    conflict::settle(sink, jobs, &mut changes).await?;
    rebuild::after_writing(sink, jobs).await?;
    let outcome = |change: Change<'_>| match change.progress {
        Progress::Untouched => Outcome::Skipped,
        Progress::Applied | Progress::Outdated(_) => Outcome::Done,
        Progress::Failed(failure) => failure.into(),
    };
    Ok(changes.into_iter().map(outcome).collect())
}

impl<'e> Change<'e> {
    fn new(sink: &Sink, jobs: &IndexJobs, event: &'e Event) -> Self {
        let wanted =
            event.purpose() != Purpose::Reindex || rebuild::filling(jobs).is_some_and(|r| r.job == job_of(event));
        let (intent, progress) = match if wanted { sink.layout.intent(event) } else { Ok(Intent::Keep) } {
            Ok(intent) => (intent, Progress::Untouched),
            Err(fault) => (Intent::Keep, Progress::Failed(Failure::DeadLetter(fault))),
        };
        // The sweep deletes versions below its backfill's start, so never write lower, even after a `seek` back.
        let floor = jobs.backfills.iter().find(|backfill| backfill.job == job_of(event)).map_or(0, |b| b.started);
        Self { event, version: event.version.max(floor), intent, progress }
    }

    fn fail(&mut self, failure: Failure) {
        (self.intent, self.progress) = (Intent::Keep, Progress::Failed(failure));
    }

    /// An event can cause several actions, and the worst of their results counts.
    fn note(&mut self, item: Item) {
        self.progress = match (&self.progress, item) {
            (Progress::Failed(Failure::DeadLetter(_)), Item::Failed(failure)) => Progress::Failed(failure),
            (Progress::Failed(_), _) | (Progress::Outdated(_), Item::Applied) => return,
            (_, Item::Failed(failure)) => Progress::Failed(failure),
            (Progress::Outdated(first), Item::Outdated(second)) => Progress::Outdated(second.max(*first)),
            (_, Item::Outdated(version)) => Progress::Outdated(version),
            (_, Item::Applied) => Progress::Applied,
        };
    }

    fn put(&self) -> Option<&Put> {
        if let Intent::Put(put) = &self.intent { Some(put) } else { None }
    }

    fn chosen_version(&self) -> Option<Version<'e>> {
        let location = self.event.location.as_ref().filter(|l| l.version.is_some() || l.version_type.is_some())?;
        let kind = location.version_type.as_deref().unwrap_or("external");
        Some(Version::Chosen(location.version.unwrap_or(self.version as i64), kind))
    }
}

async fn apply(sink: &Sink, jobs: &IndexJobs, changes: &mut [Change<'_>]) -> Result<(), Failure> {
    prepare_indexes(sink, jobs, changes).await?;
    let mut copies = Copies::find(sink, changes).await?;
    let mut histories = Histories::read(sink, changes, &copies).await?;
    let rebuilding = rebuild::filling(jobs);
    // For each action, its change and whether it goes to the index that is being rebuilt.
    let (mut bulk, mut actions) = (Bulk::default(), Vec::with_capacity(changes.len()));
    for (position, change) in changes.iter_mut().enumerate() {
        let old = copies.supersede(sink, change);
        histories.extend(sink, change);
        let version = change.chosen_version().unwrap_or(Version::AtLeast(change.version));
        for suffix in [Some(""), rebuilding.map(|rebuild| rebuild.suffix.as_str())].into_iter().flatten() {
            // Deletes come first: the old copy may share its shard, and so its identity, with the new one.
            old.iter().for_each(|place| bulk.delete(place, suffix, change.version));
            let needed = !suffix.is_empty() || !old.is_empty() || change.event.purpose() != Purpose::Reindex;
            let put = change.put().filter(|_| needed).map(|put| bulk.put(put, suffix, version));
            actions.extend(std::iter::repeat_n((position, !suffix.is_empty()), old.len() + put.iter().len()));
        }
    }
    copies.remember(sink).await?;
    let mut unfit = Vec::new();
    for ((position, rebuilt), item) in actions.into_iter().zip(bulk.send(&sink.cluster).await) {
        match item {
            Item::Failed(Failure::DeadLetter(fault)) if rebuilt => unfit.push((position, fault)),
            item => changes[position].note(item),
        }
    }
    if let Some((rebuild, (_, fault))) = rebuilding.zip(unfit.first()) {
        let places: Vec<_> = unfit.iter().filter_map(|(at, _)| Some(&changes[*at].put()?.place)).collect();
        if rebuild::survives(sink, rebuild, &places, fault).await? {
            unfit.into_iter().for_each(|(at, fault)| changes[at].note(Item::Failed(Failure::DeadLetter(fault))));
        }
    }
    copies.forget(sink, changes).await
}

async fn prepare_indexes(sink: &Sink, jobs: &IndexJobs, changes: &mut [Change<'_>]) -> Result<(), Failure> {
    let mut results = HashMap::new();
    for change in changes {
        let event = change.event;
        let index = match &change.intent {
            Intent::Put(put) => Some(put.place.index.clone()),
            // A versioned delete creates a missing index, so prepare the index first to give it its mappings.
            Intent::Remove if !sink.layout.scripted => sink.layout.index_of(&event.namespace),
            Intent::Remove | Intent::Keep | Intent::Unknown => None,
        };
        let Some(key) = index.map(|index| (index, &event.namespace)) else { continue };
        let collision = match results.get(&key) {
            Some(known) => known,
            None => match sink.prepare(jobs, &key.0, &as_it_was(event)).await {
                Ok(()) => &*results.entry(key).or_insert(None),
                Err(Failure::DeadLetter(fault)) => &*results.entry(key).or_insert(Some(fault)),
                Err(failure) => return Err(failure),
            },
        };
        match (collision, &change.intent) {
            (None, _) => {}
            (Some(fault), Intent::Put(_)) => change.fail(Failure::DeadLetter(fault.clone())),
            // What the index has under that id belongs to the other collection.
            (Some(_), _) => change.intent = Intent::Keep,
        }
    }
    Ok(())
}
