//! The kinds of step, one module each. The processor runs them.

mod document_script;
mod holding;

pub(crate) use holding::check_holding_step;

use crate::component::*;

registry! {
    enum Step: StepType;
    debounce::Debounce => "Wait until a document is quiet.",
    timer::Timer => "Send a document when its time comes.",
    transform::Transform => "Make the payload.",
    map::Map => "Replace or drop the document.",
    filter::Filter => "Keep or drop the document.",
    full_document::FullDocument => "Look up an update's document.",
    lookup::Lookup => "Join another collection.",
    http::Http => "Call an API, and put its answer in the document.",
    embed::Embed => "Put the vector of a text in the document.",
    join::JoinStep => "Join another collection, and keep the result current.",
    fields::PrivateFields => "Remove or hash fields.",
    unwind::Unwind => "Make one document of each item of an array.",
    call_once::CallOnce => "Make one request before the first event.",
    plugin::Plugin => "Ask your own gRPC server.",
}

/// A step's checked options, and all that shared code may ask of it.
pub trait StepType {
    /// Reads the options. Returns None after reporting a problem. `earlier` are the route's steps before this one.
    fn read(fields: &Fields, earlier: &[Step]) -> Option<Self>
    where
        Self: Sized;

    /// The options that decide whether a mirror holds a document, and in what form. A hash of them is stored, and the
    /// route is scanned again when that changes. None if the step has no such effect.
    fn rescan_key(&self) -> Option<Vec<String>> {
        None
    }

    /// Whether the step can alter or exclude a document, depending on the document's contents.
    fn shapes_documents(&self) -> bool {
        false
    }

    /// Whether the step can give this path a value that the stored document does not have there.
    fn may_set(&self, _path: &str) -> bool {
        self.shapes_documents()
    }

    /// Whether the step removes values that no later queue may hold.
    fn hides_fields(&self) -> bool {
        false
    }

    /// Whether sinks send what the step makes, in place of the event.
    fn makes_payload(&self) -> bool {
        false
    }

    /// Its options, if changes to another collection refresh its route.
    fn as_join(&self) -> Option<&JoinStep> {
        None
    }

    /// Whether the step fetches the document for an update that has none.
    fn fetches_documents(&self) -> bool {
        false
    }

    /// Whether the step can choose where an index keeps a document.
    fn may_relocate(&self) -> bool {
        false
    }

    /// Whether the step keeps a cache in the state database.
    fn caches_in_state(&self) -> bool {
        false
    }

    /// Whether the step replaces a document by its items, which have keys of their own.
    fn unwinds(&self) -> bool {
        false
    }

    /// Whether the step passes the payload to a server of the user's.
    fn sends_payload(&self) -> bool {
        false
    }

    /// Whether the step gives each event to a server of the user's, which may act on it.
    fn may_have_effects(&self) -> bool {
        false
    }

    /// The collection that it queries and the field that it searches, as `(db, collection, field)`. No `db` means the
    /// event's.
    fn searches(&self) -> Option<(Option<&str>, &str, &str)> {
        None
    }

    /// What `opgate validate --connect` should reach.
    fn server(&self) -> Option<Server<'_>> {
        None
    }
}

pub enum Server<'s> {
    Http(&'s EnvString, &'s Tls),
    Grpc(&'s EnvString),
}
