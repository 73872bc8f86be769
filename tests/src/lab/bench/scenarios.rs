//! Each scenario: its backlog, its contenders, and the targets that its figures are held to.

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use opgate_tests::{Search, programs};

use super::backlog::Backlog;
use super::contender::{Contender, Reader, Work};
use super::drain::drain;
use super::peers::Peer;
use super::report::Bound::{AtLeast, AtMost};
use super::report::{Report, chart, median};
use super::standings::Standings;
use super::{Rig, Scenario, backfill, latency, scaling};

const BARE: Contender = Contender::Bare { update_lookup: false };
const STREAM: Contender = stream(Work::Batched);
const OPLOG: Contender = oplog(Work::Batched);
const MQ_BRIDGE: Contender = Contender::Peer(Peer::MqBridge);
const MQ_BRIDGE_SINGLE: Contender = Contender::Peer(Peer::MqBridgeOneByOne);
const DEBEZIUM: Contender = Contender::Peer(Peer::Debezium);
const DEBEZIUM_TO_KAFKA: Contender = Contender::Peer(Peer::DebeziumToKafka);
const HEADLINE: [Contender; 5] = [OPLOG, STREAM, BARE, MQ_BRIDGE, DEBEZIUM];

const fn stream(work: Work) -> Contender {
    Contender::Opgate(Reader::Stream, work)
}

const fn oplog(work: Work) -> Contender {
    Contender::Opgate(Reader::Oplog, work)
}

/// Everything that reads the one backlog of inserts. Gives Opgate's peak memory with each reader.
pub async fn inserts(rig: &Rig, report: &mut Report) -> Result<[f64; 2]> {
    let entries: [(Scenario, &[Contender]); 8] = [
        (Scenario::Insert, &HEADLINE),
        (Scenario::Map, &[STREAM, OPLOG, stream(Work::Mapped), oplog(Work::Mapped)]),
        (Scenario::Single, &[stream(Work::OneByOne), oplog(Work::OneByOne), Contender::Relay, MQ_BRIDGE_SINGLE]),
        (Scenario::Routes, &[STREAM, stream(Work::HundredRoutes)]),
        (Scenario::Tracing, &[STREAM, stream(Work::Traced)]),
        (Scenario::Kafka, &[stream(Work::Kafka), oplog(Work::Kafka), DEBEZIUM_TO_KAFKA]),
        (Scenario::Stats, &[stream(Work::CountedLive)]),
        (Scenario::Memory, &[STREAM, OPLOG]),
    ];
    let mut field = Vec::new();
    for &contender in entries.iter().filter(|entry| rig.wants(entry.0)).flat_map(|entry| entry.1) {
        if !field.contains(&contender) && rig.admits(&contender.name()) {
            field.push(contender);
        }
    }
    if field.is_empty() {
        return Ok([f64::NAN; 2]);
    }
    let mut backlog = Backlog::empty(&rig.mongo).await?;
    for contender in &field {
        if let Contender::Peer(peer) = contender {
            peer.mark(rig, &backlog).await?;
        }
    }
    backlog.start_now().await;
    backlog.insert(rig.options.documents).await?;
    let runs = Standings::race(rig, report, &backlog, &field, rig.options.rounds).await;
    runs.tabulate(report, &format!("A backlog of {} inserts, medians of {}", backlog.count, rig.options.rounds));

    for (what, contender, to, least) in [
        ("Change stream, times the bare read", STREAM, BARE, 0.95),
        ("Change stream, times mq-bridge", STREAM, MQ_BRIDGE, 2.0),
        ("Change stream, times Debezium", STREAM, DEBEZIUM, 4.0),
        ("To Kafka, change stream, times Debezium", stream(Work::Kafka), DEBEZIUM_TO_KAFKA, 4.0),
        ("Oplog, times the bare read", OPLOG, BARE, 2.0),
        ("Oplog, times mq-bridge", OPLOG, MQ_BRIDGE, 3.0),
        ("Change stream with a `map` script, times without", stream(Work::Mapped), STREAM, 0.6),
        ("Oplog with a `map` script, times without", oplog(Work::Mapped), OPLOG, 0.6),
        ("One request an event, change stream, times mq-bridge", stream(Work::OneByOne), MQ_BRIDGE_SINGLE, 1.5),
        ("One request an event, oplog, times mq-bridge", oplog(Work::OneByOne), MQ_BRIDGE_SINGLE, 1.5),
        ("100 routes, times one", stream(Work::HundredRoutes), STREAM, 0.8),
        ("With tracing, times without", stream(Work::Traced), STREAM, 0.95),
    ] {
        report.target(what, runs.ratio(contender, to), AtLeast(least));
    }
    report.target("`stats` sink, events/s", runs.rate(stream(Work::CountedLive)), AtLeast(20_000.0));
    let memory = [STREAM, OPLOG].map(|contender| runs.median(contender, |run| run.memory));
    report.target("Peak MB of `opgate run`", memory[0].max(memory[1]), AtMost(100.0));
    let with_nats = [STREAM, OPLOG].map(|contender| runs.median(contender, |run| run.memory + run.nats_memory));
    report.target("Peak MB with the private NATS", with_nats[0].max(with_nats[1]), AtMost(120.0));
    let [stream, oplog, theirs] =
        [STREAM, OPLOG, MQ_BRIDGE].map(|contender| runs.median(contender, |run| run.tool_cpu));
    report.target("CPU an event, NATS included, times mq-bridge's", stream.max(oplog) / theirs, AtMost(0.8));
    if rig.wants(Scenario::Insert) {
        let bars = HEADLINE.iter().map(|&contender| (contender.name(), runs.rate(contender)));
        let bars: Vec<_> = bars.filter(|bar| bar.1.is_finite()).collect();
        report.attach("chart.svg", &chart("Inserts of 1 KB to a batched webhook, events a second", &bars))?;
    }
    backlog.database.drop().await?;
    Ok(memory)
}

