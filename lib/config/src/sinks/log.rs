//! The `log` sink. Only this sink writes documents to a log, because the user asked for it.

use opgate_event::json::{self, Format};

use crate::component::*;

pub(super) static KEYS: Section = Section {
    name: "log",
    about: "Logs the note and the event, and does nothing else.",
    keys: &[NAME, optional("note", Text, "Logged as written, with no variable resolved.")],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Log {
    /// As written; variables in it are not resolved, since it is shown.
    pub note: Option<String>,
}

impl SinkType for Log {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        Some(Log { note: fields.optional("note", |note| note.verbatim().map(str::to_owned))? })
    }

    fn has_same_output(&self, other: &SinkKind) -> bool {
        matches!(other, SinkKind::Log(_))
    }

    fn write(&self, name: &str, events: &[&Event]) -> Result<(), Failure> {
        let note = self.note.as_deref().unwrap_or("event");
        for event in events {
            let mut text = Vec::new();
            json::event(&mut text, event, Format::Plain);
            let payload = event.payload.as_ref().map(|payload| json::to_string(payload.get(), Format::Plain));
            let (event, payload) = (String::from_utf8_lossy(&text), payload.map(tracing::field::display));
            // Users' log filters may name this target.
            tracing::info!(target: "opgate_publisher_rest::log", sink = %name, %event, payload, "{note}");
        }
        Ok(())
    }
}
