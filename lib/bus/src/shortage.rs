//! A shortage of room on the disk of NATS. Only a process that hosts its own NATS can see one.

use serde_json::Value;

use crate::{Bus, Fault};

/// What has to wait for room, from least to most. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shortage {
    /// No new changes are queued. Later stages go on, and so free the room that queued changes take.
    HoldsSources,
    /// Only sinks go on.
    HoldsQueues,
    /// NATS is stopped.
    HoldsAll,
}

impl Shortage {
    pub(crate) fn holds(self, subject: &str) -> bool {
        let least = match subject.strip_prefix("opgate.").and_then(|queue| queue.split('.').next()) {
            Some("changes") => Self::HoldsSources,
            Some("steps" | "sink") => Self::HoldsQueues,
            _ => Self::HoldsAll,
        };
        self >= least
    }
}

impl Bus {
    /// From now on, each request that the shortage holds fails with its fault.
    pub fn set_shortage(&self, shortage: Option<(Shortage, Fault)>) {
        self.nats.shortage.send_replace(shortage);
    }

    pub fn shortage(&self) -> Option<Fault> {
        self.nats.shortage.borrow().as_ref().map(|(_, fault)| fault.clone())
    }

    /// Whether JetStream is on and answers. The call takes each stream's lock, so one stuck stream fails it too.
    pub async fn is_jetstream_alive(&self) -> bool {
        matches!(self.nats.ask("INFO".to_owned(), Value::Null).await, Ok(Ok(_)))
    }
}
