//! Runs an owner's batches: on this replica until it is saturated, and then on the stage's other replicas.

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use opgate_event::Event;
use opgate_proto::bus::{Answer, Work};
use prost::Message;
use tokio::{
    runtime::Handle,
    sync::mpsc,
    task::JoinSet,
    time::{Instant, timeout},
};

use super::{answer, helper, window::WorkBatch};
use crate::{
    Fault, Limits, Outcome, Queue, Role, UnitId, Worker,
    log::{batch, frame},
    owner::{LEASE, Session},
    trace::{Traced, Tracer},
};

/// Long enough for a helper that has died to lose its membership.
const AVOID_FOR: Duration = LEASE;
/// Single-event calls that start together share a task, because moving fewer than this to another thread costs more than
/// it gains.
const FEWEST_IN_TASK: usize = 16;
/// More calls would exhaust Tokio's cooperative budget in one poll.
const MOST_IN_TASK: usize = 32;

/// A helper's member id, or None for this replica.
pub(super) type Replica = Option<Arc<str>>;

pub(super) struct Dispatcher<W> {
    session: Session,
    pub worker: Arc<Traced<W>>,
    pub limits: Limits,
    /// Whether `limits.concurrency` applies to each replica, rather than to all of them together.
    each: bool,
    threads: usize,
    caller: Arc<Caller<W>>,
    added: Vec<(Replica, WorkBatch)>,
    tasks: JoinSet<()>,
    results: mpsc::UnboundedReceiver<Finished>,
    in_flight: usize,
    load: HashMap<Replica, usize, foldhash::fast::RandomState>,
    avoided: HashMap<Arc<str>, Instant>,
}

/// What the tasks need to make their calls.
struct Caller<W> {
    session: Session,
    worker: Arc<Traced<W>>,
    results: mpsc::UnboundedSender<Finished>,
}

struct Finished {
    work: WorkBatch,
    outcomes: Vec<Outcome>,
    replica: Replica,
    helper_failed: bool,
}

