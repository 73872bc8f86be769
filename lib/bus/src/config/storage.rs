//! Reads and writes the stored config, which every process follows.

use std::{sync::Arc, time::Duration};

use opgate_proto::bus::{Deployment, Earlier};
use prost::Message;

use super::{Deployed, Revision};
use crate::{Bus, Fault, nats::Expect, store::Put};

const KEY: &str = "config";
const EARLIER: &str = "earlier-config.";
const POLL: Duration = Duration::from_millis(500);
/// The first release reads a config only if it fits in one message under NATS's default `max_payload`.
const MAX_BYTES: usize = 1000 << 10;

impl Bus {
    /// The config that this process last saw. Does no I/O.
    pub fn deployed(&self) -> Result<Arc<Deployed>, Fault> {
        self.deployed.borrow().clone()
    }

    /// The config as it is stored now.
    pub async fn load(&self) -> Result<Option<Arc<Deployed>>, Fault> {
        loop {
            let Some(entry) = self.state().get::<Deployment>(KEY).await? else { return Ok(None) };
            let known = self.deployed().ok();
            if known.as_ref().is_some_and(|known| known.stored_at == entry.revision) {
                return Ok(known);
            }
            if !entry.value.draining.is_empty() {
                self.migrate_draining(entry.value, entry.revision).await?;
                continue;
            }
            let deployed = match self.check(entry.value, known.as_deref()).await {
                Ok(deployed) => deployed,
                // An earlier revision may have been deleted since the record was read.
                Err(_)
                    if self.state().get::<Deployment>(KEY).await?.is_some_and(|now| now.revision != entry.revision) =>
                {
                    continue;
                }
                Err(fault) => return Err(fault),
            };
            return Ok(Some(self.adopt(deployed, entry.revision)));
        }
    }

    /// Makes a stored config the one that this process follows, unless it knows a later one.
    fn adopt(&self, mut deployed: Deployed, stored_at: u64) -> Arc<Deployed> {
        deployed.stored_at = stored_at;
        let deployed = Arc::new(deployed);
        self.deployed.send_if_modified(|known| {
            // The nodes of a NATS 2.9 cluster can number one key differently, so a later config counts in any case.
            let newer = !known
                .as_ref()
                .is_ok_and(|known| known.stored_at >= deployed.stored_at && known.revision() >= deployed.revision());
            if newer {
                *known = Ok(deployed.clone());
            }
            newer
        });
        deployed
    }

    /// Checks a record that may not be stored yet. Revisions that `known` has are not read or checked again.
    pub async fn check(&self, record: Deployment, known: Option<&Deployed>) -> Result<Deployed, Fault> {
        if record.encoded_len() > MAX_BYTES {
            return Err(Fault::new("the config and its scripts are over 1000 KiB").fix("shorten the scripts"));
        }
        let mut revisions = Vec::new();
        for earlier in &record.earlier {
            let mut known = known.iter().flat_map(|known| known.revisions());
            revisions.push(match known.find(|revision| revision.number == earlier.revision) {
                Some(revision) => revision.as_earlier(earlier),
                None => self.read_earlier(earlier.revision).await??.as_earlier(earlier),
            });
        }
        let same = known.filter(|known| Revision::is_same(&known.record, &record));
        let newest = match same.and_then(|known| known.revisions().last()) {
            Some(revision) => revision.clone(),
            // A large config takes long enough to delay the events of other tasks.
            None => tokio::task::block_in_place(|| Revision::check(&record))?,
        };
        Ok(Deployed::new(record, revisions, newest))
    }

    /// Stores a checked config unless the config has changed since `previous` was loaded.
    pub async fn store(&self, new: Deployed, previous: Option<&Deployed>) -> Result<bool, Fault> {
        if let Some(previous) = previous.filter(|previous| is_kept(&new.record, previous.revision())) {
            // A record from the first release has no variable values, so they are added here.
            let bundle = serde_json::json!(previous.source()).to_string().into();
            self.write_earlier(&Deployment { bundle, ..previous.record.clone() }).await?;
        }
        self.swap(new, previous.map_or(0, |previous| previous.stored_at)).await
    }

    /// The stored record and its fault, if [`Self::load`] fails because of the record and not because of NATS.
    pub async fn unusable_config(&self) -> Result<Option<(Deployment, Fault)>, Fault> {
        let Some(entry) = self.state().get::<Deployment>(KEY).await? else { return Ok(None) };
        let mut fault = Revision::check(&entry.value).err();
        for earlier in &entry.value.earlier {
            let read = self.read_earlier(earlier.revision).await?;
            fault = fault.or(read.err());
        }
        // An earlier revision may have been deleted since the record was read.
        let is_current = self.state().get::<Deployment>(KEY).await?.is_some_and(|now| now.revision == entry.revision);
        Ok(fault.filter(|_| is_current).map(|fault| (entry.value, fault)))
    }

