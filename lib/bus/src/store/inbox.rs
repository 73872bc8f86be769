//! Requests to an owner. A queue has one writer, so whoever else wants something in it asks that writer.

use std::{collections::HashSet, time::Duration};

use opgate_config::Route;
use opgate_proto::bus::{Recipients, Refusal, Refusals, Scan, request::Action};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{Put, bucket::is_token};
use crate::{Bus, Fault, Name, Request, UnitId, nats::Expect};

/// Only a fallback: a notification normally triggers the poll sooner.
const POLL: Duration = Duration::from_secs(5);
/// How many requests an owner holds in memory.
const MAX_HELD: usize = 64;
const KEPT_REFUSALS: usize = 16;

impl Bus {
    /// Stores the request until its owner has finished it. One with the same id replaces it.
    pub async fn request(&self, inbox: &UnitId, request: Request) -> Result<(), Fault> {
        if !is_token(&request.id) {
            return Err(Fault::new("a request's id may hold only letters, digits, `-` and `_`"));
        }
        let Put::At(_) = self.state().put(&key(inbox, &request.id), &request, Expect::Anything).await? else {
            return Err(Fault::new("NATS has no room for a request").fix("give its store more space"));
        };
        self.notify().await;
        Ok(())
    }

    /// Asks the route's source for a backfill of one sink, which is given by its [`Route::address`].
    pub async fn request_rescan(&self, route: &Route, address: &str) -> Result<(), Fault> {
        let recipients = Some(Recipients { sinks: vec![address.to_owned()], ..Recipients::default() });
        let id = format!("rescan-{:016x}", fastrand::u64(..));
        let request = Request { id, action: Some(Action::Scan(Scan { recipients })) };
        self.request(&UnitId::Source(Name::source_of(route)), request).await
    }

    /// Whether the owner has yet to finish this request.
    pub async fn is_requested(&self, inbox: &UnitId, id: &str) -> Result<bool, Fault> {
        Ok(is_token(id) && self.state().get::<Request>(&key(inbox, id)).await?.is_some())
    }

    /// Records why a request was refused. Call it before finishing the request. `owner` names a source or a queue.
    pub async fn refuse(&self, owner: &str, refusal: Refusal) -> Result<(), Fault> {
        let add = |Refusals { refusals }: &mut Refusals| {
            refusals.insert(0, refusal.clone());
            refusals.truncate(KEPT_REFUSALS);
        };
        self.records().update(&Refusals::name(owner), add).await
    }

    /// Why a request that has just been finished was refused, if it was.
    pub async fn refusal(&self, owner: &str, id: &str) -> Result<Option<String>, Fault> {
        let Refusals { refusals } = self.records().read(&Refusals::name(owner)).await?;
        Ok(refusals.into_iter().find(|refusal| refusal.request == id).map(|refusal| refusal.reason))
    }

    pub(crate) async fn has_requests(&self, inbox: &UnitId) -> Result<bool, Fault> {
        Ok(self.state().next::<Request>(&key(inbox, "*"), 0).await?.is_some())
    }

    pub(crate) async fn clear_inbox(&self, inbox: &UnitId) -> Result<(), Fault> {
        self.state().purge(&key(inbox, "*")).await
    }

    /// The tokens of the units that have requests.
    pub(crate) async fn requested_units(&self) -> Result<HashSet<String>, Fault> {
        let keys = self.state().keys("inbox.>").await?;
        Ok(keys.iter().filter_map(|key| key.split('.').nth(1)).map(str::to_owned).collect())
    }

    async fn oldest_requests(&self, inbox: &UnitId) -> Result<Vec<(u64, Request)>, Fault> {
        let (mut requests, mut after) = (Vec::new(), 0);
        while requests.len() < MAX_HELD {
            let Some(entry) = self.state().next(&key(inbox, "*"), after).await? else { break };
            after = entry.revision;
            requests.push((after, entry.value));
        }
        Ok(requests)
    }
}

fn key(inbox: &UnitId, id: &str) -> String {
    format!("inbox.{}.{id}", inbox.token())
}

/// An owner's view of its inbox.
pub(crate) struct Inbox {
    bus: Bus,
    polled: watch::Receiver<Vec<(u64, Request)>>,
    /// The revisions and ids that `pending` last returned, so that `finish` does not remove a newer request of that id.
    given: Vec<(u64, String)>,
    /// The revisions of finished requests, which a poll that began earlier may still return.
    finished: HashSet<u64>,
    emptied: watch::Sender<()>,
    _poller: AbortOnDropHandle<()>,
}

impl Inbox {
    pub async fn open(bus: &Bus, inbox: &UnitId) -> Result<Self, Fault> {
        let (sender, mut polled) = watch::channel(bus.oldest_requests(inbox).await?);
        polled.mark_changed();
        let (emptied, mut wants_more) = watch::channel(());
        let (poller, inbox, mut ticker) = (bus.clone(), inbox.clone(), bus.ticker(POLL));
        let poll = async move {
            loop {
                tokio::select! { () = ticker.tick() => {}, Ok(()) = wants_more.changed() => {} }
                let Ok(found) = poller.oldest_requests(&inbox).await else { continue };
                sender.send_if_modified(|known| std::mem::replace(known, found) != *known);
            }
        };
        let _poller = AbortOnDropHandle::new(tokio::spawn(poll));
        Ok(Self { bus: bus.clone(), polled, given: Vec::new(), finished: HashSet::new(), emptied, _poller })
    }

    pub fn pending(&mut self) -> Vec<Request> {
        let polled = self.polled.borrow_and_update();
        self.finished.retain(|finished| polled.iter().any(|(revision, _)| revision == finished));
        let open = || polled.iter().filter(|(revision, _)| !self.finished.contains(revision));
        self.given = open().map(|(revision, request)| (*revision, request.id.clone())).collect();
        open().map(|(_, request)| request.clone()).collect()
    }

    /// Returns when the inbox differs from what `pending` last gave.
    pub fn arrival(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut polled = self.polled.clone();
        async move {
            if polled.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }

    pub async fn finish(&mut self, id: &str) -> Result<(), Fault> {
        let Some(at) = self.given.iter().position(|(_, given)| given == id) else { return Ok(()) };
        let revision = self.given[at].0;
        self.bus.state().remove(revision).await?;
        self.given.remove(at);
        self.finished.insert(revision);
        if self.given.is_empty() {
            self.emptied.send_replace(());
        }
        Ok(())
    }
}
