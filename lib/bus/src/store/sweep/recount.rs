//! Counts a held sweep again, without the documents that the sink has written since the scan.

use bytes::Bytes;
use opgate_proto::bus::{Sweep, SweepPart};

use super::{
    Authorship, Sweeps,
    tally::{Shares, count, millionths},
};
use crate::Fault;

/// The mirror reads each page, and keeps the entries that still count.
pub struct SweepRecount<'b> {
    sweeps: Sweeps<'b>,
    sweep: Sweep,
    /// The part that is being read, and the position in it.
    reading: (Authorship, u64),
    own: SweepPart,
    shares: Shares,
}

impl<'b> Sweeps<'b> {
    /// None unless some of the sink's own documents wait to be removed.
    pub async fn recount(self) -> Result<Option<SweepRecount<'b>>, Fault> {
        let sweep = self.read().await?;
        let waits = sweep.own.as_ref().is_some_and(|own| own.count > 0) && !sweep.is_confirmed;
        let (reading, own, shares) = ((Authorship::Own, 0), SweepPart::default(), Shares::default());
        Ok(waits.then_some(SweepRecount { sweeps: self, sweep, reading, own, shares }))
    }
}

impl SweepRecount<'_> {
    pub async fn next_page(&mut self) -> Result<Option<(Authorship, Vec<Bytes>)>, Fault> {
        loop {
            let (part, after) = self.reading;
            match self.sweeps.next(&format!("pages.{}.{}.*", self.sweep.id, part.name()), after).await? {
                Some((at, entries)) => {
                    self.reading.1 = at;
                    return Ok(Some((part, entries)));
                }
                None if part == Authorship::Own => self.reading = (Authorship::Unproven, 0),
                None => return Ok(None),
            }
        }
    }

    /// Counts an entry of the last page.
    pub fn keep(&mut self, place: &str, id: &str) {
        self.shares.add(place);
        if self.reading.0 == Authorship::Own {
            count(&mut self.own, id);
        }
    }

    /// States how many documents a place holds. What the mirror has gained since the scan does not count.
    pub fn measure(&mut self, place: &str, total: u64) {
        self.shares.measure(place, total.min(self.sweep.total));
    }

    /// The sweep goes ahead if `max_sweep` now allows it.
    pub async fn store(self) -> Result<(), Fault> {
        let amend = |sweep: &mut Sweep| {
            let Some(own) = sweep.own.as_mut().filter(|own| own.count > self.own.count) else { return };
            own.clone_from(&self.own);
            let shares = [(sweep.worst_count, sweep.worst_total), self.shares.worst()];
            (sweep.worst_count, sweep.worst_total) = shares.into_iter().min_by_key(millionths).unwrap_or_default();
        };
        self.sweeps.edit(&self.sweep.id, amend).await
    }
}
