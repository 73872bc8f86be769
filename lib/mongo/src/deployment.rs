//! The deployment behind a URI: its kind, its identity, its clock and how far back its oplog goes.

use bson::{RawDocument, Timestamp, oid::ObjectId, rawdoc};

use crate::{Error, ErrorKind, Mongo, Result, error::UNAUTHORIZED};

#[derive(Clone, Debug, Default)]
pub struct Deployment {
    pub identity: Identity,
    pub sharded: bool,
    /// The cluster time of its latest write.
    pub time: u64,
    /// The cluster time of its latest write that a majority has. 0 for a sharded cluster.
    pub(crate) committed: u64,
    /// None unless a replica set's primary answered.
    pub(crate) term: Option<Term>,
    pub(crate) wire_version: i32,
}

/// An election, and the process that won it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Term {
    pub(crate) number: i64,
    pub(crate) primary: ObjectId,
}

/// Tells one deployment from another, as well as the user's privileges allow.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// The replica set's name. Empty for a sharded cluster.
    pub name: String,
    /// The id of the replica set or cluster. Empty if the user may not read it.
    pub id: String,
    /// The replica set's members, by their own names for each other.
    pub hosts: Vec<String>,
    /// The hosts that the URI names.
    pub addresses: Vec<String>,
}

impl Identity {
    /// Compares ids. Without them, two replica sets are the same if they share their name and one member.
    pub fn is_same(&self, other: &Self) -> bool {
        if !self.id.is_empty() && !other.id.is_empty() {
            return self.id == other.id;
        }
        self.name == other.name && (self.hosts.is_empty() || self.hosts.iter().any(|host| other.hosts.contains(host)))
    }

    /// Whether `other` is a new deployment at this one's address.
    pub fn is_rebuilt_as(&self, other: &Self) -> bool {
        // Checkpoints of earlier releases have no addresses.
        let (mine, theirs) =
            if self.addresses.is_empty() { (&self.hosts, &other.hosts) } else { (&self.addresses, &other.addresses) };
        let has_new_id = !self.id.is_empty() && !other.id.is_empty() && self.id != other.id;
        has_new_id && mine.iter().any(|host| theirs.contains(host))
    }
}

impl Deployment {
    /// Whether it has pre- and post-images and reports every collection event, as MongoDB does from 6.0.
    pub fn has_images(&self) -> bool {
        self.wire_version >= 17
    }
}

impl Mongo {
    /// Fails on a standalone server, which has no changes to follow.
    pub async fn deployment(&self) -> Result<Deployment> {
        let hello = self.ask("admin", rawdoc! {"hello": 1}).await?;
        let sharded = hello.get_str("msg").is_ok_and(|message| message == "isdbgrid");
        let name = hello.get_str("setName").unwrap_or_default().to_owned();
        if hello.get_bool("isreplicaset").is_ok() {
            let cause = "MongoDB's replica set is not initiated";
            return Err(Error::new(ErrorKind::Unavailable, cause, "run `rs.initiate()` on it"));
        }
        if !sharded && name.is_empty() {
            return Err(Error::standalone());
        }
        let hosts = hello.get_array("hosts").into_iter().flatten().flatten();
        let hosts = hosts.filter_map(|host| host.as_str().map(str::to_owned)).collect();
        let id = unless_refused(self.deployment_id(sharded).await)?.unwrap_or_default();
        let time = cluster_time(hello.get_timestamp("operationTime")?);
        let wire_version = hello.get_i32("maxWireVersion")?;
        let committed = hello.get_document("lastWrite").and_then(|last| last.get_document("majorityOpTime"));
        let committed = committed.and_then(|time| time.get_timestamp("ts")).map_or(0, cluster_time);
        let identity = Identity { name, id, hosts, addresses: self.addresses() };
        Ok(Deployment { identity, sharded, time, committed, term: term(&hello), wire_version })
    }

    async fn deployment_id(&self, sharded: bool) -> Result<String> {
        let id = if sharded {
            let version = self.cursor("config", rawdoc! {"find": "version"}, None).await?.collect(usize::MAX).await?;
            version.first().and_then(|version| version.get_object_id("clusterId").ok())
        } else {
            let reply = self.ask("admin", rawdoc! {"replSetGetConfig": 1}).await?;
            reply.get_document("config")?.get_document("settings")?.get_object_id("replicaSetId").ok()
        };
        Ok(id.map(|id| id.to_hex()).unwrap_or_default())
    }

