//! The event, its JSON forms, templates and query matching. No I/O.

mod doc;
mod event;
mod op;

pub use doc::{Doc, Payload};
pub use event::{Event, EventId, Namespace};
pub use op::Op;
pub use opgate_proto::bus::{Audience, Location, Purpose};
