//! `opgate replay`: asks a source's tailer to send history again, and follows the job in that tailer's report.

use std::time::Duration;

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use opgate_bus::{Bus, Fault, Health, Name, Queue, UnitId, now_ms};
use opgate_event::Recipients;
use opgate_proto::{
    bus::{Cancel, HistoryJob, ReplayHistory, request::Action},
    v1::{ReplayProgress, ReplayRequest, ReplayResponse},
};
use tokio::time::{Instant, sleep};
use tonic::Status;

use crate::{Control, arguments, operate::queues, request_id, unavailable};

/// A source's replays are saved in its checkpoint, and each has a change stream.
const MAX_RUNNING: usize = 8;
const MAX_ID_BYTES: usize = 32 << 10;
const POLL: Duration = Duration::from_millis(250);
/// A job that a running tailer does not report for this long is gone.
const PATIENCE: Duration = Duration::from_secs(30);

impl Control {
    pub(crate) async fn replay(
        &self,
        request: ReplayRequest,
    ) -> Result<BoxStream<'static, Result<ReplayResponse, Status>>, Status> {
        let (deployed, name) = (self.deployed().await?, &request.route);
        let (route, sinks) = arguments::route_and_sinks(&deployed, name)?;
        let (source, addresses) =
            (Name::source_of(route), Vec::from_iter(sinks.iter().map(|sink| route.address(sink))));
        let unit = UnitId::Source(source.clone());
        let report = self.bus.report(&unit).await.map_err(unavailable)?.unwrap_or_default();
        if let Some(problem) = report.problem.filter(|_| report.state == Health::HistoryLost.name()) {
            let fault = Fault::new(format!("the source `{}` has stopped: {}", source.shown, problem.cause));
            return Err(Status::failed_precondition(fault.fix(problem.fix).to_string()));
        }
        let (is_reported, mut running) = (Health::is_ready(&unit, &report.state), report.replays);
        running.retain(|replay| replay.result.is_empty());
        let is_busy = running.len() >= MAX_RUNNING;
        running.retain(|replay| addresses.iter().any(|address| replay.sinks.contains(&deployed.plan.name_of(address))));
        let job = if request.cancel {
            if running.is_empty() && !is_reported {
                return Err(Status::failed_precondition(format!(
                    "the source `{}` is not running, so its replays are not known; see `opgate status`, and try again",
                    source.shown
                )));
            }
            if let Some(shared) = running.iter().find(|replay| name.contains('/') && replay.sinks.len() > 1) {
                return Err(Status::failed_precondition(format!(
                    "that replay goes to {}, and can only be stopped whole: run `opgate replay {} --cancel`",
                    shared.sinks.join(", "),
                    route.name
                )));
            }
            for ReplayProgress { job, .. } in &running {
                let cancel = Action::Cancel(Cancel { job: job.clone() });
                self.ask_source(source.clone(), &request_id("cancel"), cancel).await?;
            }
            running.pop().ok_or_else(|| Status::not_found(format!("no replay of `{name}` is running")))?.job
        } else {
            let (job, stretch) = (request_id("replay"), stretch(&request)?);
            if !request.dry_run && running.iter().any(|replay| !replay.dry_run) {
                return Err(Status::already_exists(format!(
                    "a replay of `{name}` is running; watch it in `opgate status`, or stop it with --cancel"
                )));
            }
            if is_busy {
                let message = format!("the source has {MAX_RUNNING} replays running; wait for one, or cancel one");
                return Err(Status::resource_exhausted(message));
            }
            let to = Recipients { sinks: addresses, job: job.clone(), is_requested: true, ..Recipients::default() };
            let action = Action::ReplayHistory(ReplayHistory { recipients: Some(to), job: Some(stretch) });
            self.ask_source(source.clone(), &job, action).await?;
            job
        };
        let waits_for_sinks = !request.dry_run && !request.cancel;
        let queues = if waits_for_sinks { queues(route, sinks.into_iter(), true) } else { Vec::new() };
        let last = ReplayProgress { job, ..ReplayProgress::default() };
        let followed = Followed { bus: self.bus.clone(), source, queues, last, seen: Instant::now() };
        let next = async |mut followed: Followed| Ok(followed.next().await?.map(|reply| (reply, followed)));
        Ok(stream::try_unfold(followed, next).boxed())
    }
}

