//! Turns a batch of events into one bulk of versioned writes, and the answer into an outcome for each.

mod append;
mod apply;
mod change;
mod collisions;
mod conflict;
mod copies;
mod history;
mod merge;
mod patches;
mod rivals;

use std::sync::atomic::Ordering::Relaxed;

pub use collisions::uncontested;
pub use conflict::rewrite;
use opgate_bus::{Failure, Outcome};
use opgate_event::Event;
use opgate_proto::bus::IndexJobs;

use self::{
    apply::apply,
    change::{Change, Progress},
};
use crate::{layout::Intent, repair::rebuild, sink::Sink};

pub async fn write(sink: &Sink, jobs: &IndexJobs, events: &[Event]) -> Result<Vec<Outcome>, Failure> {
    sink.newest.fetch_max(events.iter().map(|event| event.version).max().unwrap_or(0), Relaxed);
    let mut changes: Vec<_> = events.iter().map(|event| Change::new(sink, jobs, event)).collect();
    apply(sink, jobs, &mut changes).await?;
    conflict::settle(sink, jobs, &mut changes).await?;
    rebuild::after_writing(sink, jobs).await?;
    let outcome = |change: Change<'_>| match change.progress {
        // There was no copy to remove. A verify that has read the document meanwhile must not report it as missing.
        Progress::Untouched if matches!(change.intent, Intent::Remove) => Outcome::Done,
        Progress::Untouched => Outcome::Skipped,
        Progress::Applied | Progress::Outdated(_) => Outcome::Done,
        Progress::Failed(failure) => failure.into(),
    };
    Ok(changes.into_iter().map(outcome).collect())
}
