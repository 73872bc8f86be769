//! Keeps the count of a held sweep true. A copy that the sink has written since the scan would stay, so it counts no more.
//!
//! A copy that a change has removed meanwhile still counts. Otherwise a wrong query would end its own hold.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use opgate_bus::{Authorship, Failure};
use tokio::time::{Instant, sleep};

use super::removal::Removal;
use crate::sink::Sink;

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
/// A recount reads every listed copy, so it may take only one part in this many of the time.
const PAUSE_FACTOR: u32 = 10;

/// Recounts whenever `writes`, the number of batches that this replica has written, has grown.
pub async fn keep_counting(sink: Arc<Sink>, writes: Arc<AtomicU64>) {
    let (mut counted_at, mut pause) = (0, SHORTEST_PAUSE);
    loop {
        sleep(pause).await;
        let (written, began) = (writes.load(Relaxed), Instant::now());
        if written != counted_at {
            match recount(&sink).await {
                Ok(()) => counted_at = written,
                Err(failure) => tracing::debug!(sink = %sink.label, cause = %failure.fault(), "cannot recount yet"),
            }
        }
        pause = SHORTEST_PAUSE.max(began.elapsed() * PAUSE_FACTOR);
    }
}

async fn recount(sink: &Sink) -> Result<(), Failure> {
    let Some(mut recount) = sink.sweeps().recount().await? else { return Ok(()) };
    let mut gone = HashMap::<String, u64>::new();
    while let Some((authorship, entries)) = recount.next_page().await? {
        let copy = |entry: &[u8]| match serde_json::from_slice(entry) {
            Ok(Removal::Copy(address, version)) => Some((address, version)),
            _ => None,
        };
        let listed: Vec<_> = entries.iter().filter_map(|entry| copy(entry)).collect();
        let hits = sink.cluster.get(&listed.iter().map(|(address, _)| address).collect::<Vec<_>>(), "", false).await?;
        for ((address, version), hit) in listed.iter().zip(hits) {
            *gone.entry(address.index.clone()).or_default() += u64::from(hit.is_none());
            if authorship == Authorship::Unproven || hit.is_none_or(|hit| hit.version == *version) {
                recount.keep(&address.index, &address.id);
            }
        }
    }
    for (index, gone) in gone {
        recount.measure(&index, sink.cluster.count(&index).await? + gone);
    }
    Ok(recount.store().await?)
}