pub async fn updates(rig: &Rig, report: &mut Report) -> Result<()> {
    if !rig.wants(Scenario::Update) {
        return Ok(());
    }
    let mut backlog = Backlog::empty(&rig.mongo).await?;
    backlog.insert(rig.options.documents).await?;
    backlog.start_now().await;
    backlog.update_all().await?;
    let bare = Contender::Bare { update_lookup: true };
    let runs = Standings::race(rig, report, &backlog, &[OPLOG, STREAM, bare], rig.options.rounds).await;
    runs.tabulate(report, &format!("A backlog of {} updates, medians of {}", backlog.count, rig.options.rounds));
    report.target("Updates, change stream, times `updateLookup`", runs.ratio(STREAM, bare), AtLeast(2.0));
    report.target("Updates, oplog, times `updateLookup`", runs.ratio(OPLOG, bare), AtLeast(2.0));
    let [ours, theirs] = [OPLOG, bare].map(|contender| runs.median(contender, |run| run.mongo_cpu));
    report.target("Updates, oplog, share of `updateLookup`'s CPU in MongoDB", ours / theirs, AtMost(0.2));
    Ok(backlog.database.drop().await?)
}

pub async fn latency(rig: &Rig, report: &mut Report) -> Result<()> {
    if !rig.wants(Scenario::Latency) {
        return Ok(());
    }
    let field = HEADLINE.into_iter().chain([Contender::Relay, Contender::Peer(Peer::MqBridgeUnbatched)]);
    let mut runs: Vec<_> =
        field.filter(|entrant| rig.admits(&entrant.name())).map(|entrant| (entrant, vec![])).collect();
    for round in 1..=rig.options.rounds {
        for (contender, earlier) in &mut runs {
            let [p50, p99] = latency::measure(rig, *contender, rig.options.seconds).await?;
            eprintln!("Round {round}: {}: p50 {p50:.1} ms, p99 {p99:.1} ms", contender.name());
            earlier.push([p50, p99]);
        }
    }
    let of = |contender, percentile: usize| {
        median(runs.iter().filter(|run| run.0 == contender).flat_map(|run| &run.1).map(|run| run[percentile]))
    };
    let title = format!("Latency at {} writes/s, medians of {}", latency::WRITES_A_SECOND, rig.options.rounds);
    report.table(
        &title,
        &["p50 ms", "p99 ms"],
        runs.iter().map(|run| (run.0.name(), vec![of(run.0, 0), of(run.0, 1)])),
    );
    for (reader, contender) in [("change stream", STREAM), ("oplog", OPLOG)] {
        report.target(&format!("p50 beyond the bare read, {reader}, ms"), of(contender, 0) - of(BARE, 0), AtMost(0.5));
        report.target(&format!("p99 beyond the bare read, {reader}, ms"), of(contender, 1) - of(BARE, 1), AtMost(2.5));
    }
    Ok(())
}

pub async fn scaling(rig: &Rig, report: &mut Report) -> Result<()> {
    if !rig.wants(Scenario::Scaling) {
        return Ok(());
    }
    let mut backlog = Backlog::empty(&rig.mongo).await?;
    backlog.insert(rig.options.documents / 40).await?;
    let mut runs = [Vec::new(), Vec::new()];
    for round in 1..=rig.options.rounds {
        for (processors, earlier) in (1..).zip(&mut runs) {
            let rate = scaling::measure(rig, &backlog, processors).await?;
            eprintln!("Round {round}: {processors} processors: {rate:.0} events/s");
            earlier.push(rate);
        }
    }
    let [one, two] = runs.map(median);
    let rows = [("One single-threaded processor".into(), vec![one]), ("Two".into(), vec![two])];
    report.table(&format!("A slow script, medians of {}", rig.options.rounds), &["Events/s"], rows);
    report.target("Two processors, times one", two / one, AtLeast(1.7));
    Ok(())
}

