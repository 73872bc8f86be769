//! Writes a sink's queue under `when_full: skip`, and makes up for what was skipped.
//!
//! Once the queue refuses a batch, everything is skipped until it is half empty, so a gap is one stretch. The writer
//! confirms a skipped batch only after the gap is stored, so no position passes an event that the gap lacks. The gap is a
//! record of the queue's own, since the queue's writer can change.

use std::time::Duration;

use bytes::Bytes;
use opgate_config::{Route, Sink, WhenFull};
use opgate_event::{Event, Op};
use opgate_proto::{
    bus::{Batch, Skipped, SkippedRange},
    v1::Problem,
};
use prost::Message;
use tokio::time::{Instant, sleep};

use super::{
    appender::{Appender, stored_size},
    batch,
    frame::{self, Joiner},
    skips::{self, Skips},
};
use crate::{Bus, Deployed, Depth, Fault, Health, Queue, Report, UnitId, now_ms};

/// How often the gap is stored while it grows, and how often an idle writer looks for room.
const TICK: Duration = Duration::from_millis(100);
const SCAN_POLL: Duration = Duration::from_millis(20);

pub(super) struct Overflow {
    sink: Sink,
    /// `route/sink`, for messages.
    label: String,
    skips: Skips,
    revision: u64,
    is_unsaved: bool,
    next_tick: Instant,
    /// The queue holds no more than this. It is measured again when it passes half the limit.
    most_bytes: u64,
    /// The queue may end in a part of a batch. The reader drops that, but acks it only with the next batch.
    may_end_unfinished: bool,
    /// A cursor of the reader at which a whole batch was found waiting.
    busy_at: Option<u64>,
}

impl Overflow {
    /// None unless the queue is a sink's. A sink with `wait` has one too, since it may have had `skip` before.
    pub async fn open(Appender { session, queue, limit, .. }: &Appender) -> Result<Option<Self>, Fault> {
        let Some((route, sink)) = session.deployed.newest_sink(queue) else { return Ok(None) };
        let (stored, revision) = session.bus.records().decoded(&skips::record_name(queue)).await?;
        Ok(Some(Self {
            sink: sink.clone(),
            label: format!("{}/{}", route.name, sink.name),
            skips: Skips::restore(stored)?,
            revision,
            is_unsaved: false,
            next_tick: Instant::now(),
            most_bytes: *limit,
            may_end_unfinished: true,
            busy_at: None,
        }))
    }

    /// If so, every batch must go through [`Self::write`].
    pub fn may_skip(&self) -> bool {
        self.sink.when_full == WhenFull::Skip || self.skips.is_open || self.skips.scan_is_incomplete
    }

    /// Stores or skips one batch.
    pub async fn write(&mut self, appender: &mut Appender, mut messages: Vec<Bytes>) -> Result<(), Fault> {
        self.resume(appender).await?;
        if self.skips.is_open {
            self.skip(decode(&messages)?);
            return Ok(());
        }
        let mut starts_scan = false;
        if self.skips.scan_is_incomplete
            && let Some(marker) = decode(&messages)?.pop().filter(|event| event.op.is_marker())
        {
            starts_scan = marker.op == Op::ScanStarted;
            if !starts_scan {
                let Some(end) = skips::incomplete(marker) else { return Ok(()) };
                messages = appender.encode(vec![end]);
            }
        }
        if self.append(appender, &messages).await? {
            if starts_scan {
                self.skips.scan_is_incomplete = false;
                self.save(appender).await?;
            }
            return Ok(());
        }
        self.skips.open(now_ms());
        self.skip(decode(&messages)?);
        if stored_size(&messages) > appender.limit {
            // No rescan follows, since it would meet the same document.
            self.skips.ranges.last_mut().into_iter().for_each(|range| range.too_large = true);
            return self.close(appender).await;
        }
        tracing::warn!(sink = self.label, "its queue is full, so events are skipped until it is half empty");
        Ok(())
    }

    /// When [`Self::tick`] is next needed.
    pub fn next_tick(&self) -> Option<Instant> {
        self.skips.is_open.then_some(self.next_tick)
    }

    /// Stores the gap and looks for room, if that is due. Returns whether all that was skipped is on record.
    pub async fn tick(&mut self, appender: &mut Appender) -> Result<bool, Fault> {
        if self.next_tick().is_some_and(|due| due <= Instant::now()) {
            if self.is_unsaved {
                self.save(appender).await?;
            }
            self.resume(appender).await?;
            self.next_tick = Instant::now() + TICK;
        }
        Ok(!self.is_unsaved)
    }

    fn skip(&mut self, events: Vec<Event>) {
        self.skips.skip(&self.sink, events);
        self.is_unsaved = true;
    }

