//! Queues, leases, dead letters and the stage runner. The only crate that knows Opgate's own NATS.
//!
//! - `account`: the limits of a shared NATS account, and the other deployments in it.
//! - `config`: the stored config, and how a new one takes effect.
//! - `deliveries`: each sink's recent attempts.
//! - `hold`: what joins the runner to a step that holds events in the state database.
//! - `log`: a queue's writer and reader, and the position that is saved once writes are confirmed.
//! - `owner`: which replica owns which queue or source, and what it reports.
//! - `runner`: runs a [`Stage`] over a queue, in order, with retries and help from other replicas.
//! - `store`: dead letters, inboxes, records and sweeps.

mod account;
mod aligned;
mod backoff;
mod bus;
mod config;
mod connect;
mod created;
mod deliveries;
mod hold;
mod launch;
mod log;
mod nats;
mod owner;
mod prefix;
mod progress;
mod queue;
mod refusals;
mod runner;
pub mod set_diff;
mod shortage;
mod source_writer;
mod stage;
mod store;
mod trace;

pub use aligned::aligned;
pub use bus::Bus;
pub use config::{Deployed, FileClaim, Handover, Revision};
pub use connect::NatsFlags;
pub use deliveries::{DeliveryLog, Sending};
pub use hold::{HoldInput, HoldLink, HoldOutput, HoldTask, pack_events, unpack_events};
pub use launch::{ServiceFlags, Serving, main, until_stopped};
pub use log::{Depth, Unfinished};
pub use opgate_fault::{Failure, Fault};
pub use opgate_proto::{bus::Request, v1::Activity as Report};
pub use owner::{EmptyStreams, Health, LEASE, Role};
pub use prefix::Prefix;
pub use progress::SourceProgress;
pub use queue::{Name, Queue, UnitId};
pub use shortage::Shortage;
pub use source_writer::{SourceReader, SourceWriter};
pub use stage::{Forward, Limits, Outcome, Stage, Target, Worker};
pub use store::{Authorship, DeadLetters, Record, Records, SweepDraft, SweepRecount, Sweeps};

/// Epoch milliseconds.
pub fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}
