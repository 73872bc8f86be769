//! Lets a mirror remove what a scan did not select, unless that needs an operator's word.
//!
//! During the scan a mirror removes nothing, and may leave itself notes. At the end it lists its removals in a
//! [`SweepDraft`], and from then on calls [`Sweeps::carry_out`] now and then. That hands back the entries that are
//! allowed, which may be days later. So each entry must name the version that it removes, and spare any later write.
//! Notes and entries are stored in pages, so they take little memory and survive a crash.

mod decision;
mod draft;
mod recount;
mod tally;

use bytes::Bytes;
pub use draft::{Authorship, SweepDraft};
use opgate_config::Plan;
use opgate_proto::{
    bus::{Sweep, SweepPage},
    v1::{HeldSweep, Problem},
};

use self::decision::Next;
pub use self::recount::SweepRecount;
use super::Put;
use crate::{Bus, Failure, Fault, nats::Expect};

/// The sweeps of one sink, which has one at a time.
pub struct Sweeps<'b> {
    bus: &'b Bus,
    address: &'b str,
}

impl Bus {
    /// `address` is the sink's `route/sink`, by ids.
    pub fn sweeps<'b>(&'b self, address: &'b str) -> Sweeps<'b> {
        Sweeps { bus: self, address }
    }
}

impl Sweeps<'_> {
    /// Stores a note for the end of the scan. One with the same `id` is replaced.
    pub async fn note(&self, id: u128, note: Bytes) -> Result<(), Fault> {
        self.put(&format!("notes.{id:x}"), vec![note]).await
    }

    /// The next note after the position `after`, which starts at 0, and its own position.
    pub async fn next_note(&self, after: u64) -> Result<Option<(u64, Bytes)>, Fault> {
        Ok(self.next("notes.*", after).await?.map(|(at, mut entries)| (at, entries.pop().unwrap_or_default())))
    }

    pub async fn clear_notes(&self) -> Result<(), Fault> {
        self.bus.state().purge(&self.key("notes.*")).await
    }

    /// The sweep that waits for an operator under this plan, and why.
    pub async fn held(&self, plan: &Plan) -> Result<Option<(HeldSweep, Problem)>, Fault> {
        Ok(decision::held(&self.read().await?, plan, self.address))
    }

    /// The id of the sweep that is not over, held or not. Empty if there is none.
    pub async fn current(&self) -> Result<String, Fault> {
        Ok(self.read().await?.id)
    }

    pub async fn confirm(&self, id: &str) -> Result<(), Fault> {
        self.edit(id, |sweep| (sweep.is_confirmed, sweep.failure) = (true, String::new())).await
    }

    /// Ends a sweep, with whatever it has not removed.
    pub async fn cancel(&self, id: &str) -> Result<(), Fault> {
        if id.is_empty() {
            return Ok(());
        }
        self.edit(id, |sweep| *sweep = Sweep::default()).await?;
        self.bus.state().purge(&self.key(&format!("pages.{id}.>"))).await
    }

    /// Gives `remove` each page of entries that may be carried out now. A page comes again after a failure or a crash,
    /// and several replicas may call this at once.
    pub async fn carry_out<F>(&self, remove: impl Fn(Vec<Bytes>) -> F) -> Result<(), Failure>
    where
        F: Future<Output = Result<(), Failure>>,
    {
        loop {
            let sweep = self.read().await?;
            if sweep.id.is_empty() {
                return Ok(());
            }
            // The config that this process last saw may be older than the sweep's.
            let Some(deployed) = self.bus.load().await? else { return Ok(()) };
            let part = match decision::next(&sweep, &deployed.plan, self.address) {
                Next::Remove(part) => part,
                Next::Wait => return Ok(()),
                Next::End => return Ok(self.cancel(&sweep.id).await?),
            };
            let (pages, mut after) = (format!("pages.{}.{}.*", sweep.id, part.name()), 0);
            while let Some((at, entries)) = self.next(&pages, after).await? {
                if let Err(failure) = remove(entries).await {
                    if !failure.is_transient() {
                        self.edit(&sweep.id, |sweep| sweep.failure = failure.fault().to_string()).await?;
                    }
                    return Err(failure);
                }
                after = at;
            }
            self.edit(&sweep.id, |sweep| (*part.of(sweep), sweep.failure) = (None, String::new())).await?;
        }
    }

    async fn read(&self) -> Result<Sweep, Fault> {
        self.bus.records().read(&self.name()).await
    }

    /// Does nothing if another sweep has taken this one's place.
    async fn edit(&self, id: &str, edit: impl Fn(&mut Sweep)) -> Result<(), Fault> {
        let edit = |sweep: &mut Sweep| {
            if sweep.id == id {
                edit(sweep);
            }
        };
        self.bus.records().update(&self.name(), edit).await
    }

    async fn put(&self, key: &str, entries: Vec<Bytes>) -> Result<(), Fault> {
        match self.bus.state().put(&self.key(key), &SweepPage { entries }, Expect::Anything).await? {
            Put::At(_) => Ok(()),
            _ => Err(Fault::new("NATS has no room for what a scan would remove").fix("give its store more space")),
        }
    }

    async fn next(&self, filter: &str, after: u64) -> Result<Option<(u64, Vec<Bytes>)>, Fault> {
        let page = self.bus.state().next::<SweepPage>(&self.key(filter), after).await?;
        Ok(page.map(|page| (page.revision, page.value.entries)))
    }

    fn name(&self) -> String {
        format!("sweep {}", self.address)
    }

    fn key(&self, rest: &str) -> String {
        format!("sweep.{}.{rest}", hex::encode(self.address))
    }
}
