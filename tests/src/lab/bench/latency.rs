//! From just before a majority write to the delivery of its event, under a steady load.

use std::time::{Duration, Instant};

use anyhow::Result;
use mongodb::options::WriteConcern;
use tokio::task::JoinSet;

use super::Rig;
use super::backlog::{Backlog, order};
use super::contender::Contender;
use super::receiver::Receiver;

pub const WRITES_A_SECOND: u32 = 500;
/// Long enough for a JVM to compile its hot code.
const WARM_UP_SECONDS: u32 = 10;

/// The median and the 99th percentile, in milliseconds. The writes that warm up are not counted.
pub async fn measure(rig: &Rig, contender: Contender, seconds: u32) -> Result<[f64; 2]> {
    let count = (WARM_UP_SECONDS + seconds) * WRITES_A_SECOND;
    let (backlog, receiver) = (Backlog::empty(&rig.mongo).await?, Receiver::start(count).await?);
    let mut running = contender.start(rig, &backlog, &receiver)?;
    running.listening(&backlog, &receiver).await?;

    let sent = write_steadily(&backlog, count).await?;
    opgate_tests::until("every write to arrive", async || receiver.tally.get().distinct == count).await;
    receiver.check()?;

    let tally = receiver.tally.get();
    let delays = tally.arrivals.iter().flatten().zip(sent).skip((WARM_UP_SECONDS * WRITES_A_SECOND) as usize);
    Ok(percentiles(delays.map(|(arrived, sent)| *arrived - sent)))
}

/// Inserts the orders below `count`, and returns when each write began.
pub async fn write_steadily(backlog: &Backlog, count: u32) -> Result<Vec<Instant>> {
    // Writes start on schedule whether or not earlier ones have finished.
    let mut ticks = tokio::time::interval(Duration::from_secs(1) / WRITES_A_SECOND);
    let (mut writes, mut sent) = (JoinSet::new(), Vec::new());
    for id in 0..count {
        let (orders, order) = (backlog.orders(), order(id, count));
        ticks.tick().await;
        sent.push(Instant::now());
        writes.spawn(async move { orders.insert_one(order).write_concern(WriteConcern::majority()).await });
    }
    for write in writes.join_all().await {
        write?;
    }
    Ok(sent)
}

/// The median and the 99th percentile, in milliseconds.
pub fn percentiles(delays: impl Iterator<Item = Duration>) -> [f64; 2] {
    let mut delays: Vec<_> = delays.collect();
    delays.sort();
    [50, 99].map(|percent| delays[delays.len() * percent / 100].as_secs_f64() * 1e3)
}
