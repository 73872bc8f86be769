//! Decides who must do what to replay one dead letter. No I/O.

use opgate_bus::{Deployed, Name, Queue, UnitId};
use opgate_config::{Route, Sink};
use opgate_event::{Event, OriginalDocument, Purpose, Recipients};
use opgate_proto::bus::{Letter, Replay, Reread, Scan, request::Action};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// The event as it failed.
    Plain,
    /// The original change, through today's steps.
    Rerun,
    /// The document as it is now.
    Current,
}

/// Why a letter cannot be replayed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kept {
    QueueGone,
    NoOriginal,
    NoDocument,
}

impl Kept {
    pub fn explain(&self, letter: &Letter) -> String {
        match self {
            Self::QueueGone => {
                format!("whose queue {} is no longer in the config; put it back, or discard them", letter.queue)
            }
            Self::NoOriginal => {
                "which were stored without the original change, after a `fields` step or by an earlier \
                                 build; replay them as they are, or to a webhook with --current"
                    .to_owned()
            }
            Self::NoDocument => "whose event concerns no document; replay them without --current".to_owned(),
        }
    }
}

/// A mirror always gets the document as it is now, so that a replay cannot overwrite a newer state. A count of events
/// always gets the event.
pub(super) fn of(
    deployed: &Deployed,
    letter: &Letter,
    event: &Event,
    mode: Mode,
) -> Result<Vec<(UnitId, Action)>, Kept> {
    let (queue, route) =
        Queue::parse(&letter.queue).zip(deployed.plan.route_by_id(&letter.route)).ok_or(Kept::QueueGone)?;
    let missed = route.sinks.iter().filter(|sink| match &queue {
        Queue::Sink(_, name) => name.id == sink.id,
        Queue::Changes(_) | Queue::Steps(_) => event.is_for(&route.id, &sink.id),
    });
    // An item's letter does not hold its parent's change, so only the parent as it is now can pass the steps again.
    let is_current = mode == Mode::Current || (mode == Mode::Rerun && event.parent_key().is_some());
    let (reread, again): (Vec<_>, Vec<_>) =
        missed.partition(|sink| sink.mirrors() || (is_current && !sink.counts_events()));
    let addresses = |sinks: &[&Sink]| sinks.iter().map(|sink| route.address(sink)).collect();
    let mut actions = Vec::new();
    if !reread.is_empty() {
        let recipients = Recipients { sinks: addresses(&reread), ..Recipients::default() };
        let action = match event.source_key() {
            Some(key) => {
                let (db, collection) = (event.namespace.db.clone(), event.namespace.collection.clone());
                let recipients = Some(Recipients { is_requested: true, ..recipients });
                Action::Reread(Reread { recipients, db, collection, keys: vec![key.into_bytes()] })
            }
            None if reread.iter().all(|sink| sink.mirrors()) => Action::Scan(Scan { recipients: Some(recipients) }),
            None => return Err(Kept::NoDocument),
        };
        actions.push((UnitId::Source(Name::source_of(route)), action));
    }
    if !again.is_empty() && event.purpose() == Purpose::Deliver {
        let is_rerun = mode != Mode::Plain && event.parent_key().is_none();
        // The events of other queues, and deferred ones, have not passed any step.
        if is_rerun
            && matches!(queue, Queue::Sink(..))
            && !event.deferred
            && event.original == OriginalDocument::Unknown
        {
            return Err(Kept::NoOriginal);
        }
        let owner = owner(route, &queue, is_rerun);
        if deployed.is_removed(&owner) {
            return Err(Kept::QueueGone);
        }
        // An event that came from a replay keeps its job, which is part of its letter's id.
        let earlier = event.recipients.as_deref().filter(|_| event.replayed).cloned().unwrap_or_default();
        let mut recipients = Recipients { sinks: addresses(&again), is_requested: event.is_requested(), ..earlier };
        if let (Queue::Sink(_, sink), Queue::Steps(_)) = (&queue, &owner) {
            recipients.job = format!("{}-rerun-{}", recipients.job, sink.id);
        }
        let replay = Replay {
            recipients: Some(recipients),
            route: letter.route.clone(),
            queue: letter.queue.clone(),
            letters: vec![letter.id.clone()],
            is_rerun,
            ..Replay::default()
        };
        actions.push((owner.into(), Action::Replay(replay)));
    }
    if actions.is_empty() { Err(Kept::QueueGone) } else { Ok(actions) }
}

/// The queue whose owner takes the event of a letter from `queue`.
fn owner(route: &Route, queue: &Queue, is_rerun: bool) -> Queue {
    // The route may have moved to another source since.
    let router = Queue::Changes(Name::source_of(route));
    match queue {
        Queue::Changes(_) => router,
        Queue::Steps(_) if route.steps.is_empty() => router,
        Queue::Sink(..) if is_rerun && !route.steps.is_empty() => Queue::Steps(route.into()),
        Queue::Steps(_) | Queue::Sink(..) => queue.clone(),
    }
}
