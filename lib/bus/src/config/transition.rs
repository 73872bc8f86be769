//! How far each queue has come from one revision to the next, and who must wait for whom meanwhile.

use std::time::Duration;

use opgate_config::{Route, Step};
use tokio::time::{Instant, sleep};

use super::{Deployed, Revision};
use crate::{Bus, Fault, Name, Queue, UnitId, owner::Session};

const POLL: Duration = Duration::from_millis(50);
/// A wait is shown and logged only once it has lasted this long, since every change of the config causes short ones.
const QUIET_WAIT: Duration = Duration::from_secs(2);

impl Bus {
    /// Whether a source or a queue will never again handle anything under an earlier revision.
    pub async fn has_finished(&self, deployed: &Deployed, unit: &UnitId, revision: &Revision) -> Result<bool, Fault> {
        let queue = match unit {
            UnitId::Source(source) => return self.has_read_past(source, revision.number).await,
            UnitId::Queue(queue) => queue,
        };
        if !revision.has(queue) || deployed.revision_for(queue, revision.number).number > revision.number {
            return Ok(true);
        }
        if self.position(unit).await?.unwrap_or_default().revision > revision.number {
            return Ok(true);
        }
        if !self.has_no_input(deployed, queue, revision).await? {
            return Ok(false);
        }
        // Read after the queue was seen empty, since its last batch may have been the first that a step held.
        Ok(!deployed.closes_hold(queue, revision) || self.position(unit).await?.unwrap_or_default().hold.is_empty())
    }

    /// Whether the queue is empty, and will get no more batches of this revision.
    pub(crate) async fn has_no_input(
        &self,
        deployed: &Deployed,
        queue: &Queue,
        revision: &Revision,
    ) -> Result<bool, Fault> {
        // Check its writers first, or one could add a batch after the queue was seen empty.
        let mut asked = Vec::new();
        for earlier in deployed.earlier().iter().rev().filter(|earlier| earlier.number <= revision.number) {
            let Some(writer) = earlier.writer(queue).filter(|writer| !asked.contains(writer)) else { continue };
            if !Box::pin(self.has_finished(deployed, &writer, earlier)).await? {
                return Ok(false);
            }
            asked.push(writer);
        }
        Ok(self.depth(queue).await?.batches() == 0)
    }

    /// Whether a source will never again read under this earlier revision. A tailer that starts later will not,
    /// because it loads the stored config first.
    pub async fn has_read_past(&self, source: &Name, revision: u64) -> Result<bool, Fault> {
        Ok(self.report(&UnitId::Source(source.clone())).await?.is_none_or(|report| report.revision > revision))
    }

    /// The oldest revision that a queue's reader still has work under.
    pub(crate) async fn next_revision<'d>(&self, deployed: &'d Deployed, queue: &Queue) -> Result<&'d Revision, Fault> {
        let unit = UnitId::Queue(queue.clone());
        // No batch carries revision 0.
        let mut revision = deployed.revision_for(queue, 1);
        loop {
            let later = deployed.revision_for(queue, revision.number + 1);
            if later.number == revision.number || !self.has_finished(deployed, &unit, revision).await? {
                return Ok(revision);
            }
            revision = later;
        }
    }
}

impl Session {
    /// Returns when a session under an earlier revision should restart: its queue has no more batches of that revision,
    /// or control has changed the record of earlier revisions.
    pub(crate) async fn revision_ends(&self, queue: &Queue) {
        if self.revision == self.deployed.revision() {
            return std::future::pending().await;
        }
        let mut ticker = self.bus.ticker(POLL * 4);
        loop {
            ticker.tick().await;
            let next = self.bus.next_revision(&self.deployed, queue).await;
            if next.is_ok_and(|next| next.number > self.revision)
                || self.bus.deployed().is_ok_and(|now| now.record.earlier != self.deployed.record.earlier)
            {
                return;
            }
        }
    }

    /// Keeps a document's changes in order across a change of the config. It waits for whoever wrote `outputs` under
    /// an earlier revision, and for the removed sinks that `queue` may have replaced.
    pub(crate) async fn wait_for_predecessors(&self, queue: &Queue, outputs: &[Queue]) -> Result<(), Fault> {
        let (began, mut waiting) = (Instant::now(), None);
        let added = self.deployed.first_of_run(queue, self.deployed.revision_for(queue, self.revision));
        for revision in self.deployed.earlier().iter().filter(|revision| revision.number < self.revision) {
            let writers = outputs.iter().filter_map(|output| revision.writer(output));
            let replaced = self.deployed.replaced_by(queue, added, revision).into_iter().map(UnitId::Queue);
            for unit in writers.chain(replaced).filter(|unit| *unit != self.unit).collect::<Vec<_>>() {
                while !self.bus.has_finished(&self.deployed, &unit, revision).await? {
                    if began.elapsed() > QUIET_WAIT && waiting.is_none() {
                        let reason = Fault::new(format!("{unit} must first finish the events of the earlier config"))
                            .fix("see its state. If it is a removed sink that fails, put it back under its old names with \
 settings that work; `opgate apply --force` would drop what it holds");
                        waiting = Some(self.reporter.wait(&reason));
                    }
                    sleep(if waiting.is_some() { POLL * 5 } else { POLL }).await;
                }
                waiting = None;
            }
        }
        Ok(())
    }
}

impl Deployed {
    /// Whether the queue's holding step must release what it has before this revision ends, because a later one lacks
    /// the step or one of the route's sinks.
    pub(crate) fn closes_hold(&self, queue: &Queue, revision: &Revision) -> bool {
        let (Queue::Steps(_), Some(route)) = (queue, queue.route_in(&revision.plan)) else { return false };
        let step = |route: &Route| route.holding_step().map(Step::name);
        let is_kept = |later: &Route| {
            let has_sinks = route.sinks.iter().all(|sink| later.sinks.iter().any(|kept| kept.id == sink.id));
            has_sinks && !later.steps.is_empty() && step(later) == step(route)
        };
        let mut later = self.revisions().iter().filter(|later| later.number > revision.number);
        later.any(|later| !queue.route_in(&later.plan).is_some_and(is_kept))
    }

    /// The sinks of `revision` that may write to the same endpoint as the later-added sink of `queue`. They had been
    /// removed by the time it was added, are of the same kind, and share a collection with it.
    fn replaced_by(&self, queue: &Queue, added: &Revision, revision: &Revision) -> Vec<Queue> {
        let Some((route, sink)) = queue.sink_in(&added.plan).filter(|_| added.number > revision.number) else {
            return Vec::new();
        };
        let alike = revision.plan.routes.iter().filter(|old| old.may_overlap(route));
        let sinks = alike.flat_map(|old_route| {
            let same_kind = old_route.sinks.iter().filter(|old| old.kind.name() == sink.kind.name());
            same_kind.map(move |old| Queue::sink(old_route, old))
        });
        sinks.filter(|old| !added.has(old)).collect()
    }
}
