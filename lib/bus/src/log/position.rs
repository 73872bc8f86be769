//! An owner's saved position: a reader's cursor, or a tailer's checkpoint.

use opgate_proto::bus::{Gap, Position};

use crate::{Bus, Fault, Queue, UnitId, nats::Expect, owner::Session, store::Put};

const MAX_GAPS: usize = 10;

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
        Ok(saved)
    }

    /// Saves by compare-and-set, so that a former owner cannot move the position.
    pub async fn save(&mut self, session: &Session) -> Result<(), Fault> {
        if self.position == self.stored {
            return Ok(());
        }
        match session.bus.positions().put(&session.unit.token(), &self.position, Expect::Subject(self.revision)).await?
        {
            Put::At(revision) => (self.revision, self.stored) = (revision, self.position.clone()),
            Put::Conflict | Put::Full => return Err(Fault::new("another replica moved the saved position")),
        }
        Ok(())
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
    pub(crate) async fn position(&self, unit: &UnitId) -> Result<Option<Position>, Fault> {
        Ok(self.positions().get(&unit.token()).await?.map(|entry| entry.value))
    }
}
