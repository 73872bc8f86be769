//! Deadlines for requests to MongoDB.
//!
//! The driver has none, and a connection can go silent without closing, as behind a NAT. A fixed limit would also end
//! every slow query. So while a request waits, the servers are asked over another connection whether they are running
//! it, and the wait ends when they are not.

use std::{
    sync::{
        Arc, LazyLock, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bson::{oid::ObjectId, rawdoc};
use futures::future::join_all;
use mongodb::{
    Client, ServerInfo, ServerType,
    options::{SelectionCriteria, ServerAddress},
};
use opgate_event::Value;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

const CHECK_EVERY: Duration = Duration::from_secs(4);
/// How many checks in a row may fail to find a request.
const CHECKS_WHILE_ABSENT: u32 = 3;
/// How many checks in a row may find a query running with no sign of progress, as during a sort: ten minutes.
const CHECKS_WHILE_BLOCKED: u32 = 150;
/// A request that is made this soon after a missed deadline may be its retry, and gets twice as long. So a reply that
/// takes long to transfer, or a slow query on a server that does not list its operations, gets through in the end.
const RETRY_WINDOW: Duration = Duration::from_secs(30);
const MAX_DOUBLINGS: u32 = 8;

/// The `comment` by which a request is found among a server's operations.
#[derive(Clone)]
pub(crate) struct Tag {
    pub(crate) comment: String,
    /// The request tails a cursor, so MongoDB answers within a second unless it is scanning the oplog.
    tails: bool,
}

/// When a deadline was last missed, and how many had been missed in a row by then.
#[derive(Default)]
pub(crate) struct Misses(Mutex<Option<(Instant, u32)>>);

/// Decides from the results of the checks when to give up.
#[derive(Default)]
struct Deadline {
    doublings: u32,
    tails: bool,
    absent: u32,
    blocked: u32,
    yields: i64,
}

impl Tag {
    pub(crate) fn new(tails: bool) -> Self {
        static PROCESS: LazyLock<ObjectId> = LazyLock::new(ObjectId::new);
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self { comment: format!("opgate-{}-{}", *PROCESS, COUNT.fetch_add(1, Ordering::Relaxed)), tails }
    }
}

impl Misses {
    /// Returns when the request's deadline has passed.
    pub(crate) async fn overdue(&self, tag: Option<&Tag>, began: Instant, client: impl Fn() -> Client) {
        sleep(CHECK_EVERY).await;
        let misses = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let recent = misses().filter(|(at, _)| began.saturating_duration_since(*at) < RETRY_WINDOW);
        let doublings = recent.map_or(0, |(_, count)| count.min(MAX_DOUBLINGS));
        let mut deadline = Deadline { doublings, tails: tag.is_some_and(|tag| tag.tails), ..Deadline::default() };
        loop {
            let next = Instant::now() + CHECK_EVERY;
            let yields = match tag {
                Some(tag) => Box::pin(find_operation(&client(), tag, next)).await,
                None => None,
            };
            if deadline.has_passed(yields) {
                *misses() = Some((Instant::now(), doublings + 1));
                return;
            }
            sleep_until(next).await;
        }
    }
}

impl Deadline {
    /// `yields` is None if no server was found running the request. It rises while a server scans.
    fn has_passed(&mut self, yields: Option<i64>) -> bool {
        self.absent = if yields.is_some() { 0 } else { self.absent + 1 };
        self.blocked += 1;
        if let Some(yields) = yields.filter(|yields| *yields != self.yields) {
            (self.yields, self.blocked) = (yields, 0);
        }
        let most_blocked = if self.tails { CHECKS_WHILE_ABSENT } else { CHECKS_WHILE_BLOCKED };
        self.absent >= CHECKS_WHILE_ABSENT << self.doublings || self.blocked >= most_blocked << self.doublings
    }
}

/// How often the request has yielded, if a server is running it. A user needs no privilege to list its own operations.
async fn find_operation(client: &Client, tag: &Tag, by: Instant) -> Option<i64> {
    let admin = client.database("admin");
    let ask = async |address: ServerAddress| {
        let pipeline = bson::rawbson!([
            {"$currentOp": {"localOps": true}},
            {"$match": {"command.comment": tag.comment.as_str()}},
            {"$project": {"numYields": 1}},
        ]);
        let server = SelectionCriteria::Predicate(Arc::new(move |server| *server.address() == address));
        let list = admin.run_raw_command(rawdoc! {"aggregate": 1, "pipeline": pipeline, "cursor": {}});
        let reply = timeout_at(by, list.selection_criteria(server).as_raw()).await.ok()?.ok()?;
        let operation = Value::from(&*reply).at("cursor.firstBatch")?.items().next()?;
        Some(operation.get("numYields").and_then(Value::as_i64).unwrap_or(0))
    };
    join_all(servers(client, by).await.into_iter().map(ask)).await.into_iter().flatten().max()
}

/// Lists the servers, since the driver does not say where it sent a request. Only a selection predicate sees them.
async fn servers(client: &Client, by: Instant) -> Vec<ServerAddress> {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let collected = seen.clone();
    let collect = move |server: &ServerInfo<'_>| {
        let is_usable = !matches!(server.server_type(), ServerType::Unknown | ServerType::RsArbiter);
        let mut seen = collected.lock().unwrap_or_else(PoisonError::into_inner);
        if is_usable && !seen.contains(server.address()) {
            seen.push(server.address().clone());
        }
        is_usable
    };
    let admin = client.database("admin");
    let ping = admin.run_raw_command(rawdoc! {"ping": 1});
    let ping = ping.selection_criteria(SelectionCriteria::Predicate(Arc::new(collect))).as_raw();
    let _ = timeout_at(by - CHECK_EVERY / 2, ping).await;
    std::mem::take(&mut *seen.lock().unwrap_or_else(PoisonError::into_inner))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The check at which the wait ends, if it does.
    fn ends_at(tails: bool, doublings: u32, yields: impl Fn(i64) -> Option<i64>) -> Option<i64> {
        let mut deadline = Deadline { doublings, tails, ..Deadline::default() };
        (1..1000).find(|check| deadline.has_passed(yields(*check)))
    }

    #[test]
    fn a_request_that_no_server_runs_is_given_up_and_its_retry_gets_longer() {
        assert_eq!(ends_at(false, 0, |_| None), Some(3));
        assert_eq!(ends_at(true, 1, |_| None), Some(6));
        assert_eq!(ends_at(false, 0, |check| (check <= 10).then_some(check)), Some(13));
    }

    #[test]
    fn a_running_request_is_given_up_only_if_it_makes_no_progress() {
        assert_eq!(ends_at(true, 0, Some), None);
        assert_eq!(ends_at(true, 0, |_| Some(0)), Some(3));
        assert_eq!(ends_at(false, 0, |_| Some(0)), Some(150));
    }
}
