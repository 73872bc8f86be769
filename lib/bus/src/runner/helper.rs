//! Runs batches for other replicas of the stage, which own the queues. A helper keeps no position and decides no order.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use async_nats::Subject;
use bytes::Bytes;
use futures::StreamExt;
use opgate_proto::bus::{Answer, Batch, Work};
use opgate_service::metrics::{self, Counter};
use prost::Message;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};

use super::answer;
use crate::{
    Bus, Stage, UnitId,
    log::{batch, frame},
    owner::{LeaseDeadline, Member},
    trace::{Traced, Tracer},
};

/// This often a helper tells the owner that it is still at work, and learns that the owner still has its lease.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// The most partly received batches to keep. One is left behind when its owner dies between two frames.
const MAX_UNFINISHED: usize = 64;

pub(super) fn subject(bus: &Bus, member: &str) -> String {
    bus.nats.prefix.subject(&format!("work.{member}"))
}

type Opened<W> = (Arc<Traced<W>>, Counter);

/// Returns on shutdown, once the batches in memory are answered.
pub(super) async fn run<S: Stage>(stage: &S, bus: &Bus, member: &Member) {
    let Ok(mut offers) = bus.nats.client.subscribe(subject(bus, &member.id)).await else { return };
    let (mut unfinished, mut running) = (BTreeMap::<Subject, frame::Joiner>::new(), JoinSet::new());
    let mut workers = Workers { stage, bus, revision: 0, opened: HashMap::new() };
    while let Some(Some(offer)) = bus.shutdown().run_until_cancelled(offers.next()).await {
        while running.try_join_next().is_some() {}
        let Some(reply) = offer.reply else { continue };
        let mut joiner = unfinished.remove(&reply).unwrap_or_default();
        let work = match frame::read(offer.payload).and_then(|frame| joiner.push::<Work>(frame)) {
            Ok(Some(work)) => work,
            Ok(None) => {
                if unfinished.len() >= MAX_UNFINISHED {
                    unfinished.clear();
                }
                unfinished.insert(reply, joiner);
                continue;
            }
            Err(_) => Work::default(),
        };
        let (batch, owner) = (work.batch.unwrap_or_default(), Instant::now() + Duration::from_millis(work.lease_ms));
        // Opening must be quick, because the owner gives up on a helper that sends no heartbeat.
        let opened = timeout(HEARTBEAT / 2, workers.open(&work.queue, batch.revision)).await.ok().flatten();
        running.spawn(member.lease_deadline.guard(reply_to(
            bus.clone(),
            reply,
            opened,
            batch,
            LeaseDeadline::until(owner),
        )));
    }
    drop(offers);
    running.join_all().await;
}

struct Workers<'h, S: Stage> {
    stage: &'h S,
    bus: &'h Bus,
    revision: u64,
    opened: HashMap<String, Opened<S::Worker>>,
}

impl<S: Stage> Workers<'_, S> {
    /// None unless this replica has the same revision as the owner, since targets are indexes into the plan.
    async fn open(&mut self, name: &str, revision: u64) -> Option<Opened<S::Worker>> {
        let deployed = self.bus.deployed().ok().filter(|deployed| deployed.revision() == revision)?;
        if std::mem::replace(&mut self.revision, revision) != revision {
            self.opened.clear();
        }
        if !self.opened.contains_key(name) {
            let queue = deployed.queue(name)?;
            let worker = self.stage.open(self.bus, &deployed.plan, queue).await.ok()?;
            let traced = Arc::new(Traced { worker, tracer: Tracer::new(S::ROLE, &UnitId::Queue(queue.clone())) });
            let labels = vec![("stage", S::ROLE.name().to_owned()), ("unit", queue.to_string())];
            let helped = metrics::counter("helped_events", "Events handled for another replica", &labels);
            self.opened.insert(name.to_owned(), (traced, helped));
        }
        self.opened.get(name).cloned()
    }
}

/// Works only within the owner's lease, or the batch could reach a sink after what the next owner sends.
async fn reply_to<W: crate::Worker>(
    bus: Bus,
    reply: Subject,
    opened: Option<Opened<W>>,
    batch: Batch,
    owner: LeaseDeadline,
) {
    let client = &bus.nats.client;
    let work = async {
        let ((worker, helped), mut events) = opened.zip(batch::unpack(batch).ok())?;
        let outcomes = worker.handle(&mut events).await;
        helped.inc_by(events.len() as u64);
        Some(answer::pack(outcomes))
    };
    let beat = async {
        let mut asked = Instant::now();
        while asked < owner.end() {
            sleep_until(asked + HEARTBEAT).await;
            asked = Instant::now();
            if let Ok(Ok(told)) = timeout(HEARTBEAT, client.request(reply.clone(), Bytes::new())).await {
                owner.extend(asked + Duration::from_millis(u64::decode(told.payload).unwrap_or(0)));
            }
        }
    };
    let answer: Option<Answer> = tokio::select! { answer = owner.guard(work) => answer, () = beat => None };
    for frame in frame::cut(&answer.unwrap_or_default(), bus.nats.max_data()) {
        drop(client.publish(reply.clone(), frame.encode_to_vec().into()).await);
    }
}
