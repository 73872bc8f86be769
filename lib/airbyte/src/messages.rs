//! Airbyte messages on stdout, one a line.

use std::io::Write;

use serde_json::{Value as Json, json};

use crate::{configured::ConfiguredStream, failure::Failure};

pub fn write(lines: &[u8]) -> Result<(), Failure> {
    std::io::stdout().write_all(lines).map_err(|error| Failure::System(format!("cannot write to stdout: {error}")))
}

pub fn emit(message: &Json) -> Result<(), Failure> {
    write(format!("{message}\n").as_bytes())
}

pub fn log(level: &str, message: &str) -> Result<(), Failure> {
    emit(&json!({"type": "LOG", "log": {"level": level, "message": message}}))
}

pub fn trace_status(stream: &ConfiguredStream, status: &str) -> Result<(), Failure> {
    let status = json!({"stream_descriptor": stream.descriptor(), "status": status});
    emit(&json!({"type": "TRACE", "trace": {"type": "STREAM_STATUS", "emitted_at": now(), "stream_status": status}}))
}

pub fn trace_error(failure: &Failure, stream: Option<&ConfiguredStream>) -> Result<(), Failure> {
    let mut error = json!({"message": failure.to_string(), "failure_type": failure.airbyte_type()});
    if let Some(stream) = stream {
        error["stream_descriptor"] = stream.descriptor();
    }
    emit(&json!({"type": "TRACE", "trace": {"type": "ERROR", "emitted_at": now(), "error": error}}))
}

/// Epoch milliseconds.
pub fn now() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}
