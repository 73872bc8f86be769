//! An owner's outputs and its position. The position is saved only behind what NATS has confirmed, and messages are
//! acked only after that, so a crash anywhere here repeats events and cannot skip them.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::future::try_join_all;
use opgate_event::Event;
use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    task::JoinSet,
};

use super::{
    Receipt, Saved,
    writer::{Confirmed, Load, Parcel, Writer},
};
use crate::{Fault, Queue, owner::Session};

/// Saves are at most this frequent, which bounds both their cost and what a crash repeats.
const SAVE_PAUSE: Duration = Duration::from_millis(50);
const WAITING_MARKS: usize = 1024;

pub(crate) enum Advance {
    Cursor(Receipt),
    Checkpoint(Bytes),
    /// The reader's next batch is of this later revision.
    Revision(u64),
    Settle(oneshot::Sender<()>),
}

/// An advance, and how many parcels each output must confirm first.
struct Mark {
    after: Vec<(usize, u64)>,
    advance: Advance,
}

pub(crate) struct Outlet {
    outputs: Vec<(mpsc::Sender<Load>, u64)>,
    /// The outputs written since the last mark.
    written: Vec<(usize, u64)>,
    marks: mpsc::Sender<Mark>,
    hurry: Arc<Notify>,
    tasks: JoinSet<Result<(), Fault>>,
    failure: Option<Fault>,
}

impl Outlet {
    pub async fn open(session: &Session, mut saved: Saved, queues: &[Queue]) -> Result<Self, Fault> {
        let (mut tasks, mut outputs, mut confirmed) = (JoinSet::new(), Vec::new(), Vec::new());
        for (writer, sender, watcher) in try_join_all(queues.iter().map(|queue| Writer::open(session, queue))).await? {
            tasks.spawn(session.tenure.guard(writer.run()));
            outputs.push((sender, 0));
            confirmed.push(watcher);
        }
        if !saved.position.checkpoint.is_empty() {
            saved.position.sequence = confirmed[0].borrow().sequence;
        }
        let (marks, waiting) = mpsc::channel(WAITING_MARKS);
        let hurry = Arc::new(Notify::new());
        let saver = Saver { session: session.clone(), saved, confirmed, marks: waiting, hurry: hurry.clone() };
        tasks.spawn(session.tenure.guard(saver.run()));
        Ok(Self { outputs, written: Vec::new(), marks, hurry, tasks, failure: None })
    }

    /// Waits for room in the writer of `queues[output]`.
    pub async fn send(&mut self, output: usize, events: Vec<Event>) -> Result<(), Fault> {
        for parcel in Parcel::cut(events) {
            self.load(output, Load::Events(parcel)).await?;
        }
        Ok(())
    }

    /// The same for a message that was read from another queue, and carries this session's revision.
    pub async fn pass_on(&mut self, output: usize, message: Bytes) -> Result<(), Fault> {
        self.load(output, Load::Stored(message)).await
    }

    async fn load(&mut self, output: usize, load: Load) -> Result<(), Fault> {
        let (sender, sent) = &mut self.outputs[output];
        if sender.send(load).await.is_err() {
            return Err(self.failed().await);
        }
        *sent += 1;
        self.written.push((output, *sent));
        Ok(())
    }

    /// Takes effect once everything sent so far is confirmed.
    pub async fn advance(&mut self, advance: Advance) -> Result<(), Fault> {
        if let Ok(room) = self.marks.reserve().await {
            room.send(Mark { after: std::mem::take(&mut self.written), advance });
            return Ok(());
        }
        Err(self.failed().await)
    }

    /// Returns once everything sent is confirmed and every advance is saved.
    pub async fn settle(&mut self) -> Result<(), Fault> {
        let (done, settled) = oneshot::channel();
        self.advance(Advance::Settle(done)).await?;
        self.hurry.notify_one();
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
    marks: mpsc::Receiver<Mark>,
    hurry: Arc<Notify>,
}

impl Saver {
    /// Ends with no error of its own if a writer has failed.
    async fn run(mut self) -> Result<(), Fault> {
        self.saved.save(&self.session).await?;
        let mut next = None;
        loop {
            let first = if next.is_some() { next.take() } else { self.marks.recv().await };
            let Some(first) = first else { return Ok(()) };
            for &(output, parcels) in &first.after {
                if self.confirmed[output].wait_for(|confirmed| confirmed.parcels >= parcels).await.is_err() {
                    return Ok(());
                }
            }
            let mut advances = vec![first.advance];
            while let Ok(mark) = self.marks.try_recv() {
                if mark.after.iter().any(|&(output, parcels)| self.confirmed[output].borrow().parcels < parcels) {
                    next = Some(mark);
                    break;
                }
                advances.push(mark.advance);
            }
            self.save(advances).await?;
            drop(tokio::time::timeout(SAVE_PAUSE, self.hurry.notified()).await);
        }
    }

    async fn save(&mut self, advances: Vec<Advance>) -> Result<(), Fault> {
        let position = &mut self.saved.position;
        for advance in &advances {
            match advance {
                Advance::Cursor(receipt) => position.sequence = position.sequence.max(receipt.sequence()),
                Advance::Checkpoint(checkpoint) => {
                    (position.checkpoint, position.revision) = (checkpoint.clone(), self.session.revision);
                    position.sequence = self.confirmed[0].borrow().sequence;
                }
                Advance::Revision(revision) => position.revision = *revision,
                Advance::Settle(_) => {}
            }
        }
        self.saved.save(&self.session).await?;
        for advance in advances {
            match advance {
                Advance::Cursor(receipt) => receipt.ack(&self.session.bus).await,
                Advance::Checkpoint(_) | Advance::Revision(_) => {}
                Advance::Settle(done) => _ = done.send(()),
            }
        }
        Ok(())
    }
}
