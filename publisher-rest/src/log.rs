//! The `log` sink: the one place where documents reach a log, because the user asked for it.

use opgate_bus::{Limits, Outcome};
use opgate_config::Log;
use opgate_event::{
    Event,
    json::{self, Format},
};

pub struct Logger {
    name: String,
    note: String,
}

impl Logger {
    /// One call at a time, on the owner, so that the lines are in one log and in order.
    pub const LIMITS: Limits = Limits { max_events: 256, max_bytes: 1 << 20, concurrency: 1, shareable: false };

    pub fn new(name: String, options: &Log) -> Self {
        Self { name, note: options.note.clone().unwrap_or_else(|| "event".to_owned()) }
    }

    pub fn write(&self, event: &Event) -> Outcome {
        if !crate::is_delivered(event) {
            return Outcome::Skipped;
        }
        let mut text = Vec::new();
        json::event(&mut text, event, Format::Plain);
        let payload = event.payload.as_ref().map(|payload| json::to_string(payload.get(), Format::Plain));
        let payload = payload.map(tracing::field::display);
        tracing::info!(sink = %self.name, event = %String::from_utf8_lossy(&text), payload, "{}", self.note);
        Outcome::Done
    }
}
