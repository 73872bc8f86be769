//! The record of what a sink's full queue has skipped, and of what must be made up for. No I/O.

use std::collections::{HashSet, VecDeque};

use opgate_config::Sink;
use opgate_event::{Event, Op, Purpose, date_text};
use opgate_proto::bus::{Skipped, SkippedRange};

use super::batch;
use crate::{Fault, Queue};

pub(super) const RECORD_PREFIX: &str = "skipped ";
/// Beyond this, the two oldest become one, so the total stays exact.
const MAX_RANGES: usize = 10;
/// A crash repeats the events since the last saved position. So the ids of this many saves are remembered, up to a limit.
const REMEMBERED_SAVES: usize = 10;
const REMEMBERED_IDS: usize = 8192;
const MAX_KEPT_BYTES: usize = 256 << 10;

pub(super) fn record_name(queue: &Queue) -> String {
    format!("{RECORD_PREFIX}{}", queue.id())
}

#[derive(Default)]
pub(super) struct Skips {
    pub ranges: Vec<SkippedRange>,
    /// Events are being skipped, and the last range grows.
    pub is_open: bool,
    /// Something was skipped since the last scan started, so that scan must not be acted on as a whole.
    pub scan_is_incomplete: bool,
    /// Events that the sink gets late, when the range ends.
    pub kept: Vec<Event>,
    recent: VecDeque<u64>,
    counted: HashSet<u64>,
    /// How many of `recent` came with each save.
    saves: VecDeque<usize>,
}

impl Skips {
    pub fn restore(stored: Skipped) -> Result<Self, Fault> {
        Ok(Self {
            ranges: stored.ranges,
            is_open: stored.is_open,
            scan_is_incomplete: stored.scan_is_incomplete,
            kept: batch::unpack(stored.kept.unwrap_or_default())?,
            counted: stored.recent.iter().copied().collect(),
            saves: VecDeque::from([stored.recent.len()]),
            recent: stored.recent.into(),
        })
    }

    /// What to store now.
    pub fn save(&mut self) -> Skipped {
        self.saves.push_back(self.recent.len() - self.saves.iter().sum::<usize>());
        while self.saves.len() > REMEMBERED_SAVES || self.recent.len() > REMEMBERED_IDS {
            let too_many = self.recent.len().saturating_sub(REMEMBERED_IDS);
            let forgotten =
                if self.saves.len() > REMEMBERED_SAVES { self.saves[0] } else { too_many.min(self.saves[0]) };
            self.saves[0] -= forgotten;
            self.saves.pop_front_if(|left| *left == 0);
            for id in self.recent.drain(..forgotten) {
                self.counted.remove(&id);
            }
        }
        Skipped {
            ranges: self.ranges.clone(),
            is_open: self.is_open,
            scan_is_incomplete: self.scan_is_incomplete,
            kept: Some(batch::pack(0, self.kept.clone())),
            recent: self.recent.iter().copied().collect(),
        }
    }

    pub fn open(&mut self, now: i64) {
        self.ranges.push(SkippedRange { noticed: now, ..SkippedRange::default() });
        self.is_open = true;
        if self.ranges.len() > MAX_RANGES {
            let (oldest, next) = (self.ranges.remove(0), &mut self.ranges[0]);
            (next.first, next.last) = (oldest.first.min(next.first), oldest.last.max(next.last));
            (next.events, next.noticed) = (oldest.events + next.events, oldest.noticed);
            next.too_large &= oldest.too_large;
        }
    }

    /// Returns the range, unless no event fell in it.
    pub fn close(&mut self) -> Option<SkippedRange> {
        self.is_open = false;
        self.kept.clear();
        if self.ranges.pop_if(|range| range.events == 0).is_some() { None } else { self.ranges.last().copied() }
    }

    /// Adds events to the open range.
    pub fn skip(&mut self, sink: &Sink, events: Vec<Event>) {
        self.scan_is_incomplete = sink.needs.scan_markers;
        for event in events {
            if event.op == Op::ScanFinished {
                self.kept.extend(incomplete(event));
            } else if !event.op.is_marker() && event.purpose() == Purpose::Deliver && !self.keep(sink, &event) {
                self.count(&event);
            }
        }
    }

    /// A scan cannot stand in for a drop or a rename everywhere, so a sink that stores documents gets them late.
    fn keep(&mut self, sink: &Sink, event: &Event) -> bool {
        if !sink.keeps_documents() || event.op.is_document() || !event.op.is_removal() {
            return false;
        }
        // No document comes between the two, so the later one does all that the earlier one would.
        self.kept.retain(|kept| {
            kept.op != event.op || kept.namespace != event.namespace || kept.renamed_to() != event.renamed_to()
        });
        let fits = self.kept.iter().chain([event]).map(Event::size).sum::<usize>() <= MAX_KEPT_BYTES;
        self.kept.extend(fits.then(|| event.clone()));
        fits
    }

