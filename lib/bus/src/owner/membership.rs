//! The live replicas of each stage, and each one's share of what the stage owns.

use std::sync::Arc;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{LeaseDeadline, Role, lease::Lease};
use crate::{Bus, Fault, Report, UnitId, now_ms};

/// In the id of each member that can leave queues idle. The first release cannot.
const WATCHES: &str = "-watches";

/// The member ids of the stage's other replicas.
pub(crate) type Peers = tokio::sync::watch::Receiver<Vec<Arc<str>>>;

/// One unbroken period of membership. A replica that loses its lease joins again under a new id, so work that was sent
/// to it before a freeze can never be started after the freeze.
#[derive(Clone)]
pub(crate) struct Member {
    /// Sorts by the time of joining.
    pub id: String,
    pub lease_deadline: LeaseDeadline,
}

impl Member {
    pub(super) async fn join(bus: &Bus, role: Role) -> Result<(Self, Lease), Fault> {
        let id = member_id(now_ms(), role, &bus.name);
        let lease = Lease::acquire(bus, format!("member.{}.{id}", role.name()), Report::default()).await?;
        let lease = lease.ok_or_else(|| Fault::new("another replica has this one's name"))?;
        bus.notify().await;
        Ok((Self { id, lease_deadline: lease.lease_deadline.clone() }, lease.aligned()))
    }
}

/// The ids of a stage's members among these lease keys, oldest first, with only the newest of each process.
pub(super) fn members(keys: &[String], role: Role) -> Vec<Arc<str>> {
    let prefix = format!("member.{}.", role.name());
    let mut ids: Vec<&str> = keys.iter().filter_map(|key| key.strip_prefix(&prefix)).collect();
    ids.sort_unstable();
    let current = |(at, id): &(usize, &&str)| !ids[at + 1..].iter().any(|later| process(later) == process(id));
    ids.iter().enumerate().filter(current).map(|(_, id)| Arc::from(*id)).collect()
}

/// Work is addressed to this id, so it must differ between the stages of one process, which all join at once.
fn member_id(joined: i64, role: Role, process: &str) -> String {
    format!("{joined:012x}-{}{WATCHES}_{process}", role.name())
}

fn process(member: &str) -> &str {
    member.split_once('_').map_or(member, |(_, name)| name)
}

/// How many units a member should own. The oldest get the remainder, so a newcomer takes units only to even out.
pub(super) fn quota(units: usize, members: usize, rank: usize) -> usize {
    units / members + usize::from(rank < units % members)
}

pub(super) fn can_watch(member: &str) -> bool {
    member.split_once('_').is_some_and(|(stage, _)| stage.ends_with(WATCHES))
}

/// The rank of the member that watches the unit. When a member comes or goes, only its own units move.
pub(super) fn watcher_of(unit: &UnitId, members: &[Arc<str>]) -> Option<usize> {
    let seed = xxh3_64(unit.token().as_bytes());
    (0..members.len()).max_by_key(|rank| xxh3_64_with_seed(process(&members[*rank]).as_bytes(), seed))
}

impl Bus {
    /// The ids of a stage's live members.
    pub(crate) async fn members(&self, role: Role) -> Result<Vec<Arc<str>>, Fault> {
        Ok(members(&self.leases().keys("member.>").await?, role))
    }

    /// The stage and the process name of every live replica.
    pub async fn replicas(&self) -> Result<Vec<(String, String)>, Fault> {
        let keys = self.leases().keys("member.>").await?;
        let split = keys.iter().filter_map(|key| key.strip_prefix("member.")?.split_once('.'));
        let mut replicas: Vec<_> = split.map(|(stage, id)| (stage.to_owned(), process(id).to_owned())).collect();
        replicas.sort();
        replicas.dedup();
        Ok(replicas)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_even_and_cover_everything() {
        for (units, members) in (0..20).flat_map(|units| (1..8).map(move |members| (units, members))) {
            let quotas: Vec<_> = (0..members).map(|rank| quota(units, members, rank)).collect();
            assert_eq!(quotas.iter().sum::<usize>(), units);
            assert!(quotas[0] - quotas[members - 1] <= 1, "{quotas:?}");
        }
    }

    #[test]
    fn stages_that_join_together_in_one_process_have_different_ids() {
        let [rest, elastic] = [Role::Rest, Role::Elastic].map(|role| member_id(7, role, "host-1-ab"));
        assert_ne!(rest, elastic);
        assert_eq!(process(&rest), "host-1-ab");
    }

    #[test]
    fn watchers_share_units_about_evenly_and_keep_them_when_another_leaves() {
        let members: Vec<Arc<str>> = ["a", "b", "c"].map(|process| member_id(7, Role::Rest, process).into()).into();
        assert!(can_watch(&members[0]) && !can_watch("000000000007-publisher-rest_a-watches"));
        let mut counts = [0; 3];
        for unit in (0..900).map(|number| UnitId::Source(crate::Name::stored(&format!("r{number}")))) {
            let rank = watcher_of(&unit, &members).unwrap();
            assert!(rank == 2 || watcher_of(&unit, &members[..2]) == Some(rank));
            counts[rank] += 1;
        }
        assert!(counts.iter().all(|count| (240..360).contains(count)), "{counts:?}");
    }

    #[test]
    fn a_replica_that_joined_again_counts_once() {
        let keys = ["member.router.03_a", "member.router.02_b", "member.router.01_a", "member.tailer.00_c", "owner.x"];
        assert_eq!(members(&keys.map(String::from), Role::Router), ["02_b".into(), "03_a".into()]);
    }
}
