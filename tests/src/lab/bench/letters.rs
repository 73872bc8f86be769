//! How fast dead letters are stored, listed, replayed and discarded.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use opgate_tests::{Opgate, Reply, Webhook};

use super::backlog::Backlog;
use super::receiver::Receiver;
use super::report::Bound::AtLeast;
use super::report::{Report, median};
use super::{Rig, Scenario};

const ACTIONS: [&str; 4] = ["Stored", "Listed", "Replayed", "Discarded"];
/// Ends a run that makes no progress.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub async fn run(rig: &Rig, report: &mut Report) -> Result<()> {
    if !rig.wants(Scenario::Letters) {
        return Ok(());
    }
    let (count, mut runs) = (rig.options.documents / 10, Vec::new());
    for round in 1..=rig.options.rounds {
        let run = measure(rig, count).await?;
        eprintln!("Round {round}: dead letters a second, {ACTIONS:?}: {run:.0?}");
        runs.push(run);
    }
    let rates = [0, 1, 2, 3].map(|action| median(runs.iter().map(|run| run[action])));
    let rows = ACTIONS.iter().zip(rates).map(|(action, rate)| (action.to_string(), vec![rate]));
    report.table(&format!("{count} dead letters, medians of {}", rig.options.rounds), &["Letters/s"], rows);
    report.target(
        "Dead letters a second, the slowest action",
        rates.into_iter().fold(f64::NAN, f64::min),
        AtLeast(2000.0),
    );
    Ok(())
}

/// Letters a second for each of [`ACTIONS`]. Storing and replaying include one request for each event.
async fn measure(rig: &Rig, count: u32) -> Result<[f64; 4]> {
    let (mut backlog, receiver) = (Backlog::empty(&rig.mongo).await?, Receiver::start(2 * count).await?);
    let endpoint = Webhook::start().await;
    endpoint.stop_recording();
    endpoint.reply_with(|_| Reply::status(400));
    let opgate = Opgate::run(&format!(
        "sources: {{shop: {{uri: '{}'}}}}
routes: [{{name: orders, match: {{namespace: {}.orders}}, sinks: [rest: {{url: '{}', timeout: 10m}}]}}]",
        rig.mongo.uri(),
        backlog.database.name(),
        endpoint.url()
    ))
    .await;
    let rate = |since: Instant| f64::from(count) / since.elapsed().as_secs_f64();
    let command = async |action| opgate.cli(&["dead-letters", action, "--route", "orders", "--json"]).await.success();

    endpoint.hold();
    backlog.insert(count).await?;
    let began = Instant::now();
    endpoint.release();
    wait_for_letters(&opgate, count).await?;
    let stored = rate(began);

    let began = Instant::now();
    let lines = command("list").await.stdout.lines().count();
    let listed = rate(began);
    ensure!(lines == count as usize, "{lines} of {count} dead letters were listed");

    let began = Instant::now();
    command("discard").await;
    wait_for_letters(&opgate, 0).await?;
    let discarded = rate(began);

    backlog.insert(count).await?;
    wait_for_letters(&opgate, count).await?;
    let tally = receiver.tally.clone();
    endpoint.reply_with(move |request| {
        tally.scan(&request.body);
        Reply::ok()
    });
    let began = Instant::now();
    command("replay").await;
    wait_for("the replayed events", async || receiver.tally.get().distinct == count).await?;
    wait_for_letters(&opgate, 0).await?;
    let replayed = rate(began);

    receiver.check()?;
    drop(opgate);
    backlog.database.drop().await?;
    Ok([stored, listed, replayed, discarded])
}

async fn wait_for_letters(opgate: &Opgate, count: u32) -> Result<()> {
    let is_reached =
        async || opgate.cli(&["status", "--json"]).await.success().json()["routes"][0]["dead_letters"] == count;
    wait_for(&format!("{count} dead letters"), is_reached).await
}

/// Polls at a fixed interval. The harness's waits slow down, which would blur the time.
async fn wait_for(what: &str, mut holds: impl AsyncFnMut() -> bool) -> Result<()> {
    let began = Instant::now();
    while !holds().await {
        ensure!(began.elapsed() < LONGEST_WAIT, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}