    /// False if the batch has no room.
    ///
    /// A scan must not overflow the queue by itself, or each rescan would cause another. So while the sink works, a
    /// scan's batch waits, and leaves half of the queue to the changes. The tailer's pacing makes this rare.
    async fn append(&mut self, appender: &mut Appender, messages: &[Bytes]) -> Result<bool, Fault> {
        if self.sink.when_full == WhenFull::Wait {
            return appender.append(messages).await.map(|()| true);
        }
        let size = stored_size(messages);
        if size > appender.limit {
            return Ok(false);
        }
        if self.most_bytes + size > appender.limit / 2 {
            let state = appender.session.bus.last_sequence(&appender.queue, 0).await?.state;
            self.most_bytes = state.bytes;
        }
        self.most_bytes += size;
        let waits = self.most_bytes > appender.limit / 2 && decode(messages)?.iter().any(Event::is_from_job);
        while waits && !self.has_room(appender, size).await? && sink_works(appender).await? {
            sleep(SCAN_POLL).await;
        }
        for (part, message) in messages.iter().enumerate() {
            while !appender.try_append(message).await? {
                if !waits || !sink_works(appender).await? {
                    return Ok(false);
                }
                sleep(SCAN_POLL).await;
            }
            self.may_end_unfinished = part + 1 < messages.len();
        }
        Ok(true)
    }

    /// Whether the queue would be at most half full with `size` more bytes, or its reader has nothing left to finish.
    async fn has_room(&mut self, Appender { session, queue, limit, .. }: &Appender, size: u64) -> Result<bool, Fault> {
        let Depth { bytes, settled, .. } = session.bus.depth(queue).await?;
        if bytes == 0 || bytes + size <= limit / 2 {
            return Ok(true);
        }
        if !self.may_end_unfinished || self.busy_at == Some(settled) {
            return Ok(false);
        }
        self.busy_at = session.bus.oldest_queued(queue, settled).await?.map(|_| settled);
        Ok(self.busy_at.is_none())
    }

    /// Ends the gap if there is room. The record is closed last, so after a crash all of this is done again.
    async fn resume(&mut self, appender: &mut Appender) -> Result<(), Fault> {
        if !self.skips.is_open || (self.sink.when_full == WhenFull::Skip && !self.has_room(appender, 0).await?) {
            return Ok(());
        }
        let mut batches = Vec::from_iter(self.may_end_unfinished.then(Vec::new));
        batches.extend(self.skips.kept.iter().map(|event| vec![event.clone()]));
        for events in batches {
            let messages = appender.encode(events);
            if !self.append(appender, &messages).await? {
                return Ok(());
            }
        }
        if let Some((route, sink)) = rescanned_sink(appender) {
            appender.session.bus.request_rescan(route, &route.address(sink)).await?;
        }
        self.close(appender).await
    }

    async fn close(&mut self, appender: &Appender) -> Result<(), Fault> {
        if let Some(range) = self.skips.close() {
            let gap = skips::describe(&range, &self.label, rescanned_sink(appender).is_some());
            tracing::warn!(sink = self.label, "gap: {gap}");
        }
        self.save(appender).await
    }

    /// Saves by compare-and-set, so that a former owner cannot change the record.
    async fn save(&mut self, Appender { session, queue, .. }: &Appender) -> Result<(), Fault> {
        let value = self.skips.save().encode_to_vec();
        let saved = session.bus.records().swap(&skips::record_name(queue), self.revision, value).await?;
        self.revision = saved.ok_or_else(|| Fault::new(format!("another replica wrote to the queue {queue}")))?;
        self.is_unsaved = false;
        Ok(())
    }
}

impl Bus {
    /// The queues for which [`Self::report_skips`] may have something to add.
    pub async fn queues_with_skips(&self) -> Result<Vec<Queue>, Fault> {
        let names = self.records().names(skips::RECORD_PREFIX).await?;
        Ok(names.iter().filter_map(|name| Queue::parse(&name[skips::RECORD_PREFIX.len()..])).collect())
    }

    /// Adds what a sink's queue has skipped to the report of its reader.
    pub async fn report_skips(&self, deployed: &Deployed, queue: &Queue, report: &mut Report) -> Result<(), Fault> {
        let Some((route, sink)) = deployed.newest_sink(queue) else { return Ok(()) };
        let Skipped { ranges, is_open, .. } = self.records().read(&skips::record_name(queue)).await?;
        let describe = |range: &SkippedRange| {
            let fault = skips::describe(range, &format!("{}/{}", route.name, sink.name), route.rescans(sink));
            Problem { cause: fault.cause().to_owned(), fix: fault.remedy().to_owned(), time: range.noticed }
        };
        report.gaps.extend(ranges.iter().filter(|range| range.events > 0).map(describe));
        (report.gap_events, report.skipping) = (ranges.iter().map(|range| range.events).sum(), is_open);
        Ok(())
    }
}

/// The queue's sink, if it is rescanned after a gap.
fn rescanned_sink(Appender { session, queue, .. }: &Appender) -> Option<(&Route, &Sink)> {
    session.deployed.newest_sink(queue).filter(|(route, sink)| route.rescans(sink))
}

async fn sink_works(Appender { session, queue, .. }: &Appender) -> Result<bool, Fault> {
    let state = session.bus.report(&UnitId::Queue(queue.clone())).await?.unwrap_or_default().state;
    Ok([Health::Running, Health::Degraded, Health::Starting].map(Health::name).contains(&state.as_str()))
}

fn decode(messages: &[Bytes]) -> Result<Vec<Event>, Fault> {
    let (mut joiner, mut whole) = (Joiner::default(), None);
    for message in messages {
        whole = joiner.push::<Batch>(frame::read(message.clone())?)?;
    }
    batch::unpack(whole.unwrap_or_default())
}
