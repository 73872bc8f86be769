//! Makes a backlog undecided again, for a route whose match was changed during a pause. No I/O.

use opgate_event::{Event, OriginalDocument};

use crate::{Deployed, Queue};

pub(super) struct Rematch {
    /// Whether an earlier route has `stop`. An excluded event may then be one that it took, and must stay excluded.
    may_be_stopped: bool,
    /// Whether the route's steps pass on nothing that a match could judge: an item, or a document with fields hidden.
    discards_originals: bool,
}

impl Rematch {
    /// None if the queue's batches of this revision keep their match.
    pub fn new(deployed: &Deployed, queue: &Queue, revision: u64) -> Option<Self> {
        let revision = deployed.revision_for(queue, revision);
        let route = queue.route_in(&revision.plan).filter(|_| deployed.matches_again(queue, revision))?;
        let mut earlier = revision.plan.routes.iter().take_while(|earlier| earlier.id != route.id);
        Some(Self {
            may_be_stopped: earlier.any(|earlier| earlier.stop && earlier.may_overlap(route)),
            discards_originals: route.steps.iter().any(|step| step.hides_fields() || step.unwinds()),
        })
    }

    /// The event as the router would defer it. It may have passed steps that were removed since.
    pub fn defer(&self, event: Event) -> Event {
        if self.discards_originals && event.original == OriginalDocument::Unknown {
            return event;
        }
        let excluded = event.excluded && (self.may_be_stopped || !event.op.is_document());
        Event { deferred: true, excluded, ..event.before_steps().unwrap_or(event) }
    }
}
