//! Keeps a long job only a few chunks ahead of its sinks, so that live changes never queue far behind its reads.
//!
//! It notes each queue's last sequence before a chunk, and waits for the readers to pass those sequences. A queue's
//! depth would not do: under a steady flow of changes it never falls, and the job would starve.
//! The batches that the source has sent and that are not confirmed count as one more queue, before all others.

use std::{collections::VecDeque, time::Duration};

use futures::future::try_join_all;
use opgate_bus::{Depth, Fault, Name, Queue, SourceWriter};
use opgate_config::{Route, Sink, WhenFull};
use tokio::time::Instant;

/// A sink that has caught up gets a chunk this often, however far behind the job's other sinks are.
const SLOWEST: Duration = Duration::from_secs(1);
const LOOK_AGAIN: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(250));
/// The index of the source's unconfirmed batches in paths and marks. The queues follow.
const UNCONFIRMED: usize = 0;
/// A queue that skips when it is full gets one chunk for this much of its size, so that a job takes at most half.
const QUEUE_BYTES_PER_CHUNK: u64 = 8 << 20;

pub(crate) struct Pace {
    queues: Vec<Queue>,
    /// For each sink, the indexes of the queues that lead to it.
    paths: Vec<Vec<usize>>,
    chunks: usize,
    /// For each chunk that some sink may not have finished, the last sequence of each queue before it was read.
    marks: VecDeque<Vec<u64>>,
    last_chunk: Instant,
}

impl Pace {
    pub(super) fn new<'p>(sinks: impl Iterator<Item = (&'p Route, &'p Sink)>, chunks: usize) -> Self {
        let mut queues = Vec::new();
        let mut index_of = |queue| {
            queues.iter().position(|known| *known == queue).unwrap_or_else(|| {
                queues.push(queue);
                queues.len() - 1
            })
        };
        let path = |(route, sink): (&Route, &Sink)| {
            let steps = (!route.steps.is_empty()).then(|| Queue::Steps(route.into()));
            let ends = [Queue::Changes(Name::source_of(route)), Queue::sink(route, sink)];
            ends.into_iter().chain(steps).map(|queue| index_of(queue) + 1).chain([UNCONFIRMED]).collect()
        };
        let paths = sinks.map(path).collect();
        Self { queues, paths, chunks, marks: VecDeque::new(), last_chunk: Instant::now() }
    }

    /// Keeps to the slowest sink, even if another has caught up.
    pub(super) fn by_slowest(self) -> Self {
        Self { paths: vec![self.paths.concat()], ..self }
    }

    /// How long to wait before asking again. None if the next chunk may be read now.
    pub(crate) async fn hold(&mut self, writer: &mut SourceWriter) -> Result<Option<Duration>, Fault> {
        let (bus, unconfirmed) = (writer.bus(), writer.depth());
        let deployed = bus.deployed()?;
        for queue in &self.queues {
            if deployed.newest_sink(queue).is_some_and(|(_, sink)| sink.when_full == WhenFull::Skip) {
                self.chunks = self.chunks.min((deployed.queue_limit(queue) / QUEUE_BYTES_PER_CHUNK).max(1) as usize);
            }
        }
        // No sink can have passed the oldest mark, so NATS need not be asked.
        let is_far_ahead = self.marks.len() >= self.chunks && unconfirmed.settled < self.marks[0][UNCONFIRMED];
        if is_far_ahead || !writer.has_room_for_job() {
            return Ok(Some(LOOK_AGAIN.0));
        }
        let mut depths = try_join_all(self.queues.iter().map(|queue| bus.depth(queue))).await?;
        depths.insert(UNCONFIRMED, unconfirmed);
        Ok(self.decide(&depths, Instant::now()))
    }

    /// Takes back the last permission, since it led to no events.
    pub(super) fn refund(&mut self) {
        self.marks.pop_back();
    }

    fn decide(&mut self, depths: &[Depth], now: Instant) -> Option<Duration> {
        let has_passed = |mark: &[u64], path: &[usize]| path.iter().all(|&queue| depths[queue].settled >= mark[queue]);
        self.marks.retain(|mark| !self.paths.iter().all(|path| has_passed(mark, path)));
        let waited = now - self.last_chunk;
        if self.marks.len() < self.chunks {
            self.marks.push_back(depths.iter().map(|depth| depth.written).collect());
        } else if waited < SLOWEST || !self.paths.iter().any(|path| has_passed(&self.marks[0], path)) {
            return Some((waited / 4).clamp(LOOK_AGAIN.0, LOOK_AGAIN.1));
        }
        self.last_chunk = now;
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 100 attempts, 100 ms apart, read a chunk. Each sink's queue grows by 50 messages between attempts,
    /// and its reader is `behind` messages behind.
    fn chunks_read(behind: &[u64]) -> usize {
        let (paths, start) = ((0..behind.len()).map(|queue| vec![queue]).collect(), Instant::now());
        let mut pace = Pace { queues: Vec::new(), paths, chunks: 4, marks: VecDeque::new(), last_chunk: start };
        let reads = |turn: &u64| {
            let depth = |behind: &u64| Depth {
                bytes: 0,
                written: turn * 50,
                settled: (turn * 50).saturating_sub(*behind),
                ..Depth::default()
            };
            pace.decide(&behind.iter().map(depth).collect::<Vec<_>>(), start + Duration::from_millis(turn * 100))
                .is_none()
        };
        (1..=100).filter(reads).count()
    }

    #[test]
    fn a_steady_flow_of_changes_does_not_slow_a_job() {
        assert_eq!(chunks_read(&[100, 0]), 100);
    }

    #[test]
    fn a_stuck_sink_stops_a_job_unless_another_waits_for_it() {
        assert_eq!(chunks_read(&[u64::MAX]), 4);
        assert_eq!(chunks_read(&[u64::MAX, 0]), 4 + 9);
    }
}
