//! Maintains the earlier revisions: removes those that no queue needs, and applies a new config to a failing queue.

use std::time::Duration;

use futures::future::try_join_all;
use opgate_bus::{Deployed, Fault, Health, Name, Queue, Revision, UnitId, now_ms};
use opgate_proto::bus::{Deployment, Dropped, Moved};
use tonic::Status;

use crate::{Control, unavailable};

/// How many queues NATS is asked about at once.
pub(super) const AT_ONCE: usize = 32;
/// A failure that has lasted this long is assumed to come from the queue's settings.
const LASTING: Duration = Duration::from_secs(3);

/// What has happened since the record was last tidied.
#[derive(Default)]
struct Findings {
    /// The revision that was in force when these findings were collected.
    revision: u64,
    finished: Vec<u64>,
    failing: Vec<Queue>,
    handed_over: Vec<Moved>,
    /// Gaps whose source has stopped reading for the dropped sink.
    ended: Vec<Dropped>,
}

impl Findings {
    fn enter(&self, record: &mut Deployment) {
        supersede(record, &self.failing, self.revision);
        record.earlier.retain(|earlier| !self.finished.contains(&earlier.revision));
        record.moved.retain(|moved| !self.handed_over.contains(moved));
        for gap in record.gaps.iter_mut().filter(|gap| self.ended.contains(gap)) {
            (gap.to, gap.open_revision) = (now_ms(), 0);
        }
    }
}

impl Control {
    /// Removes the earlier revisions that every queue has finished. True if none is left.
    pub(crate) async fn tidy_earlier(&self) -> Result<bool, Status> {
        let deployed = self.deployed().await?;
        let findings = self.survey_earlier(&deployed).await.map_err(unavailable)?;
        let mut record = deployed.record.clone();
        findings.enter(&mut record);
        if record != deployed.record {
            let _turn = self.turn.lock().await;
            self.bus.exclusively("apply", self.store_findings(&findings)).await.map_err(unavailable)??;
        }
        Ok(record.earlier.is_empty())
    }

    async fn store_findings(&self, findings: &Findings) -> Result<(), Status> {
        let amended = self.bus.amend(|_, record| {
            findings.enter(record);
            Ok(())
        });
        amended.await.map_err(unavailable)?;
        // Routes that left a source together share one handover record, so keep it while any of them needs it.
        let waiting = self.deployed().await?.record.moved.clone();
        let is_needed = |done: &Moved| waiting.iter().any(|it| it.from == done.from && it.left_at == done.left_at);
        for moved in findings.handed_over.iter().filter(|done| !is_needed(done)) {
            self.bus.forget_handover(moved).await.map_err(unavailable)?;
        }
        self.delete_unused().await
    }

    async fn survey_earlier(&self, deployed: &Deployed) -> Result<Findings, Fault> {
        let mut findings = Findings { revision: deployed.revision(), ..Findings::default() };
        for revision in deployed.earlier() {
            if !self.is_finished(deployed, revision).await? {
                findings.failing = self.failing_queues(deployed).await?;
                break;
            }
            findings.finished.push(revision.number);
        }
        for moved in &deployed.record.moved {
            let is_over = match deployed.plan.route_by_id(&moved.route) {
                Some(_) => self.bus.is_handed_over(moved).await?,
                None => now_ms() > moved.kept_until,
            };
            if is_over {
                findings.handed_over.push(moved.clone());
            }
        }
        for gap in deployed.record.gaps.iter().filter(|gap| gap.open_revision > 0) {
            if self.bus.has_read_past(&Name::stored(&gap.source), gap.open_revision).await? {
                findings.ended.push(gap.clone());
            }
        }
        Ok(findings)
    }

    async fn is_finished(&self, deployed: &Deployed, revision: &Revision) -> Result<bool, Fault> {
        let queues: Vec<UnitId> = deployed.queues().cloned().map(UnitId::Queue).collect();
        for queues in queues.chunks(AT_ONCE) {
            let finished = try_join_all(queues.iter().map(|queue| self.bus.has_finished(deployed, queue, revision)));
            if finished.await?.contains(&false) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The queues whose reader keeps failing. Their backlog must not wait for settings that may never work again, such
    /// as a wrong URL.
    pub(super) async fn failing_queues(&self, deployed: &Deployed) -> Result<Vec<Queue>, Fault> {
        let mut failing = Vec::new();
        for (unit, report) in self.reports(deployed).await? {
            let UnitId::Queue(queue) = &unit else { continue };
            let has_lasted = report.problem.is_some_and(|problem| now_ms() - problem.time > LASTING.as_millis() as i64);
            let mut fails = report.state == Health::Failing.name() && has_lasted;
            if report.state == Health::Stalled.name() {
                fails = !self.waits_for_room(deployed, queue).await?;
            }
            // Under the same settings its backlog would only make more dead letters, for which there is no room.
            fails |= report.dead_letters_full;
            // Documents that fail say nothing about the rest of the backlog, so that is first sent as it was meant to be.
            if report.failing_documents > 0 && !fails && !deployed.earlier().is_empty() {
                let depth = self.bus.depth(queue).await?;
                let waits_for_them = report.state == Health::Waiting.name() && report.revision >= deployed.revision();
                fails = waits_for_them || depth.batches() == depth.parked;
            }
            failing.extend(fails.then(|| queue.clone()));
        }
        Ok(failing)
    }

    async fn waits_for_room(&self, deployed: &Deployed, queue: &Queue) -> Result<bool, Fault> {
        let writer = Some(UnitId::Queue(queue.clone()));
        let is_output = |output: &&Queue| deployed.revisions().iter().any(|revision| revision.writer(output) == writer);
        for output in deployed.queues().filter(is_output) {
            if self.bus.depth(output).await?.bytes > deployed.queue_limit(output) / 2 {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Makes these queues use the settings of `revision` for the batches of earlier revisions too.
pub(super) fn supersede(record: &mut Deployment, queues: &[Queue], revision: u64) {
    for earlier in record.earlier.iter_mut().filter(|earlier| earlier.revision < revision) {
        let new: Vec<_> = queues.iter().map(Queue::id).filter(|id| !earlier.superseded.contains(id)).collect();
        earlier.superseded.extend(new);
    }
}
