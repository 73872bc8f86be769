//! Re-reading: jobs that read documents in chunks, between batches of the stream.
//!
//! A chunk is read no older than the stream's position and sent before any later change, with that position as
//! its version. So a sink that applies everything in order ends on the newest state. A job's cursor moves only with
//! the events that it returns, and both are saved together. A scan that reads ahead keeps to this as `pages` says, and a
//! view differs a little: see `view_read`. A replay of `history` is a job too, though its events keep their own versions.

mod drain;
mod history;
mod job;
mod last_read;
mod matching;
mod pace;
mod pages;
mod reads;
mod scan;
mod search;
mod special;
#[cfg(test)]
mod tests;
mod view_read;
mod view_rows;

use opgate_event::{Event, Purpose, Recipients};
use opgate_mongo::{Error, Position};
use opgate_proto::bus::{self as stored, MatchJob, ScanJob};
use prost::Message;
use tokio::time::Instant;

pub(crate) use self::reads::Chunk;
use self::{
    job::{Job, Work},
    matching::Matching,
    reads::Reads,
    scan::Scan,
};
use crate::context::Context;

/// With more pending jobs or bytes than this, not counting scans, the stream waits.
const MAX_JOBS: usize = 64;
const MAX_BYTES: usize = 128 << 10;

#[derive(Default)]
pub(crate) struct Jobs(Vec<Job>);

/// The stream's position while a job runs.
#[derive(Clone, Copy)]
pub(crate) struct StreamState<'p> {
    pub(crate) position: &'p Position,
    /// Every change up to this cluster time is sent.
    pub(crate) complete: u64,
    /// Changes beyond the position may have been sent already, before a crash or a seek.
    pub(crate) is_repeating: bool,
}

impl Jobs {
    pub(crate) fn restore(stored: Vec<stored::Job>) -> Option<Self> {
        stored.into_iter().map(Job::restore).collect::<Option<_>>().map(Self)
    }

    pub(crate) fn stored(&self) -> Vec<stored::Job> {
        self.0.iter().map(Job::stored).collect()
    }

    /// Scans the collections of the recipients' route. `recipients.job` is the job's id.
    pub(crate) fn add_scan(&mut self, recipients: Recipients) {
        if !recipients.sinks.is_empty() && self.0.iter().all(|job| job.id != recipients.job) {
            self.0.push(Job::new(recipients.job.clone(), Some(recipients), 0, Work::Scan(Scan::default())));
        }
    }

    /// Scans for these sinks, unless a scan that has not begun will serve them all.
    pub(crate) fn add_rescan(&mut self, job: String, sinks: Vec<String>) {
        let serves = |recipients: &Recipients| {
            recipients.purpose() == Purpose::Deliver
                && recipients.members_at == 0
                && sinks.iter().all(|sink| recipients.sinks.contains(sink))
        };
        if !self.scans().any(|(_, recipients, scan)| !scan.started && serves(recipients)) {
            self.add_scan(Recipients { sinks, job, ..Recipients::default() });
        }
    }

    /// Adds a job for these values. Those that a long job is still reading go in one job that waits for it. So however
    /// often one customer changes, rereading its orders takes at most two jobs.
    pub(crate) fn add_matching(
        &mut self,
        id: String,
        recipients: Option<Recipients>,
        caused_at: u64,
        mut new: MatchJob,
    ) {
        let mut shares = Vec::new();
        for job in self.0.iter().filter(|job| job.recipients == recipients) {
            if let Work::Matching(matching) = &job.work {
                shares.extend(matching.take_repeats(&mut new).map(|repeats| (Some(job.id.clone()), repeats)));
            }
        }
        shares.extend((!new.values.is_empty()).then_some((None, new)));
        for (behind, mut share) in shares {
            let mut alike = self.0.iter_mut().filter(|job| job.recipients == recipients && job.behind == behind);
            if !alike.any(|job| job.absorb(&mut share, caused_at)) {
                for part in Matching::parts(share) {
                    let mut job = Job::new(id.clone(), recipients.clone(), caused_at, Work::Matching(part));
                    job.behind.clone_from(&behind);
                    self.0.push(job);
                }
            }
        }
    }

    pub(crate) fn cancel(&mut self, id: &str) {
        self.0.iter_mut().filter(|job| job.id == id).for_each(|job| job.end_replay("cancelled", ""));
        let is_other =
            |job: &Job| job.id != id && job.recipients.as_ref().is_none_or(|recipients| recipients.job != id);
        self.0.retain(|job| job.is_over() || is_other(job));
    }

    /// Drops the chunks of this database's views that are on their way, since they may be from before a drop or a rename.
    pub(crate) fn abandon_reads(&mut self, db: &str) {
        self.0.iter_mut().filter(|job| job.collection().0 == db).for_each(Job::abandon_read);
    }

    /// Takes every batch of the stream, since scans read ahead of it.
    pub(crate) fn note_changes(&mut self, events: &[Event]) {
        self.scans_mut().for_each(|Scan { cursor, pages, .. }| pages.note(events, &cursor.db, &cursor.collection));
    }

