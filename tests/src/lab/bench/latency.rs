//! From just before a majority write to the delivery of its event, under a steady load.

use std::time::{Duration, Instant};

use anyhow::Result;
use mongodb::options::WriteConcern;
use tokio::runtime::Handle;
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

/// Inserts the orders below `count`, and returns when each write began. Writes start on schedule, whether or not earlier
/// ones have finished.
///
/// MongoDB often holds a majority write until its clock's next millisecond. Tokio's timer also counts whole milliseconds, so
/// it would keep one phase against that clock, which adds anything up to 1 ms to a contender's every figure. So a thread
/// starts each write at a random point of its millisecond.
pub async fn write_steadily(backlog: &Backlog, count: u32) -> Result<Vec<Instant>> {
    let (orders, runtime) = (backlog.orders(), Handle::current());
    let start_all = move || {
        let (start, mut random) = (Instant::now(), fastrand::Rng::with_seed(1));
        let (mut writes, mut sent) = (JoinSet::new(), Vec::new());
        for id in 0..count {
            let (orders, order) = (orders.clone(), order(id, count));
            let due = start + Duration::from_secs(1) / WRITES_A_SECOND * id + Duration::from_micros(random.u64(..1000));
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            sent.push(Instant::now());
            let write = async move { orders.insert_one(order).write_concern(WriteConcern::majority()).await };
            writes.spawn_on(write, &runtime);
        }
        (writes, sent)
    };
    let (writes, sent) = tokio::task::spawn_blocking(start_all).await?;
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
