//! What `status` shows of a checkpoint: its scans, replays, gaps, undecided updates and failing jobs. A scan also gets a
//! bar on a terminal, and log lines elsewhere.

use std::{
    collections::HashMap,
    io::{IsTerminal, stderr},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use opgate_bus::SourceWriter;
use opgate_config::Plan;
use opgate_proto::v1::{Problem, ScanProgress};
use opgate_service::BARS;

use crate::{checkpoint::Checkpoint, jobs::Jobs};

const LOG_EVERY: Duration = Duration::from_secs(5);

pub(crate) struct Progress {
    source: String,
    meters: HashMap<String, Meter>,
}

struct Meter {
    /// When this run first saw the scan, and how far it was then.
    since: (Instant, u64),
    logged: Instant,
    bar: Option<ProgressBar>,
}

impl Progress {
    pub(crate) fn new(source: &str) -> Self {
        Self { source: source.to_owned(), meters: HashMap::new() }
    }

    /// Does no I/O. Call it before any wait that can be long, or status is stale during that wait.
    pub(crate) fn report(&mut self, writer: &SourceWriter, checkpoint: &Checkpoint) {
        let (scans, gaps) = (self.update(writer.plan(), &checkpoint.jobs), checkpoint.gaps.problems());
        let failure = checkpoint.jobs.failure().map(|error| Problem {
            cause: format!("documents cannot be read again: {}", error.cause),
            fix: error.fix.clone(),
            time: opgate_bus::now_ms(),
        });
        writer.report(|report| {
            (report.scans, report.gaps) = (scans, gaps);
            report.replays = checkpoint.jobs.replays(writer.plan());
            report.undecided_updates = checkpoint.undecided.by_route();
            report.last_error = failure.or(report.last_error.take());
        });
    }

    /// Displays the running scans, and returns the progress of all scans, including those that wait.
    fn update(&mut self, plan: &Plan, jobs: &Jobs) -> Vec<ScanProgress> {
        self.meters.retain(|id, _| jobs.scans().any(|(job, _, scan)| job == id && scan.started));
        let mut scans = Vec::new();
        for (job, recipients, scan) in jobs.scans() {
            let namespace = [&*scan.db, &*scan.collection].join(".").trim_start_matches('.').to_owned();
            let sinks = recipients.sinks.iter().map(|address| plan.name_of(address)).collect();
            let (job, done, total) = (job.to_owned(), scan.done, scan.total);
            let mut progress =
                ScanProgress { job, sinks, namespace, done, total: total.max(done), ..Default::default() };
            if scan.started {
                let meter = self.meters.entry(progress.job.clone()).or_insert_with(|| Meter::new(done));
                meter.show(&self.source, &mut progress);
            }
            scans.push(progress);
        }
        scans
    }
}

impl Meter {
    fn new(done: u64) -> Self {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {human_pos}/{human_len} {msg}");
        let bar =
            style.ok().filter(|_| stderr().is_terminal()).map(|style| BARS.add(ProgressBar::new(0).with_style(style)));
        Self { since: (Instant::now(), done), logged: Instant::now(), bar }
    }

    /// Fills in the rate and the time left.
    fn show(&mut self, source: &str, progress: &mut ScanProgress) {
        let (done, total, sinks) = (progress.done, progress.total, progress.sinks.join(", "));
        let rate = done.saturating_sub(self.since.1) as f64 / self.since.0.elapsed().as_secs_f64().max(0.001);
        let seconds_left = (rate > 0.0 && total > done).then(|| ((total - done) as f64 / rate).ceil() as u64);
        (progress.rate, progress.seconds_left) = (rate, seconds_left);
        if let Some(bar) = &self.bar {
            let left =
                seconds_left.map(|left| format!(", {} left", indicatif::HumanDuration(Duration::from_secs(left))));
            bar.set_prefix(sinks);
            bar.set_length(total);
            bar.set_position(done);
            bar.set_message(format!("{rate:.0}/s{}", left.unwrap_or_default()));
        } else if self.logged.elapsed() >= LOG_EVERY {
            self.logged = Instant::now();
            tracing::info!(
                source,
                job = progress.job,
                sinks,
                done,
                total,
                rate = rate as u64,
                seconds_left,
                "scanning"
            );
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}
