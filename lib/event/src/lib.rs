//! The event, its JSON forms, templates and query matching. No I/O.

mod builder;
mod changes;
mod doc;
mod event;
#[cfg(test)]
mod fuzz_tests;
pub mod json;
mod mask;
mod merge;
mod number;
mod op;
mod order;
mod overlay;
mod paths;
pub mod provenance;
mod query;
mod selection;
mod template;
mod text;
mod transition;
#[cfg(test)]
mod update_tests;
mod value;

pub use builder::DocBuilder;
pub use changes::{shows, touches};
pub use doc::{Doc, Payload};
pub use event::{Event, EventId, Namespace, OriginalDocument, hex_digits};
pub use mask::Mask;
pub use merge::merge_changes;
pub use op::Op;
pub use opgate_proto::bus::{ChosenRequest, Location, Purpose, Recipients, Requests};
pub use order::compare;
pub use overlay::{apply_changes, overlay};
pub use paths::{is_literal, join_values};
pub use query::{Answer, Query, QueryError, QueryIndex, Undecided, type_name};
pub use selection::{Selection, Verdict};
pub use template::{Part, RenderError, Template, TemplateError};
pub use text::{bounded_id, date_text, id_text, text};
pub use transition::Transition;
pub use value::{Fields, MAX_DEPTH, Value, get};
