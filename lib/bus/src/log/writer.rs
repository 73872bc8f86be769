//! Writes one queue. One publish is in flight and the next batch fills meanwhile, so there is no linger timer.

use bytes::Bytes;
use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::{Instant, sleep_until},
};

use super::{
    PendingBatch,
    appender::Appender,
    direct::{Choice, MustStore, Offers},
    overflow::Overflow,
};
use crate::{Fault, Queue, owner::Session};

const WAITING_BATCHES: usize = 6;

pub(super) enum Outgoing {
    Events(PendingBatch),
    /// A message from another queue, forwarded unchanged.
    Stored(Bytes),
    /// The owner waits until the batches before this are confirmed, so open offers lose a job's extra time.
    Flush,
}

/// Proof that batches are stored, finished by the reader, or on record as skipped. Only the writer can make it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Confirmed {
    pub batches: u64,
    pub sequence: u64,
}

pub(super) struct Writer {
    appender: Appender,
    overflow: Option<Overflow>,
    batches: mpsc::Receiver<Outgoing>,
    offers: Offers,
    must_store: MustStore,
    /// Received, and not written yet.
    left_over: Option<Outgoing>,
    /// How many batches have been written.
    written: u64,
    confirmed: watch::Sender<Confirmed>,
}

/// A writer that takes batches, and has not looked at its queue yet.
pub(super) struct Unopened {
    session: Session,
    queue: Queue,
    is_shared: bool,
    batches: mpsc::Receiver<Outgoing>,
    confirmed: watch::Sender<Confirmed>,
}

impl Unopened {
    /// `is_shared` means that the owner writes other queues too.
    pub fn new(
        session: &Session,
        queue: &Queue,
        is_shared: bool,
    ) -> (Self, mpsc::Sender<Outgoing>, watch::Receiver<Confirmed>) {
        let (sender, batches) = mpsc::channel(WAITING_BATCHES);
        let (confirmed, watcher) = watch::channel(Confirmed { batches: 0, sequence: 0 });
        (Self { session: session.clone(), queue: queue.clone(), is_shared, batches, confirmed }, sender, watcher)
    }

    pub async fn open(self) -> Result<Writer, Fault> {
        let Self { session, queue, is_shared, batches, confirmed } = self;
        let appender = Appender::open(&session, &queue).await?;
        let overflow = Overflow::open(&appender).await?;
        session.bus.check_cursor(&queue, appender.sequence).await?;
        confirmed.send_replace(Confirmed { batches: 0, sequence: appender.sequence });
        let revision = session.deployed.revisions().iter().rfind(|revision| revision.number <= session.revision);
        let must_store = MustStore::of(&queue, revision.map_or(&session.deployed.plan, |revision| &revision.plan));
        let offers = Offers::new(session.bus.links.clone(), queue, is_shared, appender.sequence);
        Ok(Writer { appender, overflow, offers, must_store, batches, left_over: None, written: 0, confirmed })
    }

    /// Opens once it has a batch or a turn. It must open without a batch too, to resize the queue or to end a gap.
    pub async fn open_in_turn(mut self, turns: &Semaphore) -> Result<Writer, Fault> {
        let (left_over, _turn) = tokio::select! {
            first = self.batches.recv() => (first, None),
            turn = turns.acquire() => (None, turn.ok()),
        };
        // Boxed, so that the task does not keep the memory that opening takes.
        Ok(Writer { left_over, ..Box::pin(self.open()).await? })
    }
}

impl Writer {
    pub async fn run(mut self) -> Result<(), Fault> {
        loop {
            let tick = self.overflow.as_ref().and_then(Overflow::next_tick);
            let next = match self.left_over.take() {
                Some(left_over) => Some(left_over),
                None => tokio::select! {
                    biased;
                    received = self.batches.recv() => if received.is_some() { received } else { return Ok(()) },
                    () = self.offers.changed() => None,
                    () = async { sleep_until(tick.unwrap_or_else(Instant::now)).await }, if tick.is_some() => None,
                },
            };
            // Boxed, so that the writer of an idle queue takes little memory.
            Box::pin(self.step(next)).await?;
        }
    }

    async fn step(&mut self, next: Option<Outgoing>) -> Result<(), Fault> {
        if self.offers.is_overdue(Instant::now()) {
            self.store_offers().await?;
        }
        if let Some(next) = next {
            self.write(next).await?;
        }
        if let Some(overflow) = &mut self.overflow
            && !overflow.tick(&mut self.appender).await?
        {
            return Ok(());
        }
        self.confirm();
        Ok(())
    }

    fn confirm(&mut self) {
        let now =
            Confirmed { batches: self.offers.first_open().unwrap_or(self.written), sequence: self.appender.sequence };
        self.confirmed.send_if_modified(|known| std::mem::replace(known, now) != now);
    }

    async fn write(&mut self, next: Outgoing) -> Result<(), Fault> {
        let batch = match next {
            Outgoing::Events(batch) => batch,
            Outgoing::Stored(message) => return self.store(self.appender.refit(message)?).await,
            Outgoing::Flush => {
                self.offers.flush();
                return Ok(());
            }
        };
        let (sequence, now) = (self.appender.sequence, Instant::now());
        let must_store =
            self.must_store.includes(batch.events()) || self.overflow.as_ref().is_some_and(Overflow::may_skip);
        match if must_store { Choice::Store } else { self.offers.choose(&batch, sequence, now) } {
            Choice::Offer => {
                self.offers.offer(batch, self.appender.session.revision, (self.written, sequence), now);
                self.written += 1;
            }
            Choice::Wait => {
                self.left_over = Some(Outgoing::Events(batch));
                self.confirm();
                // The last offer may have just finished.
                if self.offers.deadline().is_some() {
                    self.offers.changed().await;
                }
            }
            Choice::Store => {
                let batch = self.merge_waiting(batch);
                self.store(self.appender.encode(batch.into_events())).await?;
            }
        }
        Ok(())
    }

    /// Adds the batches that wait behind this one, as far as they fit.
    fn merge_waiting(&mut self, mut batch: PendingBatch) -> PendingBatch {
        while self.left_over.is_none() {
            match self.batches.try_recv() {
                Ok(Outgoing::Events(next)) if batch.can_merge(&next) => {
                    batch.merge(next);
                    self.written += 1;
                }
                Ok(other) => self.left_over = Some(other),
                Err(_) => break,
            }
        }
        batch
    }

    async fn store(&mut self, messages: Vec<Bytes>) -> Result<(), Fault> {
        self.store_offers().await?;
        self.written += 1;
        match &mut self.overflow {
            Some(overflow) => overflow.write(&mut self.appender, messages).await,
            None => self.appender.append(&messages).await,
        }
    }

    async fn store_offers(&mut self) -> Result<(), Fault> {
        for unfinished in self.offers.end() {
            let messages = self.appender.encode(unfinished.batch.events().to_vec());
            unfinished.will_be_stored(self.appender.sequence, &messages);
            self.appender.append(&messages).await?;
            unfinished.is_stored(self.appender.sequence);
        }
        Ok(())
    }
}
