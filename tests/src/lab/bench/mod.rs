//! `cargo xtask bench`: Opgate beside its peers and its limits, in one run on one MongoDB.

mod backfill;
mod backlog;
mod contender;
mod distance;
mod drain;
mod fan_out;
mod isolation;
mod joins;
mod kafka;
mod latency;
mod letters;
mod mongo_sink;
mod peers;
mod receiver;
pub mod relay;
mod report;
mod scaling;
mod scenarios;
mod standings;
mod timers;
mod transitions;
mod width;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use opgate_tests::{Mongo, programs};
use tempfile::TempDir;

use report::Report;

/// Measure Opgate beside a bare change stream, mq-bridge and Debezium
#[derive(clap::Args)]
pub struct Options {
    /// What to measure [default: everything]
    scenarios: Vec<Scenario>,
    /// The size of a backlog. `stats` and `backfill` take five times as many, `memory` ten times, and `letters` a tenth
    #[arg(long, default_value_t = 200_000, value_parser = clap::value_parser!(u32).range(6000..=5_000_000))]
    documents: u32,
    /// How often each contender runs, in turn with the others. Figures are medians
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The same for the large backlogs of `stats`, `backfill` and `memory`, and for `isolation` and `distance`
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    large_rounds: u32,
    /// How long each round of `latency` writes
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..=600))]
    seconds: u32,
    /// Confine the OpenSearch of `backfill` to these CPUs, such as `0` or `0-3`, and so leave the rest to Opgate
    #[arg(long, value_name = "LIST")]
    search_cpus: Option<String>,
    /// Only contenders whose name holds one of these, such as `--only opgate,bare`
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// Where results.md and chart.svg go [default: target/bench]
    #[arg(long)]
    out: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Scenario {
    /// A backlog of inserts to a batched webhook
    Insert,
    /// The same through a small `map` script
    Map,
    /// The same with one request an event
    Single,
    /// The same with 99 more routes that match nothing
    Routes,
    /// The same with traces exported
    Tracing,
    /// The same to Kafka, in Debezium's format
    Kafka,
    /// The same with `when`, and the memory for five times as many members
    Transitions,
    /// A backlog of updates, delivered with their documents
    Update,
    /// From write to webhook at 500 writes a second
    Latency,
    /// The same beside each kind of trouble: bad documents, endpoints that are down, broken and slow scripts
    Isolation,
    /// Storing, listing, replaying and discarding dead letters
    Letters,
    /// The memory of five times a backlog of waiting timers, and their lateness at 1,000 a second
    Timers,
    /// A slow script on one processor and on two
    Scaling,
    /// One change that refreshes a whole backlog of joined documents, beside other changes
    FanOut,
    /// Backlogs and a backfill from a MongoDB that is 30 ms away
    Distance,
    /// 10, 100 and 1,000 routes: the start, the cost at rest, and a change to one
    Width,
    /// The `stats` sink, and a query over a month
    Stats,
    /// Filling an index, beside prepared bulk requests
    Backfill,
    /// A backfill with two joins and `unwind`, beside a plain one and at ten times the size
    Joins,
    /// The `mongo` sink, beside prepared bulk writes
    Mongo,
    /// Peak memory at ten times the backlog
    Memory,
}

/// What every measurement shares.
struct Rig {
    options: Options,
    mongo: Mongo,
    scratch: TempDir,
}

impl Rig {
    fn wants(&self, scenario: Scenario) -> bool {
        self.options.scenarios.is_empty() || self.options.scenarios.contains(&scenario)
    }

    fn admits(&self, name: &str) -> bool {
        let only = &self.options.only;
        only.is_empty() || only.iter().any(|part| name.to_lowercase().contains(&part.to_lowercase()))
    }
}

pub async fn run(options: Options) -> Result<()> {
    programs::debian("nats-server", "nats-server");
    let directory = options.out.clone().unwrap_or_else(|| crate::target_directory().join("bench"));
    let mut report = Report::new(directory.clone())?;
    // Room for the largest backlog, in the oplog and in the cache.
    let mongo = Mongo::private().arg("--oplogSize=20000").arg("--wiredTigerCacheSizeGB=6").start().await;
    let rig = Rig { options, mongo, scratch: TempDir::new()? };

    // A failure costs only its own figures.
    let inserts = scenarios::inserts(&rig, &mut report).await;
    let usual_memory = inserts.as_ref().copied().unwrap_or([f64::NAN; 2]);
    finish(&mut report, "Inserts", inserts.map(drop))?;
    let outcome = scenarios::updates(&rig, &mut report).await;
    finish(&mut report, "Updates", outcome)?;
    let outcome = transitions::run(&rig, &mut report).await;
    finish(&mut report, "Transitions", outcome)?;
    let outcome = scenarios::latency(&rig, &mut report).await;
    finish(&mut report, "Latency", outcome)?;
    let outcome = isolation::run(&rig, &mut report).await;
    finish(&mut report, "Isolation", outcome)?;
    let outcome = letters::run(&rig, &mut report).await;
    finish(&mut report, "Dead letters", outcome)?;
    let outcome = timers::run(&rig, &mut report).await;
    finish(&mut report, "Timers", outcome)?;
    let outcome = scenarios::scaling(&rig, &mut report).await;
    finish(&mut report, "Scaling", outcome)?;
    let outcome = fan_out::run(&rig, &mut report).await;
    finish(&mut report, "Fan-out", outcome)?;
    let outcome = distance::run(&rig, &mut report).await;
    finish(&mut report, "Distance", outcome)?;
    let outcome = width::run(&rig, &mut report).await;
    finish(&mut report, "Width", outcome)?;
    let outcome = joins::run(&rig, &mut report).await;
    finish(&mut report, "Joins", outcome)?;
    let outcome = mongo_sink::run(&rig, &mut report).await;
    finish(&mut report, "The `mongo` sink", outcome)?;
    let outcome = scenarios::large(&rig, &mut report, usual_memory).await;
    finish(&mut report, "The large backlog", outcome)?;

    let text = report.save()?;
    println!("{text}");
    eprintln!("Saved in {}", directory.display());
    ensure!(!text.contains(" failed**"), "some measurements failed");
    Ok(())
}

fn finish(report: &mut Report, what: &str, outcome: Result<()>) -> Result<()> {
    if let Err(error) = outcome {
        report.failure(what, &error);
    }
    report.save().map(drop)
}
