//! A job on a route's indexes: its records, its scan and its progress.

use std::time::Duration;

use futures::stream::{self, BoxStream};
use opgate_bus::{Bus, Fault, Health, Name, Queue, Request, UnitId};
use opgate_event::{Op, Purpose, Recipients};
use opgate_proto::{
    bus::{Cancel, IndexJobs, Scan, request::Action},
    v1::JobProgress,
};
use tokio::sync::mpsc;
use tonic::Status;

use crate::{Control, find_route, request_id, unavailable};

const POLL: Duration = Duration::from_millis(100);
const POLLS_A_REPLY: u32 = 5;

pub(super) type Replies<T> = mpsc::Sender<Result<T, Status>>;

/// The sinks of one route that take part in a job.
pub(super) struct Indexes {
    bus: Bus,
    pub route: Name,
    source: Name,
    pub sinks: Vec<Name>,
}

impl Indexes {
    pub async fn of(control: &Control, name: &str, purpose: Purpose) -> Result<Self, Status> {
        let deployed = control.deployed().await?;
        let route = find_route(&deployed, name)?;
        let is_verify = purpose == Purpose::Verify;
        let sinks = route.sinks.iter().filter(|sink| sink.needs.repairs && (is_verify || !sink.needs.no_reindex));
        let sinks: Vec<_> = sinks.map(Name::from).collect();
        if sinks.is_empty() {
            let nor = if is_verify { " and no `mongo` mirror" } else { "" };
            return Err(Status::failed_precondition(format!("the route `{name}` has no `elastic` sink{nor}")));
        }
        if !route.matcher.has_op(Op::Read) {
            return Err(Status::failed_precondition(format!(
                "the route `{name}` takes no `read` events; add it to `ops`"
            )));
        }
        Ok(Self { bus: control.bus.clone(), route: route.into(), source: Name::source_of(route), sinks })
    }

    /// In the order of `sinks`.
    pub async fn records(&self) -> Result<Vec<IndexJobs>, Fault> {
        let mut records = Vec::new();
        for sink in &self.sinks {
            records.push(self.bus.records().read(&IndexJobs::name(&self.route.id, &sink.id)).await?);
        }
        Ok(records)
    }

    pub async fn update<T>(&self, sink: &Name, edit: impl FnMut(&mut IndexJobs) -> T) -> Result<T, Status> {
        self.bus.records().update(&IndexJobs::name(&self.route.id, &sink.id), edit).await.map_err(unavailable)
    }

    /// Does nothing if the tailer is already scanning for this job.
    pub async fn scan(&self, job: &str, purpose: Purpose) -> Result<(), Status> {
        let sinks = self.sinks.iter().map(|sink| format!("{}/{}", self.route.id, sink.id)).collect();
        let recipients = Recipients { sinks, purpose: purpose.into(), job: job.to_owned(), ..Recipients::default() };
        self.ask(Action::Scan(Scan { recipients: Some(recipients) })).await
    }

    pub async fn stop_scan(&self, job: &str) -> Result<(), Status> {
        self.ask(Action::Cancel(Cancel { job: job.to_owned() })).await
    }

    async fn ask(&self, action: Action) -> Result<(), Status> {
        let request = Request { id: request_id("job"), action: Some(action) };
        self.bus.request(&UnitId::Source(self.source.clone()), request).await.map_err(unavailable)
    }

    /// Reports progress until `ended` finds the job's result in the records, or the caller hangs up.
    pub async fn follow<T, R>(
        &self,
        job: &str,
        replies: &Replies<R>,
        reply: impl Fn(JobProgress) -> R,
        ended: impl Fn(Vec<IndexJobs>) -> Option<T>,
    ) -> Result<T, Status> {
        let (mut progress, mut polls) = (JobProgress::default(), (0..POLLS_A_REPLY).cycle());
        while !replies.is_closed() {
            // An error is ignored here, because `measure` reports a lost connection as the reason for waiting.
            if let Some(result) = self.records().await.ok().and_then(&ended) {
                return Ok(result);
            }
            if polls.next() == Some(0) {
                self.check_config()?;
                progress.waiting = self.measure(job, &mut progress).await.unwrap_or_else(|fault| fault.to_string());
                // A caller who is slow to read misses some progress, and nothing else.
                drop(replies.try_send(Ok(reply(progress.clone()))));
            }
            tokio::time::sleep(POLL).await;
        }
        Err(Status::cancelled("the caller hung up"))
    }

    fn check_config(&self) -> Result<(), Status> {
        let deployed = self.bus.deployed().map_err(unavailable)?;
        let route = deployed.plan.route_by_id(&self.route.id).filter(|route| route.source_id == self.source.id);
        let repairs = |name: &Name| Some(route?.sink_by_id(&name.id)?.needs.repairs);
        if self.sinks.iter().all(|name| repairs(name) == Some(true)) {
            return Ok(());
        }
        Err(Status::aborted(format!("the sinks of `{}` were changed meanwhile", self.route.shown)))
    }

    /// Brings the counts up to date, and says what holds the job up, if anything does.
    async fn measure(&self, job: &str, progress: &mut JobProgress) -> Result<String, Fault> {
        let deployed = self.bus.deployed()?;
        if let Some(route) = deployed.plan.route_by_id(&self.route.id).filter(|route| deployed.is_paused(route)) {
            return Ok(format!("the route is paused; run `opgate resume {}`", route.name));
        }
        let mut waiting = String::new();
        for (unit, role) in deployed.units().iter().filter(|(unit, _)| self.passes(unit)) {
            let Some(report) = self.bus.report(unit).await? else {
                waiting = format!("nothing runs `{unit}`; start `{}`", role.service());
                continue;
            };
            if let UnitId::Source(_) = unit {
                // Once the scan is over, the sinks are still working through it.
                let scan = report.scans.iter().find(|scan| scan.job == job);
                (progress.done, progress.total) = scan.map_or((progress.total, progress.total), |s| (s.done, s.total));
            }
            // The last problem in the pipeline is the cause: the stages before it only wait for room.
            // A degraded stage makes dead letters, and holds nothing up.
            let moves = [Health::Waiting, Health::Degraded].map(Health::name).contains(&report.state.as_str());
            if let Some(problem) = report.problem.filter(|_| !moves || report.failing_documents > 0) {
                waiting = Fault::new(format!("`{unit}`: {}", problem.cause)).fix(problem.fix).to_string();
            }
        }
        Ok(waiting)
    }

    fn passes(&self, unit: &UnitId) -> bool {
        match unit {
            UnitId::Source(source) | UnitId::Queue(Queue::Changes(source)) => *source == self.source,
            UnitId::Queue(Queue::Steps(route)) => *route == self.route,
            UnitId::Queue(Queue::Sink(route, sink)) => *route == self.route && self.sinks.contains(sink),
        }
    }
}

/// Runs `work` in a task of its own, so that it can tidy up after a caller who hangs up. Its result is the last reply.
pub(super) fn streamed<T, F>(work: impl FnOnce(Replies<T>) -> F) -> BoxStream<'static, Result<T, Status>>
where
    T: Send + 'static,
    F: Future<Output = Result<T, Status>> + Send + 'static,
{
    let (replies, mut received) = mpsc::channel(1);
    let work = work(replies.clone());
    tokio::spawn(async move { drop(replies.send(work.await).await) });
    Box::pin(stream::poll_fn(move |context| received.poll_recv(context)))
}
