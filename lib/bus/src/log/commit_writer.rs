//! Writes an owner's outputs and saves its position. The position is saved only after NATS has confirmed the writes
//! before it, and messages are acked only after that. So a crash anywhere here repeats events and cannot skip them.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::future::try_join_all;
use opgate_event::Event;
use tokio::{
    sync::{Notify, Semaphore, mpsc, oneshot, watch},
    task::JoinSet,
    time::{Instant, timeout_at},
};

use super::{
    ParkedChanges, PendingBatch, Receipt, Saved, requeued,
    writer::{Confirmed, Outgoing, Unopened},
};
use crate::{Fault, Queue, owner::Session};

/// The minimum time between saves. It trades the cost of saving against how much a crash repeats.
const SAVE_PAUSE: Duration = Duration::from_millis(50);
/// The outcomes of recent events are saved this often, if nothing else is.
const RECENT_PAUSE: Duration = Duration::from_secs(1);
const WAITING_ADVANCES: usize = 1024;
/// Opening a queue takes several requests. An owner waits only for its first few, so that a new config does not pause a
/// source with many routes. The others open when they get a batch, or else a few at a time.
const OPENED_FIRST: usize = 16;
const BACKGROUND_OPENS: usize = 2;

pub(crate) enum Advance {
    Cursor(Receipt),
    Checkpoint(Bytes),
    /// The reader's next batch is of this later revision.
    Revision(u64),
    Parked(ParkedChanges),
    /// The batch with this number, which a holding step released, is finished.
    Released(u64),
    /// The holding step has nothing left to release.
    HoldClosed,
    Flush(oneshot::Sender<()>),
}

/// An advance, and how many batches each output must confirm first.
struct PendingAdvance {
    after: Vec<(usize, u64)>,
    advance: Advance,
}

pub(crate) struct CommitWriter {
    outputs: Vec<(mpsc::Sender<Outgoing>, u64)>,
    confirmed: Vec<watch::Receiver<Confirmed>>,
    /// The outputs written since the last advance.
    written: Vec<(usize, u64)>,
    advances_waiting: mpsc::Sender<PendingAdvance>,
    /// Set while the position must not move. See [`Self::hold`].
    held: Option<Vec<Advance>>,
    save_now: Arc<Notify>,
    tasks: JoinSet<Result<(), Fault>>,
    failure: Option<Fault>,
}

impl CommitWriter {
    pub async fn open(session: &Session, mut saved: Saved, queues: &[Queue]) -> Result<Self, Fault> {
        let (mut tasks, mut outputs, mut confirmed) = (JoinSet::new(), Vec::new(), Vec::new());
        let mut unopened = Vec::new();
        for queue in queues {
            let (writer, sender, watcher) = Unopened::new(session, queue, queues.len() > 1);
            unopened.push(writer);
            outputs.push((sender, 0));
            confirmed.push(watcher);
        }
        let turns = Arc::new(Semaphore::new(BACKGROUND_OPENS));
        for writer in unopened.split_off(OPENED_FIRST.min(queues.len())) {
            let turns = turns.clone();
            tasks.spawn(session.lease_deadline.guard(async move { writer.open_in_turn(&turns).await?.run().await }));
        }
        for writer in try_join_all(unopened.into_iter().map(Unopened::open)).await? {
            tasks.spawn(session.lease_deadline.guard(writer.run()));
        }
        if !saved.position.checkpoint.is_empty() {
            saved.position.sequence = confirmed[0].borrow().sequence;
        }
        let (advances_waiting, waiting) = mpsc::channel(WAITING_ADVANCES);
        let save_now = Arc::new(Notify::new());
        let saver = Saver {
            session: session.clone(),
            saved,
            confirmed: confirmed.clone(),
            advances_waiting: waiting,
            save_now: save_now.clone(),
        };
        tasks.spawn(session.lease_deadline.guard(saver.run()));
        Ok(Self {
            outputs,
            confirmed,
            written: Vec::new(),
            advances_waiting,
            held: None,
            save_now,
            tasks,
            failure: None,
        })
    }

    /// How many batches were sent to `queues[output]`, and how many of them are confirmed.
    pub fn progress(&self, output: usize) -> (u64, u64) {
        (self.outputs[output].1, self.confirmed[output].borrow().batches)
    }

    /// Waits for room in the writer of `queues[output]`.
    pub async fn send(&mut self, output: usize, events: Vec<Event>) -> Result<(), Fault> {
        for pending in PendingBatch::cut(events) {
            self.load(output, Outgoing::Events(pending)).await?;
        }
        Ok(())
    }

    /// Like [`Self::send`], for a message that was read from another queue and carries this session's revision.
    pub async fn forward_stored(&mut self, output: usize, message: Bytes) -> Result<(), Fault> {
        self.load(output, Outgoing::Stored(message)).await
    }

    async fn load(&mut self, output: usize, load: Outgoing) -> Result<(), Fault> {
        let (sender, sent) = &mut self.outputs[output];
        if sender.send(load).await.is_err() {
            return Err(self.failed().await);
        }
        *sent += 1;
        self.written.push((output, *sent));
        Ok(())
    }

    /// Queues a change of position, which is saved once everything sent so far is confirmed.
    pub async fn advance(&mut self, advance: Advance) -> Result<(), Fault> {
        if let Some(held) = self.held.as_mut().filter(|_| !matches!(advance, Advance::Flush(_))) {
            held.push(advance);
            return Ok(());
        }
        let owner_waits = matches!(advance, Advance::Flush(_)) || self.advances_waiting.capacity() == 0;
        // An owner's only output gives a job's offers extra time, so its writer must learn that the owner waits.
        // A writer that has ended is reported by `failed`.
        if owner_waits && let [(writer, _)] = &self.outputs[..] {
            drop(writer.send(Outgoing::Flush).await);
        }
        if let Ok(room) = self.advances_waiting.reserve().await {
            room.send(PendingAdvance { after: std::mem::take(&mut self.written), advance });
            return Ok(());
        }
        Err(self.failed().await)
    }