fn stretch(request: &ReplayRequest) -> Result<HistoryJob, Status> {
    let since = arguments::time("--since", &request.since)?;
    let until = if request.until.is_empty() { 0 } else { arguments::time("--until", &request.until)? };
    if since > now_ms() {
        return Err(Status::invalid_argument(
            "--since is in the future; write an earlier time, or a duration ago such as 2h",
        ));
    }
    if !request.until.is_empty() && until <= since {
        return Err(Status::invalid_argument("--until must be later than --since"));
    }
    let ids = arguments::ids(&request.ids)?.into_iter().enumerate().map(|(at, id)| (at.to_string(), id));
    let ids = ids.collect::<bson::Document>().to_vec().ok().filter(|ids| ids.len() <= MAX_ID_BYTES);
    let ids = ids.ok_or_else(|| Status::invalid_argument("one replay cannot hold these ids; give fewer"))?.into();
    Ok(HistoryJob { since, until, ids, new_ids: request.new_ids, dry_run: request.dry_run, ..HistoryJob::default() })
}

struct Followed {
    bus: Bus,
    source: Name,
    /// Those that the replay waits for.
    queues: Vec<Queue>,
    last: ReplayProgress,
    /// When the job was last reported, or no running tailer could have reported it.
    seen: Instant,
}

impl Followed {
    /// None after the reply with the result.
    async fn next(&mut self) -> Result<Option<ReplayResponse>, Status> {
        if !self.last.result.is_empty() {
            return Ok(None);
        }
        if self.bus.shutdown().run_until_cancelled(sleep(POLL)).await.is_none() {
            return Err(Status::unavailable("Opgate is stopping; the replay goes on afterwards, see `opgate status`"));
        }
        let waiting = self.look().await.unwrap_or_else(|fault| {
            self.seen = Instant::now();
            fault.to_string()
        });
        let is_removed = self.bus.deployed().is_ok_and(|now| now.plan.source_by_id(&self.source.id).is_none());
        if is_removed || self.seen.elapsed() > PATIENCE {
            return Err(Status::aborted(
                "the replay is gone: its source was removed, or its tailer is of an earlier release",
            ));
        }
        Ok(Some(ReplayResponse { replay: Some(self.last.clone()), waiting }))
    }

    /// Brings the progress up to date, and says what holds the replay up, if anything does.
    async fn look(&mut self) -> Result<String, Fault> {
        let report = self.bus.report(&UnitId::Source(self.source.clone())).await?;
        let report = report.ok_or_else(|| Fault::new("no tailer runs the source").fix("see `opgate status`"))?;
        if let Some(progress) = report.replays.into_iter().find(|replay| replay.job == self.last.job) {
            (self.last, self.seen) = (progress, Instant::now());
        }
        if !self.last.result.is_empty() {
            return Ok(String::new());
        }
        if let Some(problem) = report.problem {
            return Err(Fault::new(problem.cause).fix(problem.fix));
        }
        for queue in &self.queues {
            let report = self.bus.report(&queue.clone().into()).await?.unwrap_or_default();
            if report.state == Health::Paused.name() {
                return Ok("the route is paused; run `opgate resume`".to_owned());
            }
            if let Some(problem) = report.problem.filter(|_| report.state == Health::Failing.name()) {
                return Ok(Fault::new(format!("`{queue}`: {}", problem.cause)).fix(problem.fix).to_string());
            }
        }
        Ok(self.last.cause.clone())
    }
}
