//! One job: what it reads, for whom, and when it may run.

use opgate_config::{Route, Sink};
use opgate_event::Recipients;
use opgate_mongo::Error;
use opgate_proto::bus::{self as stored, MatchJob, job::Work as StoredWork};
use tokio::time::Instant;

use super::{history::History, matching::Matching, pace::Pace, scan::Scan, view_read::ViewRead};
use crate::context::{Context, route_of};

/// How many chunks a job may be ahead of its sinks. A scan needs throughput; a fan-out must not delay live changes.
const SCAN_AHEAD: usize = 24;
const FAN_OUT_AHEAD: usize = 3;
const REPLAY_AHEAD: usize = 4;

pub(crate) struct Job {
    pub(crate) id: String,
    /// None for related documents, which go to every route that matches.
    pub(crate) recipients: Option<Recipients>,
    /// The cluster time of the change that caused it.
    pub(crate) caused_at: u64,
    pub(super) work: Work,
    /// The job that must end first, because it is still reading the same documents.
    pub(super) behind: Option<String>,
    /// When it may next run. The job that has waited longest goes first.
    pub(crate) due: Instant,
    pub(super) pace: Option<Pace>,
    pub(crate) failure: Option<Error>,
}

pub(super) enum Work {
    Scan(Scan),
    Matching(Matching),
    History(History),
}

impl Job {
    /// None if it is damaged.
    pub(super) fn restore(job: stored::Job) -> Option<Self> {
        let work = match job.work? {
            StoredWork::Scan(scan) if job.recipients.is_some() => Work::Scan(Scan::new(scan)?),
            StoredWork::History(history) if job.recipients.is_some() => Work::History(History::new(history)?),
            StoredWork::Scan(_) | StoredWork::History(_) => return None,
            StoredWork::Matching(matching) => Work::Matching(Matching::new(matching)?),
        };
        Some(Self::new(job.id, job.recipients, job.caused_at, work))
    }

    pub(super) fn stored(&self) -> stored::Job {
        let work = match &self.work {
            Work::Scan(scan) => StoredWork::Scan(scan.cursor.clone()),
            Work::Matching(matching) => StoredWork::Matching(matching.cursor.clone()),
            Work::History(history) => StoredWork::History(history.stored()),
        };
        stored::Job {
            id: self.id.clone(),
            recipients: self.recipients.clone(),
            caused_at: self.caused_at,
            work: Some(work),
        }
    }

    pub(super) fn new(id: String, recipients: Option<Recipients>, caused_at: u64, work: Work) -> Self {
        Self { id, recipients, caused_at, work, behind: None, due: Instant::now(), pace: None, failure: None }
    }

    pub(super) fn matching(&self) -> Option<&MatchJob> {
        match &self.work {
            Work::Matching(matching) => Some(&matching.cursor),
            Work::Scan(_) | Work::History(_) => None,
        }
    }

    /// Whether it is a replay that has ended, and is kept only for its result.
    pub(super) fn is_over(&self) -> bool {
        matches!(&self.work, Work::History(history) if !history.cursor.result.is_empty())
    }

    pub(super) fn absorb(&mut self, other: &mut MatchJob, caused_at: u64) -> bool {
        let Work::Matching(matching) = &mut self.work else { return false };
        let is_absorbed = matching.absorb(other);
        if is_absorbed {
            self.caused_at = self.caused_at.min(caused_at);
        }
        is_absorbed
    }

    /// Whether this job must wait for `other`. A route runs one scan at a time, so scan markers never interleave.
    pub(super) fn waits_for(&self, other: &Self) -> bool {
        let (Work::Scan(_), Work::Scan(_), Some(mine), Some(theirs)) =
            (&self.work, &other.work, &self.recipients, &other.recipients)
        else {
            return self.behind.as_ref() == Some(&other.id);
        };
        mine.sinks.iter().any(|sink| theirs.sinks.iter().any(|other| route_of(sink) == route_of(other)))
    }

    /// Whether this job must wait for a query that `other` has running.
    pub(super) fn is_held_by(&self, other: &Self) -> bool {
        if other.is_reading() {
            return !self.is_reading() && self.collection() == other.collection();
        }
        matches!((&other.work, &self.work), (Work::Matching(theirs), Work::Matching(mine)) if theirs.delays(mine))
    }

    /// Whether a chunk of a view is on its way.
    fn is_reading(&self) -> bool {
        match &self.work {
            Work::Scan(scan) => scan.read.is_running(),
            Work::Matching(matching) => matching.read.is_running(),
            Work::History(_) => false,
        }
    }

    /// Drops such a chunk, which is then read again.
    pub(super) fn abandon_read(&mut self) {
        match &mut self.work {
            Work::Scan(scan) => scan.read = ViewRead::idle(),
            Work::Matching(matching) => matching.read = ViewRead::idle(),
            Work::History(_) => {}
        }
    }

    /// The database and the collection of its next chunk.
    pub(super) fn collection(&self) -> (&str, &str) {
        match &self.work {
            Work::Scan(Scan { cursor, .. }) => (&cursor.db, &cursor.collection),
            Work::Matching(Matching { cursor, .. }) => (&cursor.db, &cursor.collection),
            Work::History(_) => ("", ""),
        }
    }

    /// The job's pacing. None for a short job: only scans, replays, and searches past their first chunk are paced.
    /// None also for a chunk that has begun.
    pub(crate) fn pace(&mut self, context: &Context) -> Option<&mut Pace> {
        if self.is_reading() || matches!(&self.work, Work::Scan(scan) if scan.pages.is_waiting()) {
            return None;
        }
        if self.pace.is_none() {
            let (routes, chunks): (Vec<&Route>, _) = match &self.work {
                Work::Scan(_) => (context.routes().collect(), SCAN_AHEAD),
                Work::History(history) if history.cursor.dry_run => return None,
                Work::History(_) => (context.routes().collect(), REPLAY_AHEAD),
                Work::Matching(Matching { cursor, .. }) if cursor.after.is_empty() => return None,
                Work::Matching(Matching { cursor, .. }) => {
                    (context.routes_covering(&cursor.db, &cursor.collection).collect(), FAN_OUT_AHEAD)
                }
            };
            let sinks = routes.into_iter().flat_map(|route| route.sinks.iter().map(move |sink| (route, sink)));
            let is_fed = |(route, sink): &(&Route, &Sink)| {
                self.recipients.as_ref().is_none_or(|to| to.sinks.contains(&route.address(sink)))
            };
            let pace = Pace::new(sinks.filter(is_fed), chunks);
            self.pace = Some(if matches!(self.work, Work::History(_)) { pace.by_slowest() } else { pace });
        }
        self.pace.as_mut()
    }
}
