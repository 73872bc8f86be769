//! What status says about queues and dead letters that near their limits, and about events that a full queue skipped.

use std::{
    collections::HashSet,
    sync::PoisonError,
    time::{Duration, Instant},
};

use futures::future::try_join_all;
use opgate_bus::{Deployed, Fault, Queue, UnitId};
use opgate_config::WhenFull;
use opgate_proto::v1::{Activity, Problem};
use opgate_service::metrics;

use crate::Control;

/// A queue gets a warning from half full on, and from a tenth if it will be full this soon.
const SOON_SECONDS: u64 = 3600;

impl Control {
    /// Completes the queues' reports, whose depths must be filled in, and returns the warnings. `letter_bytes` takes
    /// a route's id.
    pub(crate) async fn check_limits(
        &self,
        deployed: &Deployed,
        reports: &mut [(UnitId, Activity)],
        letter_bytes: impl Fn(&str) -> u64,
    ) -> Result<Vec<Problem>, Fault> {
        let (mut checks, with_skips) = (Vec::new(), self.bus.queues_with_skips().await?);
        for (unit, activity) in reports {
            if let UnitId::Queue(queue) = unit {
                checks.push(self.check_queue(deployed, queue, activity, with_skips.contains(queue)));
            }
        }
        let mut warnings: Vec<_> = try_join_all(checks).await?.into_iter().flatten().collect();
        let mut rates = self.fill_rates.0.lock().unwrap_or_else(PoisonError::into_inner);
        let used: HashSet<_> = deployed.queues().collect();
        rates.retain(|queue, _| used.contains(queue));
        for route in &deployed.plan.routes {
            let limit = deployed.plan.bus.max_dead_letter_size;
            warnings.extend(letters_warning(&route.name, letter_bytes(&route.id) * 100 / limit));
        }
        Ok(warnings)
    }

    async fn check_queue(
        &self,
        deployed: &Deployed,
        queue: &Queue,
        activity: &mut Activity,
        has_skips: bool,
    ) -> Result<Option<Problem>, Fault> {
        let earlier_gaps = activity.gaps.len();
        if has_skips {
            Box::pin(self.bus.report_skips(deployed, queue, activity)).await?;
        }
        if activity.gap_events > 0 {
            let labels = vec![("unit", queue.to_string())];
            let gauge = |name, help, value| metrics::gauge(name, help, &labels).set(value);
            gauge("gaps", "Recorded stretches of missed changes", (activity.gaps.len() - earlier_gaps) as f64);
            gauge("gap_events", "Events that a sink's full queue has skipped", activity.gap_events as f64);
        }
        let mut rates = self.fill_rates.0.lock().unwrap_or_else(PoisonError::into_inner);
        let samples = rates.entry(queue.clone()).or_default();
        activity.queue_seconds_left =
            samples.seconds_left(Instant::now(), activity.queue_bytes, activity.queue_limit_bytes);
        Ok(queue_warning(queue, activity, deployed.newest_sink(queue).map(|(_, sink)| sink.when_full)))
    }
}

/// `when_full` is None unless the queue is a sink's.
fn queue_warning(queue: &Queue, activity: &Activity, when_full: Option<WhenFull>) -> Option<Problem> {
    let percent = activity.queue_bytes * 100 / activity.queue_limit_bytes.max(1);
    let is_soon = activity.queue_seconds_left.is_some_and(|seconds| seconds < SOON_SECONDS);
    if !(activity.skipping || percent >= 50 || (percent >= 10 && is_soon)) {
        return None;
    }
    let (then, fix) = match when_full {
        Some(WhenFull::Skip) => ("its events are skipped", "see why the sink is behind, or raise its `max_queue_size`"),
        Some(WhenFull::Wait) => (
            "every route of its source waits",
            "see why the sink is behind, raise its `max_queue_size`, or let it miss events with `when_full: skip`",
        ),
        None => ("every route of its source waits", "see why its reader is behind, or raise `bus.max_queue_size`"),
    };
    let outlook = match activity.queue_seconds_left {
        _ if activity.skipping => "its events are being skipped until it is half empty".to_owned(),
        Some(seconds) => {
            let rounded = if seconds < 600 { seconds } else { seconds / 60 * 60 };
            let left = humantime::format_duration(Duration::from_secs(rounded));
            format!("about {left} is left at the current rate; once it is full, {then}")
        }
        None => format!("it is not growing now; once it is full, {then}"),
    };
    Some(Problem {
        cause: format!("the queue {queue} is {percent}% full, and {outlook}"),
        fix: fix.to_owned(),
        time: 0,
    })
}

fn letters_warning(route: &str, percent: u64) -> Option<Problem> {
    (percent >= 80).then(|| Problem {
        cause: format!("the dead letters of route `{route}` take {percent}% of `bus.max_dead_letter_size`"),
        fix: format!("fix their cause and run `opgate dead-letters replay --route {route}`, or discard them"),
        time: 0,
    })
}
