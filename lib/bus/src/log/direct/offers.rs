//! The writer's side: decides which batches are offered in memory, and keeps them until they are finished or stored.
//! The caller passes in the time; no I/O.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use opgate_event::Event;
use tokio::time::{Instant, sleep_until};

use super::{
    compact::compact,
    link::{Link, Links, Stage, Ticket},
};
use crate::{Queue, log::PendingBatch};

/// How much may be offered and not finished, and how much of that not even taken.
pub(crate) const MAX_OPEN_BYTES: usize = 12 << 20;
const MAX_UNTAKEN_BYTES: usize = 1 << 20;
/// A reader that is at most this many stored messages behind is given time to catch up.
const MAX_BEHIND: u64 = 256;
/// After a reader has been too slow, the writer does not wait for it for this long.
const REST: Duration = Duration::from_secs(5);
/// Added to the patience while a job's events are unfinished, until a flush or [`BRIEF_WAIT`] ends it. A scan keeps its
/// sink busy with large requests, and storing them would take CPU from a sink on the same machine.
const JOB_PATIENCE: Duration = Duration::from_secs(3);
/// How long later batches may wait for room, in all, before an offer loses that extra time.
const BRIEF_WAIT: Duration = Duration::from_millis(250);

#[derive(Debug, PartialEq)]
pub(crate) enum Choice {
    Offer,
    Wait,
    /// All open offers must be stored first.
    Store,
}

pub(crate) struct Offers {
    links: Links,
    queue: Queue,
    /// How long a batch may stay unconfirmed.
    patience: Duration,
    is_shared: bool,
    link: Option<Arc<Link>>,
    open: VecDeque<Offer>,
    bytes: usize,
    /// The batch number of the newest offer with events from a job. A flush clears it.
    last_job_offer: Option<u64>,
    /// How long batches have waited for room in all, not counting the time since `full_since`.
    waited: Duration,
    /// When the waiting batch was last refused for lack of room.
    full_since: Option<Instant>,
    /// The stream's sequence when the writer began.
    began_at: u64,
    catches_up_by: Option<Instant>,
    /// When a rest ends, and what the reader had read when it began.
    rest: Option<(Instant, u64)>,
}

struct Offer {
    batch: PendingBatch,
    ticket: Arc<Ticket>,
    at: Instant,
    /// [`Offers::waited`] when this offer was made.
    waited: Duration,
    /// How many of the writer's batches came before it.
    after: u64,
}

/// Open offers, merged into a batch that is to be stored.
pub(crate) struct Unfinished {
    pub batch: PendingBatch,
    /// Set if the reader has the events.
    taken: Option<(Arc<Link>, Arc<Ticket>)>,
}

impl Offers {
    /// `is_shared` means that the writer's owner feeds other queues too, which wait while it waits.
    pub fn new(links: Links, queue: Queue, is_shared: bool, began_at: u64) -> Self {
        // Longer upstream, so that a slow reader makes only its own writer store. All are under the time that an owner
        // has to stop. With a job's extra time they are not, so a stopping owner flushes, which ends that time.
        let patience = Duration::from_millis(match queue {
            _ if is_shared => 200,
            Queue::Sink(..) => 1000,
            Queue::Steps(_) => 1250,
            Queue::Changes(_) => 1500,
        });
        Self {
            links,
            queue,
            patience,
            is_shared,
            link: None,
            open: VecDeque::new(),
            bytes: 0,
            last_job_offer: None,
            waited: Duration::ZERO,
            full_since: None,
            began_at,
            catches_up_by: None,
            rest: None,
        }
    }

    /// `sequence` is that of the last stored message.
    pub fn choose(&mut self, batch: &PendingBatch, sequence: u64, now: Instant) -> Choice {
        let catches_up_by = self.catches_up_by.take();
        self.waited += self.full_since.take().map_or(Duration::ZERO, |since| now - since);
        // The first batch is stored, since that is what fences off a former owner's late message. So is a collection
        // event, before and after which every stage saves its position.
        if sequence == self.began_at || !batch.events().iter().all(|event| event.op.is_document()) {
            return Choice::Store;
        }
        if self.open.is_empty() {
            self.link = self.links.get(&self.queue);
        }
        let Some(read) = self.read() else { return Choice::Store };
        let untaken = self.open.iter().rev().take_while(|offer| offer.ticket.stage() == Stage::Offered);
        let has_room =
            self.bytes < MAX_OPEN_BYTES && untaken.map(|offer| offer.batch.bytes()).sum::<usize>() < MAX_UNTAKEN_BYTES;
        if read == sequence && has_room {
            return Choice::Offer;
        }
        if self.rest.is_some_and(|(until, read_then)| now < until || (read == read_then && read != sequence)) {
            return Choice::Store;
        }
        if !self.open.is_empty() {
            self.full_since = Some(now);
            return Choice::Wait;
        }
        // Only in a backlog does a reader need the writer to wait, or it would never catch up.
        if !PendingBatch::is_full(batch.events()) || sequence.saturating_sub(read) > MAX_BEHIND {
            return Choice::Store;
        }
        self.catches_up_by = Some(catches_up_by.unwrap_or(now + self.patience)).filter(|by| now < *by);
        if self.catches_up_by.is_some() {
            return Choice::Wait;
        }
        self.rest = Some((now + REST, read));
        Choice::Store
    }

