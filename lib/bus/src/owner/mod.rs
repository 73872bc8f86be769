//! Which replica owns each queue and source, and what an owner tells the others.

mod lease;
mod membership;
mod report;
mod role;
mod session;
mod supervisor;
mod tenure;

pub use lease::LEASE;
pub(crate) use lease::Lease;
pub(crate) use membership::Member;
pub use report::Health;
pub(crate) use report::{Reporter, Tally};
pub use role::Role;
pub(crate) use session::{Duty, Session};
pub(crate) use supervisor::{Peers, supervise};
pub(crate) use tenure::Tenure;
