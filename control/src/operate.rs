//! Pausing and resuming a route, backfilling it, and seeking a source.

use std::time::Duration;

use opgate_bus::{Bus, Health, Name, Queue, Request, UnitId};
use opgate_event::{Op, Recipients};
use opgate_proto::{
    bus::{Refusals, Scan, Seek, request::Action},
    v1::{BackfillResponse, Empty, SeekRequest},
};
use tokio::time::{Instant, sleep};
use tonic::Status;

use crate::{Control, find_route, request_id, unavailable, unknown};

/// How long a call waits for an owner to act on it.
const PATIENCE: Duration = Duration::from_secs(15);
pub(crate) const POLL: Duration = Duration::from_millis(40);

impl Control {
    /// A pause returns once the route's sinks have stopped sending, or after [`PATIENCE`] if one has not.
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
        for sink in &route.sinks {
            let unit = UnitId::Queue(Queue::sink(route, sink));
            while let Some(report) = self.bus.report(&unit).await.map_err(unavailable)?
                && (report.state == Health::Paused.name()) != paused
                && Instant::now() < deadline
            {
                sleep(POLL).await;
            }
        }
        Ok(Empty {})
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
        let now = jiff::Timestamp::now();
        let time = if request.time == "now" { Ok(now) } else { request.time.parse() };
        let time = time.map_err(|_| Status::invalid_argument("write the time as 2026-03-01T10:15:00Z, or `now`"))?;
        // Allow for clock skew. A later time is a mistake, and would skip everything not yet read.
        if time.duration_since(now).as_secs() > 60 {
            return Err(Status::invalid_argument("that time is in the future; to skip what is unread, write `now`"));
        }
        let seek = Action::Seek(Seek { time: time.as_millisecond() });
        let id = request_id("seek");
        self.ask_source(source.into(), &id, seek).await?;
        let Refusals { refusals } =
            self.bus.records().read(&Refusals::name(&request.source)).await.map_err(unavailable)?;
        match refusals.into_iter().find(|refusal| refusal.request == id) {
            Some(refusal) => Err(Status::out_of_range(refusal.reason)),
            None => Ok(Empty {}),
        }
    }

    async fn ask_source(&self, source: Name, id: &str, action: Action) -> Result<(), Status> {
        let (inbox, source) = (UnitId::Source(source.clone()), source.shown);
        self.bus.request(&inbox, Request { id: id.to_owned(), action: Some(action) }).await.map_err(unavailable)?;
        if is_taken(&self.bus, &inbox, id).await? {
            return Ok(());
        }
        let late =
            format!("the request is stored, but the tailer of `{source}` has not taken it yet; see `opgate status`");
        Err(Status::deadline_exceeded(late))
    }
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
