//! A queue that its replica opens when it has work, and closes after a quiet while.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use opgate_config::Plan;
use opgate_proto::bus::Position;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::{Found, Watcher};
use crate::{
    Deployed, Fault, Queue, Report, aligned,
    nats::failed,
    owner::{
        Reporter, UnitTask,
        lease::{self, Lease},
        session::{Listed, Owner},
    },
};

/// Staying open for this long costs about as much as closing and opening again.
const QUIET: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(250);
/// The shared polls see neither events that another replica has parked, nor a gap that a former writer has left open. So
/// each queue is also checked this often.
const RECHECK_SECONDS: std::ops::Range<u32> = 200..400;
const SECOND: Duration = Duration::from_secs(1);

pub(in crate::owner) struct WatchedQueue<T> {
    owner: Owner,
    queue: Queue,
    token: String,
    unit_task: Arc<T>,
    watcher: Arc<Watcher>,
    found: watch::Receiver<Found>,
    reporter: Reporter,
    /// The last plan whose options for this queue were usable, and whether its worker may be closed.
    checked: Option<(Arc<Plan>, bool)>,
}

impl<T: UnitTask> WatchedQueue<T> {
    pub fn new(owner: Owner, queue: Queue, unit_task: Arc<T>, watcher: Arc<Watcher>) -> Self {
        let (reporter, found) = (Reporter::new(owner.role, &owner.unit), watcher.found.subscribe());
        Self { owner, token: queue.token(), queue, unit_task, watcher, found, reporter, checked: None }
    }

    /// Returns once the queue is released, or the config no longer has it.
    pub async fn run(mut self) {
        let (bus, reporter, release) = (self.owner.bus.clone(), self.reporter.clone(), self.owner.release.clone());
        let _listed = Listed::new(&bus, &reporter);
        self.show();
        while let Some(woken) = release.run_until_cancelled(self.wait_for_work()).await {
            if !bus.deployed().is_ok_and(|deployed| self.owner.is_in(&deployed)) {
                break;
            }
            // Any other error opens the queue, so that its session reports the cause.
            if woken.is_err() && bus.connected().is_err() {
                sleep(RETRY).await;
            } else {
                // Boxed, so that an idle queue does not take the memory of a session.
                Box::pin(self.work()).await;
            }
        }
        self.watcher.reports.remove(&self.token);
    }

    /// Subscribes before it looks at the queue, so that no write falls in between.
    async fn wait_for_work(&mut self) -> Result<(), Fault> {
        let nats = &self.owner.bus.nats;
        let mut writes = nats.client.subscribe(self.queue.subject(&nats.prefix)).await.map_err(failed)?;
        tokio::select! { _ = writes.next() => Ok(()), ended = self.stay_idle() => ended }
    }

    async fn stay_idle(&mut self) -> Result<(), Fault> {
        let (mut config, mut cursor) = (self.owner.bus.deployed.subscribe(), None);
        loop {
            let deployed = config.borrow_and_update().clone()?;
            let route = self.queue.route_in(&deployed.plan).filter(|_| matches!(self.queue, Queue::Steps(_)));
            let holds = route.is_some_and(|route| route.holding_step().is_some());
            if holds || !self.owner.is_in(&deployed) || deployed.pauses_under(&self.owner.unit, deployed.revision()) {
                return Ok(());
            }
            let watcher = self.watcher.clone();
            let turn = watcher.checks.acquire().await;
            cursor = Box::pin(self.check(&deployed, cursor)).await?;
            drop(turn);
            let Some(at) = cursor else { return Ok(()) };
            self.reporter.run_under(deployed.revision());
            self.show();
            let (found, token) = (&mut self.found, &self.token);
            let may_have_work =
                async { while found.changed().await.is_ok() && !found.borrow().may_have_work(token, at) {} };
            tokio::select! {
                _ = config.changed() => {}
                () = may_have_work => cursor = None,
                () = sleep(aligned(SECOND) + SECOND * fastrand::u32(RECHECK_SECONDS)) => cursor = None,
            }
        }
    }

