//! The kinds of sink, one module each. `docs/development.md` shows how to add one.

mod debezium;

use opgate_event::json;

pub use self::debezium::Debezium;
use crate::{MaxSweep, component::*};

mod message;
mod order_by;

pub use message::MessageOptions;
pub use order_by::{OrderBy, render_or_before};

registry! {
    enum SinkKind: SinkType, beside NAME, shared MAX_QUEUE_SIZE, WHEN_FULL;
    rest::Rest => "Call a webhook.",
    kafka::Kafka => "Produce to Kafka.",
    nats::Nats => "Publish to NATS.",
    elastic::Elastic => "Keep a search index equal to the route.",
    stats::Stats => "Count in time buckets.",
    mongo::MongoSink => "Write to MongoDB.",
    log::Log => "Write to the log.",
    #[cfg(clippy)] // The docs' example: the lint compiles it, and no binary has it.
    file::File => "Append to a file.",
}

/// A sink's checked options, and all that shared code may ask of it.
///
/// Every service links this crate, so a sink that needs a network client leaves out `write`, `preview` and `probe`, and
/// its [`Publisher`] implements `opgate_bus::Stage` and [`SinkClient`](crate::SinkClient).
pub trait SinkType {
    /// Reads the options. Returns None after reporting a problem. `steps` are the route's steps.
    fn read(fields: &Fields, steps: &[Step]) -> Option<Self>
    where
        Self: Sized;

    fn needs(&self) -> Needs {
        Needs::default()
    }

    /// Whether both sinks write to the same external destination. This is how a renamed sink is recognized.
    fn has_same_destination(&self, _other: &SinkKind) -> bool {
        false
    }

    /// Whether both sinks also write events there in the same form. Credentials and speed may differ.
    fn has_same_output(&self, _other: &SinkKind) -> bool {
        false
    }

    /// Where the sink keeps documents. A hash of this is stored, and a change causes a rescan.
    fn location(&self) -> &str {
        ""
    }

    /// The other options that decide where a document goes, with no secret, and the server first. A change of these
    /// causes a rescan too.
    fn placement(&self) -> Vec<String> {
        Vec::new()
    }

    /// The settings that take effect only when the destination is made anew, as by `opgate apply --reindex`.
    fn schema(&self) -> Option<&serde_json::Value> {
        None
    }

    /// The MongoDB collections that the sink writes to, if it writes to any.
    fn mongo_writes(&self) -> Option<&MongoSink> {
        None
    }

    /// The script that chooses each event's hosts, if there is one. Events that are parked for a host are assigned again
    /// when this changes.
    fn host_script(&self) -> Option<&str> {
        None
    }

    /// What the runner orders the sink's events by, as well as by document. None for a sink that gets one call at a time
    /// and keeps that order itself.
    fn order_by(&self) -> Option<&OrderBy> {
        None
    }

    /// The options that hold a path in the document, or a mapping of names to paths. A sample is checked for each path.
    fn path_keys(&self) -> &'static [&'static str] {
        &[]
    }

    /// The text of a warning about what an update loses on a source with `documents: none`. `skipped` is a step that
    /// the update skips because it has no document. `is_fetched` is true if some step fetches the document.
    fn loss_without_documents(&self, _skipped: Option<&Step>, _is_fetched: bool) -> Option<String> {
        None
    }

    /// Delivers events, in order and one call at a time. It may block. A failure applies to all of them, so
    /// [`Failure::SplitBatch`] is the way to isolate one bad event. `name` is `route/sink`.
    fn write(&self, name: &str, _events: &[&Event]) -> Result<(), Failure> {
        Err(Fault::new(format!("sink `{name}` cannot run in this service")).into())
    }

    /// The JSON that the sink would write, for `opgate test`. An error is the cause of a dead letter.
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
    /// Set if the sink holds exactly what its route selects. The text is the option that turns this off, for messages.
    pub mirror: Option<&'static str>,
    /// Set if a mirror removes what a scan did not select through `opgate_bus::Sweeps`.
    pub max_sweep: Option<MaxSweep>,
    /// The sink stores each document's state even if it is not a mirror, so it needs whole documents and rescans.
    pub documents: bool,
    /// The sink gets drops and renames that its route's `ops` leave out, even if it is not a mirror.
    pub drops: bool,
    /// The route is scanned again for the sink once a dropped collection is back.
    pub resyncs: bool,
    /// The sink gets an event when a scan starts and when it finishes.
    pub scan_markers: bool,
    /// The sink takes part in `opgate verify` and `opgate reindex`.
    pub repairs: bool,
    /// With `repairs`: the sink takes part in `opgate verify` only.
    pub no_reindex: bool,
    /// The sink's copies also hold what other programs wrote, so they cannot be rebuilt.
    pub merges: bool,
    /// The sink must get all events in the order of their changes, and not only those of each document.
    pub total_order: bool,
    /// The sink shows each change's transaction, and which document ends a scan. See [`Event::provenance`].
    pub provenance: bool,
    /// Some events of different documents must stay in order, so no stage before the sink may park a document.
    pub order_across_documents: bool,
    /// The sink connects to the state database.
    pub state: bool,
}

/// The service that runs a sink. `Rest` also runs every sink that has [`SinkType::write`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Publisher {
    #[default]
    Rest,
    Stream,
    Elastic,
    Stats,
    Mongo,
}