    /// The cluster time from which the oplog is whole: 0 if it has dropped nothing yet. Unless `primary` is set, it asks
    /// the kind of member that the URI prefers.
    pub(crate) async fn history_start(&self, primary: bool) -> Result<u64> {
        let (time, is_first) = self.oldest_entry(primary).await?;
        Ok(if is_first { 0 } else { time })
    }

    /// The cluster time of the primary's oldest oplog entry. Needs `read` on `local`.
    pub async fn oplog_start(&self) -> Result<u64> {
        Ok(self.oldest_entry(true).await?.0)
    }

    /// The cluster time of the first majority-committed oplog entry at or after `time`.
    pub(crate) async fn first_entry_from(&self, time: u64, primary: bool) -> Result<Option<u64>> {
        let find = rawdoc! {
            "find": "oplog.rs", "filter": {"ts": {"$gte": timestamp(time)}}, "limit": 1, "projection": {"ts": 1},
            "readConcern": {"level": "majority"},
        };
        let found = self.open("local", find, self.options(None, primary)).await?.collect(usize::MAX).await?;
        Ok(found.first().map(|entry| entry.get_timestamp("ts")).transpose()?.map(cluster_time))
    }

    /// The cluster time of the oldest oplog entry, and whether that is the first one that the replica set wrote.
    pub(crate) async fn oldest_entry(&self, primary: bool) -> Result<(u64, bool)> {
        let find = rawdoc! {
            "find": "oplog.rs", "sort": {"$natural": 1}, "limit": 1, "projection": {"ts": 1, "op": 1, "o.msg": 1},
        };
        let cursor = self.open("local", find, self.options(None, primary)).await;
        let found = cursor.map_err(|error| error.needing("the role `read` on `local`"))?.collect(usize::MAX).await?;
        let entry: &RawDocument = found.first().ok_or_else(|| Error::malformed("an empty oplog"))?;
        let message = entry.get_document("o").and_then(|object| object.get_str("msg")).unwrap_or_default();
        Ok((cluster_time(entry.get_timestamp("ts")?), entry.get_str("op")? == "n" && message == "initiating set"))
    }
}

/// An election id is `7fffffff` and then the term.
fn term(hello: &RawDocument) -> Option<Term> {
    let election = hello.get_object_id("electionId").ok()?.bytes();
    let number = i64::from_be_bytes(election.strip_prefix(&[0x7f, 0xff, 0xff, 0xff])?.try_into().ok()?);
    Some(Term { number, primary: hello.get_document("topologyVersion").ok()?.get_object_id("processId").ok()? })
}

/// Turns a refusal, such as a missing privilege, into None. An outage, a failure to authenticate and lost
/// history stay errors.
pub fn unless_refused<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind, ErrorKind::Unavailable | ErrorKind::HistoryLost) => Err(error),
        Err(error) if error.kind == ErrorKind::Denied && error.code != Some(UNAUTHORIZED) => Err(error),
        result => Ok(result.ok()),
    }
}

pub(crate) fn cluster_time(timestamp: Timestamp) -> u64 {
    u64::from(timestamp.time) << 32 | u64::from(timestamp.increment)
}

pub(crate) fn timestamp(cluster_time: u64) -> Timestamp {
    Timestamp { time: (cluster_time >> 32) as u32, increment: cluster_time as u32 }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity(name: &str, id: &str, hosts: &[&str]) -> Identity {
        let hosts = hosts.iter().map(|host| host.to_string()).collect();
        Identity { name: name.into(), id: id.into(), hosts, addresses: Vec::new() }
    }

    #[test]
    fn a_new_id_is_a_rebuild_only_at_the_same_address() {
        let at = |id, address: &str| Identity { addresses: vec![address.into()], ..identity("rs0", id, &["a"]) };
        assert!(at("1", "x").is_rebuilt_as(&at("2", "x")) && identity("rs0", "1", &["a"]).is_rebuilt_as(&at("2", "x")));
        for other in [at("1", "x"), at("", "x"), at("2", "y")] {
            assert!(!at("1", "x").is_rebuilt_as(&other));
        }
    }

    #[test]
    fn ids_decide_and_members_stand_in_for_them() {
        let saved = identity("rs0", "1", &["a", "b"]);
        assert!(saved.is_same(&identity("rs0", "1", &["c"])));
        assert!(!saved.is_same(&identity("rs0", "2", &["a", "b"])));
        assert!(saved.is_same(&identity("rs0", "", &["b", "c"])));
        assert!(!saved.is_same(&identity("rs0", "", &["c"])));
        assert!(!saved.is_same(&identity("rs1", "", &["a"])));
    }
}