    /// Keeps all further advances back until [`Self::release`], because an event before them is only in memory.
    pub fn hold(&mut self) {
        self.held.get_or_insert_default();
    }

    /// Saves the advances that were held, if any.
    pub async fn release(&mut self) -> Result<(), Fault> {
        let Some(held) = self.held.take() else { return Ok(()) };
        for advance in held {
            self.advance(advance).await?;
        }
        self.flush().await
    }

    /// Returns once everything sent is confirmed and every advance is saved, except those that are held.
    pub async fn flush(&mut self) -> Result<(), Fault> {
        let (done, settled) = oneshot::channel();
        self.advance(Advance::Flush(done)).await?;
        self.save_now.notify_one();
        if settled.await.is_ok() { Ok(()) } else { Err(self.failed().await) }
    }

    /// Returns when a write or a save has failed. The owner must then start again from its saved position.
    pub async fn failed(&mut self) -> Fault {
        while self.failure.is_none() {
            self.failure = match self.tasks.join_next().await {
                Some(Ok(ended)) => ended.err(),
                Some(Err(panic)) => Some(Fault::new(panic)),
                None => Some(Fault::new("the outputs closed")),
            };
        }
        self.failure.clone().expect("the loop ends on a failure")
    }
}

struct Saver {
    session: Session,
    saved: Saved,
    confirmed: Vec<watch::Receiver<Confirmed>>,
    advances_waiting: mpsc::Receiver<PendingAdvance>,
    save_now: Arc<Notify>,
}

impl Saver {
    /// Returns Ok if a writer has failed, since the writer's own task reports the error.
    async fn run(mut self) -> Result<(), Fault> {
        self.saved.save(&self.session).await?;
        let (mut next, mut recent_due) = (None, None);
        loop {
            if recent_due.take_if(|due| *due <= Instant::now()).is_some() {
                self.saved.position.recent = self.session.reporter.recent();
                self.saved.save(&self.session).await?;
            }
            let first = match (next.take(), recent_due) {
                (Some(next), _) => Ok(Some(next)),
                (None, Some(due)) => timeout_at(due, self.advances_waiting.recv()).await,
                (None, None) => Ok(self.advances_waiting.recv().await),
            };
            let Ok(first) = first else { continue };
            let Some(first) = first else { return Ok(()) };
            for &(output, batches) in &first.after {
                if self.confirmed[output].wait_for(|confirmed| confirmed.batches >= batches).await.is_err() {
                    return Ok(());
                }
            }
            let mut advances = vec![first.advance];
            while let Ok(pending) = self.advances_waiting.try_recv() {
                if pending.after.iter().any(|&(output, batches)| self.confirmed[output].borrow().batches < batches) {
                    next = Some(pending);
                    break;
                }
                advances.push(pending.advance);
            }
            // Batches that were never stored do not move the position, and their writer is waiting for them.
            if !self.save(advances).await? {
                recent_due.get_or_insert_with(|| Instant::now() + RECENT_PAUSE);
                continue;
            }
            // A long list of parked documents makes each save large.
            let pause = SAVE_PAUSE * (1 + self.saved.position.parked.len() as u32 / 500);
            drop(tokio::time::timeout(pause, self.save_now.notified()).await);
        }
    }

    /// False if the position has not moved.
    async fn save(&mut self, advances: Vec<Advance>) -> Result<bool, Fault> {
        let mut done = Vec::new();
        for advance in &advances {
            let position = &mut self.saved.position;
            match advance {
                Advance::Cursor(Receipt::Stored(sequence, _)) => position.sequence = position.sequence.max(*sequence),
                Advance::Cursor(Receipt::Direct(ticket)) => {
                    position.sequence = position.sequence.max(ticket.sequence())
                }
                Advance::Cursor(Receipt::Requeued(stored_at)) => {
                    requeued::advance(position);
                    let changes = ParkedChanges { is_lost: stored_at.is_none(), ..ParkedChanges::default() };
                    self.saved.change_parked(&self.session, &changes);
                    done.extend(stored_at.iter().flatten());
                }
                Advance::Checkpoint(checkpoint) => {
                    (position.checkpoint, position.revision) = (checkpoint.clone(), self.session.revision);
                    position.sequence = self.confirmed[0].borrow().sequence;
                }
                Advance::Revision(revision) => position.revision = *revision,
                Advance::Parked(changes) => {
                    self.saved.change_parked(&self.session, changes);
                    done.extend(&changes.done);
                }
                Advance::Released(number) => position.released = position.released.max(*number),
                Advance::HoldClosed => position.hold.clear(),
                Advance::Flush(_) => {}
            }
        }
        let has_moved = self.saved.has_changed();
        if has_moved || advances.iter().any(|advance| matches!(advance, Advance::Flush(_))) {
            self.saved.position.recent = self.session.reporter.recent();
            self.saved.save(&self.session).await?;
        }
        for advance in advances {
            match advance {
                Advance::Cursor(receipt) => receipt.ack(&self.session.bus).await,
                Advance::Checkpoint(_) | Advance::Revision(_) | Advance::Parked(_) => {}
                Advance::Released(_) | Advance::HoldClosed => {}
                Advance::Flush(done) => _ = done.send(()),
            }
        }
        self.saved.remove_parked(&self.session, done).await?;
        Ok(has_moved)
    }
}
