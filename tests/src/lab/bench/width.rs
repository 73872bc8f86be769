//! What routes with nothing to do cost: at the start, at rest, and when one of them is changed.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bson::Document;
use mongodb::Database;
use mongodb::options::WriteConcern;
use opgate_tests::{Opgate, Usage, within};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::backlog::order;
use super::receiver::Receiver;
use super::report::Bound::AtMost;
use super::report::{Report, median};
use super::{Rig, Scenario};

const COLUMNS: [&str; 6] = [
    "All running after, s",
    "Idle CPU, % of a core",
    "Idle MB",
    "An idle route's first event, ms",
    "Applying a change to one, s",
    "Another route's slowest event meanwhile, ms",
];
/// As long as the slowest of the loops that run for all queues at once.
const AT_REST: Duration = Duration::from_secs(60);
const FIRST_EVENTS: u32 = 5;
const BETWEEN_WRITES: Duration = Duration::from_millis(20);
const MOST_WRITES: u32 = 10_000;

pub async fn run(rig: &Rig, report: &mut Report) -> Result<()> {
    if !rig.wants(Scenario::Width) {
        return Ok(());
    }
    let mut rows = Vec::new();
    for routes in [10, 100, 1000] {
        let mut runs = Vec::new();
        for round in 1..=rig.options.large_rounds {
            let run = measure(rig, routes).await?;
            eprintln!("Round {round}: {routes} routes: {run:.2?}");
            runs.push(run);
        }
        let medians: Vec<_> = (0..COLUMNS.len()).map(|column| median(runs.iter().map(|run| run[column]))).collect();
        rows.push((format!("{routes} routes"), medians));
    }
    let widest = &rows[2].1;
    report.target("1,000 routes, all running after, s", widest[0], AtMost(3.0));
    report.target("1,000 routes, idle CPU with NATS, % of a core", widest[1], AtMost(3.0));
    report.target("1,000 routes, memory with NATS, MB", widest[2], AtMost(200.0));
    report.target("Applying a change to one route among 1,000, s", widest[4], AtMost(1.0));
    report.target("Another route's slowest event during that change, ms", widest[5], AtMost(100.0));
    report.table(&format!("Many routes, NATS included, medians of {}", rig.options.large_rounds), &COLUMNS, rows);
    Ok(())
}

/// The figures of [`COLUMNS`].
async fn measure(rig: &Rig, routes: u32) -> Result<[f64; 6]> {
    let (receiver, database) = (Receiver::start(MOST_WRITES).await?, rig.mongo.database());
    for route in 1..=FIRST_EVENTS {
        database.create_collection(format!("c{route}")).await?;
    }
    let route = |n| {
        let (database, url) = (database.name(), &receiver.url);
        format!(
            "  - {{name: r{n}, match: {{namespace: {database}.c{n}}}, sinks: [{{rest: {{url: '{url}/orders?r={n}'}}}}]}}\n"
        )
    };
    let config = format!("sources: {{shop: {{uri: '{}'}}}}\nroutes:\n", rig.mongo.uri());
    let config = config + &String::from_iter((0..routes).map(route));

    let started = Instant::now();
    let opgate = Opgate::new(&config).spawn();
    within(Duration::from_secs(300), "every route to run", async || is_healthy(&opgate).await.then_some(())).await;
    let start = started.elapsed().as_secs_f64();

    let processes = [vec![Usage(opgate.id())], Usage(opgate.id()).descendants()].concat();
    let cpu = || processes.iter().map(|process| process.cpu()).sum::<Duration>();
    sleep(Duration::from_secs(2)).await;
    let before = cpu();
    sleep(AT_REST).await;
    let idle_cpu = (cpu() - before).div_duration_f64(AT_REST) * 100.0;
    let memory = processes.iter().map(|process| process.memory()).sum::<u64>() as f64 / 1e6;

    let mut sent = Vec::new();
    for route in 1..=FIRST_EVENTS {
        write(&database, route, &mut sent).await?;
    }
    opgate.write("next.yaml", &config.replace("?r=0'", "?r=changed'"));
    let (apply, mut applied) = (Instant::now(), None);
    let change = async {
        opgate.cli(&["apply", "-c", "next.yaml"]).await.success();
        applied = Some(apply.elapsed().as_secs_f64());
    };
    let keep_writing = async {
        loop {
            if let Err(error) = write(&database, 1, &mut sent).await {
                return error;
            }
        }
    };
    tokio::select! { () = change => {}, error = keep_writing => return Err(error) }
    // The last write may have been cancelled.
    sent.pop();
    let have_arrived = async || receiver.tally.get().arrivals[..sent.len()].iter().all(Option::is_some);
    opgate.until("the events", have_arrived).await;
    drop(opgate);
    receiver.check()?;
    database.drop().await?;

    let tally = receiver.tally.get();
    let mut delays = tally.arrivals.iter().flatten().zip(sent).map(|(at, sent)| (*at - sent).as_secs_f64() * 1e3);
    let first = median(delays.by_ref().take(FIRST_EVENTS as usize));
    Ok([start, idle_cpu, memory, first, applied.unwrap_or(f64::NAN), delays.fold(f64::NAN, f64::max)])
}

async fn is_healthy(opgate: &Opgate) -> bool {
    if !opgate.is_ready().await {
        return false;
    }
    let Ok(reply) = opgate_tests::http().post(opgate.url("/api/Status")).json(&json!({})).send().await else {
        return false;
    };
    reply.json::<Value>().await.is_ok_and(|status| status["healthy"] == true)
}

/// Writes the next document for that route, and notes when.
async fn write(database: &Database, route: u32, sent: &mut Vec<Instant>) -> Result<()> {
    ensure!(sent.len() < MOST_WRITES as usize, "the change was never applied");
    let (collection, document) = (database.collection::<Document>(&format!("c{route}")), order(sent.len() as u32, 1));
    sent.push(Instant::now());
    collection.insert_one(document).write_concern(WriteConcern::majority()).await?;
    sleep(BETWEEN_WRITES).await;
    Ok(())
}
