//! Runs an owner's batches: on this replica until it is saturated, and then on the stage's other replicas.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::StreamExt;
use opgate_event::Event;
use opgate_proto::bus::{Answer, Work};
use prost::Message;
use tokio::{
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

/// A helper's member id, or None for this replica.
pub(super) type Replica = Option<Arc<str>>;

pub(super) struct Dispatcher<W> {
    session: Session,
    pub worker: Arc<Traced<W>>,
    pub limits: Limits,
    /// Whether `limits.concurrency` applies to each replica, rather than to all of them together.
    each: bool,
    running: JoinSet<Finished>,
    load: HashMap<Replica, usize, foldhash::fast::RandomState>,
    avoided: HashMap<Arc<str>, Instant>,
}

struct Finished {
    work: WorkBatch,
    outcomes: Vec<Outcome>,
    replica: Replica,
    helper_failed: bool,
}

impl<W: Worker> Dispatcher<W> {
    pub fn new(session: &Session, role: Role, worker: W) -> Self {
        Self {
            session: session.clone(),
            limits: worker.limits(),
            worker: Arc::new(Traced { worker, tracer: Tracer::new(role, &session.unit) }),
            each: role.forwards(),
            running: JoinSet::new(),
            load: HashMap::default(),
            avoided: HashMap::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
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
        if !self.each && self.running.len() >= concurrency {
            return None;
        }
        let share = if self.each { concurrency } else { concurrency.div_ceil(helpers.len() + 1) };
        let load = |replica: &Replica| self.load.get(replica).copied().unwrap_or(0);
        let least_busy = || helpers.into_iter().map(Some).min_by_key(load).filter(|helper| load(helper) < share);
        if load(&None) < share { Some(None) } else { least_busy() }
    }

    pub fn start(&mut self, replica: Replica, mut work: WorkBatch) {
        let replica = replica.filter(|_| work.events[0].op.is_document());
        *self.load.entry(replica.clone()).or_default() += 1;
        let (worker, offer) = (self.worker.clone(), replica.clone().map(|helper| (helper, self.session.clone())));
        self.running.spawn(self.session.lease_deadline.guard(async move {
            let answer = match &offer {
                Some((helper, session @ Session { unit: UnitId::Queue(queue), .. })) => {
                    Box::pin(ask(session, helper, queue, session.revision, &work.events)).await
                }
                _ => None,
            };
            let helper_failed = replica.is_some() && answer.is_none();
            let outcomes = match answer {
                Some(outcomes) => outcomes,
                None => worker.handle(&mut work.events).await,
            };
            Finished { work, outcomes, replica, helper_failed }
        }));
    }

    /// Safe to cancel. Never returns while idle.
    pub async fn finished(&mut self) -> Result<(WorkBatch, Vec<Outcome>), Fault> {
        let Some(joined) = self.running.join_next().await else { return std::future::pending().await };
        let Finished { work, outcomes, replica, helper_failed } = joined.map_err(Fault::new)?;
        self.load.entry(replica.clone()).and_modify(|load| *load -= 1);
        if let Some(helper) = replica.filter(|_| helper_failed) {
            tracing::debug!(unit = %self.session.unit, %helper, "a helper gave no answer, so its batch ran here");
            self.avoided.retain(|_, until| *until > Instant::now());
            self.avoided.insert(helper, Instant::now() + AVOID_FOR);
        }
        Ok((work, outcomes))
    }

    /// Waits for what is in flight, which could otherwise reach a sink after what the next session sends.
    pub async fn join(mut self) {
        while self.running.join_next().await.is_some() {}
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
