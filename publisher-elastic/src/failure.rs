//! Why something failed, and whose fault that is.

use opgate_bus::{Fault, Outcome};
use opgate_mongo::state::StateError;

#[derive(Clone, Debug)]
pub enum Failure {
    /// It passes by itself.
    Outage(Fault),
    /// It lasts until an operator acts. A write waits for that; a job gives up, so that writes go on.
    Denied(Fault),
    /// It may be the document's fault.
    Retry(Fault),
    /// Some document in the request is at fault.
    SplitBatch(Fault),
    /// This document is at fault.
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

    pub fn passes(&self) -> bool {
        matches!(self, Self::Outage(_) | Self::Retry(_))
    }

    /// The cause and the fix as one sentence, for a job's report.
    pub fn explain(&self) -> String {
        self.fault().to_string()
    }
}

impl From<Failure> for Outcome {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Outage(fault) | Failure::Denied(fault) => Self::Outage(fault),
            Failure::Retry(fault) => Self::Retry(fault),
            Failure::SplitBatch(fault) => Self::SplitBatch(fault),
            Failure::DeadLetter(fault) => Self::DeadLetter(fault),
        }
    }
}

/// From the bus.
impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Outage(fault)
    }
}

impl From<StateError> for Failure {
    fn from(error: StateError) -> Self {
        Self::Outage(Fault::new(error.to_string()).fix(error.fix()))
    }
}
