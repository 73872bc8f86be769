//! How a scan for a route's members, and a run of a route's schedule, differ from a backfill.

use std::time::Duration;

use bson::RawDocumentBuf;
use opgate_config::Schedule;
use opgate_event::{Doc, Event, Op};
use opgate_mongo::Error;

use super::reads::{Chunk, Reads};

const POLL: Duration = Duration::from_millis(50);

impl Reads<'_> {
    /// `complete` is the cluster time up to which every change is sent. A scan for members must see no later one.
    pub(super) fn up_to(mut self, complete: u64) -> Self {
        self.snapshot = self.recipients.as_ref().filter(|to| to.members_at > 0).map(|_| complete);
        self
    }

    /// The `details` of the events of a scheduled run.
    pub(super) fn run_details(&self) -> Option<Doc> {
        self.recipients.as_ref().filter(|to| to.due > 0).map(|to| Schedule::details(to.due))
    }

    /// What a scan does in place of reading, if anything.
    pub(super) fn chunk_without_reading(&self) -> Option<Chunk> {
        let to = self.recipients.as_ref()?;
        // An earlier run may have got further than its checkpoint, and the scan must not be behind what that has judged.
        if self.snapshot.is_some_and(|time| time < to.members_at.max(self.context.deployment.time)) {
            return Some(Chunk::Wait(POLL));
        }
        self.context.routes_of(to).any(|route| route.matcher.is_empty()).then(|| {
            let event = self.marker(Op::Read, RawDocumentBuf::new());
            let details = self.run_details().or_else(|| Some(Schedule::details(event.time)));
            Chunk::Last(vec![Event { details, ..event }])
        })
    }

    /// Says why a scan for members cannot go on yet.
    pub(super) fn explain(&self, mut error: Error) -> Error {
        if self.snapshot.is_some() && error.is_missing_snapshot() {
            error.cause = format!("`when` finds its members in a snapshot at the source's position: {}", error.cause);
            error.fix = "it goes on once the source has caught up; MongoDB must be 5.0 or later".to_owned();
        }
        error
    }
}
