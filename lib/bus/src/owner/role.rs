//! The stages, and what each of them owns.

use opgate_config::{Publisher, SinkKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Tailer,
    Router,
    Processor,
    Rest,
    Stream,
    Elastic,
    Stats,
    Mongo,
}

impl Role {
    pub fn service(self) -> &'static str {
        match self {
            Self::Tailer => "opgate-tailer",
            Self::Router => "opgate-router",
            Self::Processor => "opgate-processor",
            Self::Rest => "opgate-publisher-rest",
            Self::Stream => "opgate-publisher-stream",
            Self::Elastic => "opgate-publisher-elastic",
            Self::Stats => "opgate-publisher-stats",
            Self::Mongo => "opgate-publisher-mongo",
        }
    }

    pub fn name(self) -> &'static str {
        self.service().trim_start_matches("opgate-")
    }

    pub(crate) fn forwards(self) -> bool {
        matches!(self, Self::Router | Self::Processor)
    }

    /// Whether its queues may be idle. Its workers must then be safe to open with no lease, and do nothing on a timer.
    pub(crate) fn idles(self) -> bool {
        matches!(self, Self::Processor | Self::Rest)
    }

    pub(crate) fn of_sink(kind: &SinkKind) -> Self {
        match kind.needs().publisher {
            Publisher::Rest => Self::Rest,
            Publisher::Stream => Self::Stream,
            Publisher::Elastic => Self::Elastic,
            Publisher::Stats => Self::Stats,
            Publisher::Mongo => Self::Mongo,
        }
    }
}
