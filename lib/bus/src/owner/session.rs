//! An owner works in sessions. Each starts from the saved position, under one config and one connection. An error, a
//! new config and a lost connection are all handled the same way: the session ends and the next begins. The exception
//! is a sink that a new config leaves unchanged; see [`Session::extended_to`].

use std::{
    sync::{Arc, PoisonError},
    time::Duration,
};

use opgate_config::Plan;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{Health, LeaseDeadline, Member, Peers, Reporter, Role, lease::Lease};
use crate::{Bus, Deployed, Fault, Queue, UnitId, backoff};

/// What a stage does with each unit (source or queue) that it owns.
pub(crate) trait UnitTask: Send + Sync + 'static {
    /// Runs until `session.stop`, then finishes what is in flight and saves its position.
    fn run(&self, session: Session) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Opens and drops the worker of an idle queue, to find unusable options. Returns whether it keeps no state.
    fn check(&self, _bus: &Bus, _plan: &Arc<Plan>, _queue: &Queue) -> impl Future<Output = Result<bool, Fault>> + Send {
        std::future::ready(Ok(false))
    }

    /// Works for the stage's other replicas, until shutdown.
    fn help(&self, bus: &Bus, _member: &Member) -> impl Future<Output = ()> + Send {
        bus.shutdown().cancelled()
    }
}

#[derive(Clone)]
pub(crate) struct Session {
    pub bus: Bus,
    pub unit: UnitId,
    pub deployed: Arc<Deployed>,
    /// The revision that it works under. A queue's reader may be on an earlier one than `deployed`'s newest.
    pub revision: u64,
    /// The last of the following revisions that leave its sink unchanged, or else `deployed`'s newest. While anything
    /// subscribes to this, such a revision extends the session instead of ending it.
    pub extended_to: watch::Sender<u64>,
    pub lease_deadline: LeaseDeadline,
    pub reporter: Reporter,
    pub peers: Peers,
    pub stop: CancellationToken,
}

impl Session {
    /// Runs `work`, but for no longer than `grace` once the session is to stop.
    pub async fn with_shutdown_timeout<T>(
        &self,
        grace: Duration,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let overdue = async {
            self.stop.cancelled().await;
            sleep(grace).await;
        };
        tokio::select! {
            biased;
            output = work => output,
            () = overdue => Err(Fault::new("stopped while waiting")),
        }
    }
}

#[derive(Clone)]
pub(super) struct Owner {
    pub bus: Bus,
    pub role: Role,
    pub unit: UnitId,
    pub peers: Peers,
    pub release: CancellationToken,
}

impl Owner {
    pub async fn run(self, unit_task: Arc<impl UnitTask>, lease: Lease) {
        let reporter = Reporter::new(self.role, &self.unit);
        let listed = Listed::new(&self.bus, &reporter);
        tracing::debug!(unit = %self.unit, "took over");
        let lease_deadline = lease.lease_deadline.clone();
        self.hold(lease, &reporter, self.sessions(&*unit_task, &lease_deadline, &reporter)).await;
        drop(listed);
    }

    pub async fn hold(&self, lease: Lease, reporter: &Reporter, work: impl Future<Output = ()>) {
        if lease.hold(|| reporter.snapshot(), reporter.news(), work).await.is_none() {
            tracing::warn!(unit = %self.unit, "lost the lease; its next owner goes on from the saved position");
        }
    }

    pub async fn sessions(&self, unit_task: &impl UnitTask, lease_deadline: &LeaseDeadline, reporter: &Reporter) {
        let (mut failures, mut idle_under) = (0, Some(reporter.revision()));
        while !self.release.is_cancelled() {
            let Ok(deployed) = self.bus.deployed() else { return };
            if !self.is_in(&deployed) {
                return;
            }
            // An idle queue goes on showing as running while it opens.
            if idle_under.take() != Some(deployed.revision()) {
                reporter.begin(deployed.revision());
            }
            let session = Session {
                bus: self.bus.clone(),
                unit: self.unit.clone(),
                deployed: deployed.clone(),
                revision: deployed.revision(),
                extended_to: watch::Sender::new(deployed.revision()),
                lease_deadline: lease_deadline.clone(),
                reporter: reporter.clone(),
                peers: self.peers.clone(),
                stop: self.release.child_token(),
            };
            let (stop, extended_to, began) = (session.stop.clone(), session.extended_to.clone(), Instant::now());
            let work = async {
                if deployed.pauses(&self.unit) {
                    reporter.working(Health::Paused);
                    return stop.cancelled().await;
                }
                if let Err(fault) = unit_task.run(session).await
                    && !stop.is_cancelled()
                    && self.bus.deployed().is_ok_and(|now| self.is_in(&now))
                {
                    reporter.fail(&fault);
                    failures = if began.elapsed() > 2 * backoff::LONGEST { 1 } else { failures + 1 };
                    stop.run_until_cancelled(sleep(backoff::after(failures, Duration::from_secs(2)))).await;
                }
            };
            let interrupt = async {
                self.outdated(deployed.clone(), &extended_to, reporter).await;
                stop.cancel();
                std::future::pending().await
            };
            tokio::select! { biased; () = interrupt => {}, () = work => {} }
        }
    }

    /// Whether the config still has this unit. False after a rename, so it restarts with new metric and log labels.
    pub fn is_in(&self, deployed: &Deployed) -> bool {
        deployed
            .unit(&self.unit)
            .is_some_and(|(unit, role)| *role == self.role && unit.to_string() == self.unit.to_string())
    }

    /// Returns when the connection is no longer the one that the session began with, or the config has changed in a way
    /// that the session cannot be extended to.
    async fn outdated(&self, mut known: Arc<Deployed>, extended_to: &watch::Sender<u64>, reporter: &Reporter) {
        let (mut connection, mut config) = (self.bus.nats.connection.clone(), self.bus.deployed.subscribe());
        connection.mark_unchanged();
        let pauses = |of: &Deployed| (of.pauses(&self.unit), of.pauses_under(&self.unit, of.revision()));
        let settings = |of: &Deployed| (of.revision(), pauses(of), of.gaps_of(&self.unit));
        loop {
            let differs = |now: &Deployed| settings(now) != settings(&known);
            let now = tokio::select! {
                _ = connection.changed() => return,
                now = config.wait_for(|now| now.as_deref().is_ok_and(differs)) => now.map(|now| now.clone()),
            };
            let (Ok(Ok(now)), UnitId::Queue(queue)) = (now, &self.unit) else { return };
            let is_unchanged = || pauses(&now) == pauses(&known) && now.leaves_unchanged(queue, &known);
            if extended_to.is_closed() || !is_unchanged() || extended_to.send(now.revision()).is_err() {
                return;
            }
            reporter.extend_to(now.revision());
            known = now;
        }
    }
}

/// Counts an owner towards its process's readiness, for as long as this lives.
pub(super) struct Listed<'o>(&'o Bus, &'o Reporter);

impl<'o> Listed<'o> {
    pub fn new(bus: &'o Bus, reporter: &'o Reporter) -> Self {
        bus.reporters.lock().unwrap_or_else(PoisonError::into_inner).push(reporter.clone());
        Self(bus, reporter)
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.reporters.lock().unwrap_or_else(PoisonError::into_inner).retain(|listed| !listed.is(self.1));
        self.1.retire();
    }
}