    /// Drops what scans have read ahead. Call it when the stream's position jumps.
    pub(crate) fn discard_pages(&mut self) {
        self.scans_mut().for_each(|scan| scan.pages.discard());
    }

    /// Restarts verify and reindex scans, since what they have read is invalid once changes are missing.
    pub(crate) fn restart_checks(&mut self) {
        for job in &mut self.0 {
            if let (Work::Scan(scan), Some(recipients)) = (&mut job.work, &job.recipients)
                && recipients.purpose() != Purpose::Deliver
            {
                *scan = Scan::default();
            }
        }
    }

    /// Forgets the sinks that the config no longer has, and the jobs that were only for them.
    pub(crate) fn prune(&mut self, context: &Context) {
        self.0.retain_mut(|job| {
            let Some(recipients) = &mut job.recipients else { return true };
            recipients.sinks.retain(|sink| context.has_sink(sink));
            if !recipients.sinks.is_empty() {
                return true;
            }
            job.end_replay("failed", "its sinks were removed, or moved to another source");
            job.is_over()
        });
    }

    pub(crate) fn is_full(&self) -> bool {
        let sizes = self.0.iter().filter_map(|job| job.matching().map(Message::encoded_len));
        let (count, bytes) = sizes.fold((0, 0), |(count, bytes), size| (count + 1, bytes + size));
        count >= MAX_JOBS || bytes > MAX_BYTES
    }

    /// The index of the job to run next.
    pub(crate) fn next(&self) -> Option<usize> {
        let holder = |job: &Job| self.0.iter().position(|other| job.is_held_by(other));
        if self.is_full() {
            // Run the newest, since a job's reads may cause more jobs, and those must not pile up.
            let newest = self.0.iter().rposition(|job| job.matching().is_some());
            return std::iter::successors(newest, |&index| holder(&self.0[index])).last();
        }
        let is_queued = |index: usize, job: &Job| self.0[..index].iter().any(|earlier| job.waits_for(earlier));
        let runnable = self
            .0
            .iter()
            .enumerate()
            .filter(|(index, job)| !job.is_over() && !is_queued(*index, job) && holder(job).is_none());
        runnable.min_by_key(|(_, job)| job.due).map(|(index, _)| index)
    }

    pub(crate) fn at(&mut self, index: usize) -> &mut Job {
        &mut self.0[index]
    }

    /// Runs one step of a job, and removes the job after its last chunk.
    pub(crate) async fn run(
        &mut self,
        index: usize,
        context: &Context,
        mut now: StreamState<'_>,
    ) -> Result<Chunk, Error> {
        // A change is not complete while documents are still to be read because of it.
        let causes = self.0.iter().filter(|job| job.matching().is_some()).map(|job| job.caused_at.saturating_sub(1));
        now.complete = causes.fold(now.complete, u64::min);
        let job = &mut self.0[index];
        let reads = Reads::new(context, job, now.position).up_to(now.complete);
        let (id, mut rereads) = (job.id.clone(), Vec::new());
        let next_chunk = match &mut job.work {
            Work::Scan(scan) => scan.next_chunk(&reads, now).await?,
            Work::Matching(matching) => matching.next_chunk(&reads, job.caused_at).await?,
            Work::History(history) => history.next_chunk(&reads, &mut rereads).await?,
        };
        (job.failure, job.due) = (None, Instant::now());
        let has_events = matches!(&next_chunk, Chunk::Read(events) if !events.is_empty()) || !rereads.is_empty();
        if let (Work::History(_), Some(pace), false) = (&job.work, &mut job.pace, has_events) {
            pace.refund();
        }
        if let Some(reread) = job.matching().filter(|_| !matches!(next_chunk, Chunk::Wait(_))) {
            // A scan must not follow these documents with older ones. A pipeline can change them with no event.
            let reread = (reread.db.clone(), reread.collection.clone());
            let same = self.scans_mut().filter(|scan| scan.cursor.db == reread.0 && scan.cursor.collection == reread.1);
            same.for_each(|scan| scan.pages.discard());
        }
        match next_chunk {
            Chunk::Read(_) => {}
            Chunk::Last(_) => drop(self.0.remove(index)),
            Chunk::Wait(pause) => self.0[index].due += pause,
        }
        // They have an id of their own, so that they outlive a cancel. They may absorb the keys of replayed dead letters.
        for (recipients, documents) in rereads {
            self.add_matching(format!("{id}-reads"), Some(recipients), now.position.time(), documents);
        }
        Ok(next_chunk)
    }

    pub(crate) fn scans(&self) -> impl Iterator<Item = (&str, &Recipients, &ScanJob)> {
        self.0.iter().filter_map(|job| match (&job.work, &job.recipients) {
            (Work::Scan(scan), Some(recipients)) => Some((job.id.as_str(), recipients, &scan.cursor)),
            _ => None,
        })
    }

    fn scans_mut(&mut self) -> impl Iterator<Item = &mut Scan> {
        self.0.iter_mut().filter_map(|job| match &mut job.work {
            Work::Scan(scan) => Some(scan),
            Work::Matching(_) | Work::History(_) => None,
        })
    }

    pub(crate) fn failure(&self) -> Option<&Error> {
        self.0.iter().find_map(|job| job.failure.as_ref())
    }
}
