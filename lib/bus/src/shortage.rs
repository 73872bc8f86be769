//! A shortage of room on the disk of NATS. Only a process that hosts its own NATS can see one.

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
    /// Takes the subject without the deployment's prefix, or None if it does not begin with that.
    pub(crate) fn holds(self, subject: Option<&str>) -> bool {
        let least = match subject.and_then(|queue| queue.split('.').next()) {
            Some("changes") => Self::HoldsSources,
            Some("steps" | "sink") => Self::HoldsQueues,
            _ => Self::HoldsAll,
        };
        self >= least
    }
}
