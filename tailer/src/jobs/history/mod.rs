//! `opgate replay`: sends a stretch of history again, to some sinks of one route.
//!
//! It ends no later than where the live stream was when it began, so it never sends a change ahead of that stream.
//! `reader` reads the stretch, and `recipients` decides what each kind of sink gets.

mod reader;
mod recipients;

use std::time::Duration;

use opgate_config::Plan;
use opgate_event::Recipients;
use opgate_mongo::{ErrorKind, Position, Result};
use opgate_proto::{
    bus::{HistoryJob, MatchJob},
    v1::ReplayProgress,
};
use tokio::time::timeout;

use self::reader::Reader;
use super::{
    Chunk, Jobs,
    job::{Job, Work},
    reads::Reads,
};

/// How many replays stay in the checkpoint after they have ended.
const KEPT_RESULTS: usize = 8;
/// How long the live stream waits for a chunk of history, and how soon that is looked for again.
const PATIENCE: Duration = Duration::from_millis(2);
const POLL: Duration = Duration::from_millis(25);

pub(super) struct History {
    /// Its positions are kept in the next two fields.
    pub(super) cursor: HistoryJob,
    position: Position,
    end: Position,
    reader: Option<Reader>,
}

impl History {
    /// None if the cursor is damaged.
    pub(super) fn new(cursor: HistoryJob) -> Option<Self> {
        Some(Self { position: cursor.position.parse().ok()?, end: cursor.end.parse().ok()?, cursor, reader: None })
    }

    pub(super) fn stored(&self) -> HistoryJob {
        HistoryJob { position: self.position.to_string(), end: self.end.to_string(), ..self.cursor.clone() }
    }

    /// Adds to `rereads` the documents that must be read again for the sinks that keep documents.
    pub(super) async fn next_chunk(
        &mut self,
        Reads { context, recipients, .. }: &Reads<'_>,
        rereads: &mut Vec<(Recipients, MatchJob)>,
    ) -> Result<Chunk> {
        let recipients = recipients.as_ref().expect("a replay has recipients");
        let route = context.routes_of(recipients).next().expect("a replay ends when its sinks are gone");
        let mut reader = self.reader.take().unwrap_or_else(|| Reader::start(context, route, self));
        let Ok(next) = timeout(PATIENCE, reader.next()).await else {
            self.reader = Some(reader);
            return Ok(Chunk::Wait(POLL));
        };
        match next {
            Ok(Some(part)) => {
                (self.reader, self.position) = (Some(reader), part.position);
                self.cursor.events += part.matched;
                if !self.cursor.dry_run {
                    rereads.extend(recipients::rereads(route, recipients, &part.events));
                    return Ok(Chunk::Read(recipients::events(route, recipients, self.cursor.new_ids, part.events)));
                }
            }
            Ok(None) => self.finish("finished", ""),
            Err(error) if error.kind == ErrorKind::HistoryLost => {
                let cause = format!("{}; `opgate backfill {}` sends the current documents", error.cause, route.name);
                self.finish("failed", &cause);
            }
            Err(error) => return Err(error),
        }
        Ok(Chunk::Read(Vec::new()))
    }

    fn finish(&mut self, result: &str, cause: &str) {
        if self.cursor.result.is_empty() {
            if !cause.is_empty() {
                tracing::warn!(events = self.cursor.events, "a replay failed: {cause}");
            }
            (self.cursor.result, self.cursor.cause) = (result.to_owned(), cause.to_owned());
            (self.cursor.ids, self.reader) = Default::default();
        }
    }
}

impl Job {
    /// Does nothing to any other kind of job.
    pub(super) fn end_replay(&mut self, result: &str, cause: &str) {
        if let Work::History(history) = &mut self.work {
            history.finish(result, cause);
            self.failure = None;
        }
    }
}

impl Jobs {
    /// `recipients.job` is the job's id, and `live` is the stream's position.
    pub(crate) fn add_replay(&mut self, recipients: Recipients, cursor: HistoryJob, live: &Position) {
        let surplus = self.0.iter().filter(|job| job.is_over()).count().saturating_sub(KEPT_RESULTS);
        self.0.extract_if(.., |job| job.is_over()).take(surplus).for_each(drop);
        // Cluster times hold only seconds, so this reads to the end of that second, and the reader compares wall clocks.
        let until = Position::before(Position::at_millis(cursor.until + 1000).time());
        let end = if cursor.until > 0 && live.includes(&until) { until } else { live.clone() };
        let history = History { position: Position::at_millis(cursor.since), end, cursor, reader: None };
        self.0.push(Job::new(recipients.job.clone(), Some(recipients), 0, Work::History(history)));
    }

    pub(crate) fn replays(&self, plan: &Plan) -> Vec<ReplayProgress> {
        let progress = |job: &Job| {
            let Work::History(History { cursor, position, end, .. }) = &job.work else { return None };
            let until = if cursor.until > 0 { cursor.until.min(end.millis()) } else { end.millis() }.max(cursor.since);
            Some(ReplayProgress {
                job: job.id.clone(),
                sinks: job.recipients.as_ref()?.sinks.iter().map(|address| plan.name_of(address)).collect(),
                since: cursor.since,
                until,
                reached: position.millis().clamp(cursor.since, until),
                events: cursor.events,
                dry_run: cursor.dry_run,
                result: cursor.result.clone(),
                cause: job.failure.as_ref().map_or(&cursor.cause, |error| &error.cause).clone(),
            })
        };
        self.0.iter().filter_map(progress).collect()
    }
}
