//! One stream being read: its queries, its records and its state messages, in order.

use bson::{RawArrayBuf, RawDocumentBuf, raw::cstr, rawdoc};
use opgate_event::Value;
use opgate_mongo::{CollectionKind, Cursor};
use serde_json::{Value as Json, json};

use crate::{
    configured::ConfiguredStream,
    failure::Failure,
    input::STATE_FORMAT,
    messages::{emit, log, trace_status, write},
    record::{self, Stamp},
    settings::Database,
};

const RECORDS_PER_STATE: u32 = 1000;
const BUFFER_BYTES: usize = 64 << 10;

pub struct Stream<'s> {
    pub database: &'s Database,
    configured: &'s ConfiguredStream,
    kind: CollectionKind,
    lines: Vec<u8>,
    /// Records since the last state, and how many of them lost a value.
    unsaved: u32,
    altered: u32,
    is_running: bool,
}

impl<'s> Stream<'s> {
    pub fn new(database: &'s Database, configured: &'s ConfiguredStream, kind: CollectionKind) -> Self {
        Self { database, configured, kind, lines: Vec::new(), unsaved: 0, altered: 0, is_running: false }
    }

    pub fn name(&self) -> &'s str {
        &self.configured.name
    }

    /// Views and time series have no index on `_id`, and may have no `_id`.
    pub fn is_collection(&self) -> bool {
        self.kind == CollectionKind::Collection
    }

    /// Compares strings by their bytes, as this process does, whatever the collection's collation.
    pub async fn aggregate_bytewise(&self, stages: &[RawDocumentBuf]) -> Result<Cursor, Failure> {
        let mut command = rawdoc! {
            "aggregate": self.name(), "cursor": {}, "allowDiskUse": true,
            "collation": {"locale": "simple"}, "readConcern": {"level": "majority"},
        };
        command.append(cstr!("pipeline"), stages.iter().collect::<RawArrayBuf>());
        Ok(self.database.mongo.cursor(&self.database.name, command, Some(RECORDS_PER_STATE)).await?)
    }

    pub async fn aggregate(&self, stages: &[RawDocumentBuf], after: u64) -> Result<Cursor, Failure> {
        let collection = self.database.mongo.collection(&self.database.name, self.name());
        Ok(collection.after(after).aggregate(stages, RECORDS_PER_STATE).await?)
    }

    pub fn record(&mut self, document: Value<'_>, stamp: Option<Stamp>) -> Result<(), Failure> {
        if !std::mem::replace(&mut self.is_running, true) {
            trace_status(self.configured, "RUNNING")?;
        }
        self.unsaved += 1;
        self.altered += u32::from(record::write(&mut self.lines, self.configured, document, stamp));
        if self.lines.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    pub fn is_state_due(&self) -> bool {
        self.unsaved >= RECORDS_PER_STATE
    }

    /// `state` must cover every record so far and no other, since Airbyte resumes from it.
    pub fn save(&mut self, mut state: Json) -> Result<(), Failure> {
        self.flush()?;
        if let altered @ 1.. = std::mem::take(&mut self.altered) {
            self.warn(&format!(
                "{altered} records have a value that does not fit the schema, sent as null and named in the record's \
                 `meta`; refresh the schema, or correct the values"
            ))?;
        }
        state["format"] = STATE_FORMAT.into();
        let stream = json!({"stream_descriptor": self.configured.descriptor(), "stream_state": state});
        let stats = json!({"recordCount": f64::from(std::mem::take(&mut self.unsaved))});
        emit(&json!({"type": "STATE", "state": {"type": "STREAM", "stream": stream, "sourceStats": stats}}))
    }

    pub fn warn(&self, message: &str) -> Result<(), Failure> {
        log("WARN", &format!("`{}`: {message}", self.name()))
    }

    fn flush(&mut self) -> Result<(), Failure> {
        write(&self.lines)?;
        self.lines.clear();
        Ok(())
    }
}
