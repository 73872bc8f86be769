//! Filling an index: Opgate's backfill, beside the same documents sent as prepared bulk requests.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use opgate_tests::{Opgate, Search, Usage, http, unique};
use serde_json::{Value, json};

use super::Rig;
use super::backlog::{Backlog, order};

const BULK_DOCUMENTS: u32 = 2000;
const BULKS_IN_FLIGHT: usize = 4;

pub fn prepare(count: u32) -> Vec<Bytes> {
    let line = |id| {
        let mut document = order(id, count);
        document.remove("_id");
        let placed = document.get_datetime("placed").expect("a date").try_to_rfc3339_string().expect("a recent date");
        document.insert("placed", placed);
        let action = json!({"index": {"_id": id.to_string(), "version": 1, "version_type": "external_gte"}});
        format!("{action}\n{}\n", bson::Bson::from(document).into_relaxed_extjson())
    };
    let bulk = |first: u32| (first..count.min(first + BULK_DOCUMENTS)).map(line).collect::<String>().into();
    (0..count).step_by(BULK_DOCUMENTS as usize).map(bulk).collect()
}

pub const COLUMNS: [&str; 5] =
    ["Documents/s", "OpenSearch's CPU s per million", "Opgate's and NATS's", "MongoDB's", "Peak MB"];

/// A figure for each of [`COLUMNS`].
pub type Filled = [f64; 5];

pub async fn send_prepared(search: &Search, bulks: &[Bytes]) -> Result<Filled> {
    let server = Usage(search.process().id());
    let (client, index, cpu_before, started) = (http(), unique("bulk"), server.cpu(), Instant::now());
    let url = format!("{}/{index}/_bulk?filter_path=errors", search.url());
    let send = async |bulk: &Bytes| {
        let request = client.post(&url).header("content-type", "application/x-ndjson").body(bulk.clone());
        let reply: Value = request.send().await?.json().await?;
        ensure!(reply["errors"] == false, "a prepared bulk request failed: {reply}");
        Ok(())
    };
    futures::stream::iter(bulks).map(send).buffer_unordered(BULKS_IN_FLIGHT).try_collect::<()>().await?;
    let (elapsed, cpu) = (started.elapsed(), server.cpu() - cpu_before);
    let count = count_and_remove(search, &index).await as f64;
    Ok([count / elapsed.as_secs_f64(), cpu.as_secs_f64() * 1e6 / count, f64::NAN, f64::NAN, f64::NAN])
}

pub async fn run_opgate(rig: &Rig, search: &Search, backlog: &Backlog) -> Result<Filled> {
    fill(rig, search, &format!("{}.orders", backlog.database.name()), "", backlog.count).await
}

/// Backfills a collection through these steps, until `expected` documents are indexed. Start-up is included.
pub async fn fill(rig: &Rig, search: &Search, namespace: &str, steps: &str, expected: u32) -> Result<Filled> {
    let (server, mongo) = (Usage(search.process().id()), rig.mongo.member(0).usage());
    let (index, cpu_before, started) = (unique("backfill"), [server.cpu(), mongo.cpu()], Instant::now());
    let opgate = Opgate::new(&format!(
        "sources: {{shop: {{uri: '{}'}}}}
state: {{database: {index}}}
routes: [{{name: orders, match: {{namespace: {namespace}}}, backfill: true, steps: [{steps}], sinks: [{{elastic: {{url: '{}', index: {index}}}}}]}}]",
        rig.mongo.uri(),
        search.url()
    ))
    .spawn();
    let (mut indexed, mut moved) = (0, Instant::now());
    while indexed < u64::from(expected) {
        tokio::time::sleep(Duration::from_millis(250)).await;
        // Unlike a count, this needs no refresh.
        let (_, stats) = search.request("GET", &format!("{index}/_stats/indexing"), Value::Null).await;
        let now = stats["_all"]["primaries"]["indexing"]["index_total"].as_u64().unwrap_or(0);
        if now > indexed {
            (indexed, moved) = (now, Instant::now());
        }
        ensure!(moved.elapsed().as_secs() < 90, "the backfill stopped at {indexed} documents: {}", opgate.logs());
    }
    let (elapsed, memory) = (started.elapsed(), opgate.peak_memory());
    let own = Usage(opgate.id());
    let own = own.cpu() + own.descendants().into_iter().map(Usage::cpu).sum::<Duration>();
    let cpu = [server.cpu() - cpu_before[0], own, mongo.cpu() - cpu_before[1]];
    opgate.stop().await;
    let count = count_and_remove(search, &index).await;
    ensure!(count == u64::from(expected), "the index holds {count} of {expected} documents");
    let [server, own, mongo] = cpu.map(|cpu| cpu.as_secs_f64() * 1e6 / count as f64);
    Ok([count as f64 / elapsed.as_secs_f64(), server, own, mongo, memory as f64 / 1e6])
}

/// Removed, so that its merges do not run in the next contender's time.
async fn count_and_remove(search: &Search, index: &str) -> u64 {
    let count = search.count(index).await;
    search.request("DELETE", index, Value::Null).await;
    count
}
