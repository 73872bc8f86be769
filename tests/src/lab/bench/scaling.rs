//! One route with a slow script, on one single-threaded processor and on two.

use std::time::{Duration, Instant};

use anyhow::Result;
use opgate_tests::{Nats, Opgate, within};

use super::Rig;
use super::backlog::Backlog;
use super::contender::{Reader, sources};
use super::receiver::Receiver;

/// A fixed amount of arithmetic, about 2 ms of it, so that only more processor time can make it faster.
const SCRIPT: &str = "doc => { let x = 0; for (let i = 0; i < 60000; i++) x = (x + i) % 7; doc.x = x; return doc }";

/// Events a second, from the start of the tailer to the last delivery.
pub async fn measure(rig: &Rig, backlog: &Backlog, processors: usize) -> Result<f64> {
    let (nats, receiver) = (Nats::start().await, Receiver::start(backlog.count).await?);
    let config = format!(
        "{}routes: [{{name: slow, match: {{namespace: {}.orders}}, steps: [{{map: {{script: '{SCRIPT}'}}}}],
  sinks: [{{rest: {{url: '{}/orders', batch: {{max_events: 1000}}}}}}]}}]",
        sources(rig, backlog, Reader::Stream),
        backlog.database.name(),
        receiver.url
    );
    let _control = Opgate::control(&config, &nats).spawn();
    let mut stages = vec![Opgate::stage("router", &nats), Opgate::stage("publisher-rest", &nats)];
    stages.extend((0..processors).map(|_| Opgate::stage("processor", &nats).env("OPGATE_THREADS", "1")));
    let _stages = futures::future::join_all(stages.into_iter().map(Opgate::start)).await;
    tokio::time::sleep(Duration::from_secs(1)).await;

    let _tailer = Opgate::stage("tailer", &nats).spawn();
    let started = Instant::now();
    let finished = async || Some(receiver.tally.get()).filter(|tally| tally.distinct == backlog.count)?.newest;
    let finished = within(Duration::from_secs(600), "the slow route", finished).await;
    receiver.check()?;
    Ok(f64::from(backlog.count) / (finished - started).as_secs_f64())
}
