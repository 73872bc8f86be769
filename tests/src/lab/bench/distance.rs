//! Backlogs and a backfill from a distant MongoDB, beside the same through a proxy that adds no delay.

use std::time::Duration;

use anyhow::Result;
use opgate_tests::{Opgate, within};

use super::backlog::Backlog;
use super::contender::{Contender, Reader, Work};
use super::drain::drain;
use super::receiver::Receiver;
use super::report::Bound::AtLeast;
use super::report::{Report, figure, median};
use super::{Rig, Scenario};

const ROUND_TRIPS_MS: [u64; 2] = [0, 30];
const COLUMNS: [&str; 4] = ["Events/s", "Reads", "MB a read", "Peak MB"];

/// A figure for each of [`COLUMNS`].
type Figures = [f64; 4];

#[derive(Clone, Copy)]
enum Reading {
    Changes(Reader),
    Backfill,
}

pub async fn run(rig: &Rig, report: &mut Report) -> Result<()> {
    if !rig.wants(Scenario::Distance) {
        return Ok(());
    }
    let (mut backlog, mut rows) = (Backlog::empty(&rig.mongo).await?, Vec::new());
    backlog.insert(rig.options.documents).await?;
    let (oplog, stream) = (Reading::Changes(Reader::Oplog), Reading::Changes(Reader::Stream));
    for (name, reading) in
        [("Inserts, oplog", oplog), ("Inserts, change stream", stream), ("Backfill", Reading::Backfill)]
    {
        rows.extend(compare(rig, report, &mut backlog, name, reading).await?);
    }
    backlog.start_now().await;
    backlog.update_all().await?;
    for (name, reading) in [("Updates, oplog", oplog), ("Updates, change stream", stream)] {
        rows.extend(compare(rig, report, &mut backlog, name, reading).await?);
    }
    let title = format!("{} documents through a proxy, medians of {}", backlog.count, rig.options.large_rounds);
    report.table(&title, &COLUMNS, rows);
    Ok(backlog.database.drop().await?)
}

/// Reports the target, and gives a row for each distance.
async fn compare(
    rig: &Rig,
    report: &mut Report,
    backlog: &mut Backlog,
    name: &str,
    reading: Reading,
) -> Result<Vec<(String, Vec<f64>)>> {
    let mut runs = ROUND_TRIPS_MS.map(|millis| (millis, Vec::new()));
    for round in 1..=rig.options.large_rounds {
        for (millis, earlier) in &mut runs {
            let figures = measure(rig, backlog, reading, Duration::from_millis(*millis)).await?;
            eprintln!("Round {round}: {name}, {millis} ms away: {} events/s", figure(figures[0]));
            earlier.push(figures);
        }
    }
    let [near, far] = runs.map(|(millis, runs)| {
        let medians = (0..COLUMNS.len()).map(|column| median(runs.iter().map(|run| run[column])));
        (format!("{name}, {millis} ms away"), medians.collect::<Vec<_>>())
    });
    report.target(&format!("{}, times the near rate", far.0), far.1[0] / near.1[0], AtLeast(0.7));
    Ok(vec![near, far])
}

async fn measure(rig: &Rig, backlog: &mut Backlog, reading: Reading, round_trip: Duration) -> Result<Figures> {
    let proxy = rig.mongo.proxy(round_trip).await;
    backlog.proxy_uri = Some(proxy.uri.clone());
    let (rate, memory) = match reading {
        Reading::Changes(reader) => {
            let (drained, _) = drain(rig, backlog, Contender::Opgate(reader, Work::Batched)).await?;
            (drained.rate, drained.memory)
        }
        Reading::Backfill => backfill(backlog, &proxy.uri).await?,
    };
    let [tails, queries] = ["getMore", "aggregate"].map(|command| proxy.traffic(command));
    let (reads, bytes) = (tails.round_trips + queries.round_trips, tails.reply_bytes + queries.reply_bytes);
    Ok([rate, reads as f64, bytes as f64 / 1e6 / reads as f64, memory])
}

/// Documents a second, from the first delivery to the last, and peak megabytes.
async fn backfill(backlog: &Backlog, uri: &str) -> Result<(f64, f64)> {
    let receiver = Receiver::start(backlog.count).await?;
    let opgate = Opgate::run(&format!(
        "sources: {{shop: {{uri: '{uri}'}}}}
routes: [{{name: orders, match: {{namespace: {}.orders}}, sinks: [{{rest: {{url: '{}/orders', batch: {{max_events: 1000}}}}}}]}}]",
        backlog.database.name(),
        receiver.url
    ))
    .await;
    opgate.cli(&["backfill", "orders"]).await.success();
    let finished = async || Some(receiver.tally.get()).filter(|tally| tally.distinct == backlog.count)?.newest;
    let finished = within(Duration::from_secs(600), "the backfill", finished).await;
    receiver.check()?;
    let started = receiver.tally.get().arrivals.iter().flatten().min().copied().unwrap_or(finished);
    Ok((f64::from(backlog.count) / (finished - started).as_secs_f64(), opgate.peak_memory() as f64 / 1e6))
}
