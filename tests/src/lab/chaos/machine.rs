//! The faults of one machine: `opgate run` under writes, while its private NATS hangs and its disk fills.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use opgate_tests::ledger::{Ledger, Writer};
use opgate_tests::{Mongo, Opgate, SmallDisk, Webhook, eventually_eq};
use rustix::process::{Signal, kill_process, test_kill_process};
use tokio::time::sleep;

const CONFIG: &str = "sources: {shop: {uri: '${MONGO_URI}'}}
routes:
  - {name: plain, match: {namespace: shop.orders}, sinks: [{rest: {url: '${WEBHOOK_URL}/plain'}}]}
  - name: stepped
    match: {namespace: shop.orders}
    steps: [{transform: {script: 'e => e'}}]
    sinks: [{rest: {url: '${WEBHOOK_URL}/stepped', batch: {max_events: 100}}}]
";
const RESUME_TARGET: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
enum Fault {
    HungNats,
    AlmostFullDisk,
    FullDisk,
    /// For less time than Opgate needs to notice, so that NATS meets the full disk itself.
    BrieflyFullDisk,
    KillOnFullDisk,
}

pub async fn run(seed: u64, short: bool) -> Result<()> {
    use Fault::*;
    eprintln!("The faults of one machine");
    let (mongo, disk, hook) = tokio::join!(Mongo::private().start(), SmallDisk::mount(64), Webhook::start());
    let (ledger, mut random) = (Ledger::default(), Rng::with_seed(seed));
    ["plain", "stepped"].iter().for_each(|route| ledger.open(route));
    ledger.watch(&hook);
    let opgate = Opgate::new(CONFIG).arg("--data-dir").arg(&disk.path("data").to_string_lossy());
    let opgate = opgate.env("MONGO_URI", mongo.uri()).env("WEBHOOK_URL", &hook.url()).start().await;
    let writer = Writer::start(&ledger, mongo.client().database("shop"), seed, 100);
    ledger.flowing("the start").await;

    let mut faults = match short {
        true => vec![HungNats, FullDisk],
        false => [HungNats, AlmostFullDisk, FullDisk, BrieflyFullDisk, BrieflyFullDisk, KillOnFullDisk].repeat(3),
    };
    random.shuffle(&mut faults);
    let mut slowest = Duration::ZERO;
    for &fault in &faults {
        let since = suffer(fault, &opgate, &disk, &mut random).await;
        let resumed = ledger.resumed(&format!("{fault:?}")).await - since;
        eprintln!("{:>15} changes  {fault:?}: resumed after {resumed:.1?}", ledger.written());
        slowest = slowest.max(resumed);
    }

    writer.finish().await;
    ledger.settled().await;
    let state = async || {
        let status = opgate.cli(&["status", "--json"]).await.success().json();
        [&status["healthy"], &status["routes"][0]["dead_letters"], &status["routes"][1]["dead_letters"]]
            .map(ToString::to_string)
    };
    eventually_eq("a healthy status with no dead letters", ["true", "0", "0"].map(String::from), state).await;
    let (count, written) = (faults.len(), ledger.written());
    println!(
        "On one machine: {count} faults under {written} changes, none lost or out of order; resumed within {slowest:.1?}"
    );
    ensure!(short || slowest <= RESUME_TARGET, "delivery should resume within {RESUME_TARGET:?}");
    Ok(())
}

/// Returns once the fault is over, with the time from which nothing more was needed of the operator.
async fn suffer(fault: Fault, opgate: &Opgate, disk: &SmallDisk, random: &mut Rng) -> Instant {
    match fault {
        Fault::HungNats => {
            let (hung, since) = (opgate.private_nats(), Instant::now());
            kill_process(hung, Signal::STOP).unwrap();
            // Changes pass in memory until the leases lapse, so a delivery before this shows no recovery.
            opgate.until("NATS to be replaced", async || test_kill_process(hung).is_err()).await;
            return since;
        }
        Fault::AlmostFullDisk => disk.fill(random.u64(3..15)),
        Fault::FullDisk | Fault::KillOnFullDisk => disk.fill(0),
        Fault::BrieflyFullDisk => {
            disk.fill(0);
            sleep(Duration::from_millis(random.u64(10..80))).await;
            disk.make_room();
            return Instant::now();
        }
    }
    if let Fault::KillOnFullDisk = fault {
        opgate.process().restart();
    }
    let says_so = async || {
        let status = opgate.cli(&["status"]).await;
        (status.stdout + &status.stderr).contains("the disk of the data directory is")
    };
    opgate.until("status to name the disk", says_so).await;
    sleep(Duration::from_millis(random.u64(500..3000))).await;
    disk.make_room();
    Instant::now()
}
