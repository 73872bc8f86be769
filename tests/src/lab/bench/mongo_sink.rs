//! The `mongo` sink, beside the same documents sent as prepared bulk writes.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bson::{Document, RawArrayBuf, RawDocumentBuf, rawdoc};
use futures::{StreamExt, TryStreamExt};
use opgate_tests::{Opgate, unique};

use super::backlog::{Backlog, order};
use super::contender::{Reader, sources};
use super::report::{Bound::AtLeast, Report, median};
use super::{Rig, Scenario};

const BULK_DOCUMENTS: u32 = 2000;
const BULKS_IN_FLIGHT: usize = 4;

pub async fn run(rig: &Rig, report: &mut Report) -> Result<()> {
    if !rig.wants(Scenario::Mongo) {
        return Ok(());
    }
    let mut backlog = Backlog::empty(&rig.mongo).await?;
    backlog.insert(rig.options.documents).await?;
    let mut rows = Vec::new();
    for mode in ["mirror", "insert"] {
        let (bulks, mut runs) = (prepare(mode, backlog.count)?, Vec::new());
        for round in 1..=rig.options.rounds {
            let (ours, theirs) =
                (run_opgate(rig, &backlog, mode).await?, send_prepared(rig, &bulks, backlog.count).await?);
            eprintln!("Round {round}: `{mode}` {ours:.0} documents/s, prepared bulk writes {theirs:.0}");
            runs.push([ours, theirs]);
        }
        rows.push((
            format!("`mode: {mode}`"),
            Vec::from([0, 1].map(|column| median(runs.iter().map(|run| run[column])))),
        ));
    }
    let title = format!("Writing {} documents to MongoDB, medians of {}", backlog.count, rig.options.rounds);
    report.table(&title, &["Documents/s", "Prepared bulk writes"], rows.clone());
    for (name, rates) in rows {
        report.target(&format!("{name}, times prepared bulk writes"), rates[0] / rates[1], AtLeast(0.7));
    }
    Ok(backlog.database.drop().await?)
}

/// Upserts by `_id` for a mirror, and inserts of events for a log. Both wait for a majority, as the sink does.
fn prepare(mode: &str, count: u32) -> Result<Vec<RawDocumentBuf>> {
    let mut bulks = Vec::new();
    for first in (0..count).step_by(BULK_DOCUMENTS as usize) {
        let mut items = RawArrayBuf::new();
        for id in first..count.min(first + BULK_DOCUMENTS) {
            let (key, document) = (rawdoc! {"_id": i64::from(id)}, RawDocumentBuf::try_from(order(id, count))?);
            items.push(match mode {
                "mirror" => rawdoc! {"q": key, "u": document, "upsert": true},
                _ => rawdoc! {"id": format!("{id:032x}"), "op": "insert", "key": key, "document": document},
            });
        }
        bulks.push(match mode {
            "mirror" => rawdoc! {"update": "orders", "updates": items, "writeConcern": {"w": "majority"}},
            _ => rawdoc! {"insert": "orders", "documents": items, "writeConcern": {"w": "majority"}},
        });
    }
    Ok(bulks)
}

async fn send_prepared(rig: &Rig, bulks: &[RawDocumentBuf], count: u32) -> Result<f64> {
    let (target, started) = (rig.mongo.database(), Instant::now());
    let send = async |bulk: &RawDocumentBuf| {
        let reply = target.run_raw_command(bulk.clone()).as_raw().await?;
        ensure!(reply.get("writeErrors")?.is_none(), "a prepared bulk write failed");
        Ok(())
    };
    futures::stream::iter(bulks).map(send).buffer_unordered(BULKS_IN_FLIGHT).try_collect::<()>().await?;
    let rate = f64::from(count) / started.elapsed().as_secs_f64();
    target.drop().await?;
    Ok(rate)
}

/// Timed from the first write that shows, so start-up is left out.
async fn run_opgate(rig: &Rig, backlog: &Backlog, mode: &str) -> Result<f64> {
    let (target, total) = (rig.mongo.database(), u64::from(backlog.count));
    let sink = format!("mongo: {{uri: '{}', collection: {}.orders, mode: {mode}}}", rig.mongo.uri(), target.name());
    let route = format!("{{name: orders, match: {{namespace: {}.orders}}, sinks: [{sink}]}}", backlog.database.name());
    let state = format!("state: {{database: {}}}", unique("state"));
    let opgate = Opgate::new(&format!("{}{state}\nroutes: [{route}]", sources(rig, backlog, Reader::Oplog))).spawn();
    let (copies, mut first, mut written, mut moved) =
        (target.collection::<Document>("orders"), None, 0, Instant::now());
    while written < total {
        tokio::time::sleep(Duration::from_millis(20)).await;
        let now = copies.estimated_document_count().await?;
        if now > written {
            (written, moved) = (now, Instant::now());
            first.get_or_insert((written, moved));
        }
        ensure!(moved.elapsed().as_secs() < 90, "`{mode}` stopped at {written} documents: {}", opgate.logs());
    }
    opgate.stop().await;
    let count = copies.count_documents(bson::doc! {}).await?;
    ensure!(count == total, "`{mode}` wrote {count} of {total} documents");
    target.drop().await?;
    Ok(first.map_or(f64::NAN, |(before, at)| (total - before) as f64 / (moved - at).as_secs_f64()))
}
