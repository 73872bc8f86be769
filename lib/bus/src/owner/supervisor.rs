//! Keeps this replica a member of its stage, and the owner of its share of the stage's queues or sources.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::{sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;

use super::{
    Member, Role, UnitTask,
    idle::{ALWAYS_OPEN, WatchedQueue, Watcher},
    lease::{self, Lease},
    membership::{can_watch, members, quota, watcher_of},
    session::Owner,
};
use crate::{Bus, Deployed, Fault, Health, Report, UnitId};

const POLL: Duration = Duration::from_millis(500);

/// Returns after shutdown, once every unit is released.
pub(crate) async fn supervise<D: UnitTask>(bus: &Bus, role: Role, unit_task: Arc<D>) {
    let mut supervisor = Supervisor {
        bus: bus.clone(),
        role,
        unit_task,
        peers: watch::Sender::default(),
        watcher: Arc::new(Watcher::new()),
        watches: false,
        watched_for: None,
        owned: HashMap::new(),
        owners: JoinSet::new(),
    };
    let mut ticker = bus.ticker(POLL);
    while !bus.shutdown().is_cancelled() {
        // Until a config is stored there is no bucket to join in.
        let joined = if bus.deployed().is_ok() { Member::join(bus, role).await.ok() } else { None };
        let Some((member, lease)) = joined else {
            bus.shutdown().run_until_cancelled(ticker.tick()).await;
            continue;
        };
        let (unit_task, watcher) = (supervisor.unit_task.clone(), supervisor.watcher.clone());
        let balance = async {
            loop {
                if let Err(fault) = supervisor.balance(&member).await {
                    tracing::debug!(stage = role.name(), "cannot look for work: {fault}");
                }
                ticker.tick_aligned().await;
            }
        };
        let take_part = async {
            tokio::select! {
                () = balance => {}
                () = unit_task.help(bus, &member) => {}
                () = watcher.run(bus, role, &member), if role.idles() => {}
            }
        };
        lease.hold(Report::default, Arc::default(), take_part).await;
        // Only a member watches queues.
        supervisor.set_watches(false);
    }
    supervisor.owners.join_all().await;
}

struct Supervisor<D> {
    bus: Bus,
    role: Role,
    unit_task: Arc<D>,
    peers: watch::Sender<Vec<Arc<str>>>,
    watcher: Arc<Watcher>,
    /// Whether the units in `owned` are watched, and so have a lease only while they have work.
    watches: bool,
    /// The config and the members from which the watched units were last chosen. None once any unit's task has ended.
    /// Choosing among a thousand units is too slow to repeat at each poll.
    watched_for: Option<(Weak<Deployed>, Vec<Arc<str>>)>,
    /// Cancelling a token releases its unit for another replica to take.
    owned: HashMap<UnitId, (CancellationToken, tokio::task::Id)>,
    owners: JoinSet<()>,
}

impl<D: UnitTask> Supervisor<D> {
    async fn balance(&mut self, me: &Member) -> Result<(), Fault> {
        while let Some(ended) = self.owners.try_join_next_with_id() {
            let task = ended.map_or_else(|panic| panic.id(), |(task, ())| task);
            self.owned.retain(|_, (_, owner)| *owner != task);
            self.watched_for = None;
        }
        let deployed = self.bus.deployed()?;
        let has_units = deployed.units().iter().any(|(_, role)| *role == self.role);
        if self.bus.shutdown().is_cancelled() || (!has_units && self.owned.is_empty()) {
            return Ok(());
        }
        let keys = self.bus.leases().keys(">").await?;
        let mut members = members(&keys, self.role);
        let Some(rank) = members.iter().position(|member| **member == me.id) else { return Ok(()) };
        let is_same = |(config, known): &(Weak<Deployed>, Vec<Arc<str>>)| {
            config.as_ptr() == Arc::as_ptr(&deployed) && *known == members
        };
        if self.watched_for.as_ref().is_some_and(is_same) {
            return Ok(());
        }
        let units = deployed.units_of(self.role);
        // A replica of the first release takes a share of whatever has no lease, and watches nothing.
        let watches = self.role.idles() && units.len() > ALWAYS_OPEN && members.iter().all(|member| can_watch(member));
        self.set_watches(watches);
        if watches {
            self.watch(units.into_iter().filter(|unit| watcher_of(unit, &members) == Some(rank)).collect());
            self.watched_for = Some((Arc::downgrade(&deployed), members.clone()));
            members.remove(rank);
            self.peers.send_replace(members);
            return Ok(());
        }
        let mut wanted = quota(units.len(), members.len(), rank);
        members.remove(rank);
        self.peers.send_replace(members);

        for (unit, (release, _)) in self.owned.iter().filter(|(_, (release, _))| !release.is_cancelled()) {
            if wanted > 0 && units.contains(unit) { wanted -= 1 } else { release.cancel() }
        }
        for unit in units {
            if wanted > 0 && !self.owned.contains_key(&unit) && self.take(unit, &keys).await? {
                wanted -= 1;
            }
        }
        Ok(())
    }

    /// On a change it releases every unit, to be taken again in the other way.
    fn set_watches(&mut self, watches: bool) {
        self.watched_for = None;
        if std::mem::replace(&mut self.watches, watches) != watches {
            self.owned.values().for_each(|(release, _)| release.cancel());
        }
    }

    fn watch(&mut self, mut units: HashSet<UnitId>) {
        for (unit, (release, _)) in &self.owned {
            if !units.remove(unit) {
                release.cancel();
            }
        }
        for unit in units {
            let UnitId::Queue(queue) = unit.clone() else { continue };
            let owner = self.owner(&unit);
            let release = owner.release.clone();
            let task =
                self.owners.spawn(WatchedQueue::new(owner, queue, self.unit_task.clone(), self.watcher.clone()).run());
            self.owned.insert(unit, (release, task.id()));
        }
    }

    fn owner(&self, unit: &UnitId) -> Owner {
        Owner {
            bus: self.bus.clone(),
            role: self.role,
            unit: unit.clone(),
            peers: self.peers.subscribe(),
            release: self.bus.shutdown().child_token(),
        }
    }

    async fn take(&mut self, unit: UnitId, keys: &[String]) -> Result<bool, Fault> {
        let key = lease::key(&unit);
        // A lease whose local deadline passed while NATS was unreachable may still be this process's own.
        if keys.contains(&key) && self.bus.lease_report(&unit).await?.is_some_and(|held| *held.owner != *self.bus.name)
        {
            return Ok(false);
        }
        let starting = Report { state: Health::Starting.name().into(), ..Report::default() };
        let Some(lease) = Lease::acquire(&self.bus, key, starting).await? else { return Ok(false) };
        let owner = self.owner(&unit);
        let release = owner.release.clone();
        let task = self.owners.spawn(owner.run(self.unit_task.clone(), lease));
        self.owned.insert(unit, (release, task.id()));
        Ok(true)
    }
}
