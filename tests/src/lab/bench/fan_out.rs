//! One change that `relate` turns into many, while ordinary changes keep coming on the same route.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bson::{Document, doc};
use mongodb::IndexModel;
use mongodb::options::WriteConcern;
use opgate_tests::Opgate;

use super::backlog::{Backlog, order};
use super::receiver::Receiver;
use super::report::Bound::AtMost;
use super::report::{Report, median};
use super::{Rig, Scenario};

const BETWEEN_WRITES: Duration = Duration::from_millis(50);
/// Ends a run that makes no progress, after five minutes or more.
const MOST_WRITES: u32 = 6000;

pub async fn run(rig: &Rig, report: &mut Report) -> Result<()> {
    if !rig.wants(Scenario::FanOut) {
        return Ok(());
    }
    let mut backlog = Backlog::empty(&rig.mongo).await?;
    backlog.insert(rig.options.documents).await?;
    let mut rows = Vec::new();
    // A tenth of the orders share a client, and all share a status.
    for (field, value) in [("client", "client0"), ("status", "paid")] {
        backlog.orders().create_index(IndexModel::builder().keys(doc! {field: 1, "_id": 1}).build()).await?;
        let related = backlog.orders().count_documents(doc! {field: value}).await? as u32;
        let mut runs = Vec::new();
        for round in 1..=rig.options.large_rounds {
            let run = measure(rig, &backlog, (field, value), related).await?;
            eprintln!("Round {round}: fan-out to {related}: {:.0} documents/s, others within {:.0} ms", run[0], run[2]);
            runs.push(run);
        }
        let medians: Vec<_> = (0..3).map(|column| median(runs.iter().map(|run| run[column]))).collect();
        rows.push((format!("To {related} documents"), medians));
    }
    let (small, large) = (&rows[0].1, &rows[1].1);
    report.target("Fan-out, peak memory at ten times the documents, times the usual", large[1] / small[1], AtMost(1.2));
    report.target("Fan-out, the slowest other change, ms", large[2], AtMost(1000.0));
    let title = format!("One change that fans out through a join, medians of {}", rig.options.large_rounds);
    report.table(&title, &["Documents/s", "Peak MB", "The slowest other change, ms"], rows);
    Ok(backlog.database.drop().await?)
}

/// Documents a second, peak megabytes, and the longest delay of another change in milliseconds.
async fn measure(rig: &Rig, backlog: &Backlog, (field, value): (&str, &str), related: u32) -> Result<[f64; 3]> {
    let (receiver, database) = (Receiver::start(backlog.count + MOST_WRITES).await?, backlog.database.name());
    let opgate = Opgate::run(&format!(
        "sources: {{shop: {{uri: '{}', relate: [{{from: {database}.parents, to: {database}.orders, to_field: {field}}}]}}}}
routes: [{{name: orders, match: {{namespace: {database}.orders}},
  steps: [{{lookup: {{from: parents, local_field: {field}, as: parent}}}}],
  sinks: [{{rest: {{url: '{}/orders', batch: {{max_events: 1000}}}}}}]}}]",
        rig.mongo.uri(),
        receiver.url
    ))
    .await;
    tokio::time::sleep(Duration::from_secs(1)).await;

    let (parents, started) = (backlog.database.collection::<Document>("parents"), Instant::now());
    let change = parents.update_one(doc! {"_id": value}, doc! {"$inc": {"n": 1}});
    change.upsert(true).write_concern(WriteConcern::majority()).await?;
    let first_other = backlog.count as usize;
    let refreshed = || {
        let tally = receiver.tally.get();
        tally.distinct - tally.arrivals[first_other..].iter().flatten().count() as u32
    };
    let mut sent = Vec::new();
    while refreshed() < related {
        ensure!(sent.len() < MOST_WRITES as usize, "it stopped at {} of {related}: {}", refreshed(), opgate.logs());
        let mut other = order(backlog.count + sent.len() as u32, 1);
        other.insert(field, "other");
        sent.push(Instant::now());
        backlog.orders().insert_one(other).write_concern(WriteConcern::majority()).await?;
        tokio::time::sleep(BETWEEN_WRITES).await;
    }
    opgate.until("the other changes", async || receiver.tally.get().distinct == related + sent.len() as u32).await;
    let memory = opgate.peak_memory() as f64 / 1e6;
    drop(opgate);
    receiver.check()?;
    backlog.orders().delete_many(doc! {"_id": {"$gte": backlog.count}}).await?;

    let tally = receiver.tally.get();
    let (refreshes, others) = tally.arrivals.split_at(first_other);
    let elapsed = refreshes.iter().flatten().max().map_or(f64::NAN, |last| (*last - started).as_secs_f64());
    let slowest = others.iter().flatten().zip(sent).map(|(arrived, sent)| *arrived - sent).max().unwrap_or_default();
    Ok([f64::from(related) / elapsed, memory, slowest.as_secs_f64() * 1e3])
}
