//! Which replica owns each queue and source, and what an owner tells the others.

mod idle;
mod lease;
mod lease_deadline;
mod membership;
mod recent;
mod report;
mod role;
mod session;
mod supervisor;

pub use idle::EmptyStreams;
pub use lease::LEASE;
pub(crate) use lease::Lease;
pub(crate) use lease_deadline::LeaseDeadline;
pub(crate) use membership::{Member, Peers};
pub use report::Health;
pub(crate) use report::{EventCounts, Handled, InHand, Reporter, Waiting};
pub use role::Role;
pub(crate) use session::{Session, UnitTask};
pub(crate) use supervisor::supervise;