    /// The queue's cursor, or None if it must be opened. It is read again unless it is `known`.
    async fn check(&mut self, deployed: &Deployed, known: Option<u64>) -> Result<Option<u64>, Fault> {
        self.check_options(deployed).await?;
        if known.is_some() {
            return Ok(known);
        }
        // A former owner that is still at work may yet park events.
        if self.owner.bus.lease_report(&self.owner.unit).await?.is_some() {
            return Ok(None);
        }
        let Some(position) = self.finished_position().await? else { return Ok(None) };
        self.reporter.gaps(&position.gaps);
        self.reporter.restore_recent(position.recent.as_ref());
        Ok(Some(position.sequence))
    }

    /// Fails if the queue's worker cannot be opened. Otherwise returns whether an open one may be closed.
    async fn check_options(&mut self, deployed: &Deployed) -> Result<bool, Fault> {
        let (plan, queue) = (&deployed.plan, &self.queue);
        let may_close = match &self.checked {
            Some((checked, may_close)) if queue.has_same_options(checked, plan) => *may_close,
            _ if deployed.is_removed(queue) => false,
            _ => self.unit_task.check(&self.owner.bus, plan, queue).await?,
        };
        self.checked = (!deployed.is_removed(queue)).then(|| (plan.clone(), may_close));
        Ok(may_close)
    }

    /// The saved position, if nothing waits in the queue, among its parked events or in its inbox, and no output is skipping.
    async fn finished_position(&self) -> Result<Option<Position>, Fault> {
        let Owner { bus, unit, .. } = &self.owner;
        if bus.has_requests(unit).await? {
            return Ok(None);
        }
        // Only a queue's writer ends a gap, and starts the rescan that follows it.
        let deployed = bus.deployed()?;
        if let (Queue::Steps(_), Some(route)) = (&self.queue, self.queue.route_in(&deployed.plan)) {
            for sink in &route.sinks {
                let mut report = Report::default();
                bus.report_skips(&deployed, &Queue::sink(route, sink), &mut report).await?;
                if report.skipping {
                    return Ok(None);
                }
            }
        }
        let position = bus.position(unit).await?.unwrap_or_default();
        let written = bus.nats.state(&self.queue.stream(&bus.nats.prefix)).await?.map(|state| state.last_sequence);
        // A step that holds events releases them with no write to wake the queue.
        Ok((written == Some(position.sequence) && !position.has_parked() && position.hold.is_empty())
            .then_some(position))
    }

    /// Waits for a former owner to give the lease up. None if this replica is to release the queue first.
    async fn acquire(&self) -> Option<Lease> {
        let Owner { bus, unit, release, .. } = &self.owner;
        loop {
            match Lease::acquire(bus, lease::key(unit), self.reporter.snapshot()).await {
                Ok(Some(lease)) => return Some(lease.without_notice()),
                Ok(None) => {}
                Err(fault) => {
                    self.reporter.fail(&fault);
                    self.show();
                }
            }
            release.run_until_cancelled(sleep(RETRY)).await?;
        }
    }

    async fn work(&mut self) {
        let Some(lease) = self.acquire().await else { return };
        let owner = Owner { release: self.owner.release.child_token(), ..self.owner.clone() };
        let (unit_task, reporter) = (self.unit_task.clone(), self.reporter.clone());
        let lease_deadline = lease.lease_deadline.clone();
        let work = async {
            let close = async {
                self.until_quiet().await;
                owner.release.cancel();
                std::future::pending().await
            };
            tokio::select! { () = owner.sessions(&*unit_task, &lease_deadline, &reporter) => {}, () = close => {} }
            if !self.owner.release.is_cancelled() {
                // A consumer that stays costs only memory, and the next reader deletes it.
                drop(owner.bus.delete_consumers(&self.queue).await);
            }
        };
        owner.hold(lease, &reporter, work).await;
    }

    async fn until_quiet(&mut self) {
        let (mut seen, mut since) = (None, Instant::now());
        loop {
            sleep(QUIET / 10).await;
            self.show();
            let events = self.reporter.events_at_rest();
            if events.is_none() || events != seen {
                (seen, since) = (events, Instant::now());
            } else if since.elapsed() >= QUIET {
                if let Ok(deployed) = self.owner.bus.deployed()
                    && matches!(self.check_options(&deployed).await, Ok(true))
                    && matches!(self.finished_position().await, Ok(Some(_)))
                {
                    return;
                }
                since = Instant::now();
            }
        }
    }

    fn show(&self) {
        self.watcher.reports.set(&self.token, self.reporter.snapshot());
    }
}