    /// Stores a checked config unless the stored one is no longer `unusable`.
    pub async fn store_over(&self, new: Deployed, unusable: &Deployment) -> Result<bool, Fault> {
        match self.state().get::<Deployment>(KEY).await?.filter(|entry| entry.value == *unusable) {
            Some(entry) => self.swap(new, entry.revision).await,
            None => Ok(false),
        }
    }

    /// `stored_at` is the revision that the key must still have, or 0.
    async fn swap(&self, new: Deployed, stored_at: u64) -> Result<bool, Fault> {
        let stored = match self.state().put(KEY, &new.record, Expect::Subject(stored_at)).await? {
            // Before the notification, which would make this process check the config again.
            Put::At(stored_at) => Some(self.adopt(new, stored_at)),
            Put::Conflict | Put::Full => None,
        };
        self.notify().await;
        let Some(stored) = stored else { return Ok(false) };
        self.delete_earlier(&stored.record).await.map(|()| true)
    }

    /// Deletes every revision before this record's that it does not keep, including those that a crash left behind.
    async fn delete_earlier(&self, record: &Deployment) -> Result<(), Fault> {
        for key in self.state().keys(&format!("{EARLIER}*")).await? {
            let number = key.strip_prefix(EARLIER).and_then(|number| number.parse().ok());
            if number.is_some_and(|number| number < record.revision && !is_kept(record, number)) {
                self.state().purge(&key).await?;
            }
        }
        Ok(())
    }

    /// Changes the stored record, retrying if another process changes it meanwhile. Returns the resulting revision.
    pub async fn amend(&self, change: impl Fn(&Deployed, &mut Deployment) -> Result<(), Fault>) -> Result<u64, Fault> {
        loop {
            let current = self.load().await?.ok_or_else(Deployed::missing)?;
            let mut record = current.record.clone();
            change(&current, &mut record)?;
            if record == current.record {
                return Ok(record.revision);
            }
            let checked = self.check(record, Some(&current)).await?;
            let revision = checked.revision();
            if self.store(checked, Some(&current)).await? {
                return Ok(revision);
            }
        }
    }

    pub(crate) async fn follow_deployment(self) {
        let (mut ticker, mut said) = (self.ticker(POLL), None);
        loop {
            let fault = self.load_if_changed().await.err();
            if let Some(new) = fault.as_ref().filter(|_| fault != said && !self.shutdown().is_cancelled()) {
                tracing::warn!("cannot read the config: {new}");
                // Until a config has been read, this is why the process is not ready.
                self.deployed.send_if_modified(|known| known.as_mut().map_err(|why| *why = new.clone()).is_err());
            }
            said = fault;
            ticker.tick_aligned().await;
        }
    }

    /// Spares NATS from sending a large config twice a second.
    async fn load_if_changed(&self) -> Result<(), Fault> {
        if let Ok(known) = self.deployed()
            && self.state().next::<Deployment>(KEY, known.stored_at).await?.is_none()
        {
            return Ok(());
        }
        if self.load().await?.is_none()
            && self.deployed().is_err()
            && let Some(fault) = self.missing_config().await?
        {
            return Err(fault);
        }
        Ok(())
    }

    /// The outer error comes from NATS, and the inner one says why the revision cannot be used.
    async fn read_earlier(&self, number: u64) -> Result<Result<Revision, Fault>, Fault> {
        let entry = self.state().get::<Deployment>(&earlier_key(number)).await?;
        let missing = || Fault::damaged("the stored config", format!("its revision {number} is missing"));
        Ok(entry.ok_or_else(missing).and_then(|entry| tokio::task::block_in_place(|| Revision::check(&entry.value))))
    }

    async fn write_earlier(&self, record: &Deployment) -> Result<(), Fault> {
        match self.state().put(&earlier_key(record.revision), record, Expect::Anything).await? {
            Put::At(_) => Ok(()),
            Put::Conflict | Put::Full => Err(Fault::new("NATS has no room for the config").fix("give it more space")),
        }
    }

    /// The first release listed the routes whose removed steps queue still held events. Those queues become the
    /// queues of a revision 0, which no batch carries.
    async fn migrate_draining(&self, mut record: Deployment, stored_at: u64) -> Result<(), Fault> {
        self.write_earlier(&Deployment { revision: 0, ..record.clone() }).await?;
        record.draining.clear();
        record.earlier = vec![Earlier::default()];
        self.state().put(KEY, &record, Expect::Subject(stored_at)).await.map(drop)
    }
}

fn is_kept(record: &Deployment, number: u64) -> bool {
    record.earlier.iter().any(|earlier| earlier.revision == number)
}

fn earlier_key(number: u64) -> String {
    format!("{EARLIER}{number}")
}
