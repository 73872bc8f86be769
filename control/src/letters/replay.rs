//! Replays dead letters. Many go in one request to the owner of their queue, or to their source's tailer.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use opgate_bus::{Bus, Fault, Request, UnitId};
use opgate_config::Route;
use opgate_event::Event;
use opgate_proto::{
    bus::{Letter, request::Action},
    v1::{DeadLettersRequest, DeadLettersResponse},
};
use tonic::Status;

use super::{
    actions::{self, Kept, Mode},
    outdated::Outdated,
};
use crate::{Control, operate::is_taken, request_id, unavailable};

/// Limits on one request. An owner holds the events of a few in memory, and a tailer the keys in its checkpoint.
const MAX_LETTERS: usize = 512;
const MAX_EVENT_BYTES: usize = 1 << 20;
const MAX_KEY_BYTES: usize = 32 << 10;

impl Control {
    /// Requests the replays, and waits for them to be tried for as long as they make progress.
    pub(crate) async fn replay_letters(&self, request: DeadLettersRequest) -> Result<DeadLettersResponse, Status> {
        let mode = match (request.rerun, request.current) {
            (false, false) => Mode::Plain,
            (true, false) => Mode::Rerun,
            (false, true) => Mode::Current,
            (true, true) => return Err(Status::invalid_argument("give --rerun or --current, not both")),
        };
        let (deployed, store) = (self.deployed().await?, self.bus.dead_letters());
        let (mut letters, mut batch, mut sent) = (self.choose(&request).await?, Batch::default(), Vec::new());
        let (mut count, mut kept, mut outdated) = (0, BTreeMap::new(), Outdated::new(&deployed.plan));
        while let Some(letter) = letters.try_next().await.map_err(unavailable)? {
            let Some(event) = store.event(&letter).await.map_err(unavailable)? else { continue };
            match actions::of(&deployed, &letter, &event, mode) {
                Ok(actions) => {
                    count += 1;
                    outdated.add(&letter, &event, &actions);
                    batch.add(letter, &event, actions);
                }
                Err(reason) => kept.entry(reason).or_insert((0, letter)).0 += 1,
            }
            if batch.is_full() {
                outdated.check().await;
                sent.extend(std::mem::take(&mut batch).send(&self.bus).await.map_err(unavailable)?);
            }
        }
        outdated.check().await;
        sent.extend(batch.send(&self.bus).await.map_err(unavailable)?);
        let mut warnings = outdated.warnings();
        let paused_route = |inbox: &UnitId| match inbox {
            UnitId::Queue(queue) => queue.route_in(&deployed.plan).filter(|route| deployed.is_paused(route)),
            UnitId::Source(_) => None,
        };
        for Route { name, .. } in sent
            .extract_if(.., |(inbox, _)| paused_route(inbox).is_some())
            .filter_map(|(inbox, _)| paused_route(&inbox))
        {
            let warning =
                format!("the route `{name}` is paused, so its letters are replayed after `opgate resume {name}`");
            if !warnings.contains(&warning) {
                warnings.push(warning);
            }
        }
        for (inbox, id) in &sent {
            if !is_taken(&self.bus, inbox, id).await? {
                warnings.push(format!("{inbox} has not finished them yet, and goes on by itself; see `opgate status`"));
                break;
            }
        }
        let describe = |(reason, (count, first)): (&Kept, &(u64, Letter))| {
            format!("kept {count}, such as {}, {}", first.id, reason.explain(first))
        };
        let reasons: Vec<_> = kept.iter().map(describe).collect();
        if kept.contains_key(&Kept::QueueGone) {
            return Err(Status::failed_precondition(format!("replayed {count} and {}", reasons.join(", and "))));
        }
        warnings.extend(reasons);
        Ok(DeadLettersResponse { count, kept: kept.values().map(|(count, _)| count).sum(), warnings })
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
            if (&known.route, &known.queue, known.is_rerun) == (&new.route, &new.queue, new.is_rerun)
                && known.recipients == new.recipients =>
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
