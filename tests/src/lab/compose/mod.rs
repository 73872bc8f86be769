//! `cargo xtask compose`: the real compose file and Dockerfile on stand-in images, scaled and broken under writes.

mod airbyte;
mod image;
mod stack;
mod stand_ins;

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use opgate_tests::ledger::{Ledger, Writer};
use opgate_tests::{STAGES, Search, output};
use tokio::io::{AsyncBufReadExt, BufReader};

use stack::Stack;

/// Where `status` shows each stage's work, for the config in deploy/compose.
const ACTIVITIES: [&str; 6] = [
    "/sources/0/tailer",
    "/sources/0/router",
    "/routes/0/steps",
    "/routes/0/sinks/0/publisher",
    "/routes/1/sinks/0/publisher",
    "/routes/2/sinks/0/publisher",
];

pub async fn run() -> Result<()> {
    let (stack, ledger) = (Stack::new(stand_ins::make()?), Ledger::default());
    eprintln!("docker compose up");
    stack.up(1).await?;
    let user = docker(&["inspect", "--format={{.Config.User}}", &stack.container("tailer").await]).await;
    ensure!(user.trim() == "65532:65532", "the stages run as `{}`", user.trim());
    ledger.open("/orders");
    let receiver = stack.container("receiver").await;
    tokio::select! {
        ended = judge(&receiver, &ledger) => ended.and(Err(anyhow::anyhow!("the receiver's log ended"))),
        outcome = exercise(&stack, &ledger) => outcome,
    }
}

/// Gives the ledger each event that the example receiver prints.
async fn judge(receiver: &str, ledger: &Ledger) -> Result<()> {
    let mut logs = tokio::process::Command::new("docker");
    logs.args(["logs", "--follow", receiver]).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut logs = logs.kill_on_drop(true).spawn()?;
    let mut lines = BufReader::new(logs.stdout.take().expect("a pipe")).lines();
    while let Some(line) = lines.next_line().await? {
        let (path, event) = line.split_once(' ').context("the receiver prints a path and an event")?;
        ledger.receive(path, &serde_json::from_str(event)?);
    }
    Ok(())
}

async fn exercise(stack: &Stack, ledger: &Ledger) -> Result<()> {
    let uri = format!("mongodb://{}/?directConnection=true", stack.address("MONGO_PORT"));
    let mongo = mongodb::Client::with_uri_str(uri).await?;
    airbyte::check(stack, &mongo).await?;
    let writer = Writer::start(ledger, mongo.database("shop"), 5, 100);
    let survived = async |what| {
        ledger.flowing(what).await;
        eprintln!("{:>7} changes  delivering after {what}", ledger.written());
    };
    survived("the start").await;
    stack.up(2).await?;
    survived("scaling every stage to two").await;

    let mut owners = Vec::new();
    for activity in ACTIVITIES {
        owners.push(stack.owner(activity).await);
    }
    let owners: Vec<_> = owners.iter().map(String::as_str).collect();
    docker(&[&["kill"], &owners[..]].concat()).await;
    survived("killing the owner in every stage").await;
    docker(&[&["start"], &owners[..]].concat()).await;

    for (activity, what) in [(0, "cutting the tailer off the network"), (3, "cutting the publisher off the network")] {
        let owner = stack.owner(ACTIVITIES[activity]).await;
        let cut = Instant::now();
        docker(&["network", "disconnect", &stack.network(), &owner]).await;
        survived(what).await;
        let connect = ["network", "connect", &stack.network(), &owner];
        if ACTIVITIES[activity].ends_with("publisher") {
            tokio::join!(ledger.await_late_requests(cut.elapsed() * 2), docker(&connect));
            eprintln!("{:>7} repeats came late from it, as timed-out requests may", ledger.late());
        } else {
            docker(&connect).await;
        }
    }
    for (service, what) in [("nats", "killing NATS"), ("mongo", "killing MongoDB"), ("control", "killing control")] {
        let container = stack.container(service).await;
        docker(&["kill", &container]).await;
        docker(&["start", &container]).await;
        survived(what).await;
    }
    // Scaling down removes containers, and their logs with them.
    check_logs_for_panics(stack).await;
    stack.up(1).await?;
    survived("scaling every stage back to one").await;

    writer.finish().await;
    ledger.settled().await;
    ledger.mirrored(&Search::at(&format!("http://{}", stack.address("SEARCH_PORT"))), "orders").await;
    ledger.counted(&format!("http://{}", stack.address("CONTROL_PORT")), stack.variable("OPGATE_TOKEN"), None).await;
    let traces = stack.run(&["logs", "jaeger"]).await;
    for stage in ["tailer", "router", "processor", "publisher-rest"] {
        ensure!(traces.contains(stage), "the collector got no span from the {stage}");
    }
    check_logs_for_panics(stack).await;
    println!("{} changes, none lost or out of order; {} deliveries were repeats", ledger.written(), ledger.repeats());
    println!("The index holds the {} documents left, the count is exact, and spans arrived", ledger.documents().len());
    Ok(())
}

/// The harness fails on a panic in any command's output.
async fn check_logs_for_panics(stack: &Stack) {
    stack.run(&[&["logs", "control"], &STAGES[..]].concat()).await;
}

async fn docker(arguments: &[&str]) -> String {
    let mut docker = Command::new("docker");
    docker.args(arguments);
    output(docker).await.success().stdout
}
