//! A `file` sink: the worked example of `docs/development.md`. It is in no binary.

use std::{fs::OpenOptions, io::Write};

use crate::component::*;

pub(super) static KEYS: Section = Section {
    name: "file",
    about: "Appends the payload, or else the event, as a line of JSON.",
    keys: &[NAME, required("path", Text, "The file, which is created if it is missing.")],
};

#[derive(Clone, Debug, PartialEq)]
pub struct File {
    pub path: EnvString,
}

impl SinkType for File {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        Some(Self { path: fields.read("path", Field::text)? })
    }

    fn has_same_destination(&self, other: &SinkKind) -> bool {
        matches!(other, SinkKind::File(other) if self.path == other.path)
    }

    fn write(&self, _: &str, events: &[&Event]) -> Result<(), Failure> {
        let mut lines = Vec::new();
        for event in events {
            lines.extend(self.preview(event).map_err(Failure::SplitBatch)?);
            lines.push(b'\n');
        }
        let file = OpenOptions::new().create(true).append(true).open(self.path.resolve().map_err(Fault::new)?);
        let written = file.and_then(|mut file| file.write_all(&lines).and_then(|()| file.sync_data()));
        // A variable may hold a secret, so the message shows the path as it is written in the config.
        written.map_err(|error| Failure::Outage(Fault::new(format!("cannot write {}: {error}", self.path.written()))))
    }
}
