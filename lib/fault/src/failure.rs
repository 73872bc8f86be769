//! Whose fault a failure is, which decides what the runner does with the event.

use crate::Fault;

#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// Never the event's fault, and it passes by itself. The whole queue waits for as long as it lasts.
    Outage(Fault),
    /// An outage that lasts until an operator acts. Events wait for that, but a job such as a reindex gives up.
    Denied(Fault),
    /// Perhaps the event's fault. It becomes a dead letter only if it keeps failing while others are accepted.
    Retry(Fault),
    /// The request that held the event was refused whole. It is split until the bad event is alone.
    SplitBatch(Fault),
    /// This event's fault. It becomes a dead letter now.
    DeadLetter(Fault),
}

impl Failure {
    pub fn fault(&self) -> &Fault {
        match self {
            Self::Outage(fault)
            | Self::Denied(fault)
            | Self::Retry(fault)
            | Self::SplitBatch(fault)
            | Self::DeadLetter(fault) => fault,
        }
    }

    pub fn fault_mut(&mut self) -> &mut Fault {
        match self {
            Self::Outage(fault)
            | Self::Denied(fault)
            | Self::Retry(fault)
            | Self::SplitBatch(fault)
            | Self::DeadLetter(fault) => fault,
        }
    }

    /// Whether trying again may be enough.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Outage(_) | Self::Retry(_))
    }
}

/// An unclassified fault counts as an outage, so it never makes an event a dead letter.
impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Outage(fault)
    }
}
