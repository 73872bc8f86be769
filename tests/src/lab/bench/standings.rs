//! Contenders taking turns at one backlog, and the medians of their runs.

use super::Rig;
use super::backlog::Backlog;
use super::contender::Contender;
use super::drain::{Drained, drain};
use super::report::{Report, figure, median};

pub struct Standings(Vec<(Contender, Vec<Drained>)>);

impl Standings {
    /// One that fails is reported, and takes no further turn.
    pub async fn race(rig: &Rig, report: &mut Report, backlog: &Backlog, field: &[Contender], rounds: u32) -> Self {
        let mut runs: Vec<_> = field.iter().map(|&contender| (contender, Vec::new())).collect();
        runs.retain(|(contender, _)| rig.admits(&contender.name()));
        for round in 1..=rounds {
            let mut remaining = Vec::new();
            for (contender, mut earlier) in runs {
                match drain(rig, backlog, contender).await {
                    Ok((drained, _)) => {
                        eprintln!("Round {round}: {}: {} events/s", contender.name(), figure(drained.rate));
                        earlier.push(drained);
                        remaining.push((contender, earlier));
                    }
                    Err(error) => report.failure(&contender.name(), &error),
                }
            }
            runs = remaining;
        }
        Self(runs)
    }

    /// Not a number if the contender did not run.
    pub fn median(&self, contender: Contender, of: fn(&Drained) -> f64) -> f64 {
        median(self.0.iter().filter(|entry| entry.0 == contender).flat_map(|entry| &entry.1).map(of))
    }

    pub fn rate(&self, contender: Contender) -> f64 {
        self.median(contender, |run| run.rate)
    }

    pub fn ratio(&self, contender: Contender, to: Contender) -> f64 {
        self.rate(contender) / self.rate(to)
    }

    pub fn tabulate(&self, report: &mut Report, title: &str) {
        let columns = [
            "Events/s",
            "Slowest",
            "Fastest",
            "CPU s per million",
            "MongoDB's CPU s per million",
            "Peak MB",
            "NATS peak MB",
        ];
        let row = |(contender, runs): &(Contender, Vec<Drained>)| {
            let rates = || runs.iter().map(|run| run.rate);
            let mut values = vec![median(rates()), rates().fold(f64::NAN, f64::min), rates().fold(f64::NAN, f64::max)];
            let costs: [fn(&Drained) -> f64; 4] =
                [|run| run.tool_cpu, |run| run.mongo_cpu, |run| run.memory, |run| run.nats_memory];
            values.extend(costs.map(|cost| self.median(*contender, cost)));
            (contender.name(), values)
        };
        report.table(title, &columns, self.0.iter().map(row));
    }
}
