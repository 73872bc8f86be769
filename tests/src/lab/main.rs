//! The programs behind `cargo xtask` that need the test harness.

mod servers;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    Servers(servers::Options),
}

#[tokio::main]
async fn main() -> ExitCode {
    opgate_tests::show_logs_only_on_panic();
    let work = async {
        match Task::parse() {
            Task::Servers(options) => servers::run(options).await,
        }
    };
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate()).unwrap();
    // Dropping the work ends its processes and removes their data.
    let outcome = tokio::select! {
        outcome = work => outcome,
        _ = tokio::signal::ctrl_c() => return ExitCode::from(130),
        _ = terminate.recv() => return ExitCode::from(143),
    };
    outcome.map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
