//! Keeps a busy sink at work through config changes that leave it unchanged. A restart would wait for its slowest request,
//! and then repeat every event after the oldest unfinished one.

use tokio::sync::watch;

use crate::{log::Delivery, owner::Session};

pub(super) struct Extension {
    /// The session's own revision.
    own: u64,
    /// None if every new revision ends the session.
    extended_to: Option<watch::Receiver<u64>>,
    /// A message that came before this process knew whether its revision changes the sink.
    early: Option<Delivery>,
}

impl Extension {
    pub fn new(session: &Session, is_allowed: bool) -> Self {
        let is_newest = session.revision == session.deployed.revision();
        let extended_to = (is_allowed && is_newest).then(|| session.extended_to.subscribe());
        Self { own: session.revision, extended_to, early: None }
    }

    /// Whether the session has outlived its own revision.
    pub fn is_extended(&self) -> bool {
        self.last() > self.own
    }

    /// The revision that a batch counts as: the session's own, if the session was extended to the batch's.
    pub fn revision_of(&self, written: u64) -> u64 {
        if written <= self.last() { written.min(self.own) } else { written }
    }

    /// Keeps a message of a later revision, which [`Self::changed`] gives back.
    pub fn keep(&mut self, delivery: Delivery) {
        self.early = self.extended_to.is_some().then_some(delivery);
    }

    /// Returns after each extension, with the kept message if there is one. Safe to cancel.
    pub async fn changed(&mut self) -> Option<Delivery> {
        let Some(extended_to) = &mut self.extended_to else { return std::future::pending().await };
        extended_to.changed().await.expect("the session holds the sender");
        self.early.take()
    }

    fn last(&self) -> u64 {
        self.extended_to.as_ref().map_or(self.own, |last| *last.borrow())
    }
}
