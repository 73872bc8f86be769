//! Lists and counts what a scan would remove.

use bytes::Bytes;
use opgate_proto::bus::{Sweep, SweepPart};

use super::{
    Sweeps,
    tally::{self, Shares},
};
use crate::{Fault, now_ms};

const PAGE_BYTES: usize = 256 << 10;

/// Whether the sink can show that it wrote a document.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Authorship {
    Own,
    /// It is removed only once an operator confirms, and after all of the sink's own.
    Unproven,
}

impl Authorship {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Own => "own",
            Self::Unproven => "unproven",
        }
    }

    pub(super) fn of(self, sweep: &mut Sweep) -> &mut Option<SweepPart> {
        match self {
            Self::Own => &mut sweep.own,
            Self::Unproven => &mut sweep.unproven,
        }
    }
}

/// A sweep that has no effect until it is stored.
pub struct SweepDraft<'b> {
    sweeps: Sweeps<'b>,
    sweep: Sweep,
    /// For each authorship, the entries that are not stored yet, and their bytes.
    open: [(Vec<Bytes>, usize); 2],
    pages: u64,
    shares: Shares,
}

impl<'b> Sweeps<'b> {
    /// Begins a sweep, and ends the one before. `scan_key` is that of the config which the scan ran with.
    pub async fn draft(self, scan_key: u64) -> Result<SweepDraft<'b>, Fault> {
        self.cancel(&self.current().await?).await?;
        // A crash may have left the pages of a draft.
        self.bus.state().purge(&self.key("pages.>")).await?;
        let id = format!("{:012x}", fastrand::u64(..1 << 48));
        let sweep = Sweep { id, scan_key, ..Sweep::default() };
        Ok(SweepDraft { sweeps: self, sweep, open: Default::default(), pages: 0, shares: Shares::default() })
    }
}

impl SweepDraft<'_> {
    /// States how many documents one index or collection of the mirror holds.
    pub fn measure(&mut self, place: &str, total: u64) {
        self.shares.measure(place, total);
    }

    /// Adds the removal of the document that users know as `id`.
    pub async fn remove(&mut self, place: &str, id: &str, authorship: Authorship, entry: Bytes) -> Result<(), Fault> {
        tally::count(authorship.of(&mut self.sweep).get_or_insert_default(), id);
        self.shares.add(place);
        self.then(authorship, entry).await
    }

    /// Adds an entry that removes no document, such as the sink's own bookkeeping. It follows the earlier ones.
    pub async fn then(&mut self, authorship: Authorship, entry: Bytes) -> Result<(), Fault> {
        authorship.of(&mut self.sweep).get_or_insert_default();
        let (entries, bytes) = &mut self.open[authorship as usize];
        *bytes += entry.len();
        entries.push(entry);
        if *bytes >= PAGE_BYTES { self.flush(authorship).await } else { Ok(()) }
    }

    /// Returns how many documents it would remove.
    pub async fn store(mut self) -> Result<u64, Fault> {
        self.flush(Authorship::Own).await?;
        self.flush(Authorship::Unproven).await?;
        let ((count, total), (worst_count, worst_total)) = (self.shares.whole(), self.shares.worst());
        let sweep = Sweep { total, worst_count, worst_total, time: now_ms(), ..self.sweep };
        self.sweeps.bus.records().update(&self.sweeps.name(), |stored: &mut Sweep| stored.clone_from(&sweep)).await?;
        Ok(count)
    }

    async fn flush(&mut self, authorship: Authorship) -> Result<(), Fault> {
        let (entries, _) = std::mem::take(&mut self.open[authorship as usize]);
        if entries.is_empty() {
            return Ok(());
        }
        self.pages += 1;
        self.sweeps.put(&format!("pages.{}.{}.{}", self.sweep.id, authorship.name(), self.pages), entries).await
    }
}
