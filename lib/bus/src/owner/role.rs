//! The stages, and what each of them owns.

use opgate_config::SinkKind;

use crate::{Deployed, Inbox, Queue};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Tailer,
    Router,
    Processor,
    Rest,
    Elastic,
    Stats,
}

impl Role {
    pub fn service(self) -> &'static str {
        match self {
            Self::Tailer => "opgate-tailer",
            Self::Router => "opgate-router",
            Self::Processor => "opgate-processor",
            Self::Rest => "opgate-publisher-rest",
            Self::Elastic => "opgate-publisher-elastic",
            Self::Stats => "opgate-publisher-stats",
        }
    }

    pub fn name(self) -> &'static str {
        self.service().trim_start_matches("opgate-")
    }

    pub(crate) fn forwards(self) -> bool {
        matches!(self, Self::Router | Self::Processor)
    }

    fn of_sink(kind: &SinkKind) -> Self {
        match kind {
            SinkKind::Rest(_) | SinkKind::Log(_) => Self::Rest,
            SinkKind::Elastic(_) => Self::Elastic,
            SinkKind::Stats(_) => Self::Stats,
        }
    }
}

impl Deployed {
    /// Every source and queue, with the stage that owns it.
    pub fn units(&self) -> Vec<(Inbox, Role)> {
        let sources = self.plan.sources.iter().map(|source| (Inbox::Source(source.name.clone()), Role::Tailer));
        let queues = self.queues().into_iter().filter_map(|queue| {
            let role = match &queue {
                Queue::Changes(_) => Role::Router,
                Queue::Steps(_) => Role::Processor,
                Queue::Sink(route, sink) => Role::of_sink(&self.plan.route(route)?.sink(sink)?.kind),
            };
            Some((Inbox::Queue(queue), role))
        });
        sources.chain(queues).collect()
    }

    pub(crate) fn units_of(&self, role: Role) -> Vec<Inbox> {
        self.units().into_iter().filter_map(|(unit, owner)| (owner == role).then_some(unit)).collect()
    }

    /// A pause holds only sinks, so that the steps before them can always drain.
    pub(crate) fn pauses(&self, unit: &Inbox) -> bool {
        matches!(unit, Inbox::Queue(Queue::Sink(route, _)) if self.is_paused(route))
    }
}
