//! A key that expires unless its holder renews it. Its value is the holder's report.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::LeaseDeadline;
use crate::{Bus, Fault, Report, UnitId, nats::Expect, store::Put};

pub const LEASE: Duration = Duration::from_secs(5);
/// How long the holder trusts its lease after sending a renewal. Under `LEASE`, so it stops before another can start.
const SAFE_FOR: Duration = Duration::from_secs(4);
const RENEWAL: Duration = Duration::from_secs(1);

pub(crate) struct Lease {
    bus: Bus,
    key: String,
    revision: u64,
    pub lease_deadline: LeaseDeadline,
}

impl Lease {
    /// None if another process holds it. This process must not be holding it already.
    pub async fn acquire(bus: &Bus, key: String, report: Report) -> Result<Option<Self>, Fault> {
        let asked = Instant::now();
        let Some(revision) = claim(bus, &key, report, 0).await? else { return Ok(None) };
        Ok(Some(Self { bus: bus.clone(), key, revision, lease_deadline: LeaseDeadline::until(asked + SAFE_FOR) }))
    }

    /// Runs `work` while renewing the lease, then releases it. Returns None if the lease was lost and the work dropped.
    /// Notifying `news` triggers an early renewal.
    pub async fn hold<T>(
        mut self,
        report: impl Fn() -> Report,
        news: Arc<Notify>,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let lease_deadline = self.lease_deadline.clone();
        let lapse = async {
            while Instant::now() < lease_deadline.end() {
                sleep_until(lease_deadline.end()).await;
            }
        };
        let output = tokio::select! {
            output = lease_deadline.guard(work) => output,
            () = self.renew(report, &news) => return None,
            () = lapse => return None,
        };
        drop(timeout(RENEWAL, self.release()).await);
        Some(output)
    }

    /// Keeps renewing, and returns only if another process has the lease.
    async fn renew(&mut self, report: impl Fn() -> Report, news: &Notify) {
        let mut pause = RENEWAL;
        loop {
            drop(timeout(pause, news.notified()).await);
            sleep(Duration::from_millis(20)).await;
            let asked = Instant::now();
            pause = match timeout(RENEWAL * 3 / 2, claim(&self.bus, &self.key, report(), self.revision)).await {
                Ok(Ok(Some(revision))) => {
                    self.revision = revision;
                    self.lease_deadline.extend(asked + SAFE_FOR);
                    RENEWAL
                }
                Ok(Ok(None)) => return,
                Ok(Err(_)) | Err(_) => RENEWAL / 5,
            };
        }
    }

    async fn release(&self) -> Result<(), Fault> {
        if let Some(revision) = own_revision(&self.bus, &self.key).await? {
            self.bus.leases().remove(revision).await?;
        }
        self.bus.notify().await;
        Ok(())
    }
}

/// Writes the lease if it is at `revision`, or is this process's own: the reply to an earlier write may have been lost.
async fn claim(bus: &Bus, key: &str, report: Report, revision: u64) -> Result<Option<u64>, Fault> {
    let report = Report { owner: bus.name.to_string(), ..report };
    if let Put::At(revision) = bus.leases().put(key, &report, Expect::Subject(revision)).await? {
        return Ok(Some(revision));
    }
    let Some(revision) = own_revision(bus, key).await? else { return Ok(None) };
    match bus.leases().put(key, &report, Expect::Subject(revision)).await? {
        Put::At(revision) => Ok(Some(revision)),
        Put::Conflict | Put::Full => Err(Fault::new("the lease changed meanwhile")),
    }
}

async fn own_revision(bus: &Bus, key: &str) -> Result<Option<u64>, Fault> {
    let entry = bus.leases().get::<Report>(key).await?;
    Ok(entry.filter(|entry| *entry.value.owner == *bus.name).map(|entry| entry.revision))
}

pub(super) fn key(unit: &UnitId) -> String {
    format!("owner.{}", unit.token())
}

impl Bus {
    /// The owner's latest report, at most `LEASE` old. None if there is no owner.
    pub async fn report(&self, unit: &UnitId) -> Result<Option<Report>, Fault> {
        Ok(self.leases().get(&key(unit)).await?.map(|entry| entry.value))
    }

    /// Runs `work` under a named lock that excludes other processes. It does not exclude callers in the same process.
    pub async fn exclusively<T>(&self, name: &'static str, work: impl Future<Output = T>) -> Result<T, Fault> {
        let mut ticker = self.ticker(RENEWAL / 4);
        loop {
            if let Some(lease) = Lease::acquire(self, format!("lock.{name}"), Report::default()).await? {
                let output = lease.hold(Report::default, Arc::default(), work).await;
                return output.ok_or_else(|| crate::nats::failed(format!("lost touch during the {name}")));
            }
            ticker.tick().await;
        }
    }

    /// Frees every lease. Only for a NATS server that no other process can be using.
    pub async fn evict_owners(&self) -> Result<(), Fault> {
        self.leases().purge(">").await
    }
}
