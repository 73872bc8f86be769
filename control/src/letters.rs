//! Listing, showing, replaying and discarding dead letters.

use futures::{Stream, StreamExt, TryStreamExt};
use opgate_bus::{Bus, Deployed, Name, Queue, Request, UnitId};
use opgate_event::{
    Doc, Event, Op, Purpose, Recipients,
    json::{self, Format},
};
use opgate_proto::{
    bus::{Letter, Replay, Reread, Scan, request::Action},
    v1::{DeadLetter, DeadLettersRequest, DeadLettersResponse, ListDeadLettersRequest},
};
use tonic::Status;

use crate::{Control, find_route, operate::is_taken, request_id, unavailable};

impl Control {
    pub(crate) async fn list_letters(
        &self,
        request: ListDeadLettersRequest,
    ) -> Result<impl Stream<Item = Result<DeadLetter, Status>> + use<>, Status> {
        let route = if request.route.is_empty() { None } else { Some(self.route_id(&request.route).await?) };
        let deployed = self.bus.load().await.map_err(unavailable)?;
        let limit = if request.limit == 0 { usize::MAX } else { request.limit as usize };
        Ok(letters(self.bus.clone(), route).take(limit).map_ok(move |letter| describe(letter, deployed.as_deref())))
    }

    pub(crate) async fn show_letter(&self, id: &str) -> Result<DeadLetter, Status> {
        let letter = self.letter(id).await?;
        let event = self.bus.dead_letters().event(&letter).await.map_err(unavailable)?.ok_or_else(|| no_letter(id))?;
        let mut text = Vec::new();
        json::event(&mut text, &event, Format::Plain);
        let described = describe(letter, Some(&*self.deployed().await?));
        Ok(DeadLetter { event: String::from_utf8_lossy(&text).into_owned(), ..described })
    }

    pub(crate) async fn discard_letters(&self, request: DeadLettersRequest) -> Result<DeadLettersResponse, Status> {
        let chosen = self.choose(&request).await?;
        for letter in &chosen {
            self.bus.dead_letters().discard(letter).await.map_err(unavailable)?;
        }
        Ok(DeadLettersResponse { count: chosen.len() as u64 })
    }

    /// Requests the replays, and waits a limited time for the last one to be tried.
    pub(crate) async fn replay_letters(&self, request: DeadLettersRequest) -> Result<DeadLettersResponse, Status> {
        let (deployed, store) = (self.deployed().await?, self.bus.dead_letters());
        let (mut count, mut last, mut orphans) = (0, None, Vec::new());
        for letter in self.choose(&request).await? {
            let Some(event) = store.event(&letter).await.map_err(unavailable)? else { continue };
            let requests = replays(&deployed, &letter, &event);
            if requests.is_empty() {
                orphans.push(letter);
                continue;
            }
            for (inbox, request) in &requests {
                self.bus.request(inbox, request.clone()).await.map_err(unavailable)?;
            }
            // A queue's owner discards a letter that it has replayed. A letter that is only re-read is discarded here.
            if requests.iter().all(|(inbox, _)| matches!(inbox, UnitId::Source(_))) {
                store.discard(&letter).await.map_err(unavailable)?;
            }
            (count, last) = (count + 1, requests.into_iter().next_back());
        }
        if let Some((inbox, request)) = last {
            is_taken(&self.bus, &inbox, &request.id).await?;
        }
        let Some(orphan) = orphans.first() else { return Ok(DeadLettersResponse { count }) };
        Err(Status::failed_precondition(format!(
            "replayed {count} and kept {}, such as {}, whose queue {} is no longer in the config; put it back, or discard them",
            orphans.len(),
            orphan.id,
            orphan.queue
        )))
    }

    /// Collects all the letters first, because one that fails again moves to the end of the list.
    async fn choose(&self, request: &DeadLettersRequest) -> Result<Vec<Letter>, Status> {
        match (request.id.as_str(), request.route.as_str()) {
            ("", "") => Err(Status::invalid_argument("give a dead letter's id, or a route")),
            (id, "") => Ok(vec![self.letter(id).await?]),
            ("", route) => letters(self.bus.clone(), Some(self.route_id(route).await?)).try_collect().await,
            _ => Err(Status::invalid_argument("give a dead letter's id or a route, not both")),
        }
    }

    /// A removed route is still known, by its id, while it has letters.
    async fn route_id(&self, name: &str) -> Result<String, Status> {
        match find_route(&*self.deployed().await?, name) {
            Ok(route) => Ok(route.id.clone()),
            Err(unknown) => {
                let letter = self.bus.dead_letters().next(Some(name), 0).await.map_err(unavailable)?;
                letter.map(|_| name.to_owned()).ok_or(unknown)
            }
        }
    }

    async fn letter(&self, id: &str) -> Result<Letter, Status> {
        self.bus.dead_letters().get(id).await.map_err(unavailable)?.ok_or_else(|| no_letter(id))
    }
}

fn no_letter(id: &str) -> Status {
    Status::not_found(format!("there is no dead letter `{id:.100}`; see `opgate dead-letters list`"))
}

/// Oldest first.
fn letters(bus: Bus, route: Option<String>) -> impl Stream<Item = Result<Letter, Status>> {
    futures::stream::try_unfold((bus, route, 0), |(bus, route, after)| async move {
        let next = bus.dead_letters().next(route.as_deref(), after).await.map_err(unavailable)?;
        Ok(next.map(|(place, letter)| (letter, (bus, route, place))))
    })
}

/// A sink that mirrors its route gets the document as it is now, so that a replay cannot overwrite a newer state.
/// Any other gets the event again.
fn replays(deployed: &Deployed, letter: &Letter, event: &Event) -> Vec<(UnitId, Request)> {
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
        (UnitId::Source(Name::source_of(route)), Request { id: request_id("replay"), action: Some(action) })
    });
    let again = recipients(false).filter(|_| event.purpose() == Purpose::Deliver).map(|recipients| {
        let action = Some(Action::Replay(Replay { letter: letter.id.clone(), recipients: Some(recipients) }));
        (UnitId::Queue(queue.clone()), Request { id: format!("replay-{}", letter.id), action })
    });
    if again.is_some() && deployed.is_removed(&queue) {
        return Vec::new();
    }
    reread.into_iter().chain(again).collect()
}

/// Its route and sink are shown under their current names, if the config still has them.
fn describe(letter: Letter, deployed: Option<&Deployed>) -> DeadLetter {
    let route = deployed.and_then(|deployed| deployed.plan.route_by_id(&letter.route));
    let queue = deployed.and_then(|deployed| deployed.queue(&letter.queue)).cloned();
    let (stage, sink) = match queue.or_else(|| Queue::parse(&letter.queue)) {
        Some(Queue::Sink(_, sink)) => ("publisher", sink.shown),
        Some(Queue::Steps(_)) => ("processor", String::new()),
        Some(Queue::Changes(_)) | None => ("router", String::new()),
    };
    let op = Op::from(letter.op()).to_string();
    let namespace = letter.namespace.unwrap_or_default();
    DeadLetter {
        id: letter.id,
        route: route.map_or(letter.route, |route| route.name.clone()),
        sink,
        stage: stage.to_owned(),
        cause: letter.cause,
        fix: letter.fix,
        time: opgate_event::date_text(letter.time),
        event_id: letter.event_id,
        op,
        namespace: format!("{}.{}", namespace.db, namespace.collection).trim_end_matches('.').to_owned(),
        key: Doc::new(letter.key).map_or("null".to_owned(), |key| json::to_string(key.value(), Format::Plain)),
        event: String::new(),
    }
}
