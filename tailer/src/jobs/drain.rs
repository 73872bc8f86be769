//! Holds the end of a verify until its documents have passed the route's steps.
//!
//! A `join` reads the other collection after the scan has read the document. A change in between looks like drift, unless
//! its refresh reaches the sink before the verify ends. So the scan's `read_at` must be later than the last look-up.

use std::time::Duration;

use opgate_bus::{Fault, Name, Queue, SourceWriter};
use opgate_event::Purpose;

use super::job::{Job, Work};
use crate::context::Context;

const LOOK_AGAIN: Duration = Duration::from_millis(50);

/// None of this is in the checkpoint, so it begins again after a restart.
#[derive(Default)]
pub(super) struct Drain {
    /// How many queues have passed on all of the scan's documents.
    passed: usize,
    /// The sequence that the next queue must pass.
    mark: Option<u64>,
}

impl Job {
    /// How long to wait before asking again. None if the job may go on.
    pub(crate) async fn await_joins(
        &mut self,
        context: &Context,
        writer: &mut SourceWriter,
    ) -> Result<Option<Duration>, Fault> {
        let (Work::Scan(scan), Some(to)) = (&mut self.work, &self.recipients) else { return Ok(None) };
        if scan.cursor.read_at == 0 || to.purpose() != Purpose::Verify {
            return Ok(None);
        }
        let joining = context.routes_of(to).filter(|route| route.steps.iter().any(|step| step.as_join().is_some()));
        let queues =
            Vec::from_iter(joining.flat_map(|it| [Queue::Changes(Name::source_of(it)), Queue::Steps(it.into())]));
        while let Some(queue) = queues.get(scan.drain.passed) {
            if scan.drain.mark.is_none() {
                writer.flush().await?;
            }
            let depth = writer.bus().depth(queue).await?;
            if depth.settled < *scan.drain.mark.get_or_insert(depth.written) {
                return Ok(Some(LOOK_AGAIN));
            }
            scan.cursor.read_at = context.mongo.deployment().await?.time;
            scan.drain = Drain { passed: scan.drain.passed + 1, mark: None };
        }
        Ok(None)
    }
}