    /// How far the reader has read. None if there is none.
    fn read(&self) -> Option<u64> {
        let state = self.link.as_ref()?.state();
        (!state.is_closed).then_some(state.read)
    }

    /// Call this only after [`Choice::Offer`]. `after` is how many of the writer's batches came before it.
    pub fn offer(&mut self, mut batch: PendingBatch, revision: u64, (after, sequence): (u64, u64), now: Instant) {
        compact(&mut batch);
        let link = self.link.as_ref().expect("an offer is chosen only with a reader");
        self.bytes += batch.bytes();
        if !self.is_shared && batch.events().iter().any(Event::is_from_job) {
            self.last_job_offer = Some(after);
        }
        let ticket = link.offer(batch.events().to_vec(), revision, sequence);
        self.open.push_back(Offer { batch, ticket, at: now, waited: self.waited, after });
    }

    /// The owner waits for the open offers, so they get no more than the usual patience.
    pub fn flush(&mut self) {
        self.last_job_offer = None;
    }

    /// Forgets the finished offers. Returns how many batches came before the first that is still open.
    pub fn first_open(&mut self) -> Option<u64> {
        while let Some(finished) = self.open.pop_front_if(|offer| offer.ticket.stage() == Stage::Finished) {
            self.bytes -= finished.batch.bytes();
        }
        self.open.front().map(|offer| offer.after)
    }

    /// Whether the open offers must be stored now.
    pub fn is_overdue(&mut self, now: Instant) -> bool {
        self.first_open();
        let Some(due) = self.due() else { return false };
        let Some(read) = self.read() else { return true };
        let is_late = now >= due;
        if is_late {
            self.rest = Some((now + REST, read));
        }
        is_late
    }

    /// When the writer stops waiting for the reader. None if it waits for nothing.
    pub fn deadline(&self) -> Option<Instant> {
        self.due().or(self.catches_up_by)
    }

    /// When the open offers must be stored, unless the oldest has finished by then.
    fn due(&self) -> Option<Instant> {
        let oldest = self.open.front()?;
        let usual = oldest.at + self.patience;
        if self.last_job_offer.is_none_or(|last| last < oldest.after) {
            return Some(usual);
        }
        let (latest, may_wait) = (usual + JOB_PATIENCE, BRIEF_WAIT.saturating_sub(self.waited - oldest.waited));
        Some(self.full_since.map_or(latest, |since| (since + may_wait).clamp(usual, latest)))
    }

    /// Returns when the reader has done something that matters, or at the deadline. With no deadline it never returns,
    /// and so takes no wake-up from a writer that has replaced this one.
    pub async fn changed(&self) {
        let Some((link, deadline)) = self.link.as_ref().zip(self.deadline()) else {
            return std::future::pending().await;
        };
        tokio::select! { biased; () = link.to_writer.notified() => {}, () = sleep_until(deadline) => {} }
    }

    /// Ends all open offers. Every one must be stored, even if it is finished meanwhile: after a crash, an earlier one
    /// alone would be repeated after a later change.
    pub fn end(&mut self) -> Vec<Unfinished> {
        self.first_open();
        self.withdraw();
        let mut unfinished: Vec<Unfinished> = Vec::new();
        for Offer { batch, ticket, .. } in std::mem::take(&mut self.open) {
            let taken = self.link.clone().filter(|_| ticket.stage() != Stage::Withdrawn).map(|link| (link, ticket));
            match unfinished.last_mut() {
                Some(last) if last.taken.is_some() == taken.is_some() && last.batch.can_merge(&batch) => {
                    last.batch.merge(batch);
                    last.taken = taken;
                }
                _ => unfinished.push(Unfinished { batch, taken }),
            }
        }
        self.bytes = 0;
        unfinished
    }

    /// From the last, so that the reader cannot take one after it has skipped another.
    fn withdraw(&self) {
        self.open.iter().rev().for_each(|offer| _ = offer.ticket.change(Stage::Offered, Stage::Withdrawn));
    }
}

impl Drop for Offers {
    fn drop(&mut self) {
        self.withdraw();
    }
}

impl Unfinished {
    /// Call this before its messages are stored after that sequence.
    pub fn will_be_stored(&self, after: u64, messages: &[Bytes]) {
        if let Some((link, _)) = &self.taken {
            link.state().repeats.extend((after + 1..).zip(messages.iter().cloned()));
        }
    }

    pub fn is_stored(&self, sequence: u64) {
        if let Some((_, ticket)) = &self.taken {
            ticket.change(Stage::Taken, Stage::Stored(sequence));
        }
    }
}
