//! Turns the replay requests in a queue's inbox into events for the window, and passes on the requests to skip.

use std::sync::Arc;

use opgate_event::Event;
use opgate_proto::bus::{Letter, Replay, request::Action};

use super::{letters::Letters, outputs::Boundary, skips::Skips};
use crate::{
    Bus, DeadLetters, Fault, Queue, UnitId,
    store::{Inbox, LetterStream},
};

/// How many requests are in memory at once. Control limits the size of each.
const MAX_TAKEN: usize = 4;

pub(super) struct Replays {
    store: DeadLetters,
    inbox: Inbox,
    /// The ids of the replays whose events are in memory.
    taken: Vec<String>,
    /// The inbox had further replays when it was last read.
    has_more: bool,
}

impl Replays {
    pub async fn open(bus: &Bus, unit: &UnitId) -> Result<Self, Fault> {
        Ok(Self { store: bus.dead_letters(), inbox: Inbox::open(bus, unit).await?, taken: Vec::new(), has_more: false })
    }

    /// Returns when [`Self::take`] may have something.
    pub fn arrival(&self, may_replay: bool) -> impl Future<Output = ()> + Send + use<> {
        let (is_ready, arrival) = (self.has_more && may_replay && self.taken.len() < MAX_TAKEN, self.inbox.arrival());
        async move {
            if !is_ready {
                arrival.await
            }
        }
    }

    /// The events of the oldest replay, each with its own boundary, so that each letter is removed once it is done.
    pub async fn take(
        &mut self,
        may_replay: bool,
        letters: &mut Letters,
        skips: &mut Skips,
    ) -> Result<Vec<(Vec<Event>, Boundary)>, Fault> {
        let mut requests = self.inbox.pending();
        requests.retain(|request| !self.taken.contains(&request.id) && !skips.take(request));
        let mut requests = requests.into_iter();
        let next = if may_replay && self.taken.len() < MAX_TAKEN { requests.next() } else { None };
        self.has_more = requests.len() > 0;
        let Some(request) = next else { return Ok(Vec::new()) };
        let mut arrivals = Vec::new();
        if let Some(Action::Replay(replay)) = request.action {
            let recipients = replay.recipients.clone().map(Arc::new);
            for letter in self.read(&replay).await? {
                if let Some(event) = self.store.event(&letter).await?
                    && letters.begin_replay(&letter, event.id)
                {
                    let boundary = Boundary::Replay { letter: Box::new(letter), event: event.id, ends: None };
                    let event = if replay.is_rerun { event.before_steps().unwrap_or(event) } else { event };
                    let recipients = recipients.clone().or(event.recipients);
                    arrivals.push((vec![Event { replayed: true, recipients, ..event }], boundary));
                }
            }
        }
        if let Some((_, Boundary::Replay { ends, .. })) = arrivals.last_mut() {
            *ends = Some(request.id.clone());
            self.taken.push(request.id);
        } else {
            self.inbox.finish(&request.id).await?;
        }
        Ok(arrivals)
    }

    pub async fn finish(&mut self, request: &str) -> Result<(), Fault> {
        self.taken.retain(|taken| taken != request);
        self.inbox.finish(request).await
    }

    async fn read(&self, replay: &Replay) -> Result<Vec<Letter>, Fault> {
        match Queue::parse(&replay.queue) {
            Some(queue) => self.store.get_many(&LetterStream::of(&replay.route, &queue), &replay.letters).await,
            None => Ok(Vec::from_iter(self.store.find(&replay.letter).await?)),
        }
    }
}
