//! One job: what it reads, for whom, and when it may run.

use opgate_event::Audience;
use opgate_mongo::Error;
use opgate_proto::bus::{self as stored, MatchJob, job::Work as StoredWork};
use tokio::time::Instant;

use super::{matching::Matching, scan::Scan};
use crate::context::{Context, route_of};

pub(crate) struct Job {
    pub(crate) id: String,
    /// None for related documents, which go to every route that matches.
    pub(crate) audience: Option<Audience>,
    /// The cluster time of the change that caused it.
    pub(crate) caused_at: u64,
    pub(super) work: Work,
    /// The job that must end first, because it is still reading the same documents.
    pub(super) behind: Option<String>,
    /// When it may next run. The job that has waited longest goes first.
    pub(crate) due: Instant,
    pub(crate) last_run: Instant,
    pub(crate) failure: Option<Error>,
}

pub(super) enum Work {
    Scan(Scan),
    Matching(Matching),
}

impl Job {
    /// None if it is damaged.
    pub(super) fn restore(job: stored::Job) -> Option<Self> {
        let work = match job.work? {
            StoredWork::Scan(scan) if job.audience.is_some() => Work::Scan(Scan::new(scan)?),
            StoredWork::Scan(_) => return None,
            StoredWork::Matching(matching) => Work::Matching(Matching::new(matching)?),
        };
        Some(Self::new(job.id, job.audience, job.caused_at, work))
    }

    pub(super) fn stored(&self) -> stored::Job {
        let work = match &self.work {
            Work::Scan(scan) => StoredWork::Scan(scan.cursor.clone()),
            Work::Matching(matching) => StoredWork::Matching(matching.cursor.clone()),
        };
        stored::Job {
            id: self.id.clone(),
            audience: self.audience.clone(),
            caused_at: self.caused_at,
            work: Some(work),
        }
    }

    pub(super) fn new(id: String, audience: Option<Audience>, caused_at: u64, work: Work) -> Self {
        Self {
            id,
            audience,
            caused_at,
            work,
            behind: None,
            due: Instant::now(),
            last_run: Instant::now(),
            failure: None,
        }
    }

    pub(super) fn matching(&self) -> Option<&MatchJob> {
        match &self.work {
            Work::Matching(matching) => Some(&matching.cursor),
            Work::Scan(_) => None,
        }
    }

    pub(super) fn absorb(&mut self, other: &mut MatchJob, caused_at: u64) -> bool {
        let Work::Matching(matching) = &mut self.work else { return false };
        let is_absorbed = matching.absorb(other);
        if is_absorbed {
            self.caused_at = self.caused_at.min(caused_at);
        }
        is_absorbed
    }

    /// A route is scanned by one job at a time, so that a sink sees one pair of markers at a time.
    pub(super) fn waits_for(&self, other: &Self) -> bool {
        let (Work::Scan(_), Work::Scan(_), Some(mine), Some(theirs)) =
            (&self.work, &other.work, &self.audience, &other.audience)
        else {
            return self.behind.as_ref() == Some(&other.id);
        };
        mine.sinks.iter().any(|sink| theirs.sinks.iter().any(|other| route_of(sink) == route_of(other)))
    }

    /// For a long job: the routes that it feeds, and how many messages may wait in one of their queues before it
    /// holds back. Live changes then never queue far behind its reads.
    pub(crate) fn pace(&self, context: &Context) -> Option<(Vec<String>, u64)> {
        let name = |route: &opgate_config::Route| route.name.clone();
        match (&self.work, &self.audience) {
            (Work::Scan(_), Some(audience)) => Some((context.routes_of(audience).map(name).collect(), 96)),
            (Work::Matching(Matching { cursor, .. }), _) if !cursor.after.is_empty() => {
                Some((context.routes_covering(&cursor.db, &cursor.collection).map(name).collect(), 4))
            }
            _ => None,
        }
    }
}
