//! The programs behind `cargo xtask` that need the test harness.

mod bench;
mod chaos;
mod checks;
mod compose;
mod cross;
mod demo;
mod dist;
mod servers;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Install the servers and programs that the tests need
    Prepare,
    /// Build the earlier releases that the upgrade tests run
    BuildReleases,
    /// List every flag, config key, metric, route and field that the binaries offer
    Interface,
    /// Lint and type-check what is not Rust
    Lint,
    /// Type-check the product for Windows and macOS
    Cross,
    Servers(servers::Options),
    Demo(demo::Options),
    Bench(bench::Options),
    /// One of the benchmark's contenders
    #[command(hide = true)]
    Relay(bench::relay::Options),
    Chaos(chaos::Options),
    /// Run docker-compose.yml on images made from local programs, and break it under writes
    Compose,
    Dist(dist::Options),
    /// Run `cargo install --git` on this repository's last commit, and deliver a change with the result
    InstallCheck,
}

#[tokio::main]
async fn main() -> ExitCode {
    opgate_tests::show_logs_only_on_panic();
    let work = async {
        match Task::parse() {
            Task::Prepare => checks::prepare(),
            Task::BuildReleases => checks::build_releases(),
            Task::Interface => checks::print_interface().await,
            Task::Lint => checks::lint(),
            Task::Cross => cross::check(),
            Task::Bench(options) => bench::run(options).await,
            Task::Relay(options) => bench::relay::run(options).await,
            Task::Demo(options) => demo::run(options).await,
            Task::Chaos(options) => chaos::run(options).await,
            Task::Compose => compose::run().await,
            Task::Dist(options) => dist::archive(options).await,
            Task::InstallCheck => dist::install_from_git().await,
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

fn target_directory() -> std::path::PathBuf {
    std::env::var_os("CARGO_TARGET_DIR").map_or_else(|| opgate_tests::repository().join("target"), Into::into)
}
