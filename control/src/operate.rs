//! Pausing and resuming a route, backfilling it, skipping one of its events, and seeking a source.

use std::time::Duration;

use opgate_bus::{Bus, Health, Name, Queue, Request, UnitId};
use opgate_config::{Route, Sink};
use opgate_event::{Op, Recipients};
use opgate_proto::{
    bus::{Scan, Seek, Skip, request::Action},
    v1::{BackfillResponse, Empty, PauseResponse, SeekRequest, SkipRequest, SkipResponse},
};
use tokio::time::{Instant, sleep};
use tonic::Status;

use crate::{Control, arguments, find_route, request_id, unavailable, unknown};

/// How long a call waits for an owner to act on it.
const PATIENCE: Duration = Duration::from_secs(15);
/// How long a pause spends on counting the events that wait.
const COUNTING: Duration = Duration::from_secs(5);
/// An owner that has just restarted may not have read the event to skip yet, so it is asked this often, a second apart.
const SKIP_TRIES: usize = 4;
pub(crate) const POLL: Duration = Duration::from_millis(40);

impl Control {
    /// A pause returns once the route's steps and sinks have stopped, or after [`PATIENCE`] if one has not.
    pub(crate) async fn set_paused(&self, name: &str, paused: bool) -> Result<Empty, Status> {
        let deployed = self.deployed().await?;
        let route = find_route(&deployed, name)?;
        let amended = self.bus.amend(|current, record| {
            if current.is_paused(route) != paused {
                record.paused.retain(|id| *id != route.id);
                record.paused.extend(paused.then(|| route.id.clone()));
            }
            Ok(())
        });
        amended.await.map_err(unavailable)?;
        let deadline = Instant::now() + PATIENCE;
        for unit in queues(route, route.sinks.iter(), true).into_iter().map(UnitId::Queue) {
            while let Some(report) = self.bus.report(&unit).await.map_err(unavailable)?
                && (report.state == Health::Paused.name()) != paused
                && Instant::now() < deadline
            {
                sleep(POLL).await;
            }
        }
        Ok(Empty {})
    }

    pub(crate) async fn pause_route(&self, name: &str) -> Result<PauseResponse, Status> {
        self.set_paused(name, true).await?;
        let (deployed, deadline) = (self.deployed().await?, Instant::now() + COUNTING);
        let route = find_route(&deployed, name)?;
        let mut response = PauseResponse::default();
        for unit in queues(route, route.sinks.iter(), true).into_iter().map(UnitId::Queue) {
            let report = self.bus.report(&unit).await.map_err(unavailable)?;
            let Some(report) = report.filter(|report| report.state != Health::Paused.name()) else { continue };
            let reason =
                report.problem.map_or("see `opgate status`".to_owned(), |it| format!("{}; {}", it.cause, it.fix));
            response.pending.push(format!("{unit} has not stopped yet: {reason}"));
        }
        if route.steps.is_empty() {
            return Ok(response);
        }
        for queue in queues(route, route.sinks.iter(), false) {
            let (count, is_whole) = self.bus.count_events(&queue, deadline).await.map_err(unavailable)?;
            response.passed = response.passed.max(count);
            response.is_lower_bound |= !is_whole;
        }
        Ok(response)
    }

