//! The reports of the queues that a replica watches. They are stored together beside the leases, and count for a queue
//! only while it has no lease and the replica is a member.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures::future::try_join_all;
use prost::Message;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::EmptyStreams;
use crate::{
    Bus, Deployed, Fault, Health, Queue, Report, Role, UnitId, aligned,
    nats::Expect,
    owner::{Member, lease},
};

/// The reports expire as a lease does.
const RENEWAL: Duration = Duration::from_millis(1500);
const PAGE_BYTES: usize = 256 << 10;

#[derive(Message)]
struct Page {
    #[prost(string, tag = "1")]
    owner: String,
    /// Encoded [`Report`]s, by [`Queue::token`].
    #[prost(map = "string, bytes", tag = "2")]
    reports: HashMap<String, Vec<u8>>,
}

/// A report is kept encoded, since it is then much smaller, and is stored far more often than it changes.
struct Encoded {
    state: String,
    revision: u64,
    report: Vec<u8>,
}

#[derive(Default)]
pub(super) struct IdleReports {
    reports: Mutex<BTreeMap<String, Encoded>>,
    news: Notify,
}

impl IdleReports {
    /// A new state or revision is stored at once, and new counts with the next renewal.
    pub fn set(&self, token: &str, report: Report) {
        let mut reports = self.reports();
        if reports.get(token).is_none_or(|known| (&known.state, known.revision) != (&report.state, report.revision)) {
            self.news.notify_one();
        }
        let encoded = Encoded { report: report.encode_to_vec(), state: report.state, revision: report.revision };
        reports.insert(token.to_owned(), encoded);
    }

    pub fn remove(&self, token: &str) {
        self.reports().remove(token);
        self.news.notify_one();
    }

    /// Never returns.
    pub async fn publish(&self, bus: &Bus, role: Role, member: &Member) {
        loop {
            for (number, page) in self.pages(&bus.name).iter().enumerate() {
                let key = format!("idle.{}.{}.{number}", role.name(), member.id);
                drop(timeout(RENEWAL, bus.leases().put(&key, page, Expect::Anything)).await);
            }
            if timeout(aligned(RENEWAL), self.news.notified()).await.is_ok() {
                sleep(Duration::from_millis(50)).await;
            }
        }
    }

    fn pages(&self, owner: &str) -> Vec<Page> {
        let (mut pages, mut bytes) = (Vec::new(), 0);
        for (token, Encoded { report, .. }) in self.reports().iter() {
            if bytes >= pages.len() * PAGE_BYTES {
                pages.push(Page { owner: owner.to_owned(), reports: HashMap::new() });
            }
            bytes += token.len() + report.len();
            pages.last_mut().expect("one was just added").reports.insert(token.clone(), report.clone());
        }
        pages
    }

    fn reports(&self) -> MutexGuard<'_, BTreeMap<String, Encoded>> {
        self.reports.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Bus {
    /// The latest report of the unit's owner, or of the replica that watches it. None if there is neither.
    pub async fn report(&self, unit: &UnitId) -> Result<Option<Report>, Fault> {
        let held = self.lease_report(unit).await?;
        if held.is_some() || !matches!(unit, UnitId::Queue(Queue::Steps(_) | Queue::Sink(..))) {
            return Ok(held);
        }
        Ok(self.idle_reports(&self.lease_keys().await?).await?.remove(&unit.token()).map(|report| *report))
    }

    /// [`Self::report`] for each of [`Deployed::units`], in that order. It makes no request for an idle queue.
    pub async fn reports(&self, deployed: &Deployed) -> Result<Vec<Option<Report>>, Fault> {
        let keys = self.lease_keys().await?;
        let mut idle = self.idle_reports(&keys).await?;
        let units = deployed.units();
        let mut reports =
            Vec::from_iter(units.iter().map(|(unit, _)| idle.remove(&unit.token()).map(|report| *report)));
        let mut reads = Vec::new();
        for ((unit, _), report) in units.iter().zip(&mut reports) {
            if keys.contains(&lease::key(unit)) {
                reads.push(async move {
                    *report = self.lease_report(unit).await?.or(report.take());
                    Ok::<_, Fault>(())
                });
            }
        }
        try_join_all(reads).await?;
        Ok(reports)
    }

    /// The queues that are idle and hold nothing, so that their depths need not be read one by one.
    pub async fn idle_queues(&self, deployed: &Deployed, empty: &mut EmptyStreams) -> Result<HashSet<Queue>, Fault> {
        let keys = self.lease_keys().await?;
        let reports = self.idle_reports(&keys).await?;
        let is_idle = |(queue, token): &(&Queue, String)| {
            reports.get(token).is_some_and(|report| report.state == Health::Running.name())
                && !keys.contains(&lease::key(&UnitId::Queue(Queue::clone(queue))))
        };
        let idle: Vec<_> = deployed.queues().map(|queue| (queue, queue.token())).filter(is_idle).collect();
        let now = Instant::now();
        if !idle.iter().all(|(_, token)| empty.has(token, now)) {
            *empty = EmptyStreams::of(self.list_queues(">").await, now);
        }
        Ok(idle.into_iter().filter(|(_, token)| empty.has(token, now)).map(|(queue, _)| queue.clone()).collect())
    }

    async fn lease_keys(&self) -> Result<HashSet<String>, Fault> {
        Ok(self.leases().keys(">").await?.into_iter().collect())
    }

    async fn idle_reports(&self, keys: &HashSet<String>) -> Result<HashMap<String, Box<Report>>, Fault> {
        let mut pages = Vec::new();
        for key in keys {
            if let Some((member, _)) = key.strip_prefix("idle.").and_then(|rest| rest.rsplit_once('.'))
                && keys.contains(&format!("member.{member}"))
            {
                pages.extend(self.leases().get::<Page>(key).await?);
            }
        }
        // A queue that has moved is on two pages until the older one expires.
        pages.sort_by_key(|page| page.revision);
        let mut all = HashMap::new();
        for Page { owner, reports } in pages.into_iter().map(|page| page.value) {
            for (token, report) in reports {
                let report = Report::decode(&report[..]).map_err(|error| Fault::damaged("a report", error))?;
                all.insert(token, Box::new(Report { owner: owner.clone(), ..report }));
            }
        }
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_hold_every_report_and_fit_in_a_message() {
        let reports = IdleReports::default();
        assert!(reports.pages("me").is_empty());
        for number in 0..5000 {
            reports.set(&number.to_string(), Report { state: "x".repeat(500), ..Report::default() });
        }
        let pages = reports.pages("me");
        assert_eq!(pages.iter().map(|page| page.reports.len()).sum::<usize>(), 5000);
        assert!(pages.iter().all(|page| page.encoded_len() < 2 * PAGE_BYTES));
    }
}
