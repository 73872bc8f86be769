//! Replays dead letters. Many go in one request to the owner of their queue, or to their source's tailer.

use futures::TryStreamExt;
use opgate_bus::{Bus, Deployed, Fault, Name, Queue, Request, UnitId};
use opgate_event::{Event, Purpose, Recipients};
use opgate_proto::{
    bus::{Letter, Replay, Reread, Scan, request::Action},
    v1::{DeadLettersRequest, DeadLettersResponse},
};
use tonic::Status;

use crate::{Control, operate::is_taken, request_id, unavailable};

/// Limits on one request. An owner holds the events of a few in memory, and a tailer the keys in its checkpoint.
const MAX_LETTERS: usize = 512;
const MAX_EVENT_BYTES: usize = 1 << 20;
const MAX_KEY_BYTES: usize = 32 << 10;

impl Control {
    /// Requests the replays, and waits for them to be tried for as long as they make progress.
    pub(crate) async fn replay_letters(&self, request: DeadLettersRequest) -> Result<DeadLettersResponse, Status> {
        let (deployed, store) = (self.deployed().await?, self.bus.dead_letters());
        let (mut letters, mut batch, mut sent) = (self.choose(&request).await?, Batch::default(), Vec::new());
        let (mut count, mut orphans, mut first_orphan) = (0, 0, None);
        while let Some(letter) = letters.try_next().await.map_err(unavailable)? {
            let Some(event) = store.event(&letter).await.map_err(unavailable)? else { continue };
            let actions = replays(&deployed, &letter, &event);
            if actions.is_empty() {
                orphans += 1;
                first_orphan.get_or_insert(letter);
                continue;
            }
            count += 1;
            batch.add(letter, &event, actions);
            if batch.is_full() {
                sent.extend(std::mem::take(&mut batch).send(&self.bus).await.map_err(unavailable)?);
            }
        }
        sent.extend(batch.send(&self.bus).await.map_err(unavailable)?);
        for (inbox, id) in &sent {
            if !is_taken(&self.bus, inbox, id).await? {
                break;
            }
        }
        let Some(Letter { id, queue, .. }) = first_orphan else { return Ok(DeadLettersResponse { count }) };
        Err(Status::failed_precondition(format!(
            "replayed {count} and kept {orphans}, such as {id}, whose queue {queue} is no longer in the config; put it back, or discard them"
        )))
    }
}

#[derive(Default)]
struct Batch {
    actions: Vec<(UnitId, Action)>,
    /// A queue's owner discards the letters that it has replayed. Those that are only re-read are discarded here.
    reread: Vec<Letter>,
    letters: usize,
    event_bytes: usize,
    key_bytes: usize,
}

impl Batch {
    fn add(&mut self, letter: Letter, event: &Event, actions: Vec<(UnitId, Action)>) {
        self.letters += 1;
        self.event_bytes += event.size();
        self.key_bytes += event.key.as_ref().map_or(0, |key| key.as_bytes().len());
        if actions.iter().all(|(inbox, _)| matches!(inbox, UnitId::Source(_))) {
            self.reread.push(letter);
        }
        for (inbox, mut action) in actions {
            if !self.actions.iter_mut().any(|(to, known)| *to == inbox && absorb(known, &mut action)) {
                self.actions.push((inbox, action));
            }
        }
    }

    fn is_full(&self) -> bool {
        self.letters >= MAX_LETTERS || self.event_bytes >= MAX_EVENT_BYTES || self.key_bytes >= MAX_KEY_BYTES
    }

    /// Returns the inbox and the id of each request.
    async fn send(self, bus: &Bus) -> Result<Vec<(UnitId, String)>, Fault> {
        let mut sent = Vec::new();
        for (inbox, action) in self.actions {
            let id = request_id("replay");
            bus.request(&inbox, Request { id: id.clone(), action: Some(action) }).await?;
            sent.push((inbox, id));
        }
        bus.dead_letters().discard(&self.reread).await?;
        Ok(sent)
    }
}

/// Moves the letters or keys of `new` into `known`, if that is all that they differ in.
fn absorb(known: &mut Action, new: &mut Action) -> bool {
    match (known, new) {
        (Action::Replay(known), Action::Replay(new))
            if known.route == new.route && known.queue == new.queue && known.recipients == new.recipients =>
        {
            known.letters.append(&mut new.letters);
            true
        }
        (Action::Reread(known), Action::Reread(new))
            if known.db == new.db && known.collection == new.collection && known.recipients == new.recipients =>
        {
            known.keys.append(&mut new.keys);
            true
        }
        (known, new) => known == new,
    }
}

/// A sink that mirrors its route gets the document as it is now, so that a replay cannot overwrite a newer state.
/// Any other gets the event again.
fn replays(deployed: &Deployed, letter: &Letter, event: &Event) -> Vec<(UnitId, Action)> {
    let Some((queue, route)) = Queue::parse(&letter.queue).zip(deployed.plan.route_by_id(&letter.route)) else {
        return Vec::new();
    };
    // The route may have moved to another source since.
    let queue = if let Queue::Changes(_) = queue { Queue::Changes(Name::source_of(route)) } else { queue };
    let missed = route.sinks.iter().filter(|sink| match &queue {
        Queue::Sink(_, name) => name.id == sink.id,
        Queue::Changes(_) | Queue::Steps(_) => event.is_for(&route.id, &sink.id),
    });
    let recipients = |mirrors: bool| {
        let sinks = missed.clone().filter(|sink| sink.mirrors() == mirrors);
        let sinks: Vec<_> = sinks.map(|sink| route.address(sink)).collect();
        (!sinks.is_empty()).then(|| Recipients { sinks, ..Recipients::default() })
    };
    let reread = recipients(true).map(|recipients| {
        let (recipients, namespace) = (Some(recipients), &event.namespace);
        let action = match event.key.clone() {
            None => Action::Scan(Scan { recipients }),
            Some(key) => {
                let (db, collection) = (namespace.db.clone(), namespace.collection.clone());
                Action::Reread(Reread { recipients, db, collection, keys: vec![key.into_bytes()] })
            }
        };
        (UnitId::Source(Name::source_of(route)), action)
    });
    let again = recipients(false).filter(|_| event.purpose() == Purpose::Deliver).map(|recipients| {
        let replay = Replay {
            recipients: Some(recipients),
            route: letter.route.clone(),
            queue: letter.queue.clone(),
            letters: vec![letter.id.clone()],
            ..Replay::default()
        };
        (UnitId::Queue(queue.clone()), Action::Replay(replay))
    });
    if again.is_some() && deployed.is_removed(&queue) {
        return Vec::new();
    }
    reread.into_iter().chain(again).collect()
}
