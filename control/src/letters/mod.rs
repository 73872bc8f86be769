//! Listing, counting, showing, replaying and discarding dead letters.

mod actions;
mod filter;
mod outdated;
mod replay;

use std::{cmp::Reverse, collections::HashMap, convert::Infallible, future::ready, time::Duration};

use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use opgate_bus::{Deployed, Fault, Queue};
use opgate_event::{
    Doc, Op,
    json::{self, Format},
};
use opgate_proto::{
    bus::Letter,
    v1::{CauseCount, DeadLetter, DeadLetterCounts, DeadLettersRequest, DeadLettersResponse, ListDeadLettersRequest},
};
use tonic::Status;

use self::filter::Filter;
use crate::{Control, arguments, find_route, unavailable};

const DISCARDED_AT_ONCE: usize = 256;
const MAX_CAUSES: usize = 1000;
const UPKEEP: Duration = Duration::from_secs(2);

impl Control {
    pub(crate) async fn list_letters(
        &self,
        request: ListDeadLettersRequest,
    ) -> Result<impl Stream<Item = Result<DeadLetter, Status>> + use<>, Status> {
        let deployed = self.bus.load().await.map_err(unavailable)?;
        let limit = if request.limit == 0 { usize::MAX } else { request.limit as usize };
        let letters = self.letters(&request.route, Filter::new(&request.cause, &request.since, &request.ids)?).await?;
        Ok(letters.take(limit).map_ok(move |letter| describe(letter, deployed.as_deref())).map_err(unavailable))
    }

    pub(crate) async fn count_letters(&self, request: ListDeadLettersRequest) -> Result<DeadLetterCounts, Status> {
        let mut letters =
            self.letters(&request.route, Filter::new(&request.cause, &request.since, &request.ids)?).await?;
        let (mut total, mut newest, mut causes) = (0, None, HashMap::new());
        while let Some(Letter { cause, fix, time, .. }) = letters.try_next().await.map_err(unavailable)? {
            total += 1;
            newest = newest.max(Some(time));
            if causes.len() < MAX_CAUSES || causes.contains_key(&cause) {
                causes.entry(cause.clone()).or_insert(CauseCount { cause, fix, count: 0 }).count += 1;
            }
        }
        let mut causes = Vec::from_iter(causes.into_values());
        causes.sort_by_cached_key(|it| (Reverse(it.count), it.cause.clone()));
        Ok(DeadLetterCounts { total, causes, until: newest.map(opgate_event::date_text).unwrap_or_default() })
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
        let (mut pages, mut count) = (self.choose(&request).await?.try_chunks(DISCARDED_AT_ONCE), 0);
        while let Some(page) = pages.try_next().await.map_err(|error| unavailable(error.1))? {
            self.bus.dead_letters().discard(&page).await.map_err(unavailable)?;
            count += page.len() as u64;
        }
        Ok(DeadLettersResponse { count, ..DeadLettersResponse::default() })
    }

    /// Provides the letters' streams for each config, and moves the letters that the first release stores.
    pub(crate) async fn keep_letters(&self) -> Infallible {
        let (store, mut provided) = (self.bus.dead_letters(), 0);
        loop {
            if let Ok(deployed) = self.bus.deployed() {
                if let Err(fault) = store.migrate().await {
                    tracing::debug!("cannot move dead letters yet: {fault}");
                }
                if provided != deployed.revision() && store.provide(&deployed).await.is_ok() {
                    provided = deployed.revision();
                }
            }
            tokio::time::sleep(if provided == 0 { UPKEEP / 10 } else { opgate_bus::aligned(UPKEEP) }).await;
        }
    }

    async fn choose(&self, request: &DeadLettersRequest) -> Result<BoxStream<'static, Result<Letter, Fault>>, Status> {
        let DeadLettersRequest { id, route, cause, since, ids, whole_cause, until, .. } = request;
        let has_filter =
            !(route.is_empty() && cause.is_empty() && since.is_empty() && until.is_empty() && ids.is_empty());
        match (id.is_empty(), has_filter) {
            (true, false) => Err(Status::invalid_argument("give a dead letter's id, or a route or another filter")),
            (false, false) => Ok(stream::iter([Ok(self.letter(id).await?)]).boxed()),
            (true, true) => {
                let filter =
                    Filter::new(cause, since, ids)?.only_counted(whole_cause.then_some(cause.as_str()), until)?;
                self.letters(route, filter).await
            }
            (false, true) => Err(Status::invalid_argument("give a dead letter's id or filters, not both")),
        }
    }

    /// An empty `route` means all, and `ROUTE/SINK` those of one sink's queue.
    async fn letters(&self, route: &str, filter: Filter) -> Result<BoxStream<'static, Result<Letter, Fault>>, Status> {
        let (route, queue) = if route.contains('/') {
            let deployed = self.deployed().await?;
            let (route, sinks) = arguments::route_and_sinks(&deployed, route)?;
            (Some(route.id.clone()), Some(Queue::sink(route, sinks[0]).id()))
        } else if route.is_empty() {
            (None, None)
        } else {
            (Some(self.route_id(route).await?), None)
        };
        let letters = self.bus.dead_letters().list(route.as_deref()).await.map_err(unavailable)?;
        let admits =
            move |letter: &Letter| queue.as_ref().is_none_or(|queue| *queue == letter.queue) && filter.admits(letter);
        Ok(letters.try_filter(move |letter| ready(admits(letter))).boxed())
    }

    /// A removed route is still known, by its id, while it has letters.
    async fn route_id(&self, name: &str) -> Result<String, Status> {
        match find_route(&*self.deployed().await?, name) {
            Ok(route) => Ok(route.id.clone()),
            Err(unknown) => {
                let mut letters = self.bus.dead_letters().list(Some(name)).await.map_err(unavailable)?;
                letters.next().await.map(|_| name.to_owned()).ok_or(unknown)
            }
        }
    }

    async fn letter(&self, id: &str) -> Result<Letter, Status> {
        self.bus.dead_letters().find(id).await.map_err(unavailable)?.ok_or_else(|| no_letter(id))
    }
}

fn no_letter(id: &str) -> Status {
    Status::not_found(format!("there is no dead letter `{id:.100}`; see `opgate dead-letters list`"))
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
        response: letter.response,
        time: opgate_event::date_text(letter.time),
        event_id: letter.event_id,
        op,
        namespace: format!("{}.{}", namespace.db, namespace.collection).trim_end_matches('.').to_owned(),
        key: Doc::new(letter.key).map_or("null".to_owned(), |key| json::to_string(key.value(), Format::Plain)),
        event: String::new(),
    }
}
