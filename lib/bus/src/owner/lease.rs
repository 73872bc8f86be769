//! A key that expires unless its holder renews it. Its value is the holder's report.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::LeaseDeadline;
use crate::{Bus, Fault, Report, UnitId, aligned, nats::Expect, store::Put};

pub const LEASE: Duration = Duration::from_secs(5);
/// How long the holder trusts its lease after sending a renewal. Under `LEASE`, so it stops before another can start.
const SAFE_FOR: Duration = Duration::from_secs(4);
const RENEWAL: Duration = Duration::from_secs(1);

/// Where a lease is stored.
pub(crate) trait LeaseKey: Send + Sync {
    /// Writes the lease if it is at `revision`, 0 meaning free, and returns its new one. None if another process has it.
    fn claim(&self, report: Report, revision: u64) -> impl Future<Output = Result<Option<u64>, Fault>> + Send;

    fn release(&self) -> impl Future<Output = Result<(), Fault>> + Send;
}

pub(crate) struct Lease<K = BucketKey> {
    key: K,
    revision: u64,
    is_aligned: bool,
    pub lease_deadline: LeaseDeadline,
}

impl Lease {
    /// None if another process holds it. This process must not be holding it already.
    pub async fn acquire(bus: &Bus, key: String, report: Report) -> Result<Option<Self>, Fault> {
        Self::acquire_at(BucketKey { bus: bus.clone(), key, notifies: true }, report).await
    }

    /// For a lease of which a process has only a few. See [`aligned`].
    pub fn aligned(self) -> Self {
        Self { is_aligned: true, ..self }
    }

    /// Releases the lease without making every process poll, for one that nobody is likely to be waiting for.
    pub fn without_notice(mut self) -> Self {
        self.key.notifies = false;
        self
    }
}

impl<K: LeaseKey> Lease<K> {
    async fn acquire_at(key: K, report: Report) -> Result<Option<Self>, Fault> {
        let asked = Instant::now();
        let Some(revision) = key.claim(report, 0).await? else { return Ok(None) };
        Ok(Some(Self { key, revision, is_aligned: false, lease_deadline: LeaseDeadline::until(asked + SAFE_FOR) }))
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
        drop(timeout(RENEWAL, self.key.release()).await);
        Some(output)
    }

    /// Keeps renewing, and returns only if another process has the lease.
    async fn renew(&mut self, report: impl Fn() -> Report, news: &Notify) {
        let mut pause = RENEWAL;
        loop {
            if timeout(if self.is_aligned { aligned(pause) } else { pause }, news.notified()).await.is_ok() {
                sleep(Duration::from_millis(20)).await;
            }
            let asked = Instant::now();
            pause = match timeout(RENEWAL * 3 / 2, self.key.claim(report(), self.revision)).await {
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
}

pub(crate) struct BucketKey {
    bus: Bus,
    key: String,
    notifies: bool,
}

impl LeaseKey for BucketKey {
    /// Also writes a lease that is this process's own, since the reply to an earlier write may have been lost.
    async fn claim(&self, report: Report, revision: u64) -> Result<Option<u64>, Fault> {
        let (leases, report) = (self.bus.leases(), Report { owner: self.bus.name.to_string(), ..report });
        if let Put::At(revision) = leases.put(&self.key, &report, Expect::Subject(revision)).await? {
            return Ok(Some(revision));
        }
        let Some(revision) = self.own_revision().await? else { return Ok(None) };
        match leases.put(&self.key, &report, Expect::Subject(revision)).await? {
            Put::At(revision) => Ok(Some(revision)),
            Put::Conflict | Put::Full => Err(Fault::new("the lease changed meanwhile")),
        }
    }

    async fn release(&self) -> Result<(), Fault> {
        if let Some(revision) = self.own_revision().await? {
            self.bus.leases().remove(revision).await?;
        }
        if self.notifies {
            self.bus.notify().await;
        }
        Ok(())
    }
}

impl BucketKey {
    async fn own_revision(&self) -> Result<Option<u64>, Fault> {
        let entry = self.bus.leases().get::<Report>(&self.key).await?;
        Ok(entry.filter(|entry| *entry.value.owner == *self.bus.name).map(|entry| entry.revision))
    }
}

pub(super) fn key(unit: &UnitId) -> String {
    format!("owner.{}", unit.token())
}

impl Bus {
    /// The owner's latest report, at most `LEASE` old. None if nobody holds the lease.
    pub(super) async fn lease_report(&self, unit: &UnitId) -> Result<Option<Report>, Fault> {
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

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[derive(Clone, Copy, Debug)]
    enum Trouble {
        Refuses,
        Hangs,
        /// Each write is stored at once, and its reply takes most of the time allowed.
        AnswersLate,
        Taken,
    }

    /// A server that has this trouble between these seconds.
    struct Server {
        trouble: (Trouble, std::ops::Range<u64>),
        start: Instant,
        /// When the lease expires. None once it is released.
        expires: Mutex<Option<Instant>>,
    }

    impl LeaseKey for &Server {
        async fn claim(&self, _: Report, revision: u64) -> Result<Option<u64>, Fault> {
            let trouble = self.trouble.1.contains(&self.start.elapsed().as_secs()).then_some(self.trouble.0);
            match trouble {
                Some(Trouble::Refuses) => return Err(Fault::new("down")),
                Some(Trouble::Hangs) => std::future::pending().await,
                Some(Trouble::Taken) => return Ok(None),
                Some(Trouble::AnswersLate) | None => *self.expires.lock().unwrap() = Some(Instant::now() + LEASE),
            }
            sleep(Duration::from_millis(if trouble.is_some() { 1400 } else { 1 })).await;
            Ok(Some(revision + 1))
        }

        async fn release(&self) -> Result<(), Fault> {
            *self.expires.lock().unwrap() = None;
            Ok(())
        }
    }

    #[tokio::test(start_paused = true)]
    async fn work_outlasts_short_trouble_and_stops_before_the_lease_can_expire() {
        for (trouble, seconds, finishes) in [
            (Trouble::Refuses, 10..12, true),
            (Trouble::Hangs, 10..11, true),
            (Trouble::AnswersLate, 10..60, true),
            (Trouble::Refuses, 10..20, false),
            (Trouble::Hangs, 10..20, false),
            (Trouble::Taken, 10..11, false),
        ] {
            let server = Server { trouble: (trouble, seconds), start: Instant::now(), expires: Mutex::default() };
            let work = async {
                for _ in 0..600 {
                    sleep(Duration::from_millis(100)).await;
                    assert!(Some(Instant::now() + LEASE - SAFE_FOR) <= *server.expires.lock().unwrap(), "{trouble:?}");
                }
            };
            let lease = Lease::acquire_at(&server, Report::default()).await.unwrap().unwrap();
            assert_eq!(lease.hold(Report::default, Arc::default(), work).await.is_some(), finishes, "{trouble:?}");
            assert_eq!(server.expires.lock().unwrap().is_none(), finishes, "{trouble:?}");
        }
    }
}
