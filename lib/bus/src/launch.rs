//! The `main` of a stage's own binary.

use std::{num::NonZeroUsize, process::ExitCode, time::Duration};

use clap::{Args, FromArgMatches};
use opgate_service::{LogFlags, Readiness, Server};

use crate::{Bus, NatsFlags};

/// Under the 10 s that Docker allows. Whatever is cut short then is sent again by the next owner.
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(8);

/// A running stage. Boxed in its own crate, which is then the only one to compile it, however many binaries host it.
pub type Serving = futures::future::BoxFuture<'static, ()>;

#[derive(clap::Args, Clone)]
pub struct ServiceFlags {
    #[command(flatten)]
    pub nats: NatsFlags,
    /// Threads that do work [default: one a core]
    #[arg(long, env = "OPGATE_THREADS", value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    #[command(flatten)]
    pub log: LogFlags,
}

#[derive(clap::Args)]
struct StageFlags {
    #[command(flatten)]
    service: ServiceFlags,
    /// Where to serve health and metrics; port 0 takes a free one
    #[arg(long, env = "OPGATE_LISTEN", default_value = "127.0.0.1:0", value_name = "ADDR")]
    listen: String,
}

pub fn main(name: &'static str, serve: fn(Bus) -> Serving) -> ExitCode {
    opgate_script::host_workers();
    let command = StageFlags::augment_args(clap::Command::new(name))
        .version(env!("CARGO_PKG_VERSION"))
        .about("One stage of Opgate. Start any number; each takes its config from the bus.")
        .mut_arg("nats", |nats| nats.required(true));
    let flags = StageFlags::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit());
    flags.service.log.install();
    opgate_service::start(flags.service.threads, async {
        let server = Server::bind(&flags.listen).await?;
        tracing::info!("{name} listens on http://{}", server.address());
        let bus = Bus::connect(&flags.service.nats, opgate_service::shutdown_signal()?).await?;
        let asked = bus.clone();
        let readiness = Readiness::new(move || std::future::ready(asked.ready()));
        tokio::select! {
            error = server.serve(Server::reflection(&[])?.into_axum_router(), readiness) => Err(error),
            () = until_stopped(&bus, serve(bus.clone())) => Ok(ExitCode::SUCCESS),
        }
    })
}

/// Runs stages, which end by themselves on shutdown, and drops them if they miss the shutdown deadline.
pub async fn until_stopped(bus: &Bus, stages: impl Future<Output = ()>) {
    let overdue = async {
        bus.shutdown().cancelled().await;
        tokio::time::sleep(SHUTDOWN_DEADLINE).await;
    };
    tokio::select! {
        () = stages => {}
        () = overdue => tracing::warn!("stopping with work in flight, which will be sent again"),
    }
    bus.flush().await;
}