/// The scenarios that share one large backlog, which `memory` then doubles.
pub async fn large(rig: &Rig, report: &mut Report, usual_memory: [f64; 2]) -> Result<()> {
    if ![Scenario::Stats, Scenario::Backfill, Scenario::Memory].into_iter().any(|scenario| rig.wants(scenario)) {
        return Ok(());
    }
    let mut backlog = Backlog::empty(&rig.mongo).await?;
    backlog.insert(rig.options.documents * 5).await?;
    if rig.wants(Scenario::Stats) {
        let outcome = month(rig, report, &backlog).await;
        super::finish(report, "Statistics over a month", outcome)?;
    }
    if rig.wants(Scenario::Backfill) {
        let outcome = backfill(rig, report, &backlog).await;
        super::finish(report, "Backfill", outcome)?;
    }
    if rig.wants(Scenario::Memory) {
        backlog.insert(backlog.count).await?;
        let runs = Standings::race(rig, report, &backlog, &[OPLOG, STREAM], rig.options.large_rounds).await;
        runs.tabulate(
            report,
            &format!("A backlog of {} inserts, medians of {}", backlog.count, rig.options.large_rounds),
        );
        let memory = [STREAM, OPLOG].map(|contender| runs.median(contender, |run| run.memory));
        report.target("Peak MB at ten times the backlog", memory[0].max(memory[1]), AtMost(100.0));
        let growth = (memory[0] / usual_memory[0]).max(memory[1] / usual_memory[1]);
        report.target("Peak memory at ten times the backlog, times the usual", growth, AtMost(1.2));
    }
    Ok(())
}

async fn month(rig: &Rig, report: &mut Report, backlog: &Backlog) -> Result<()> {
    let (drained, opgate) = drain(rig, backlog, stream(Work::CountedMonth)).await?;
    let (mut rows, mut slowest) = (Vec::new(), 0.0);
    for (name, path, size) in [
        ("Days, by all three dimensions", "/statistics", "1d"),
        ("Days, by one", "/statistics/client", "1d"),
        ("Hours, by one", "/statistics/client", "1h"),
    ] {
        let (mut times, mut length) = (Vec::new(), 0);
        for _ in 0..5 {
            let started = Instant::now();
            let answer = opgate.statistics(path, size, true).await?;
            times.push(started.elapsed().as_secs_f64() * 1e3);
            let total: u64 = answer.iter().filter_map(|row| row["count"].as_u64()).sum();
            ensure!(total == u64::from(backlog.count), "{name}: the rows add up to {total} of {}", backlog.count);
            length = answer.len();
        }
        let time = median(times);
        slowest = time.max(slowest);
        rows.push((name.to_owned(), vec![length as f64, time]));
    }
    report.table(
        &format!("A month's query over {} counted events, medians of 5", backlog.count),
        &["Rows", "ms"],
        rows,
    );
    report.target("`stats` sink with its events spread over a month, events/s", drained.rate, AtLeast(20_000.0));
    report.target("The slowest query of a month, ms", slowest, AtMost(200.0));
    Ok(())
}

async fn backfill(rig: &Rig, report: &mut Report, backlog: &Backlog) -> Result<()> {
    let (search, bulks) = (Search::with_java_options("-Xms2g -Xmx2g").await, backfill::prepare(backlog.count));
    // The server compiles its code for the requests that it has seen, so each contender first runs once unmeasured.
    let mut warm_up = Backlog::empty(&rig.mongo).await?;
    warm_up.insert(backlog.count / 4).await?;
    backfill::send_prepared(&search, &bulks[..bulks.len().div_ceil(4)]).await?;
    backfill::run_opgate(rig, &search, &warm_up).await?;
    if let Some(cpus) = &rig.options.search_cpus {
        let server = search.process().id().to_string();
        programs::run(Command::new("taskset").args(["--all-tasks", "--cpu-list", "--pid", cpus, &server]));
    }
    let (mut prepared, mut runs) = (Vec::new(), Vec::new());
    for round in 1..=rig.options.large_rounds {
        // They take turns at going first, because the server is still getting faster in the early rounds.
        let (ours, theirs) = (backfill::run_opgate(rig, &search, backlog), backfill::send_prepared(&search, &bulks));
        let (ours, theirs) = if round % 2 == 1 {
            (ours.await?, theirs.await?)
        } else {
            let theirs = theirs.await?;
            (ours.await?, theirs)
        };
        eprintln!("Round {round}: backfill {:.0} documents/s, prepared bulks {:.0}", ours[0], theirs[0]);
        runs.push(ours);
        prepared.push(theirs);
    }
    let medians = |runs: Vec<backfill::Filled>| -> backfill::Filled {
        std::array::from_fn(|column| median(runs.iter().map(|run| run[column])))
    };
    let (ours @ [rate, .., memory], theirs @ [prepared, ..]) = (medians(runs), medians(prepared));
    let rows = [("Opgate's backfill".into(), ours.to_vec()), ("Prepared bulk requests".into(), theirs.to_vec())];
    let title = format!("Indexing {} documents, medians of {}", backlog.count, rig.options.large_rounds);
    report.table(&title, &backfill::COLUMNS, rows);
    report.target("Backfill, times prepared bulk requests", rate / prepared, AtLeast(0.9));
    report.target("Backfill, peak MB", memory, AtMost(200.0));
    Ok(())
}
