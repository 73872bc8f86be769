//! Stores a queue's dead letters, within each route's limit.
//!
//! A letter that has no room stays in memory. The runner then reads no more and saves no cursor, but goes on running,
//! so that it can replay the letters that take up the room. So only the route waits: the router makes no letters, since
//! it leaves a match that fails to the route's own queue.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use opgate_config::Plan;
use opgate_event::{Event, EventId};
use opgate_proto::bus::Letter;
use tokio::time::Instant;

use crate::{
    Fault, Queue,
    owner::{Session, Waiting},
    store::{LetterStream, NewLetter},
};

const LOOK_AGAIN: Duration = Duration::from_millis(250);

pub(super) struct Letters {
    session: Session,
    plan: Arc<Plan>,
    /// New letters, which need room.
    unplaced: Vec<NewLetter>,
    /// The letters that have room.
    placed: Vec<NewLetter>,
    /// The replays in progress: by the letter's id, its event and its route.
    replaying: HashMap<String, (EventId, String)>,
    /// Those whose events were parked, and those that have left the window and whose letters are still stored.
    parked: HashSet<EventId>,
    replayed: Vec<(Letter, EventId)>,
    /// While there is no room: when to look again, and the guard that shows it in status.
    waiting: Option<(Instant, Waiting)>,
}

impl Letters {
    pub fn new(session: &Session, plan: &Arc<Plan>) -> Self {
        Self {
            session: session.clone(),
            plan: plan.clone(),
            unplaced: Vec::new(),
            placed: Vec::new(),
            replaying: HashMap::new(),
            parked: HashSet::new(),
            replayed: Vec::new(),
            waiting: None,
        }
    }

    /// The letter is stored by the next [`Self::store`], if there is room.
    pub fn add(&mut self, queue: &Queue, route: &str, event: &Event, fault: &Fault) {
        let letter = NewLetter::new(queue, route, event, fault, self.session.bus.nats.max_data());
        self.session.reporter.note_error(fault);
        if event.replayed && self.replaying.values().any(|(id, of)| *id == event.id && of == route) {
            // It replaces its earlier letter, so it needs no room.
            self.placed.push(letter);
        } else {
            self.unplaced.push(letter);
        }
    }

    /// Stores what has room. If cancelled, the session must end.
    pub async fn store(&mut self) -> Result<(), Fault> {
        if !self.unplaced.is_empty() && self.next_look().is_none_or(|due| due <= Instant::now()) {
            self.place().await?;
        }
        let mut streams = HashMap::<_, Vec<_>>::new();
        for new in std::mem::take(&mut self.placed) {
            streams.entry(LetterStream::holding(&new.letter)?).or_default().push(new);
        }
        for (stream, letters) in streams {
            let logged: Vec<_> = letters.iter().map(|new| new.letter.clone()).collect();
            stream.store(&self.session.bus, letters).await?;
            let (unit, route) = (&self.session.unit, self.name_of(&stream.route));
            for letter in logged {
                let fault = Fault::new(letter.cause).fix(letter.fix);
                tracing::warn!(%unit, route, id = %letter.id, event = %letter.event_id, "dead letter: {fault}");
            }
        }
        Ok(())
    }

    /// A letter is taken while its route is under the limit, so one of any size can be stored.
    async fn place(&mut self) -> Result<(), Fault> {
        let (limit, mut used) = (self.session.deployed.plan.bus.max_dead_letter_size, HashMap::new());
        for new in std::mem::take(&mut self.unplaced) {
            let route = new.letter.route.clone();
            let bytes = match used.entry(route.clone()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => unknown.insert(self.session.bus.dead_letters().bytes_of(&route).await?),
            };
            // A parked replay frees its room only once the cursor is saved, which this letter would prevent.
            if *bytes < limit || !self.replayed.is_empty() {
                *bytes += new.stored_bytes();
                self.placed.push(new);
            } else {
                self.unplaced.push(new);
            }
        }
        let shown = self.waiting.take().map(|(_, shown)| shown);
        if let Some(first) = self.unplaced.first() {
            let shown = shown.unwrap_or_else(|| self.session.reporter.wait(&self.full(&first.letter.route)));
            self.waiting = Some((Instant::now() + LOOK_AGAIN, shown));
        }
        self.session.reporter.edit(|report| report.dead_letters_full = self.is_waiting());
        Ok(())
    }

    /// Whether some letter has no room. No cursor may be saved meanwhile.
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Returns when [`Self::store`] should be called again, to look for room.
    pub fn retry(&self) -> impl Future<Output = ()> + Send + use<> {
        let due = self.next_look();
        async move {
            match due {
                Some(due) => tokio::time::sleep_until(due).await,
                None => std::future::pending().await,
            }
        }
    }

    /// False if the letter is being replayed already.
    pub fn begin_replay(&mut self, letter: &Letter, event: EventId) -> bool {
        self.replaying.insert(letter.id.clone(), (event, letter.route.clone())).is_none()
    }

    pub fn note_parked(&mut self, events: Vec<EventId>) {
        self.parked.extend(events);
    }

    /// Discards replayed letters. Call it once their events' results are stored, including any new letter.
    pub async fn end_replays(&mut self, replayed: Vec<(Letter, EventId)>) -> Result<(), Fault> {
        self.replayed.extend(replayed);
        // A parked event is safe only once the cursor is saved, so while that is held its letter stays.
        let (is_held, mut letters) = (self.is_waiting(), Vec::new());
        for (letter, _) in self.replayed.extract_if(.., |(_, event)| !is_held || !self.parked.contains(event)) {
            self.replaying.remove(&letter.id);
            letters.push(letter);
        }
        if self.replaying.is_empty() {
            self.parked.clear();
        }
        if letters.is_empty() { Ok(()) } else { self.session.bus.dead_letters().discard(&letters).await }
    }

    fn next_look(&self) -> Option<Instant> {
        self.waiting.as_ref().map(|(due, _)| *due)
    }

    fn full(&self, route: &str) -> Fault {
        let route = self.name_of(route);
        Fault::new(format!("the dead-letter store of route `{route}` is full")).fix(format!(
            "fix their cause and run `opgate dead-letters replay --route {route}`; or discard them, or raise \
             `bus.max_dead_letter_size`"
        ))
    }

    fn name_of<'l>(&'l self, route: &'l str) -> &'l str {
        self.plan.route_by_id(route).map_or(route, |route| &route.name)
    }
}

impl Drop for Letters {
    fn drop(&mut self) {
        self.session.reporter.edit(|report| report.dead_letters_full = false);
    }
}
