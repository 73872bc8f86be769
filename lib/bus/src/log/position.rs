//! An owner's saved position: a reader's cursor, or a tailer's checkpoint.

use std::collections::HashMap;

use opgate_proto::bus::{Backlog, Gap, Position};

use crate::{Bus, Fault, Queue, UnitId, nats::Expect, owner::Session, store::Put};

const MAX_GAPS: usize = 10;

/// Changes to a reader's list of parked events.
#[derive(Default)]
pub(crate) struct ParkedChanges {
    /// One with no messages has ended.
    pub backlogs: HashMap<u64, Backlog>,
    /// Where the messages that are done are stored. They are removed once this is saved.
    pub done: Vec<u64>,
    /// A message was missing.
    pub is_lost: bool,
}

pub(crate) struct Saved {
    pub position: Position,
    /// The position as last stored in the bucket.
    stored: Position,
    revision: u64,
}

impl Saved {
    /// A damaged position is an error. It is never treated as a missing one.
    pub async fn load(session: &Session) -> Result<Self, Fault> {
        let entry = session.bus.positions().get::<Position>(&session.unit.token()).await?;
        let (position, revision) = entry.map(|entry| (entry.value, entry.revision)).unwrap_or_default();
        let saved = Self { stored: position.clone(), position, revision };
        saved.report_gaps(session);
        session.reporter.restore_recent(saved.position.recent.as_ref());
        Ok(saved)
    }

    pub fn has_changed(&self) -> bool {
        self.position != self.stored
    }

    /// Saves by compare-and-set, so that a former owner cannot move the position.
    pub async fn save(&mut self, session: &Session) -> Result<(), Fault> {
        if !self.has_changed() {
            return Ok(());
        }
        // A build that knows only format 1 would ignore the parked events, and so lose them.
        let bucket = session.bus.positions().in_format(if self.position.has_parked() { 2 } else { 1 });
        match bucket.put(&session.unit.token(), &self.position, Expect::Subject(self.revision)).await? {
            Put::At(revision) => (self.revision, self.stored) = (revision, self.position.clone()),
            Put::Conflict | Put::Full => return Err(Fault::new("another replica moved the saved position")),
        }
        Ok(())
    }

    pub fn change_parked(&mut self, session: &Session, changes: &ParkedChanges) {
        for (key, backlog) in &changes.backlogs {
            match backlog.messages {
                0 => self.position.parked.remove(key),
                _ => self.position.parked.insert(*key, *backlog),
            };
        }
        if let (true, UnitId::Queue(queue)) = (changes.is_lost, &session.unit) {
            self.record_gap(session, queue);
        }
    }

    /// Removes parked messages that the saved position no longer lists.
    pub async fn remove_parked(&self, session: &Session, done: Vec<u64>) -> Result<(), Fault> {
        let (Some(&last), UnitId::Queue(queue)) = (done.iter().max(), &session.unit) else { return Ok(()) };
        let store = session.bus.parked_events(queue);
        if self.position.has_parked() { store.remove(done).await } else { store.remove_up_to(last).await }
    }

    /// Records that NATS lost messages. They cannot be recovered, so the owner goes on and status shows the gap.
    pub fn record_gap(&mut self, session: &Session, queue: &Queue) {
        let fault = Fault::new(format!("NATS lost messages that it had confirmed for the queue {queue}")).fix(
            "read the source again from before now with `opgate seek`, and give NATS replicas or `sync_interval: always`",
        );
        let gaps = &mut self.position.gaps;
        gaps.push(Gap { cause: fault.cause().to_owned(), fix: fault.remedy().to_owned(), time: crate::now_ms() });
        gaps.drain(..gaps.len().saturating_sub(MAX_GAPS));
        tracing::error!(unit = %session.unit, "{fault}");
        self.report_gaps(session);
    }

    fn report_gaps(&self, session: &Session) {
        session.reporter.gaps(&[self.position.gaps.clone(), session.deployed.gaps_of(&session.unit)].concat());
    }
}

impl Bus {
    /// Fails while the reader's cursor is beyond `sequence`, the queue's last. A full disk or a power cut can set a
    /// stream's sequence back. The reader would then skip new messages, unless it first moves its cursor back too.
    pub(super) async fn check_cursor(&self, queue: &Queue, sequence: u64) -> Result<(), Fault> {
        let cursor = self.position(&UnitId::Queue(queue.clone())).await?.map_or(0, |position| position.sequence);
        if cursor > sequence && self.last_sequence(queue, cursor).await?.lost_data {
            return Err(Fault::new(format!(
                "NATS lost the end of the queue {queue}, whose reader must notice that first"
            ))
            .fix("this passes once that reader runs; if its route is paused, resume it"));
        }
        Ok(())
    }

    pub(crate) async fn position(&self, unit: &UnitId) -> Result<Option<Position>, Fault> {
        Ok(self.positions().get(&unit.token()).await?.map(|entry| entry.value))
    }
}
