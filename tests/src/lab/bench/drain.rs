//! Timing one contender through a backlog, with its start-up left out.
//!
//! Opgate could fill its queues before it delivers anything, so its clock cannot start at the first delivery. MongoDB
//! instead holds back every batch but the first until Opgate is up, and the clock starts on release. The bare read and
//! the relay are timed the same way. A peer's clock starts at its first delivery.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bson::doc;
use opgate_tests::Usage;

use super::Rig;
use super::backlog::Backlog;
use super::contender::{Contender, Running, Work};
use super::peers::Peer;
use super::receiver::Receiver;

const GATE: &str = "waitAfterPinningCursorBeforeGetMoreBatch";
const STALL: Duration = Duration::from_secs(90);

#[derive(Clone, Copy)]
pub struct Drained {
    pub rate: f64,
    /// Seconds for a million events.
    pub tool_cpu: f64,
    pub mongo_cpu: f64,
    /// Peak megabytes of the tool's own process, and of its children.
    pub memory: f64,
    pub nats_memory: f64,
}

/// Gives the contender back. Opgate is still running only if it has a month of statistics to be asked for.
pub async fn drain(rig: &Rig, backlog: &Backlog, contender: Contender) -> Result<(Drained, Running)> {
    let mut receiver = Receiver::start(backlog.count).await?;
    if matches!(contender, Contender::Opgate(_, Work::Kafka) | Contender::Peer(Peer::DebeziumToKafka)) {
        receiver.start_kafka().await?;
    }
    let gated = !matches!(contender, Contender::Peer(_));
    let gate = async |mode| rig.mongo.admin(doc! {"configureFailPoint": GATE, "mode": mode}).await;
    let entered = gate(if gated { "alwaysOn" } else { "off" }).await.get_i64("count").unwrap_or(0);
    let mut run = Run { running: contender.start(rig, backlog, &receiver)?, receiver, contender };
    if gated {
        let reached = doc! {"waitForFailPoint": GATE, "timesEntered": entered + 1, "maxTimeMS": 60_000};
        let reached = rig.mongo.client().database("admin").run_command(reached).await;
        ensure!(reached.is_ok(), "it never reads: {}", run.running.last_words());
        run.come_to_rest().await?;
    } else {
        run.reach(1).await?;
    }

    let (tool, mongo) = (run.running.processes(), rig.mongo.member(0).usage());
    let cpu = || (tool.iter().map(|process| process.cpu()).sum::<Duration>(), mongo.cpu());
    let (before, cpu_before, started) = (run.progress().await?.0, cpu(), Instant::now());
    gate("off").await;
    ensure!(before <= backlog.count / 2, "{before} events came before the clock started: use more documents");
    let elapsed = run.reach(backlog.count).await? - started;
    let cpu_after = cpu();
    let megabytes =
        |processes: &[Usage]| processes.iter().map(|process| process.peak_memory()).sum::<u64>() as f64 / 1e6;
    let events = f64::from(backlog.count - before);
    let drained = Drained {
        rate: events / elapsed.as_secs_f64(),
        tool_cpu: (cpu_after.0 - cpu_before.0).as_secs_f64() * 1e6 / events,
        mongo_cpu: (cpu_after.1 - cpu_before.1).as_secs_f64() * 1e6 / events,
        memory: if matches!(contender, Contender::Bare { .. }) { f64::NAN } else { megabytes(&tool[..1]) },
        nats_memory: if tool.len() > 1 { megabytes(&tool[1..]) } else { f64::NAN },
    };

    let (count, _) = run.progress().await?;
    ensure!(count == backlog.count, "it counted {count} of {} events", backlog.count);
    // A clean exit sends the last traces, and writes the profile of an instrumented build.
    if let (Contender::Opgate(_, work), Running::Opgate(opgate)) = (contender, &run.running)
        && work != Work::CountedMonth
    {
        opgate.stop().await;
        ensure!(work != Work::Traced || run.receiver.tally.get().trace_exports > 0, "it exported no trace");
    }
    run.receiver.check()?;
    Ok((drained, run.running))
}

struct Run {
    contender: Contender,
    running: Running,
    receiver: Receiver,
}

impl Run {
    /// How many distinct events have arrived, and when the newest did.
    async fn progress(&mut self) -> Result<(u32, Instant)> {
        self.running.check()?;
        let Contender::Opgate(_, work @ (Work::CountedLive | Work::CountedMonth)) = self.contender else {
            let tally = self.receiver.tally.get();
            return Ok((tally.distinct, tally.newest.unwrap_or_else(Instant::now)));
        };
        let rows = self.running.statistics("/statistics/channel", "1d", work == Work::CountedMonth).await?;
        Ok((rows.iter().filter_map(|row| row["count"].as_u64()).sum::<u64>() as u32, Instant::now()))
    }

    /// Waits until every stage is up, and whatever came in the first batch is delivered.
    async fn come_to_rest(&mut self) -> Result<()> {
        if matches!(self.running, Running::Opgate(_)) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let started = Instant::now();
        loop {
            let before: Duration = self.running.processes().iter().map(|process| process.cpu()).sum();
            tokio::time::sleep(Duration::from_millis(300)).await;
            let after: Duration = self.running.processes().iter().map(|process| process.cpu()).sum();
            if after.saturating_sub(before) <= Duration::from_millis(40) || started.elapsed() > Duration::from_secs(10)
            {
                return self.running.check();
            }
        }
    }

    async fn reach(&mut self, count: u32) -> Result<Instant> {
        let counted = matches!(self.contender, Contender::Opgate(_, Work::CountedLive | Work::CountedMonth));
        let (mut best, mut moved) = (0, Instant::now());
        loop {
            let (now, at) = self.progress().await?;
            if now >= count {
                return Ok(at);
            } else if now > best {
                (best, moved) = (now, Instant::now());
            }
            ensure!(moved.elapsed() < STALL, "it stopped at {now} of {count} events: {}", self.running.last_words());
            // Asking for statistics is work for the contender.
            tokio::time::sleep(Duration::from_millis(if counted { 200 } else { 10 })).await;
        }
    }
}
