//! `cargo xtask chaos`: seeded rounds of faults in a replicated deployment under writes, then the faults of one
//! machine, and then the operator test. The ledger judges them all.

mod bad_documents;
mod bulk;
mod config;
mod deck;
mod deployment;
mod faults;
mod holding;
mod jobs;
mod machine;
mod operator;
mod streams;
mod triggers;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::join_all;
use opgate_tests::ledger::Writer;
use opgate_tests::{Search, programs};

use deck::{Deck, Fault};
use deployment::Deployment;

const RESUME_TARGET: Duration = Duration::from_secs(10);

/// Inject faults and operators' actions under load, and check that nothing is lost
#[derive(clap::Args)]
pub struct Options {
    /// Each kind of fault once, at a low rate, with no limit on times
    #[arg(long)]
    short: bool,
    /// 1,000 faults and ten million changes, with up to twelve faults at a time
    #[arg(long, conflicts_with = "short")]
    long: bool,
    /// Run one of the parts
    #[arg(long, value_enum)]
    only: Option<Part>,
    /// Inject the faults into two replicas of `opgate run`, whose stages pass changes in memory
    #[arg(long)]
    one_process: bool,
    /// Repeats the writes and the order of faults of an earlier run [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Go on until this many faults were injected
    #[arg(long, default_value_t = 100, default_value_ifs([("short", "true", "1"), ("long", "true", "1000")]))]
    faults: usize,
    /// Write at least this many changes meanwhile
    #[arg(long, default_value_t = 1_000_000, default_value_ifs([("short", "true", "1"), ("long", "true", "10000000")]))]
    changes: u64,
    /// Changes a second, at most, that take every kind of route
    #[arg(long, default_value_t = 500, default_value_ifs([("short", "true", "100"), ("long", "true", "100")]))]
    #[arg(value_parser = clap::value_parser!(u32).range(20..=100_000))]
    rate: u32,
    /// Further changes a second, at most, that are mostly inserts and go only to two webhooks and a count
    #[arg(long, default_value_t = 2000, default_value_ifs([("short", "true", "20"), ("long", "true", "25000")]))]
    #[arg(value_parser = clap::value_parser!(u32).range(20..=100_000))]
    bulk_rate: u32,
    /// How often the operator test plays each action on each kind of MongoDB. With 0 it plays each once in all
    #[arg(long, default_value_t = 3, default_value_if("short", "true", "0"))]
    decks: usize,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Faults,
    Machine,
    Operator,
}

pub async fn run(options: Options) -> Result<()> {
    programs::debian("nats-server", "nats-server");
    let seed = options.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    eprintln!("Seed {seed}");
    let includes = |part| options.only.is_none_or(|only| only == part);
    if includes(Part::Faults) {
        inject_faults(&options, seed).await?;
    }
    if includes(Part::Machine) {
        machine::run(seed, options.short).await?;
    }
    if includes(Part::Operator) {
        operator::run(seed, options.decks, &Search::private().await).await?;
    }
    Ok(())
}

async fn inject_faults(options: &Options, seed: u64) -> Result<()> {
    eprintln!("Starting three MongoDB members, three NATS nodes, OpenSearch, and two of each stage");
    let (deployment, mut random) = (Deployment::start(options.one_process).await, fastrand::Rng::with_seed(seed));
    let (ledger, bulk) = (&deployment.ledger, &deployment.bulk.ledger);
    let written = || ledger.written() + bulk.written();
    holding::open(ledger);
    let database = |name| deployment.mongo.client().database(name);
    let writers = [
        Writer::start(ledger, deployment.shop(), seed, options.rate),
        deployment.bulk.write(database(bulk::DATABASE), seed, options.bulk_rate),
        deployment.bad.write(deployment.picky(), seed),
        deployment.triggers.write(database(triggers::SOURCE), seed),
    ];
    ledger.flowing("the start").await;

    let (started, mut injected, mut takeovers) = (Instant::now(), BTreeMap::<_, usize>::new(), Vec::new());
    'decks: for number in 0.. {
        let deck = match options {
            Options { short: true, .. } => Deck::SHORT,
            Options { long: true, .. } if number > 0 => Deck::DENSE,
            _ => Deck::FULL,
        };
        for round in deck::deal(&mut random, &deck, options.one_process) {
            // The faults are spread evenly over the changes.
            let faults = injected.values().sum::<usize>();
            while written() < options.changes * faults.min(options.faults) as u64 / options.faults.max(1) as u64 {
                bulk.flowing("a round of faults").await;
            }
            // The first deck is played out, so that every kind of fault occurs.
            if number > 0 && faults >= options.faults {
                break 'decks;
            }
            let names = round.faults.iter().map(|fault| format!("{fault:?}"));
            let names = names.chain(round.job.map(|job| format!("{job:?}"))).collect::<Vec<_>>().join(", ");
            eprintln!("{:>4} s {faults:>4} faults {:>8} changes  {names}", started.elapsed().as_secs(), written());
            if let Some(job) = round.job {
                deployment.begin(job, random.u64(..)).await;
            }
            if let [Fault::TimedKill(stage)] = round.faults[..] {
                let times @ [resumed, caught_up] = deployment.time_a_takeover(stage).await;
                eprintln!("{:>25}resumed after {resumed:.1?}, caught up after {caught_up:.1?}", "");
                if resumed > RESUME_TARGET {
                    deployment.print_recent_logs();
                }
                takeovers.push(times);
            } else {
                join_all(round.faults.iter().map(|&fault| deployment.suffer(fault, &writers, random.fork()))).await;
            }
            tokio::join!(ledger.flowing(&names), bulk.flowing(&names));
            deployment.assert_all_running();
            round.faults.iter().for_each(|fault| *injected.entry(fault.kind()).or_default() += 1);
        }
    }

    join_all(writers.map(Writer::finish)).await;
    let elapsed = started.elapsed().as_secs();
    eprintln!("Comparing the sinks with the ledger");
    ledger.settled().await;
    ledger.last_words_arrived().await;
    deployment.audit().await?;
    let bad_documents = deployment.bad.audit(&deployment).await?;
    let triggers = deployment.triggers.audit().await?;

    let kinds: Vec<_> = injected.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
    println!("Seed {seed}: {} faults in {elapsed} s: {}", injected.values().sum::<usize>(), kinds.join(", "));
    println!("{} changes, none lost or out of order; {} of them took every kind of route", written(), ledger.written());
    println!("{} deliveries were repeats", ledger.repeats() + bulk.repeats());
    println!(
        "Both indexes hold the {} documents left, and verify; the counts and the total of `$inc` are exact",
        ledger.documents().len()
    );
    println!("Debounced events and timers end on each document's newest state");
    println!("{bad_documents}");
    println!("{triggers}");
    for (column, what) in ["Resumed", "Caught up"].into_iter().enumerate() {
        takeovers.sort_by_key(|times| times[column]);
        let [median, slowest] = [takeovers.len() / 2, takeovers.len() - 1].map(|rank| takeovers[rank][column]);
        println!("{what} after a killed owner: median {median:.1?}, slowest {slowest:.1?}, of {}", takeovers.len());
    }
    let in_time = takeovers.iter().all(|[resumed, _]| *resumed <= RESUME_TARGET);
    ensure!(options.short || in_time, "delivery should resume within {RESUME_TARGET:?}");
    Ok(())
}
