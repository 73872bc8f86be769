//! All that a source remembers across restarts, and its stored form.

use std::collections::BTreeMap;

use bytes::Bytes;
use opgate_bus::Fault;
use opgate_event::Doc;
use opgate_mongo::{History, Identity, Position};
use opgate_proto::bus as stored;
use prost::Message;

use crate::{gaps::Gaps, jobs::Jobs, starts::Starts, undecided::Counts};

const FORMAT: u32 = 1;

pub(crate) struct Checkpoint {
    pub(crate) position: Position,
    pub(crate) history: History,
    pub(crate) deployment: Identity,
    pub(crate) jobs: Jobs,
    /// By the sink's address.
    pub(crate) backfilled: BTreeMap<String, stored::Backfilled>,
    /// Requests that were acted on, and may still be in the inbox.
    pub(crate) requests: Vec<String>,
    pub(crate) gaps: Gaps,
    pub(crate) undecided: Counts,
    pub(crate) starts: Starts,
    /// When MongoDB was last found restored or rebuilt, in epoch milliseconds.
    pub(crate) restored_at: i64,
    pub(crate) reloads: Vec<stored::Reload>,
    pub(crate) member_scans: Vec<stored::MemberScan>,
    pub(crate) schedules: Vec<stored::ScheduleState>,
    pub(crate) linked: Vec<u64>,
    pub(crate) state_mark: stored::StateMark,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Unreadable {
    Damaged,
    Newer(u32),
}

impl Checkpoint {
    pub(crate) fn new(position: Position, deployment: Identity) -> Self {
        let (jobs, gaps) = (Jobs::default(), Gaps::default());
        Self {
            position,
            history: History::default(),
            deployment,
            jobs,
            backfilled: BTreeMap::new(),
            requests: Vec::new(),
            gaps,
            undecided: Counts::default(),
            starts: Starts::default(),
            restored_at: 0,
            reloads: Vec::new(),
            member_scans: Vec::new(),
            schedules: Vec::new(),
            linked: Vec::new(),
            state_mark: stored::StateMark::default(),
        }
    }

    /// Resets to a position in the deployment as it is now, and forgets the history that was read before.
    pub(crate) fn move_to(&mut self, position: Position, deployment: Identity) {
        (self.position, self.history, self.deployment) = (position, History::default(), deployment);
        self.starts = Starts::default();
    }

    pub(crate) fn decode(bytes: Bytes) -> Result<Self, Unreadable> {
        /// The one field that every format keeps.
        #[derive(Message)]
        struct Header {
            #[prost(uint32, tag = "1")]
            format: u32,
        }
        match Header::decode(bytes.clone()).map_or(0, |header| header.format) {
            0 => return Err(Unreadable::Damaged),
            FORMAT => {}
            newer => return Err(Unreadable::Newer(newer)),
        }
        let stored = stored::Checkpoint::decode(bytes).map_err(|_| Unreadable::Damaged)?;
        let stored::DeploymentIdentity { name, id, hosts, addresses } = stored.deployment.ok_or(Unreadable::Damaged)?;
        Ok(Self {
            position: stored.position.parse().map_err(|_| Unreadable::Damaged)?,
            history: Doc::new(stored.history).map(|history| History::from_doc(&history)).unwrap_or_default(),
            deployment: Identity { name, id, hosts, addresses },
            jobs: Jobs::restore([stored.jobs, stored.replays].concat()).ok_or(Unreadable::Damaged)?,
            backfilled: stored.backfilled.into_iter().map(|entry| (entry.sink.clone(), entry)).collect(),
            requests: stored.requests,
            gaps: Gaps::restore(stored.gaps),
            undecided: Counts::restore(stored.undecided),
            starts: Starts::restore(stored.starts).ok_or(Unreadable::Damaged)?,
            restored_at: stored.restored_at,
            reloads: stored.reloads,
            member_scans: stored.member_scans,
            schedules: stored.schedules,
            linked: stored.linked,
            state_mark: stored.state_mark.unwrap_or_default(),
        })
    }

    pub(crate) fn encode(&self) -> Bytes {
        let Identity { name, id, hosts, addresses } = self.deployment.clone();
        let is_replay = |job: &stored::Job| matches!(job.work, Some(stored::job::Work::History(_)));
        let (replays, jobs) = self.jobs.stored().into_iter().partition(is_replay);
        let stored = stored::Checkpoint {
            format: FORMAT,
            position: self.position.to_string(),
            history: self.history.to_doc().into_bytes(),
            deployment: Some(stored::DeploymentIdentity { name, id, hosts, addresses }),
            jobs,
            replays,
            backfilled: self.backfilled.values().cloned().collect(),
            requests: self.requests.clone(),
            gaps: self.gaps.stored(),
            undecided: self.undecided.stored(),
            starts: self.starts.stored(),
            restored_at: self.restored_at,
            reloads: self.reloads.clone(),
            member_scans: self.member_scans.clone(),
            schedules: self.schedules.clone(),
            linked: self.linked.clone(),
            state_mark: (!self.state_mark.id.is_empty()).then(|| self.state_mark.clone()),
        };
        stored.encode_to_vec().into()
    }
}

impl Unreadable {
    pub(crate) fn fault(&self, source: &str) -> Fault {
        match self {
            Self::Damaged => Fault::new("the source's checkpoint is damaged")
                .fix(format!("run `opgate seek {source} TIME` with a time up to which everything was delivered")),
            Self::Newer(format) => Fault::new(format!(
                "the source's checkpoint has format {format}, and this build reads only up to {FORMAT}"
            ))
            .fix("upgrade Opgate"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Bytes {
        let identity =
            Identity { name: "rs0".into(), id: "1".into(), hosts: vec!["a:1".into()], ..Identity::default() };
        let mut checkpoint = Checkpoint::new(Position::after(7), identity);
        let backfilled = stored::Backfilled { sink: "orders/elastic".into(), selection: 9, ..Default::default() };
        checkpoint.backfilled.insert(backfilled.sink.clone(), backfilled);
        checkpoint.encode()
    }

    #[test]
    fn it_reads_what_it_wrote() {
        assert_eq!(Checkpoint::decode(sample()).unwrap().encode(), sample());
    }

    #[test]
    fn a_damaged_checkpoint_is_never_taken_for_none() {
        for bytes in [Bytes::new(), "nonsense".into(), sample().slice(..2), sample().slice(..10)] {
            assert_eq!(Checkpoint::decode(bytes).err(), Some(Unreadable::Damaged));
        }
    }

    #[test]
    fn a_newer_format_is_named_whatever_else_has_changed() {
        let position_as_a_number = Bytes::from_static(&[0x08, 2, 0x10, 1]);
        assert_eq!(Checkpoint::decode(position_as_a_number).err(), Some(Unreadable::Newer(2)));
    }
}