impl<W: Worker> Dispatcher<W> {
    pub fn new(session: &Session, role: Role, worker: W) -> Self {
        let worker = Arc::new(Traced { worker, tracer: Tracer::new(role, &session.unit) });
        let (sender, results) = mpsc::unbounded_channel();
        Self {
            session: session.clone(),
            limits: worker.worker.limits(),
            caller: Arc::new(Caller { session: session.clone(), worker: worker.clone(), results: sender }),
            worker,
            each: role.forwards(),
            threads: Handle::current().metrics().num_workers(),
            added: Vec::new(),
            tasks: JoinSet::new(),
            results,
            in_flight: 0,
            load: HashMap::default(),
            avoided: HashMap::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    fn helpers(&self) -> Vec<Arc<str>> {
        let peers = self.session.peers.borrow();
        let willing = |peer: &&Arc<str>| self.avoided.get(*peer).is_none_or(|until| *until < Instant::now());
        // Helpers work only under the newest revision. `shareable` is checked each time, because the worker may become
        // stateful, for example when a job starts.
        let is_earlier = self.session.revision < self.session.deployed.revision();
        if peers.is_empty() || is_earlier || !self.worker.worker.limits().shareable {
            return Vec::new();
        }
        peers.iter().filter(willing).cloned().collect()
    }

    /// How many batches can be in flight.
    pub fn slots(&self) -> usize {
        self.limits.concurrency * if self.each { self.helpers().len() + 1 } else { 1 }
    }

    pub fn free_replica(&self) -> Option<Replica> {
        let (helpers, concurrency) = (self.helpers(), self.limits.concurrency);
        if !self.each && self.in_flight >= concurrency {
            return None;
        }
        let share = if self.each { concurrency } else { concurrency.div_ceil(helpers.len() + 1) };
        let load = |replica: &Replica| self.load.get(replica).copied().unwrap_or(0);
        let least_busy = || helpers.into_iter().map(Some).min_by_key(load).filter(|helper| load(helper) < share);
        if load(&None) < share { Some(None) } else { least_busy() }
    }

    /// Reserves a slot on the replica. The batch does not run until [`Self::start`] is called.
    pub fn add(&mut self, replica: Replica, work: WorkBatch) {
        let replica = replica.filter(|_| work.events[0].op.is_document());
        *self.load.entry(replica.clone()).or_default() += 1;
        self.in_flight += 1;
        self.added.push((replica, work));
    }

    /// Runs the batches that were added. Each call reports its outcomes as soon as it ends, even if it shares a task.
    pub fn start(&mut self) {
        let shared = self.added.len().div_ceil(self.threads).clamp(FEWEST_IN_TASK, MOST_IN_TASK);
        let each = if self.limits.max_events == 1 { shared } else { 1 };
        while !self.added.is_empty() {
            let (caller, batches) =
                (self.caller.clone(), Vec::from_iter(self.added.drain(..each.min(self.added.len()))));
            self.tasks.spawn(async move {
                let calls = batches.into_iter().map(|(replica, work)| caller.call(replica, work));
                FuturesUnordered::from_iter(calls).collect::<()>().await;
            });
        }
    }

    /// Safe to cancel. Never returns while idle.
    pub async fn finished(&mut self) -> Result<(WorkBatch, Vec<Outcome>), Fault> {
        loop {
            tokio::select! {
                biased;
                Some(joined) = self.tasks.join_next() => joined.map_err(Fault::new)?,
                Some(finished) = self.results.recv() => return Ok(self.end(finished)),
            }
        }
    }

    /// None if no call has finished.
    pub fn try_finished(&mut self) -> Option<(WorkBatch, Vec<Outcome>)> {
        self.results.try_recv().ok().map(|finished| self.end(finished))
    }

    fn end(&mut self, Finished { work, outcomes, replica, helper_failed }: Finished) -> (WorkBatch, Vec<Outcome>) {
        self.in_flight -= 1;
        self.load.entry(replica.clone()).and_modify(|load| *load -= 1);
        if let Some(helper) = replica.filter(|_| helper_failed) {
            tracing::debug!(unit = %self.session.unit, %helper, "a helper gave no answer, so its batch ran here");
            self.avoided.retain(|_, until| *until > Instant::now());
            self.avoided.insert(helper, Instant::now() + AVOID_FOR);
        }
        (work, outcomes)
    }

    /// Waits for what is in flight, which could otherwise reach a sink after what the next session sends.
    pub async fn join(mut self) {
        while self.tasks.join_next().await.is_some() {}
    }
}

impl<W: Worker> Caller<W> {
    async fn call(&self, replica: Replica, mut work: WorkBatch) {
        let Self { session, worker, results } = self;
        let (outcomes, helper_failed) = {
            let run = pin!(async {
                let answer = match (&replica, &session.unit) {
                    (Some(helper), UnitId::Queue(queue)) => {
                        let newest = *session.extended_to.borrow();
                        Box::pin(ask(session, helper, queue, newest, &work.events)).await
                    }
                    _ => None,
                };
                match answer {
                    Some(outcomes) => (outcomes, false),
                    None => (worker.handle(&mut work.events).await, replica.is_some()),
                }
            });
            session.lease_deadline.guard_pinned(run).await
        };
        drop(results.send(Finished { work, outcomes, replica, helper_failed }));
    }
}

/// Sends the batch to a helper. None if it cannot help, or is silent for a whole lease, by when it has stopped work.
pub(super) async fn ask(
    session: &Session,
    helper: &str,
    queue: &Queue,
    revision: u64,
    events: &[Event],
) -> Option<Vec<Outcome>> {
    let client = &session.bus.nats.client;
    let inbox = client.new_inbox();
    let mut replies = client.subscribe(inbox.clone()).await.ok()?;
    let batch = Some(batch::pack(revision, events.iter().cloned()));
    let lease_ms = || session.lease_deadline.end().saturating_duration_since(Instant::now()).as_millis() as u64;
    let subject = helper::subject(&session.bus, helper);
    for frame in frame::cut(&Work { queue: queue.id(), batch, lease_ms: lease_ms() }, session.bus.nats.max_data()) {
        client.publish_with_reply(subject.clone(), inbox.clone(), frame.encode_to_vec().into()).await.ok()?;
    }
    let mut joiner = frame::Joiner::default();
    loop {
        let reply = timeout(LEASE, replies.next()).await.ok()?.filter(|reply| reply.status.is_none())?;
        if let Some(heartbeat) = reply.reply {
            drop(client.publish(heartbeat, lease_ms().encode_to_vec().into()).await);
        } else if let Some(whole) = joiner.push::<Answer>(frame::read(reply.payload).ok()?).ok()? {
            return answer::unpack(whole).filter(|outcomes| outcomes.len() == events.len());
        }
    }
}
