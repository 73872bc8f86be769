//! The kinds of sink, one module each. `docs/development.md` shows how to add one.

use opgate_event::json;

use crate::component::*;

registry! {
    enum SinkKind: SinkType, beside NAME;
    rest::Rest => "Call a webhook.",
    elastic::Elastic => "Keep a search index equal to the route.",
    stats::Stats => "Count in time buckets.",
    log::Log => "Write to the log.",
    #[cfg(clippy)] // The docs' example: the lint compiles it, and no binary has it.
    file::File => "Append to a file.",
}

/// A sink's checked options, and all that shared code may ask of it.
///
/// Every service links this crate, so a sink that needs a network client leaves out `write`, `preview` and `probe`,
/// and has them in its [`Publisher`].
pub trait SinkType {
    /// None after it has reported a problem. `steps` are the route's.
    fn read(fields: &Fields, steps: &[Step]) -> Option<Self>
    where
        Self: Sized;

    fn needs(&self) -> Needs {
        Needs::default()
    }

    /// Whether both write to one place outside Opgate. A renamed sink is recognized by it.
    fn has_same_destination(&self, _other: &SinkKind) -> bool {
        false
    }

    /// Whether both also write an event there in the same form, though credentials or speed may differ.
    fn has_same_output(&self, _other: &SinkKind) -> bool {
        false
    }

    /// Where it keeps documents. A hash of it is stored, and the sink is scanned again when that changes.
    fn location(&self) -> &str {
        ""
    }

    /// What goes wrong with an update on a source with `documents: none`, for a warning. `skipped` is a step that the
    /// update passes with no document, and `is_fetched` says that some step then fetches one.
    fn loss_without_documents(&self, _skipped: Option<&Step>, _is_fetched: bool) -> Option<String> {
        None
    }

    /// Delivers events, in order and one call at a time. It may block. A failure applies to all of them, so
    /// [`Failure::SplitBatch`] is the way to refuse one. `name` is `route/sink`.
    fn write(&self, name: &str, _events: &[&Event]) -> Result<(), Failure> {
        Err(Fault::new(format!("sink `{name}` cannot run in this service")).into())
    }

    /// The JSON that it would write, for `opgate test`. An error is the cause of a dead letter.
    fn preview(&self, event: &Event) -> Result<Vec<u8>, Fault> {
        let mut body = Vec::new();
        json::body(&mut body, event, Format::Plain);
        Ok(body)
    }

    /// Checks its destination and changes nothing, for `opgate validate --connect`. None if there is nothing to check.
    fn probe(&self) -> Option<Result<(), Fault>> {
        None
    }
}

/// What a sink needs from the rest of Opgate. The default is a stream of the events that its route selects.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Needs {
    pub publisher: Publisher,
    /// Set if it holds exactly what its route selects. The text is the option that turns that off, for messages.
    pub mirror: Option<&'static str>,
    /// It keeps each document's state even if it is no mirror, so it needs whole documents, and rescans.
    pub documents: bool,
    /// It hears of drops and renames that its route's `ops` leave out, even if it is no mirror.
    pub drops: bool,
    /// It hears when a scan starts and finishes.
    pub scan_markers: bool,
    /// It takes part in `opgate verify` and `opgate reindex`.
    pub repairs: bool,
    /// It connects to the state database.
    pub state: bool,
}

/// The service that runs a sink. `Rest` also runs every sink that has [`SinkType::write`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Publisher {
    #[default]
    Rest,
    Elastic,
    Stats,
}