    fn count(&mut self, event: &Event) {
        let id = (event.id.0 >> 64) as u64 ^ event.id.0 as u64;
        let Some(range) = self.ranges.last_mut().filter(|_| self.counted.insert(id)) else { return };
        self.recent.push_back(id);
        range.first = if range.events == 0 { event.time } else { range.first.min(event.time) };
        range.last = range.last.max(event.time);
        range.events += 1;
    }
}

/// What a sink gets in place of the end of an incomplete scan. A backfill gets nothing, as if it had been cancelled, so
/// no sink can sweep after it. Someone waits for a verify or a reindex, so it gets an end that lists no collections.
pub(super) fn incomplete(end: Event) -> Option<Event> {
    (end.purpose() != Purpose::Deliver).then_some(Event { details: None, ..end })
}

/// `sink` is `route/sink`.
pub(super) fn describe(range: &SkippedRange, sink: &str, rescans: bool) -> Fault {
    let (count, first, last) = (range.events, date_text(range.first), date_text(range.last));
    let (events, reason) = (
        if count == 1 { "event" } else { "events" },
        if range.too_large { "too large for its queue" } else { "its queue was full" },
    );
    Fault::new(format!("{sink} skipped {count} {events}, from {first} to {last}: {reason}")).fix(if range.too_large {
        "raise its `max_queue_size`, and run `opgate backfill ROUTE`"
    } else if rescans {
        "it is rescanned by itself when it has room again"
    } else {
        "`opgate seek` sends the changes again while the oplog has them, and `opgate backfill ROUTE` the current documents"
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use opgate_config::{ConfigSource, Plan};
    use opgate_event::{EventId, Recipients};

    use super::*;

    fn sink(item: &str) -> Sink {
        let text = format!(
            "sources: {{s: {{uri: 'mongodb://h'}}}}\nroutes: [{{name: r, match: {{namespace: a.b}}, sinks: [{item}]}}]"
        );
        Plan::check(&ConfigSource::from_text("test", text)).unwrap().routes.remove(0).sinks.remove(0)
    }

    fn events(op: Op, ids: std::ops::Range<i64>) -> Vec<Event> {
        ids.map(|id| Event { time: id, ..Event::new(EventId(id as u128), op, Arc::default()) }).collect()
    }

    #[test]
    fn events_that_a_crash_repeats_are_counted_once() {
        let (sink, mut skips) = (sink("log"), Skips::default());
        skips.open(0);
        for first in (0..30_000).step_by(1500) {
            skips.skip(&sink, events(Op::Insert, (first - 700).max(5)..first + 1500));
            let stored = skips.save();
            assert!(stored.recent.len() <= REMEMBERED_IDS);
            skips = if first % 4500 == 0 { Skips::restore(stored).unwrap() } else { skips };
        }
        assert_eq!(skips.close().map(|range| (range.events, range.first, range.last)), Some((29_995, 5, 29_999)));
    }

    #[test]
    fn old_ranges_are_merged_and_the_total_stays_exact() {
        let (sink, mut skips) = (sink("log"), Skips::default());
        for first in 1..=25 {
            skips.open(0);
            skips.skip(&sink, events(Op::Insert, first * 10..first * 10 + 3));
            skips.close();
            skips.save();
        }
        assert_eq!((skips.ranges.len(), skips.ranges[0].first), (MAX_RANGES, 10));
        assert_eq!(skips.ranges.iter().map(|range| range.events).sum::<u64>(), 75);
    }

    #[test]
    fn a_mirror_keeps_its_last_drop_and_the_end_of_a_reindex_but_not_of_a_backfill() {
        let (sink, mut skips) = (sink("{elastic: {url: 'http://h'}}"), Skips::default());
        let end = |purpose: Purpose| Event {
            recipients: Some(Arc::new(Recipients { purpose: purpose.into(), ..Recipients::default() })),
            ..events(Op::ScanFinished, 9..10).remove(0)
        };
        skips.open(0);
        skips.skip(&sink, [events(Op::Drop, 1..4), vec![end(Purpose::Deliver), end(Purpose::Reindex)]].concat());
        let mut skips = Skips::restore(skips.save()).unwrap();
        let kept = skips.kept.iter().map(|event| (event.time, event.purpose()));
        assert_eq!(kept.collect::<Vec<_>>(), [(3, Purpose::Deliver), (9, Purpose::Reindex)]);
        assert!(skips.scan_is_incomplete && skips.close().is_none());
    }
}