    pub(crate) async fn skip(&self, SkipRequest { route: name, event }: SkipRequest) -> Result<SkipResponse, Status> {
        let deployed = self.deployed().await?;
        let (route, sinks) = arguments::route_and_sinks(&deployed, &name)?;
        let find = format!("`opgate deliveries {} --failed` lists the ids of events that fail", route.name);
        if event.len() != 32 || !event.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(Status::invalid_argument(format!("an event's id is 32 hex digits; {find}")));
        }
        if deployed.is_paused(route) {
            return Err(Status::failed_precondition(format!(
                "the route is paused, so nothing is being retried; run `opgate resume {}` first",
                route.name
            )));
        }
        let queues = queues(route, sinks.into_iter(), !name.contains('/'));
        for _ in 0..SKIP_TRIES {
            let (id, mut skipped) = (request_id("skip"), Vec::new());
            for queue in &queues {
                let request = Request { id: id.clone(), action: Some(Action::Skip(Skip { event: event.clone() })) };
                self.bus.request(&queue.clone().into(), request).await.map_err(unavailable)?;
            }
            for queue in &queues {
                if !is_taken(&self.bus, &queue.clone().into(), &id).await? {
                    return Err(Status::deadline_exceeded(format!(
                        "the request is stored, but {queue} has not acted on it yet; an event that is in flight is \
                         skipped when that try has failed. See `opgate status`"
                    )));
                }
                if self.bus.refusal(&queue.id(), &id).await.map_err(unavailable)?.is_none() {
                    skipped.push(queue.to_string());
                }
            }
            if !skipped.is_empty() {
                return Ok(SkipResponse { queues: skipped });
            }
            sleep(Duration::from_secs(1)).await;
        }
        Err(Status::not_found(format!("`{name}` is not retrying the event {event}; {find}")))
    }

    pub(crate) async fn backfill(&self, name: &str) -> Result<BackfillResponse, Status> {
        let deployed = self.deployed().await?;
        let route = find_route(&deployed, name)?;
        if !route.matcher.has_op(Op::Read) {
            return Err(Status::failed_precondition(format!(
                "the route `{name}` takes no `read` events; add it to `ops`"
            )));
        }
        let job = request_id("backfill");
        let sinks = route.sinks.iter().map(|sink| route.address(sink)).collect();
        let recipients = Some(Recipients { sinks, job: job.clone(), ..Recipients::default() });
        self.ask_source(Name::source_of(route), &job, Action::Scan(Scan { recipients })).await?;
        Ok(BackfillResponse { job })
    }

    pub(crate) async fn seek(&self, request: SeekRequest) -> Result<Empty, Status> {
        let plan = self.deployed().await?.plan.clone();
        let Some(source) = plan.source(&request.source) else {
            return Err(unknown("source", &request.source, plan.sources.iter().map(|source| source.name.as_str())));
        };
        let time = arguments::time("time", &request.time)?;
        // Allow for clock skew. A later time is a mistake, and would skip everything not yet read.
        if time - opgate_bus::now_ms() > 60_000 {
            return Err(Status::invalid_argument("that time is in the future; to skip what is unread, write `now`"));
        }
        let seek = Action::Seek(Seek { time });
        self.ask_source(source.into(), &request_id("seek"), seek).await.map(|()| Empty {})
    }

    /// Fails if the tailer refuses, which it does only for a time before the oplog's start.
    pub(crate) async fn ask_source(&self, source: Name, id: &str, action: Action) -> Result<(), Status> {
        let (inbox, source) = (UnitId::Source(source.clone()), source.shown);
        self.bus.request(&inbox, Request { id: id.to_owned(), action: Some(action) }).await.map_err(unavailable)?;
        if is_taken(&self.bus, &inbox, id).await? {
            let refusal = self.bus.refusal(&source, id).await.map_err(unavailable)?;
            return refusal.map_or(Ok(()), |reason| Err(Status::out_of_range(reason)));
        }
        let late =
            format!("the request is stored, but the tailer of `{source}` has not taken it yet; see `opgate status`");
        Err(Status::deadline_exceeded(late))
    }
}

/// The queues of these sinks, after that of the route's steps if it has any and `with_steps` is set.
pub(crate) fn queues<'r>(route: &'r Route, sinks: impl Iterator<Item = &'r Sink>, with_steps: bool) -> Vec<Queue> {
    let steps = (with_steps && !route.steps.is_empty()).then(|| Queue::Steps(route.into()));
    steps.into_iter().chain(sinks.map(|sink| Queue::sink(route, sink))).collect()
}

/// Waits for the owner to finish a request.
pub(crate) async fn is_taken(bus: &Bus, inbox: &UnitId, id: &str) -> Result<bool, Status> {
    let deadline = Instant::now() + PATIENCE;
    while bus.is_requested(inbox, id).await.map_err(unavailable)? {
        if Instant::now() > deadline {
            return Ok(false);
        }
        sleep(POLL).await;
    }
    Ok(true)
}
